"""Checks one step on one rank: its ops on the way in, and its result on the way out."""

import functools
import operator
import threading
import time
import warnings
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from corechecker import torch_private
from corechecker.checks import recompute
from corechecker.checks.op_checks import OpChecks
from corechecker.devices import Device
from corechecker.distributed import is_distributed, reductions_repeat
from corechecker.errors import CheckError
from corechecker.intercept.activation_checkpoint import Observer
from corechecker.intercept.calls import Call
from corechecker.intercept.inductor import in_region
from corechecker.intercept.layers import Locator, calling_modules, owners_by_address
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm, Ragged
from corechecker.records.ledger import Ballot, Ledger
from corechecker.records.limit import Grade
from corechecker.records.op_call import OpCall
from corechecker.records.ops import CUDA_GRAPH, FULL_NAMES, OPS, REDUCTIONS, OpKind
from corechecker.runtime.attribution import Attributor, GemmCall
from corechecker.runtime.router import ROUTER
from corechecker.voting import rule_on

if TYPE_CHECKING:
    from corechecker.devices.kernel_device import KernelDevice
    from corechecker.runtime.checks import Checks

_Entry = tuple[str, tuple[int, ...], Ragged, int]
_KIND = operator.itemgetter(0, 1, 2)  # of an entry in CheckedStep.gemms
_OWN_FRAMES = 3  # from Locator.mark to the dispatcher's kernel, for a plain mm
_UNREPEATABLE = [op for op, name in FULL_NAMES.items() if OPS[name] is OpKind.UNREPEATABLE]
_REPEATABLE = {op for op, name in FULL_NAMES.items() if OPS[name] is OpKind.REPEATABLE}


