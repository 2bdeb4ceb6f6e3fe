"""Opens a checker's checked steps, concludes them, and adds them up."""

import contextlib
import copy
import functools
import math
import operator
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import cast

import torch
from torch import nn

from corechecker import torch_private
from corechecker.checks import recompute
from corechecker.checks.coverage import Coverage
from corechecker.checks.op_checks import OpChecks
from corechecker.checks.replica_check import Mismatch
from corechecker.checks.snapshots import Recorder
from corechecker.checks.twin_schedule import TwinSchedule
from corechecker.datatypes.gemm import Ragged
from corechecker.datatypes.ledger import Ballot, Ledger
from corechecker.datatypes.limit import Grade
from corechecker.datatypes.ops import CUDA_GRAPH, FULL_NAMES, OPS, REDUCTIONS, OpKind
from corechecker.devices import Device, open_device
from corechecker.diagnostics.evidence import Collector
from corechecker.distributed import reductions_repeat, this_rank
from corechecker.intercept import custom_ops, inductor
from corechecker.intercept.overrides import bypassed
from corechecker.options import Options
from corechecker.record.findings import MIN_COVERAGE, checked_share, proven_share
from corechecker.runtime.attribution import Attributor, FaultHistory
from corechecker.runtime.device_registry import DeviceRegistry
from corechecker.runtime.router import ROUTER
from corechecker.runtime.step import CheckedStep
from corechecker.voting import rule_on

CENSUS_EVERY = 100
"""In checked steps, for a run that has no profiling steps."""

_KIND = operator.itemgetter(0, 1, 2)  # of an entry in CheckedStep.gemms
_UNREPEATABLE = {op for op, name in FULL_NAMES.items() if OPS[name] is OpKind.UNREPEATABLE}


