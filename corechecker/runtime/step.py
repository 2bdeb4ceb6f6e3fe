"""Takes the ops of one checked step on one rank, from any thread."""

import threading
import time
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from corechecker.checks.op_checks import OpChecks
from corechecker.checks.recompute import RecomputeCheck
from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm, Ragged
from corechecker.datatypes.op_call import OpCall
from corechecker.datatypes.ops import OpKind
from corechecker.devices import Device
from corechecker.diagnostics.evidence import Collector
from corechecker.distributed import is_distributed
from corechecker.errors import CheckError
from corechecker.intercept.cuda_graphs import is_making_graph
from corechecker.intercept.inductor import in_region
from corechecker.intercept.layers import calling_modules, owners_by_address
from corechecker.runtime.attribution import Attributor, GemmCall
from corechecker.runtime.device_registry import DeviceRegistry

if TYPE_CHECKING:
    from corechecker.devices.kernel_device import KernelDevice

_OWN_FRAMES = 2  # from Locator.mark to the dispatcher's kernel, for a plain mm


class CheckedStep:
    def __init__(
        self,
        attributor: Attributor,
        gpu: torch.device | None,
        devices: DeviceRegistry,
        evidence: Collector,
        op_checks: OpChecks,
        recompute: RecomputeCheck,
        update_kernels: Callable[[], None],
    ) -> None:
        """``update_kernels`` is called whenever ``op_checks.intercepted`` has changed."""
        self.attributor, self.gpu, self.on_gpu = attributor, gpu, gpu is not None
        self.op_checks, self.recompute, self.recorder = op_checks, recompute, recompute.recorder
        self.gemms: list[tuple[str, tuple[int, ...], Ragged, int]] = []
        """The op, shape, raggedness and mark of each that was checked. Ballots give the index."""

        self.callers: list[nn.Module] = []
        """The modules on the stack at the first matrix op, wrappers of the model among them."""

        self.failure: str | None = None
        self.successor: Callable[[], CheckedStep | None] = lambda: None
        """Waits for the step that is to take the ops which come after ``close``."""

        self._devices, self._evidence, self._update_kernels = devices, evidence, update_kernels
        self._locator, self._lock = op_checks.locator, op_checks.lock
        self._is_open = True
        self._busy: list[int] = []  # the threads that are inside one of its ops
        self._kernel_device: KernelDevice | None = None  # of the last GEMM
        self._compiled: dict[int, tuple[int, int, int, int]] = {}  # for owners_by_address

    def check(self, op: str, gemm: Gemm, faults: Sequence[ArmedFault]) -> bool:
        """Computes and checks a GEMM, or returns False to leave it to torch."""
        self._busy.append(thread := threading.get_ident())
        try:
            if self._is_open:
                return self.failure is None and self._check(op, gemm, faults)
        except CheckError as error:
            return self._fail(error)
        finally:
            self._busy.remove(thread)
        return (later := self._later()) is not None and later.check(op, gemm, faults)

    def _check(self, op: str, gemm: Gemm, faults: Sequence[ArmedFault]) -> bool:
        device = self._devices.ready_for(gemm, faults)
        if not self.callers:
            self._note_callers()
        if gemm.ragged == "rows" and self.recorder.running:
            gemm.out[0].zero_()  # or the rows of no group would differ between the two runs
        entry = op, gemm.shape, gemm.ragged, self._locator.mark(gemm.shape)
        with self._lock:
            call = len(self.gemms)
            self.gemms.append(entry)
        self._follow_gemm(call, gemm.a)
        if in_region():
            a, b, out = gemm.a, gemm.b, gemm.out
            self._compiled[call] = a.data_ptr(), b.data_ptr(), out.data_ptr(), out.numel()
        device.checked_gemm(gemm, call, faults)
        if self._evidence.wants(device):
            self._keep_evidence(device, gemm, call)
        self._kernel_device = cast("KernelDevice", device) if device.has_kernels else None
        return True

    def check_mm(self, a: torch.Tensor, b: torch.Tensor, on_gpu: bool) -> torch.Tensor | None:
        """Computes and checks a plain ``mm`` like one that ``check`` has taken, or returns None."""
        device = self._kernel_device
        if device is None or (bound := device.launcher.known_mm(a, b)) is None:
            return None
        # This runs hundreds of times in a step, with cold caches, so every call counts.
        self._busy.append(thread := threading.get_ident())
        try:
            if not self._is_open or is_making_graph(on_gpu):
                return None
            mark = self._locator.mark(bound.shape, _OWN_FRAMES)
            with self._lock:
                call = len(self.gemms)
                self.gemms.append(("mm", bound.shape, "none", mark))
            if self.recorder.running or call + 1 in self.op_checks.window_edges:
                self._follow_gemm(call, a)
            out = device.checked_mm(bound, a, b, call)
            if self._evidence.folder and self._evidence.wants(device):
                gemm = Gemm(a=a, b=b, out=out, precision=bound.precision)
                self._keep_evidence(device, gemm, call)
            return out
        finally:
            self._busy.remove(thread)

    def _follow_gemm(self, call: int, a: torch.Tensor) -> None:
        """Tells those who count a step's GEMMs that one more begins."""
        if self.recorder.running:
            self.recorder.see_gemm(self.gemms[call][0], a, self.gemms[call][1])
        if call + 1 in self.op_checks.window_edges:
            self.op_checks.move_windows(call + 1)
            self._update_kernels()

    def _keep_evidence(self, device: Device, gemm: Gemm, call: int) -> None:
        op, _, _, mark = self.gemms[call]
        module, phase = self._locator.locate(mark)
        if not self.recorder.weights.may_have_changed(module):
            step, layer = self.attributor.result.step, self.attributor.names.get(id(module))
            self._evidence.capture(device, gemm, call, step=step, op=op, phase=phase, layer=layer)

    @property
    def calls(self) -> list[GemmCall]:
        """``gemms`` with their layers, which only a finding needs."""
        locate = self._locator.locate
        calls = [GemmCall(op, shape, *locate(mark)) for op, shape, _, mark in self.gemms]
        if self._compiled:
            for call, module in owners_by_address(self.attributor.model, self._compiled).items():
                calls[call] = calls[call]._replace(module=module)
        return calls

    def run(self, op_call: OpCall) -> Any:
        self._busy.append(thread := threading.get_ident())
        try:
            if self._is_open:
                if not self.callers and op_call.kind in (OpKind.GEMM, OpKind.PRODUCT):
                    self._note_callers()
                return self.op_checks.run(op_call, len(self.gemms), self._is_ready)
        finally:
            self._busy.remove(thread)
        return op_call.run() if (later := self._later()) is None else later.run(op_call)

    def leave(self, op: str, flops: int | None, sites: int = 1) -> None:
        """Lists a call as unchecked."""
        with self._lock:
            if self._is_open:
                self.op_checks.leave(op, flops, sites)
                return
        if (later := self._later()) is not None:
            later.leave(op, flops, sites)

    def close(self) -> None:
        """Leaves later ops to torch, and waits for those that other threads have begun.

        After the step, the optimizer would change their operands under the check.
        """
        with self._lock:
            self._is_open = False
        # Inside an op, as a signal handler may be, this thread may hold a lock that they need.
        while self._busy and threading.get_ident() not in self._busy:
            time.sleep(1e-4)

    def _later(self) -> "CheckedStep | None":
        later = self.successor()
        return None if later is self else later

    def _note_callers(self) -> None:
        self.callers = list(calling_modules())
        if any(isinstance(module, DistributedDataParallel) for module in self.callers):
            self.recompute.may_rerun = True

    def _is_ready(self, device: torch.device) -> bool:
        try:
            return self.failure is None and self._devices[device] is not None
        except CheckError as error:
            return self._fail(error)

    def _fail(self, error: CheckError) -> bool:
        """Raising in one rank's pass would leave the others waiting in their collectives."""
        if not is_distributed():
            raise error
        self.failure, self._kernel_device = str(error), None
        return False
