"""The emulated device: the compiled sm_90 kernels on CPU tensors, launched as on a GPU.

Only the CUDA driver is replaced. ``install`` cannot be undone, so a test run is
either all on the emulator or not at all.
"""

import collections
import ctypes
import functools
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import torch
import triton
from triton.runtime.cache import get_cache_manager

import corechecker.devices
from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.tiling import cdiv
from corechecker.devices import fingerprints
from corechecker.devices.base import LEDGER_CAPACITY
from corechecker.devices.kernel_device import AS_IT_IS, KernelDevice
from corechecker.diagnostics import kernel_prober
from corechecker.launch import gemm as launch_gemm
from corechecker.launch.faults import fault_table
from corechecker.launch.fingerprint import Fingerprinter
from corechecker.launch.gemm import BoundGemm, DeviceLauncher
from corechecker.launch.plan import GemmPlan
from corechecker.launch.runners import CompiledRunner, Launch
from corechecker.launch.workspace import CarvedScratch, Workspace
from tools.emulator.library import integers, library, load
from tools.emulator.problems import EmulatorError, read_problems
from tools.emulator.ptx import Instruction, Kernel, UnknownInstructionError
from tools.machine_code import Binary
from tools.stub_cuda import StubDriver

SMS = 12

SM_IDS = 132
"""The kernels are compiled for an H100's ids, so these are the binaries of the compile report."""

UNITS = ("wgmma", "load", "store", "memory")
"""In the order of ``Unit`` in gpu/machine.h, which says what becomes of each."""

SHARED_BYTES, REGISTERS, THREADS = 228 << 10, 65536, 2048
"""What an H100's SM divides between its blocks."""


Edit = Callable[[Instruction], None]


def span(tensor: torch.Tensor) -> range:
    """The addresses that a tensor lies within. Unlike the tensor, they keep nothing alive."""
    sizes, start = zip(tensor.shape, tensor.stride(), strict=True), tensor.data_ptr()
    elements = 1 + sum((n - 1) * stride for n, stride in sizes) if tensor.numel() else 0
    return range(start, start + elements * tensor.itemsize)


def allow(argument: object) -> None:
    """Lets the next launch reach the memory that an argument points to."""
    if isinstance(argument, torch.Tensor):
        argument = span(argument)
    if isinstance(argument, range):
        library().emulator_allow(argument.start, argument.stop)
    elif isinstance(argument, tuple):
        for part in argument:
            allow(part)


class Driver(StubDriver):
    def __init__(self) -> None:
        super().__init__()
        launch = ctypes.cast(library().emulator_launch, ctypes.c_void_p)
        ctypes.c_void_p.in_dll(self.library, "execute").value = launch.value
        self.reset(0)

    def reset(self, seed: int) -> None:
        self.errors: list[Exception] = []
        """Those raised so far. The code under test may have caught them."""

        self.allowed_races: set[frozenset[str]] = set()
        self.edit: Edit | None = None
        """A function that may change each Instruction, with which a test plants a flaw."""

        self.schedule(seed)
        self.set_sms(SMS)
        self.set_defect(None, ())

    def schedule(self, seed: int) -> None:
        library().emulator_seed(seed)

    def set_defect(
        self, unit: str | None, sms: Sequence[int], after: int = 0, times: int = 2**62
    ) -> None:
        """Has one of UNITS go wrong on these SMs, that many ``times``, ``after`` so many uses."""
        index = UNITS.index(unit) if unit else -1
        library().emulator_set_defect(index, *integers(sms), after, times)

    def set_sms(self, count: int, free: Sequence[int] | None = None) -> None:
        """For devices that are opened later. Other work holds the SMs that are not ``free``."""
        self.sms = tuple(range(count))
        library().emulator_set_sms(count, *integers(free or self.sms))

    def place(self, *launches: Sequence[int | tuple[int, int]]) -> None:
        """Gives each of the next launches one block on each of these SMs, one after another.

        A pair is a block that is moved to the second SM at its first atomic.
        """
        for blocks in launches:
            pairs = (each if isinstance(each, tuple) else (each, each) for each in blocks)
            library().emulator_place(*integers([sm for pair in pairs for sm in pair]))

    def launcher_cls(self, source: object, metadata: object) -> Any:
        real, execute = super().launcher_cls(source, metadata), self.executor(metadata)
        return lambda x, y, z, stream, _, *arguments: execute(
            lambda program: real(x, y, z, stream, program, *arguments), arguments
        )

    def executor(self, metadata: Any) -> Callable[[Callable[[int], object], object], int]:
        """A function that calls ``start`` with a kernel's handle, and raises what went wrong."""

        def execute(start: Callable[[int], object], reachable: object) -> int:
            try:
                kernel, program = _load(metadata.hash, metadata.name, metadata.shared, self.edit)
                allow(reachable)
                start(program)
                self._judge(metadata.name, kernel)
            except (EmulatorError, UnknownInstructionError) as error:
                self.errors.append(error)
                raise
            return 0

        return execute

    def _judge(self, name: str, kernel: Kernel) -> None:
        problems = read_problems(library().emulator_take_problems(), kernel)
        self.allowed_races.update(
            p.functions for p in problems if p.is_allowed and "global" in p.what
        )
        # Unrolled loops repeat a problem many times.
        distinct = {(p.what, *(each.source for each in p.instructions)): p for p in problems}
        if lines := [f"{name}: {p}" for p in distinct.values() if not p.is_allowed]:
            raise EmulatorError("\n".join(lines))