class CheckedStep:
    def __init__(self, attributor: Attributor, checks: "Checks") -> None:
        self.attributor, self.index, model = attributor, attributor.result.step, attributor.model
        self.gemms: list[_Entry] = []
        """The op, shape, raggedness and mark of each that was checked. Ballots give the index."""

        self.callers: list[nn.Module] = []
        """The modules on the stack at the first matrix op, wrappers of the model among them."""

        self.replayed = 0
        self._checks, self._devices, self._evidence = checks, checks.devices, checks.evidence
        self.gpu = checks.gpu(model)
        self.on_gpu = self.gpu is not None
        self._locator = Locator()
        self._lock = threading.RLock()  # a signal handler may end the step while it is held
        self._is_open = True
        self._busy: list[int] = []  # the threads that are inside one of its ops
        self._failure: str | None = None
        self._kernel_device: KernelDevice | None = None  # of the last GEMM
        self._compiled: dict[int, tuple[int, int, int, int]] = {}  # for owners_by_address
        self.successor: Callable[[], CheckedStep | None] = lambda: None
        """Waits for the step that is to take the ops which come after ``close``."""

        options, inference = checks.options, attributor.result.inference
        self.twin_schedule = checks.inference_twins if inference else checks.twin_schedule
        twin_schedule, self.twin_ops = self.twin_schedule, options.twin_ops
        self.observes_checkpoints = options.recompute and not inference
        self.custom_ops = checks.custom_ops(all_of_them=twin_schedule.is_profiling)
        self.note_custom = checks.custom_called.add
        self._recompute = recompute.RecomputeCheck(
            model, checks.recomputed, self.on_gpu, self._may_rerun
        )
        self.recorder = self._recompute.recorder
        self.op_checks = OpChecks(
            twin_schedule=twin_schedule,
            all_products=options.gemm == "vendor" or twin_schedule.cycle == 1,
            immovable=checks.immovable,
            recorder=self.recorder,
            locator=self._locator,
            is_ready=self._is_ready,
            gemms=self.gemms,
        )
        self.ops = set(FULL_NAMES if twin_schedule.is_profiling else twin_schedule.ops_due())
        """Those that it must see, besides the matrix ops."""
        if self.observes_checkpoints and (checks.recomputed.used or not checks.steps):
            self.ops.update(_UNREPEATABLE)
        if not self.observes_checkpoints or reductions_repeat(self.gpu):
            self.ops.difference_update(REDUCTIONS)
        # With several GPUs, backward threads would be calling the ops whose kernels are swapped.
        windows = twin_schedule.windows() if len(checks.devices) == 1 and not inference else {}
        self._windows = {op: window for op, window in windows.items() if op in _REPEATABLE}
        self._window_edges = {edge for window in self._windows.values() for edge in window[:2]}
        self.op_checks.waiting.update(self._windows)
        self.ops.difference_update(self._windows)
        self._move_windows(0)

    def check(self, op: str, gemm: Gemm, faults: Sequence[ArmedFault]) -> bool:
        """Computes and checks a GEMM, or returns False to leave it to torch."""
        self._busy.append(thread := threading.get_ident())
        try:
            if self._is_open:
                return self._failure is None and self._check(op, gemm, faults)
        except CheckError as error:
            return self._fail(error)
        finally:
            self._busy.remove(thread)
        return (later := self._later()) is not None and later.check(op, gemm, faults)

    def _check(self, op: str, gemm: Gemm, faults: Sequence[ArmedFault]) -> bool:
        device = self._devices.ready_for(gemm, faults)
        if not self.callers:
            self.callers = list(calling_modules())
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
        self._kernel_device = device.with_kernels
        return True

    def check_mm(self, a: torch.Tensor, b: torch.Tensor) -> torch.Tensor | None:
        """Computes and checks a plain ``mm`` like one that ``check`` has taken, or returns None."""
        device = self._kernel_device
        if device is None or (form := device.launcher.known_mm(a, b)) is None:
            return None
        # This runs hundreds of times in a step, with cold caches, so every call counts.
        self._busy.append(thread := threading.get_ident())
        try:
            if not self._is_open:
                return None
            entry: _Entry = "mm", form.shape, "none", self._locator.mark(form.shape, _OWN_FRAMES)
            with self._lock:
                call = len(self.gemms)
                self.gemms.append(entry)
            if self.recorder.running or call + 1 in self._window_edges:
                self._follow_gemm(call, a)
            out = device.checked_mm(form, a, b, call)
            if self._evidence.folder and self._evidence.wants(device):
                self._keep_evidence(device, Gemm(a=a, b=b, out=out, precision=form.precision), call)
            return out
        finally:
            self._busy.remove(thread)

    def _follow_gemm(self, call: int, a: torch.Tensor) -> None:
        """Tells those who count a step's GEMMs that one more begins."""
        if self.recorder.running:
            self.recorder.see_gemm(self.gemms[call][0], a, self.gemms[call][1])
        if call + 1 in self._window_edges:
            self._move_windows(call + 1)
            ROUTER.update_kernels()

    def _keep_evidence(self, device: Device, gemm: Gemm, call: int) -> None:
        op, _, _, mark = self.gemms[call]
        module, phase = self._locator.place(mark)
        if self.recorder.weights.may_have_changed(module):
            return
        place = {"op": op, "phase": phase, "layer": self.attributor.names.get(id(module))}
        self._evidence.capture(device, gemm, call, step=self.index, **place)

    @property
    def calls(self) -> list[GemmCall]:
        """``gemms`` with their places, which only a finding needs."""
        place = self._locator.place
        calls = [GemmCall(op, shape, *place(mark)) for op, shape, _, mark in self.gemms]
        if self._compiled:
            for call, module in owners_by_address(self.attributor.model, self._compiled).items():
                calls[call] = calls[call]._replace(module=module)
        return calls

    @property
    def unchecked_ops(self) -> str:
        """Each with its number of calls."""
        return ", ".join(f"{op} ({n})" for op, n in sorted(self.op_checks.unchecked.items()))

    def run(self, op_call: OpCall) -> Any:
        self._busy.append(thread := threading.get_ident())
        try:
            if self._is_open:
                if not self.callers and op_call.kind in (OpKind.GEMM, OpKind.PRODUCT):
                    self.callers = list(calling_modules())
                return self.op_checks.run(op_call)
        finally:
            self._busy.remove(thread)
        return op_call.run() if (later := self._later()) is None else later.run(op_call)

    def pass_attention(self, op_call: Call) -> Any:
        """For a step in which attention gets no twin, and so needs no layer's name."""
        op, result = op_call.of.op, op_call.run()
        if self.recorder.running:
            self.recorder.follow(op)
        self.leave(op, op_call.flops(result))
        return result

    def leave(self, op: str, flops: int | None, sites: int = 1) -> None:
        with self._lock:
            if self._is_open:
                self.op_checks.leave(op, flops, sites)
                return
        if (later := self._later()) is not None:
            later.leave(op, flops, sites)

    def _later(self) -> "CheckedStep | None":
        later = self.successor()
        return None if later is self else later

    def close(self) -> None:
        """Leaves later ops to torch, and waits for those that other threads have begun.

        After the step, the optimizer would change their operands under the check.
        """
        with self._lock:
            self._is_open = False
        # Inside an op, as a signal handler may be, this thread may hold a lock that they need.
        while self._busy and threading.get_ident() not in self._busy:
            time.sleep(1e-4)

    def observe(self) -> Observer:
        return self.recorder.observe()

    def conclude(self, interrupted: bool) -> None:
        self.recorder.close()
        attributor = self.attributor
        if self._failure is not None:
            attributor.result.problems.append(self._failure)
        ops = self.op_checks
        all_twinned = self.twin_schedule.cycle == 1 and ops.twinned - FULL_NAMES.keys()
        if not (self.gemms or ops.products or all_twinned):
            attributor.result.idle = self._nothing_checked()
        elif not self._checks.gemms_checked:
            attributor.result.unseen_attention = _unseen_attention(attributor.model, ops)
        for (op, shape, ragged), calls in Counter(map(_KIND, self.gemms)).items():
            self.op_checks.count_checksums(op, _flops(shape, ragged), calls)
        non_finite = self.op_checks.non_finite()
        for device in list(self._devices.values()):
            ledger = self._without_races(device, device.drain())
            self.replayed += ledger.replayed
            non_finite += [(self.gemms[call][3], self.gemms[call][0]) for call in ledger.non_finite]
            attributor.read_ledger(device, ledger, self.calls if ledger.ballots else ())
        while self._devices.convictions:
            attributor.add_convictions(*self._devices.convictions.popleft())
        for mark, op in sorted(non_finite):
            module, phase = self._locator.place(mark)
            if phase == "forward":  # a loss scaler means its backward pass to overflow at times
                attributor.add_non_finite(op, module)
                break
        for dispute in self.op_checks.disputes:
            attributor.add_dispute(self._devices.at(dispute.device), dispute)
        for difference in self._compare_recomputations(interrupted):
            attributor.add_difference(self._devices.at(difference.device), difference)
        for device in list(self._devices.values()):
            attributor.scan_if_unnamed(device, ROUTER.faults)

    def _without_races(self, device: Device, ledger: Ledger) -> Ledger:
        """Lists as unchecked the GEMMs whose votes a change of their weights would explain."""
        calls = self.calls if ledger.ballots else []
        changed = functools.cache(self.recorder.weights.may_have_changed)
        void = {b for b in ledger.ballots if changed(calls[b.call].module) and not _is_proof(b)}
        if not void:
            return ledger
        for call in {ballot.call for ballot in void}:
            op, shape, ragged, _ = self.gemms[call]
            self.op_checks.count_checksums(op, _flops(shape, ragged), -1)
            self.op_checks.leave(f"{op} (its weights may have changed)", _flops(shape, ragged))
        self._checks.faults.tally(device).restrict(device)  # the kernels have barred the losers
        return replace(ledger, ballots=tuple(b for b in ledger.ballots if b not in void))

    def _move_windows(self, gemms: int) -> None:
        for op, window in self._windows.items():
            if window.opens == gemms:
                self.op_checks.open_window(op, window.ordinal)
                self.ops = self.ops | {op}  # not in place: another thread may be reading it
            elif window.closes == gemms:
                self.ops = self.ops - {op}

    def _is_ready(self, device: torch.device) -> bool:
        if self._failure is not None:
            return False
        try:
            self._devices.at(device)
        except CheckError as error:
            return self._fail(error)
        return True

    def _fail(self, error: CheckError) -> bool:
        """Raising in one rank's pass would leave the others waiting in their collectives."""
        if not is_distributed():
            raise error
        self._failure, self._kernel_device = str(error), None
        return False

    def _may_rerun(self) -> bool:
        """Whether this rank can run a layer by itself. A sharded one needs its partners."""
        return not is_distributed() or any(
            isinstance(module, DistributedDataParallel) for module in self.callers
        )

    def _compare_recomputations(self, interrupted: bool) -> list[recompute.Difference]:
        strictly = functools.partial(self._checks.strictly, self.attributor.model)
        differences, stood_down = self._recompute.conclude(
            self.op_checks.coverage, None if interrupted else strictly
        )
        for reason, calls in (+self._recompute.reasons).items():
            self.op_checks.unchecked[f"recompute ({reason})"] += calls
        if stood_down:
            self._checks.in_doubt = True
            warnings.warn(
                f"In step {self.index}, a checkpoint recomputed other bits than its forward pass "
                "gave, and the difference repeats. A kernel or a module that does not give the "
                "same bits twice does that. The recompute check stands down there, and unless "
                "twins=0 the next checked step runs every op twice. Pass recompute=False to turn "
                "it off.",
                RuntimeWarning,
                stacklevel=2,
            )
        return differences

    def _nothing_checked(self) -> str:
        """With only the advice that applies."""
        ops, advice = self.op_checks, []
        if self.on_gpu and "convolution" in ops.unchecked and OpKind.OPAQUE in ops.kinds_left:
            advice.append('Set torch.backends.cudnn.deterministic and pass gemm="vendor".')
        elif (
            ops.kinds_left & {OpKind.GEMM, OpKind.PRODUCT} and self._checks.options.gemm != "vendor"
        ):
            advice.append('Pass gemm="vendor" to give each of those products a twin.')
        if custom := sorted(self.custom_ops.intersection(ops.unchecked).difference(self.twin_ops)):
            advice.append(f"If they repeat bit for bit, pass twins=1.0 and twin_ops={custom}.")
        if CUDA_GRAPH in ops.unchecked:
            advice.append("Run the checked steps without the CUDA graph that the program captured.")
        if not ops.unchecked:
            advice.append("Run the forward and backward pass inside `with checker.step():`.")
        seen = f"These ran but cannot be checked: {self.unchecked_ops}." * bool(ops.unchecked)
        return " ".join(filter(None, ["no GEMM was checked.", seen, *advice]))


def _unseen_attention(model: nn.Module, ops: OpChecks) -> str | None:
    """The fused attention that a transformers model is set up for, if the step saw none.

    SDPA is always seen, if not as attention then as its GEMMs.
    """
    if any("attn" in op or "attention" in op for op in (*ops.unchecked, *ops.twinned)):
        return None
    configs = (vars(module).get("config") for module in torch_private.all_modules(model))
    names = (getattr(config, "_attn_implementation", None) or "eager" for config in configs)
    return next((name for name in names if not name.endswith(("eager", "sdpa"))), None)


def _flops(shape: tuple[int, ...], ragged: Ragged) -> int:
    groups, m, n, k = shape
    return 2 * m * n * k * (groups if ragged == "none" else 1)


def _is_proof(ballot: Ballot) -> bool:
    """Its owner failed a checksum that the witnesses then met, so the operands were the same."""
    return any(
        ruling.outcome == "repaired" and ruling.failed_checksum for ruling in rule_on(ballot)
    ) and any(vote.grade < Grade.FAIL for vote in ballot.votes)
