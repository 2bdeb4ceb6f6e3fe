"""Measures on the real kernels what the design and the estimates of its cost take on trust."""

import argparse
import json
import math
import statistics
import sys
import time
import traceback
from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import torch

from corechecker.datatypes import limit
from corechecker.datatypes.gemm import DTYPES, Gemm
from corechecker.datatypes.tiling import Tiling
from corechecker.devices import Device
from corechecker.devices.kernel_device import KernelDevice
from corechecker.devices.simulated import quarters
from corechecker.devices.simulated.arithmetic import Checksum
from corechecker.launch.gemm import KernelStages
from corechecker.launch.runners import KernelRunner, Launch
from eval.files import replace_file
from scripts import shapes, timing

MODELS = ("llama3.2-1b", "gemma3-1b")
DEPTHS = (64, 2048, 8192, 131072)
VALUES: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "normal": lambda x: x,
    "heavy-tailed": lambda x: x**3,
    "positive": torch.abs,  # the worst case for the tensor cores, which truncate
}
"""From normal values."""

AUDITED_GEMMS = {"opening": 2, "later": 16}

Row = dict[str, Any]


class _Stopwatch:
    """Has a runner put a stamp before and after each launch that it binds from now on."""

    def __init__(self, runner: KernelRunner, on_gpu: bool) -> None:
        self._bind, self._on_gpu = runner.bind, on_gpu
        runner.bind = self.bind  # type: ignore[method-assign]
        self.label = ""
        self._spans: defaultdict[tuple[str, str], list[tuple[Any, Any]]] = defaultdict(list)

    def bind(self, kernel: Any, blocks: int, stream: int, arguments: tuple[Any, ...]) -> Launch:
        start = self._bind(kernel, blocks, stream, arguments)
        name = getattr(kernel, "name", None) or kernel.fn.__name__

        def stamped() -> int:
            before, error = self._stamp(), start()
            self._spans[self.label, name.removesuffix("_kernel")].append((before, self._stamp()))
            return error

        return stamped

    def microseconds(self, label: str) -> dict[str, float]:
        """Each kernel's median, once the device is idle."""
        return {
            name: statistics.median(
                1e3 * start.elapsed_time(end) if self._on_gpu else 1e6 * (end - start)
                for start, end in spans
            )
            for (its_label, name), spans in self._spans.items()
            if its_label == label
        }

    def _stamp(self) -> Any:
        if not self._on_gpu:
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record()
        return event


def kernel_times(device: KernelDevice) -> list[Row]:
    """Each kernel's time in the three passes of linear layers, on both paths, beside cuBLAS's."""
    tiny, torch_device = device.simulated, device.torch_device
    watch = _Stopwatch(device.launcher.runner, on_gpu=not tiny)
    linears = [each for m in MODELS for each in (*shapes.layer_linears(m), shapes.head(m))]
    widths = [(64, 64)] if tiny else dict.fromkeys((x.inputs, x.outputs) for x in linears)
    tokens, repeats = (64, 1) if tiny else (shapes.TOKENS, timing.REPEATS)
    timer = timing.rehearsed_microseconds if tiny else timing.gpu_microseconds
    blocker = torch.empty(2 ** (10 if tiny else 31), dtype=torch.uint8, device=torch_device)
    rows = []
    for inputs, outputs in widths:
        for name, case in shapes.three_passes(
            shapes.Linear("", "", inputs, outputs), tokens
        ).items():
            gemm, label = case.gemm(torch_device), f"{inputs} to {outputs}, {name}"
            row = {"gemm": label, "cublas_us": timer(partial(timing.vendor_product, gemm))}
            for path, tiling in ("default_us", None), ("general_us", timing.general(device, gemm)):
                watch.label = f"{label}, {path}"
                for _ in range(repeats):
                    blocker.zero_()  # keeps the GPU busy while the host queues the launches
                    _run(device, gemm, tiling)
                device.drain()
                row[path] = watch.microseconds(watch.label)
            rows.append(row)
    return rows


def _run(device: KernelDevice, gemm: Gemm, tiling: Tiling | None = None) -> KernelStages:
    with device.stages(gemm, tiling) as stages:
        stages.checksum(())
        stages.product((), check=True)
        stages.replay((), 0)
    return stages


def residuals(device: KernelDevice) -> list[Row]:
    """How near healthy products come to the limit.

    An fp32 output is the accumulator itself, and takes the general path. A 16-bit one is fused.
    """
    tiny, torch_device = device.simulated, device.torch_device
    (m, n), depths = ((128, 128), DEPTHS[:1]) if tiny else ((2048, 4096), DEPTHS)
    rows, paths = [], [(precision, False) for precision in DTYPES]
    paths += [(precision, True) for precision in DTYPES if device.fused_tilings(precision)]
    for precision, fused in paths:
        for k in depths:
            normal, dtype = torch.randn(m + n, k, device=torch_device), DTYPES[precision]
            for values, shape in VALUES.items():
                a, b = shape(normal).to(dtype).split([m, n])
                out = a.new_empty(m, n, dtype=dtype if fused else torch.float32)
                gemm = Gemm(a=a, b=b.T, out=out, precision=precision)
                stages = _run(device, gemm)
                assert stages.tiling.fused == fused
                if fused:
                    seen, squares, expected, scale = sums_of_quarters(stages)
                    shares = (seen - expected).abs() / quarters.bound(squares, expected, scale, k)
                else:
                    shares = shares_of_limit(out, _checksum_of(stages, gemm))
                share = float(shares.max())
                ledger = device.drain()
                rows.append(
                    {
                        "precision": precision,
                        "fused": fused,
                        "k": k,
                        "values": values,
                        "worst_share": share if math.isfinite(share) else None,
                        "suspects": ledger.replayed + ledger.unwitnessed,
                    }
                )
    return rows