class Checks:
    def __init__(self, options: Options, model: nn.Module) -> None:
        if options.twin_ops and (unknown := sorted(set(options.twin_ops) - custom_ops.defined())):
            raise ValueError(
                f"twin_ops names {unknown[0]!r}, which is no custom op. Import its library first, "
                "and spell it as report.unchecked does. Triton kernels need not be named."
            )
        self.options = options
        self.devices = DeviceRegistry()
        self.faults = FaultHistory()
        self.evidence = Collector(options.run_dir if options.evidence else None)
        self.twin_schedule = TwinSchedule(options.twins)
        self.inference_twins = TwinSchedule(options.twins)
        self._custom_called = set(options.twin_ops)
        self._defined: frozenset[str] = frozenset()
        self.recomputed = recompute.Memory()
        self.immovable: set[str] = set()
        self.in_doubt = False
        """The next step twins everything, to tell a program's own differences from a fault's."""

        self.steps = self.gemms_checked = self.tiles_replayed = 0
        self.unchecked: Counter[str] = Counter()
        self.simulated = self.gpu(model) is None
        self.coverage = Coverage()
        self._regions = inductor.RegionWatch()
        ROUTER.retry_hooks()

    def gpu(self, model: nn.Module) -> torch.device | None:
        """The GPU that the model computes on, even if its parameters are offloaded to the CPU."""
        if self.devices and not torch.cuda.is_initialized():
            return self.opened_gpu()  # the search would visit every module, and in vain
        offloaded = []
        for module in torch_private.all_modules(model):
            for parameter in torch_private.own_tensors(module)[0]:
                if parameter is not None and parameter.is_cuda:
                    return cast(torch.device, parameter.device)
                if getattr(getattr(parameter, "device_mesh", None), "device_type", None) == "cuda":
                    return torch.device("cuda", torch.cuda.current_device())  # as FSDP2 chooses it
            if isinstance(device := vars(module).get("compute_device"), torch.device):  # FSDP1's
                offloaded.append(device)
        return next((x for x in offloaded if x.type == "cuda"), None) or self.opened_gpu()

    def opened_gpu(self) -> torch.device | None:
        """Other ways to offload than FSDP's show once a GEMM has run."""
        return next((x for x in self.devices if x.type == "cuda"), None)

    def begin(self, attributor: Attributor, *, vendor: bool = False) -> CheckedStep:
        """``vendor`` keeps the vendor's GEMMs in this one step."""
        ROUTER.options = options = replace(self.options, gemm="vendor") if vendor else self.options
        self._regions.begin()
        if attributor.result.inference:
            self.inference_twins.advance()
        else:
            self.twin_schedule.advance(everything=self.in_doubt)
            self.in_doubt = False
        return self._open(attributor, options)

    def _open(self, attributor: Attributor, options: Options) -> CheckedStep:
        model, inference = attributor.model, attributor.result.inference
        gpu, is_on = self.gpu(model), self.options.recompute and not inference
        schedule = self.inference_twins if inference else self.twin_schedule
        check = recompute.RecomputeCheck(model, self.recomputed, gpu is not None, is_on)
        ops = OpChecks(schedule, options, check.recorder, self.immovable)
        if is_on and (self.recomputed.used or not self.steps):
            ops.intercepted |= _UNREPEATABLE
        if not is_on or reductions_repeat(gpu):
            ops.intercepted.difference_update(REDUCTIONS)
        # Most custom ops are never called, so all are only tried now and then.
        before, self._defined = self._defined, custom_ops.defined()
        is_census = schedule.is_profiling or (self.steps + 1) % CENSUS_EVERY == 0
        if is_census or self._defined != before:
            ops.intercepted |= self._defined
        ops.intercepted |= self._defined & self._custom_called
        # With several GPUs, backward threads would be calling the ops whose kernels are swapped.
        if len(self.devices) == 1 and not inference:
            ops.use_windows()
        update = ROUTER.update_kernels
        return CheckedStep(attributor, gpu, self.devices, self.evidence, ops, check, update)

    def conclude(self, step: CheckedStep, *, interrupted: bool) -> None:
        """Waits for the devices, and fills in the step's result."""
        result, ops, schedule = step.attributor.result, step.op_checks, step.op_checks.schedule
        failed = self._regions.failures() | ROUTER.failed_hooks(checkpoints=step.recompute.is_on)
        for check, why in failed.items():
            result.failed_hooks[check.name] = why
            ops.leave(f"{check.name} (no hook)", None if check.counts_flops else 0)
        step.recorder.close()
        if step.failure is not None:
            result.problems.append(step.failure)
        all_twinned = schedule.cycle == 1 and ops.twinned - FULL_NAMES.keys()
        if not (step.gemms or ops.products or all_twinned):
            result.idle = self._nothing_checked(step)
        elif not self.gemms_checked:
            result.unseen_attention = _unseen_attention(step.attributor.model, ops)
        try:
            with bypassed():
                self._read_ledgers(step)
                self._compare_recomputations(step, interrupted)
                for device in list(self.devices.values()):
                    step.attributor.scan_if_unnamed(device, ROUTER.faults)
        except RuntimeError as error:
            # A GPU in an error state must not leave the other ranks waiting.
            result.problems.append(f"the ledger could not be read: {error!r}")
        self.steps += not result.inference
        result.gemms_checked = len(step.gemms) + ops.products
        result.unchecked = Counter(ops.unchecked)
        self.gemms_checked += result.gemms_checked
        self.tiles_replayed += result.tiles_replayed
        self.unchecked.update(ops.unchecked)
        self._custom_called |= self._defined.intersection(ops.unchecked)
        if schedule.is_profiling:
            # A simulated step has no speed to protect.
            schedule.learn(ops.costs, ops.seconds if step.on_gpu else math.inf)
        schedule.note_gemms(len(step.gemms), ops.gemms_before)
        own = Coverage()
        for coverage in own, self.coverage:
            coverage.add(ops.sites, saw_all=schedule.is_profiling)
        result.coverage, result.unknown_flops = own.shares(), sorted(own.unknown_flops)
        self._judge_coverage(step)
        if self.devices:
            self.simulated = any(device.simulated for device in self.devices.values())

    def _read_ledgers(self, step: CheckedStep) -> None:
        """With what the self-test and the twins have found."""
        attributor, ops = step.attributor, step.op_checks
        for (op, shape, ragged), calls in Counter(map(_KIND, step.gemms)).items():
            ops.count_checksums(op, _flops(shape, ragged), calls)
        non_finite = ops.non_finite()
        for device in list(self.devices.values()):
            ledger = self._without_races(step, device, device.drain())
            attributor.result.tiles_replayed += ledger.replayed
            non_finite += [(step.gemms[call][3], step.gemms[call][0]) for call in ledger.non_finite]
            attributor.read_ledger(device, ledger, step.calls if ledger.ballots else ())
        while self.devices.convictions:
            attributor.add_convictions(*self.devices.convictions.popleft())
        for mark, op in sorted(non_finite):
            module, phase = ops.locator.locate(mark)
            if phase == "forward":  # a loss scaler means its backward pass to overflow at times
                attributor.add_non_finite(op, module)
                break
        for dispute in ops.disputes:
            attributor.add_dispute(self.devices[dispute.device], dispute)

    def _without_races(self, step: CheckedStep, device: Device, ledger: Ledger) -> Ledger:
        """Lists as unchecked the GEMMs whose votes a change of their weights would explain."""
        if not ledger.ballots:
            return ledger
        calls, changed = step.calls, functools.cache(step.recorder.weights.may_have_changed)
        void = {b for b in ledger.ballots if changed(calls[b.call].module) and not _is_proof(b)}
        for call in {ballot.call for ballot in void}:
            op, shape, ragged, _ = step.gemms[call]
            step.op_checks.count_checksums(op, _flops(shape, ragged), -1)
            step.op_checks.leave(f"{op} (its weights may have changed)", _flops(shape, ragged))
        if void:
            self.faults.tally(device).restrict(device)  # the kernels have barred the losers
        return replace(ledger, ballots=tuple(b for b in ledger.ballots if b not in void))

    def _compare_recomputations(self, step: CheckedStep, interrupted: bool) -> None:
        attributor, ops = step.attributor, step.op_checks
        strictly = None if interrupted else functools.partial(self._strictly, attributor.model)
        differences, stood_down = step.recompute.conclude(ops.sites, strictly)
        for reason, calls in step.recompute.reasons.items():
            ops.unchecked[f"recompute ({reason})"] += calls
        if stood_down:
            self.in_doubt = True
            warnings.warn(
                f"In step {attributor.result.step}, a checkpoint recomputed other bits than its "
                "forward pass gave, and the difference repeats. A kernel or a module that does not "
                "give the same bits twice does that. The recompute check stands down there, and "
                "unless twins=0 the next checked step runs every op twice. Pass recompute=False to "
                "turn it off.",
                RuntimeWarning,
                stacklevel=2,
            )
        for difference in differences:
            attributor.add_difference(self.devices[difference.device], difference)

    def _nothing_checked(self, step: CheckedStep) -> str:
        """With only the advice that applies."""
        ops, advice = step.op_checks, []
        if step.on_gpu and "convolution" in ops.unchecked and OpKind.OPAQUE in ops.kinds_left:
            advice.append('Set torch.backends.cudnn.deterministic and pass gemm="vendor".')
        elif ops.kinds_left & {OpKind.GEMM, OpKind.PRODUCT} and self.options.gemm != "vendor":
            advice.append('Pass gemm="vendor" to give each of those products a twin.')
        if custom := sorted((self._defined & ops.unchecked.keys()) - {*self.options.twin_ops}):
            advice.append(f"If they repeat bit for bit, pass twins=1.0 and twin_ops={custom}.")
        if CUDA_GRAPH in ops.unchecked:
            advice.append("Run the checked steps without the CUDA graph that the program captured.")
        if ops.unchecked:
            advice.insert(0, f"These ran but cannot be checked: {ops.list_unchecked()}.")
        else:
            advice.append("Run the forward and backward pass inside `with checker.step():`.")
        return " ".join(["no GEMM was checked.", *advice])

    def _judge_coverage(self, step: CheckedStep) -> None:
        result, ops = step.attributor.result, step.op_checks
        share, least = checked_share(result.coverage), self.options.min_coverage
        if least is None:
            result.partly_checked = share < MIN_COVERAGE
        elif proven_share(result.coverage, ops.unchecked, result.unknown_flops) < least:
            result.partly_checked = True
            unknown = ", ".join(op for op in result.unknown_flops if op in ops.unchecked)
            result.problems.append(
                f"{'an unknown share' if unknown else f'{share:.3g}'} of its matrix FLOPs had a "
                f"check, and min_coverage is {least}. These had none: {ops.list_unchecked()}. "
                + (f"The FLOPs of {unknown} are unknown. Drop" if unknown else "Lower")
                + " min_coverage, or pass twins=1.0 to run twice all that can be."
            )

    @contextlib.contextmanager
    def _strictly(self, model: nn.Module) -> Iterator[Recorder]:
        """A step aside, of which nothing is kept. Every tile is replayed and every op has a twin,
        so that a fault that is still there is voted down.
        """
        aside = copy.copy(self)
        aside.twin_schedule, aside.recomputed = TwinSchedule(1.0), recompute.Memory()
        aside.evidence = Collector(None)
        step = aside._open(Attributor(0, model, self.faults), ROUTER.options or self.options)
        try:
            for device in self.devices.values():
                device.restrict(watched=device.sms, quarantined=self.faults.tally(device).convicted)
            with ROUTER.checking(step), bypassed(False):
                yield step.recorder
        finally:
            step.recorder.close()
            for device in self.devices.values():
                device.drain()
                self.faults.tally(device).restrict(device)

    def add_mismatches(self, attributor: Attributor, mismatches: Sequence[Mismatch]) -> None:
        """Adds what the replica check found, and scans for its SM if the step found nothing."""
        devices, scan = list(self.devices.values()), not attributor.result.incidents
        for mismatch in mismatches:
            # What a GPU run keeps on the CPU is put down to its GPU.
            device = self.devices.get(mismatch.device) or next(iter(devices), None)
            attributor.add_mismatch(device or open_device(mismatch.device, this_rank()), mismatch)
        # Other ranks are waiting, and the findings stand whatever becomes of the scan.
        with contextlib.suppress(Exception), bypassed():
            for device in devices if scan else ():
                attributor.scan_if_unnamed(device, ROUTER.faults)

    def synchronize(self) -> None:
        for device in list(self.devices.values()):
            device.synchronize()

    def close(self) -> None:
        """Lets go of the devices' memory."""
        ROUTER.options = None
        self.devices = DeviceRegistry()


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