@functools.cache
def _load(key: str, name: str, shared: int, edit: Edit | None) -> tuple[Kernel, int]:
    cache = get_cache_manager(key)
    ptx, cubin = (Path(cache.get_file(f"{name}.{kind}")) for kind in ("ptx", "cubin"))
    kernel = Kernel(ptx.read_text())
    if edit:
        for instruction in kernel.instructions:
            edit(instruction)
    registers, _ = Binary(name, shared, cubin.read_bytes()).registers_and_stack()
    blocks_per_sm = min(
        SHARED_BYTES // (shared + 1024),
        REGISTERS // (cdiv(registers, 8) * 8 * kernel.threads),
        THREADS // kernel.threads,
    )
    return kernel, load(kernel, blocks_per_sm)


class EmulatedRunner(CompiledRunner):
    reachable: tuple[object, ...] = ()
    """The memory that the addresses in the slots point to."""

    def __init__(self) -> None:
        super().__init__(0, triton.runtime.driver.active.library)

    def bind(self, kernel: Any, blocks: int, stream: int, arguments: tuple[Any, ...]) -> Launch:
        launch: Any = super().bind(kernel, blocks, stream, arguments)
        config, _, *rest = launch.args
        execute = triton.runtime.driver.active.executor(kernel.metadata)
        return lambda: execute(
            lambda program: launch.func(config, ctypes.c_void_p(program), *rest),
            (arguments, self.reachable, tuple(_carved)),
        )


_carved: collections.deque[CarvedScratch] = collections.deque(maxlen=1)
"""The scratch of the GEMM that is running."""


class EmulatedDevice(KernelDevice):
    name = "emulated sm_90"
    simulated = True
    torch_device = torch.device("cpu")

    def __init__(self, rank: int = 0, capacity: int = LEDGER_CAPACITY) -> None:
        self.id, self.sms = f"emulated-{rank}", triton.runtime.driver.active.sms
        super().__init__(EmulatedRunner(), SM_IDS, 90, capacity)

    def current(self) -> AbstractContextManager[object]:
        return AS_IT_IS

    def synchronize(self) -> None:
        """A launch has finished when it returns."""


@functools.cache
def install() -> Driver:
    """From now on, CPU tensors go to the emulator and not to the simulated device."""
    driver = Driver()
    triton.runtime.driver.set_active(driver)
    kernel_prober.ROUNDS, kernel_prober.BLOCKS_PER_SM = 2, 1  # or each probe takes a minute
    runner = EmulatedRunner()
    fingerprinter = Fingerprinter(runner, torch.device("cpu"), 1)
    real_launch, real_scratch_for = DeviceLauncher.launch, Workspace.scratch_for
    real_strikes_left = ArmedFault.strikes_left

    def fingerprint(tensor: torch.Tensor) -> int:
        total = torch.zeros((), dtype=torch.int64)
        fingerprinter._zeros[0] = [total]
        # The sweep over each row's last word starts within the tensor.
        whole = tensor.squeeze().shape[-1:].numel() * tensor.itemsize // 8 * 8 // tensor.itemsize
        runner.reachable = tensor, total, torch.atleast_1d(tensor.squeeze())[..., whole:]
        fingerprinter(tensor)
        runner.reachable = ()
        return int(total)

    def launch(launcher: Any, bound: BoundGemm, a: Any, b: Any, out: Any, *rest: Any) -> Any:
        out = torch.empty_strided(*bound.result[:2], dtype=a.dtype) if out is None else out
        others = (rest[2].addend, rest[2].offsets) if rest[2:] else ()
        tensors = a, b, out, bound.workspace.descriptors, *others
        launcher.runner.reachable = tuple(span(x) for x in tensors if x is not None)
        return real_launch(launcher, bound, a, b, out, *rest)

    def scratch_for(workspace: Workspace, plan: GemmPlan) -> CarvedScratch:
        _carved.append(real_scratch_for(workspace, plan))
        return _carved[0]

    def reachable_table(*faults: Any) -> torch.Tensor:
        """The kernels get its address as a number."""
        table = fault_table(*faults)
        for address in span(table)[:: table.itemsize]:
            library().emulator_allow_loose_word(address)
        return table

    def strikes_left(fault: ArmedFault, device: torch.device) -> torch.Tensor:
        """The kernels find this counter through the table of faults."""
        counter = real_strikes_left(fault, device)
        library().emulator_allow_loose_word(counter.data_ptr())
        return counter

    for owner, name, stand_in in (
        (corechecker.devices, "SimulatedDevice", EmulatedDevice),
        (fingerprints, "_crc", fingerprint),
        (ArmedFault, "strikes_left", strikes_left),
        (DeviceLauncher, "launch", launch),
        (Workspace, "scratch_for", scratch_for),
        (launch_gemm, "fault_table", reachable_table),
        (kernel_prober, "fault_table", reachable_table),
    ):
        setattr(owner, name, stand_in)
    return driver