def sums_of_quarters(stages: KernelStages) -> tuple[torch.Tensor, ...]:
    """What a fused product's kernels left, by tile and quarter, as ``quarters.grades`` takes it."""
    scratch, tiles = stages.scratch, stages.tiles
    observed = scratch.observed[: tiles * stages.tiling.block_m // 4].view(tiles, 2, -1, 2, 2)
    return *observed.sum(2).unbind(3), *scratch.expected[: 8 * tiles].view(tiles, 2, 2, 2).unbind(3)


def _checksum_of(stages: KernelStages, gemm: Gemm) -> Checksum:
    """What the checksum's kernels left for the product. The GEMM is of whole tiles."""
    (_, m, n, k), tiling, scratch = gemm.shape, stages.tiling, stages.scratch
    panels = n // tiling.block_n
    return Checksum(
        scratch.expected[: m * panels].view(-1, panels, tiling.block_m).mT.reshape(1, m, panels),
        scratch.a_squares[:m].view(1, m, 1),
        scratch.b_squares[:panels].view(1, 1, panels),
        k,
        tiling.block_n,
        gemm.precision,
    )


def shares_of_limit(acc: torch.Tensor, checksum: Checksum) -> torch.Tensor:
    """For each row of each tile, the residual over the limit of ``kernels.checksum.grade``."""
    columns = torch.arange(acc.shape[1]) % checksum.width
    weights = limit.checksum_weights()[columns].to(acc.device).view(-1, checksum.width)
    tiles, k = acc.double().unflatten(1, weights.shape), checksum.depth
    residual = ((tiles * weights).sum(2) - checksum.expected).abs()
    typical = tiles.norm(dim=2) + checksum.a_squares.sqrt() * checksum.b_squares.sqrt() / k**0.5
    unit = k * limit.ERROR_PER_TERM[checksum.precision] + limit.ENCODING_ERROR
    shares: torch.Tensor = residual / (unit * typical * limit.LIMIT_FACTOR + limit.LIMIT_FLOOR)
    return shares


def reach(device: Device) -> list[Row]:
    """The SMs that own audited tiles, and those that witness them, in each tiling."""
    rows = []
    for name, tiling in (device.fused_tilings("bf16") or device.tilings("bf16")).items():
        strips, k = (len(device.sms) // 4, 64) if device.simulated else (len(device.sms), 2048)
        case = shapes.Case(1, strips * tiling.block_m, 4 * tiling.block_n, k, b_transposed=True)
        gemm = case.gemm(device.torch_device)
        audits = list(_audit(device, gemm, tiling))
        ballots = device.drain().ballots
        for kind in AUDITED_GEMMS:
            own = [ballot for ballot in ballots if audits[ballot.call] == kind]
            owners = {ballot.owner for ballot in own} - {None}
            witnesses = {vote.sm for ballot in own for vote in ballot.votes} - {None}
            rows.append(
                {
                    "tiling": name,
                    "audits": kind,
                    "sms": len(device.sms),
                    "tiles": len(own),
                    "owners": len(owners),
                    "witnesses": len(witnesses),
                    "never_owners": [sm for sm in device.sms if sm not in owners],
                }
            )
    return rows


def _audit(device: Device, gemm: Gemm, tiling: Tiling) -> Iterator[str]:
    """Runs the first GEMMs of a step, and gives the kind of each one's audit."""
    kinds = [kind for kind, count in AUDITED_GEMMS.items() for _ in range(count)]
    for call, kind in enumerate(kinds[:3] if device.simulated else kinds):
        # Any chance keeps the opening audits on, and this one adds no others.
        device.audit_chance = sys.float_info.min if kind == "opening" else 1
        with device.stages(gemm, tiling) as stages:
            stages.checksum(())
            stages.product((), check=True, audit=device.choose_audit(stages.tiles))
            gemm.out.neg_()  # a change in memory puts every audited tile on a ballot
            stages.replay((), call)
        yield kind


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("--rehearse", action="store_true", help="in Triton's interpreter")
    options = parser.parse_args()
    torch.manual_seed(0)
    result: Row = {"status": "passed"}
    for measure in kernel_times, residuals, reach:
        try:
            device = timing.open_gpu(rehearse=options.rehearse)
            assert isinstance(device, KernelDevice)
            result[measure.__name__] = measure(device)
        except Exception:
            traceback.print_exc()
            result["status"] = "failed"
        replace_file(options.result, json.dumps(result))
    return 1 if result["status"] == "failed" else 0


if __name__ == "__main__":
    sys.exit(main())
