"""Launches the probe kernels, on a GPU or in Triton's interpreter."""

import itertools
from collections.abc import Sequence

import torch
import triton
import triton.language as tl

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.op_call import bits_of
from corechecker.datatypes.probes import (
    LAPS,
    OPERATIONS,
    SIDE,
    Poll,
    Probe,
    Reading,
    TileProbe,
    UnitProbe,
)
from corechecker.datatypes.tiling import cdiv
from corechecker.devices.base import Device
from corechecker.devices.kernel_device import KernelDevice
from corechecker.kernels import probes
from corechecker.kernels.layout import KernelConfig, Matrix, Problem
from corechecker.kernels.numerics import INTERPRETED
from corechecker.launch.faults import fault_table
from corechecker.launch.plan import GemmPlan, Hardware

FP8_CAPABILITY = 89
BLOCKS_PER_SM, ROUNDS = (1, 1) if INTERPRETED.value else (4, 1024)
SQUARE_BYTES = 4 * SIDE * SIDE

Common = tuple[torch.Tensor, int, int]
"""What both kernels take: readings, faults and the launch's number."""

Launched = tuple[list[tuple[torch.Tensor, torch.Tensor]], torch.Tensor]
"""Each operand with its copy on the device, and the blocks' results."""


class KernelProber:
    def __init__(self, device: Device) -> None:
        assert isinstance(device, KernelDevice)
        capability, self._shared_memory = _limits(device)
        has_fp8 = capability >= FP8_CAPABILITY
        self.units: Sequence[str] = [unit for unit in OPERATIONS if has_fp8 or unit != "fp8"]
        self.sm_count = len(device.sms)
        if not device.simulated:
            gpu = torch.cuda.get_device_properties(device.torch_device)
            self.sm_count = gpu.multi_processor_count
        self._device = device
        self._launches = itertools.count()

    def poll(self, probe: Probe, faults: Sequence[ArmedFault]) -> Poll:
        device, torch_device = self._device, self._device.torch_device
        blocks = BLOCKS_PER_SM * self.sm_count
        readings = torch.full((2, blocks, probes.CELLS.value), -1, device=torch_device)
        table = fault_table(tuple(faults), torch_device).data_ptr() if faults else 0
        common = readings, table, next(self._launches)
        with device.current():
            if isinstance(probe, UnitProbe):
                sent, results = self._launch_unit(probe, blocks, common)
            else:
                sent, results = self._launch_tile(probe, blocks, common)
        one, other = readings.tolist()
        intact = [(block, *cells) for block, cells in enumerate(one) if cells == other[block]]
        return Poll(
            readings=[Reading(block, sm, x) for block, sm, last, x in intact if sm == last >= 0],
            result=lambda block: results[block].cpu().contiguous(),
            operands_changed=not all(torch.equal(bits_of(x), bits_of(y.cpu())) for x, y in sent),
            readings_changed=len(intact) < blocks,
        )

    def _launch_unit(self, probe: UnitProbe, blocks: int, common: Common) -> Launched:
        words = probe.words.to(self._device.torch_device, copy=True)
        results = words.new_empty(blocks, SIDE, SIDE)
        shared = probe.unit == "shared"
        probes.unit_kernel[(blocks,)](
            words,
            results,
            *common,
            OPERATIONS[probe.unit].index(probe.operation),
            cdiv(ROUNDS, LAPS) if shared else ROUNDS,
            probe.unit,
            # The ring leaves room for one square more, which the rest of the kernel may need.
            min(LAPS, self._shared_memory // SQUARE_BYTES) if shared else 1,
            num_warps=8,
            enable_fp_fusion=False,
        )
        return [(probe.words, words)], results

    def _launch_tile(self, probe: TileProbe, blocks: int, common: Common) -> Launched:
        """In the smallest of this device's tilings that holds the tile, or else in pieces."""
        (rows, depth), columns = probe.a.shape, probe.b.shape[1]
        tilings = sorted(self._device.tilings(probe.unit).values())
        fitting = (t for t in tilings if t.block_m >= rows and t.block_n >= columns)
        tiling = next(fitting, tilings[-1])
        m, n, k = (cdiv(x, y) * y for x, y in zip((rows, columns, depth), tiling, strict=False))
        padded_a = torch.nn.functional.pad(probe.a, (0, k - depth, 0, m - rows)).contiguous()
        padded_b = torch.nn.functional.pad(probe.b, (0, n - columns, 0, k - depth)).contiguous()
        a, b = (x.to(self._device.torch_device, copy=True) for x in (padded_a, padded_b))
        results = a.new_empty(blocks, m, n, dtype=torch.float32)
        gemm = Gemm(a=a, b=b, out=results[0], precision=probe.unit).grouped()
        config = GemmPlan(gemm, tiling, Hardware(self.sm_count, 1, 80, 0), False).config
        out = Matrix(results, m * n, n, 1)
        matrices = Matrix(a, 0, k, 1), Matrix(b, 0, n, 1), out, out
        probes.tile_kernel[(blocks,)](
            Problem(*matrices, results, 1.0, 1.0, 1, m, n, k),
            *common,
            rows,
            columns,
            KernelConfig._make(map(tl.constexpr, config)),
            num_warps=tiling.warps,
            num_stages=2,
            enable_fp_fusion=False,
        )
        return [(padded_a, a), (padded_b, b)], results.view(torch.int32)[:, :rows, :columns]


def _limits(device: KernelDevice) -> tuple[int, int]:
    """The compute capability, and the most shared memory that a block may have."""
    if INTERPRETED.value:
        return FP8_CAPABILITY, SQUARE_BYTES
    with device.current():
        driver = triton.runtime.driver.active
        properties = driver.utils.get_device_properties(driver.get_current_device())
        return driver.get_current_target().arch, properties["max_shared_mem"]
