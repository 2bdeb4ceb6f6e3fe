"""What a checker's checked steps share, and what they add up to."""

import contextlib
import copy
import math
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import cast

import torch
from torch import nn

from corechecker import torch_private
from corechecker.checks import recompute
from corechecker.checks.coverage import Coverage
from corechecker.checks.replica_check import Mismatch
from corechecker.checks.snapshots import Recorder
from corechecker.checks.twin_schedule import TwinSchedule
from corechecker.devices import open_device
from corechecker.diagnostics.evidence import Collector
from corechecker.distributed import this_rank
from corechecker.intercept import custom_ops, inductor
from corechecker.intercept.overrides import bypassed
from corechecker.options import Options
from corechecker.records.findings import checked_share, proven_share
from corechecker.runtime.attribution import Attributor, FaultHistory
from corechecker.runtime.device_registry import DeviceRegistry
from corechecker.runtime.router import ROUTER
from corechecker.runtime.step import CheckedStep

CENSUS_EVERY = 100
"""In checked steps, for a run that has no profiling steps."""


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
        self.custom_called: set[str] = set()
        self._defined: frozenset[str] = frozenset()
        self.recomputed = recompute.Memory()
        self.immovable: set[str] = set()
        self.in_doubt = False
        """The next step twins everything, to tell a program's own differences from a fault's."""

        self.steps = self.gemms_checked = self.tiles_replayed = 0
        self.unchecked: Counter[str] = Counter()
        self.unknown_flops: set[str] = set()
        self.simulated = self.gpu(model) is None
        self._coverage = Coverage()
        self._regions = inductor.Watch()
        ROUTER.retry_hooks()

    def gpu(self, model: nn.Module) -> torch.device | None:
        """The GPU that the model computes on, even if its parameters are offloaded to the CPU."""
        if self.devices and not torch.cuda.is_initialized():
            return self.opened_gpu()  # the search would visit every module, and in vain
        places = []
        for module in torch_private.all_modules(model):
            for parameter in torch_private.own_tensors(module)[0]:
                if parameter is not None and parameter.is_cuda:
                    return cast(torch.device, parameter.device)
                if getattr(getattr(parameter, "device_mesh", None), "device_type", None) == "cuda":
                    return torch.device("cuda", torch.cuda.current_device())  # as FSDP2 chooses it
            if isinstance(place := vars(module).get("compute_device"), torch.device):  # FSDP1's
                places.append(place)
        return next((x for x in places if x.type == "cuda"), None) or self.opened_gpu()

    def opened_gpu(self) -> torch.device | None:
        """Other ways to offload than FSDP's show once a GEMM has run."""
        return next((x for x in self.devices if x.type == "cuda"), None)

    def begin(self, attributor: Attributor) -> CheckedStep:
        ROUTER.keeps_vendor = self.options.gemm == "vendor"
        self._regions.begin()
        if attributor.result.inference:
            self.inference_twins.advance()
        else:
            self.twin_schedule.advance(everything=self.in_doubt)
            self.in_doubt = False
        return CheckedStep(attributor, self)

    def custom_ops(self, *, all_of_them: bool) -> frozenset[str]:
        """Those to intercept. Most are never called, so all are only tried now and then."""
        before, self._defined = self._defined, custom_ops.defined()
        if all_of_them or self._defined != before or (self.steps + 1) % CENSUS_EVERY == 0:
            return self._defined
        return self._defined & {*self.custom_called, *self.options.twin_ops}

    def conclude(self, step: CheckedStep, *, interrupted: bool) -> None:
        """Waits for the devices, and fills in the step's result."""
        result, schedule = step.attributor.result, step.twin_schedule
        self._list_failed_hooks(step)
        try:
            with bypassed():
                step.conclude(interrupted)
        except RuntimeError as error:
            # A GPU in an error state must not leave the other ranks waiting.
            result.problems.append(f"the ledger could not be read: {error}")
        self.steps += not result.inference
        self.gemms_checked += len(step.gemms) + step.op_checks.products
        self.tiles_replayed += step.replayed
        self.unchecked += step.op_checks.unchecked
        result.unknown_flops = sorted(step.op_checks.unknown_flops)
        self.unknown_flops.update(result.unknown_flops)
        if schedule.is_profiling:
            # A simulated step has no speed to protect.
            schedule.learn(
                step.op_checks.costs, step.op_checks.seconds if step.on_gpu else math.inf
            )
        schedule.note_gemms(len(step.gemms), step.op_checks.gemms_before)
        own = Coverage()
        for coverage in (own, self._coverage):
            coverage.merge(step.op_checks.coverage, sites=schedule.is_profiling)
        result.coverage = own.shares()
        self._judge_coverage(step)
        if self.devices:
            self.simulated = any(device.simulated for device in self.devices.values())

    def _list_failed_hooks(self, step: CheckedStep) -> None:
        failed = self._regions.failures()
        failed |= ROUTER.failed_hooks(checkpoints=step.observes_checkpoints)
        for check, why in failed.items():
            step.attributor.result.failed_hooks[check.name] = why
            step.op_checks.leave(f"{check.name} (no hook)", None if check.counts_flops else 0)

    def _judge_coverage(self, step: CheckedStep) -> None:
        result, unchecked = step.attributor.result, step.op_checks.unchecked
        share, least = checked_share(result.coverage), self.options.min_coverage
        if least is None:
            result.partly_checked = share < self.options.least_share
        elif proven_share(result.coverage, unchecked, result.unknown_flops) < least:
            result.partly_checked = True
            unknown = ", ".join(op for op in result.unknown_flops if op in unchecked)
            result.problems.append(
                f"{'an unknown share' if unknown else f'{share:.3g}'} of its matrix FLOPs had a "
                f"check, and min_coverage is {least}. These had none: {step.unchecked_ops}. "
                + (f"The FLOPs of {unknown} are unknown. Drop" if unknown else "Lower")
                + " min_coverage, or pass twins=1.0 to run twice all that can be."
            )

    @contextlib.contextmanager
    def strictly(self, model: nn.Module) -> Iterator[Recorder]:
        """A step aside, of which nothing is kept. Every tile is replayed and every op has a twin,
        so that a fault that is still there is voted down.
        """
        aside = copy.copy(self)
        aside.twin_schedule, aside.recomputed = TwinSchedule(1.0), recompute.Memory()
        aside.evidence = Collector(None)
        step = CheckedStep(Attributor(0, model, self.faults), aside)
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

    def coverage(self) -> dict[str, dict[str, float]]:
        return self._coverage.shares()

    def synchronize(self) -> None:
        self.devices.synchronize()

    def close(self) -> None:
        """Lets go of the devices' memory."""
        ROUTER.keeps_vendor = False
        self.devices = DeviceRegistry()
