"""Decides which steps are checked, and turns what the checks saw in each into its verdict."""

import functools

import torch
from torch import nn

from corechecker import policy
from corechecker.checks.replica_check import ReplicaCheck
from corechecker.distributed import Peers, is_distributed
from corechecker.options import Options
from corechecker.record.findings import Report
from corechecker.runtime.attribution import Attributor
from corechecker.runtime.checks import Checks
from corechecker.runtime.consensus import Agreement, Consensus, Signals, describe
from corechecker.runtime.history import History
from corechecker.runtime.observations import News, Observations, merge, publish
from corechecker.runtime.passes import Passes
from corechecker.runtime.schedule import WATCHED_STEPS, BudgetSchedule, Schedule
from corechecker.runtime.step import CheckedStep
from corechecker.runtime.step_rerun import StepReruns, Suspicion
from corechecker.runtime.verdict import Verdict


class Judge:
    def __init__(self, options: Options, model: nn.Module, first_step: int) -> None:
        self._options = options
        self.checks = Checks(options, model)
        self.history = History(first_step=first_step)
        self.replicas = ReplicaCheck(options.replicas_every, first_step)
        self.schedule = (
            Schedule(options.every)
            if options.budget is None
            else BudgetSchedule(options.budget, first_step, self.checks.synchronize)
        )
        self._consensus = Consensus(options, self.replicas)
        self._known = News()  # of all steps so far
        # Until they have met, ranks cannot know that their schedules are the same.
        self._must_meet = True
        self._was_non_finite = False
        self.reruns, self._watched_until = StepReruns(), 0
        self._checked: Agreement | None = None  # on the open step's latest run
        self._gpu: torch.device | None = None

    def is_due(self, index: int) -> bool:
        return self._must_meet or self.schedule.is_due(index)

    def check_next(self) -> None:
        """Has the next step to begin checked, whatever the schedule. All ranks must ask alike."""
        self.schedule.add(self.history.next_step)

    def conclude(
        self,
        attributor: Attributor,
        step: CheckedStep | None,
        error: BaseException | None,
        *,
        is_closed: bool,
    ) -> None:
        """Ends a checked run of the open step: its first, or its rerun.

        Whatever goes wrong here is told to the other ranks, which must not be left waiting.
        """
        own, model, checks = attributor.result, attributor.model, self.checks
        alerted, interval, held = bool(self._known.total), 1, []
        first, is_rerun = self._checked, self.reruns.suspicion.rerun
        self._gpu = checks.gpu(model) if step is None else step.gpu or checks.opened_gpu()
        peers = self._peers()
        try:
            # An abandoned step has no verdict to tell the other ranks of.
            if not isinstance(error, GeneratorExit) and not peers.wait_for_gpus(
                checks.synchronize, failure=describe(error)
            ):
                step = None
            if step is not None:
                checks.conclude(step, interrupted=error is not None)
            if step is not None and error is None and not (is_closed or is_rerun):
                interval = self.schedule.end(own.step)
                held = self.replicas.prepare(own.step, model, step.callers, peers, urgent=alerted)
        except Exception as failure:
            own.problems.append(f"the step could not be concluded: {failure!r}")
        if is_closed:
            own.problems.append("the checker was closed inside the step. Close it afterwards.")
        if first is not None:
            own.follow(first.own, is_whole=error is None)

        attribute = functools.partial(checks.add_mismatches, attributor)
        agreed = self._consensus.reach(own, peers, error, held, attribute, interval, alerted)
        if first is not None:
            agreed = agreed._replace(replicas=first.replicas)
        self._checked, self._must_meet = agreed, not agreed.signals.interval
        if not (self._must_meet or is_rerun):
            self.schedule.agree(own.step, agreed.signals.interval)
        if is_rerun and not agreed.news.problems:
            was = first is not None and first.unresolved
            self.reruns.decide(own.step, peers, was_unresolved=was, unresolved=agreed.unresolved)

    @property
    def was_checked(self) -> bool:
        """Whether a checked run of the open step has ended."""
        return self._checked is not None

    def may_rerun(self) -> bool:
        """No rerun mends replicas, and ranks that could not check may no longer be in step."""
        agreed = self._checked
        return not (agreed and (agreed.news.problems or agreed.replicas.mismatch))

    def wants_rerun(self, passes: Passes) -> bool:
        """All ranks ask together, after a step's first run, and get the same answer."""
        unresolved = self._checked is not None and self._checked.unresolved
        index = self.history.next_step - 1
        return self.reruns.is_wanted(index, passes, self._peers(), unresolved=unresolved)

    def end_step(
        self, index: int, error: BaseException | None
    ) -> tuple[Verdict, Observations | None]:
        """Gives the step's one verdict, and what this rank saw if it was checked."""
        agreed, self._checked, suspicion = self._checked, None, self.reruns.end_step()
        non_finite = suspicion.non_finite
        if agreed is None:
            if error is None:
                self.schedule.end(index)
            verdict = Verdict(step=index, report=self.report(), suspicion=suspicion)
        else:
            if non_finite and not agreed.signals.non_finite:
                agreed.own.first_non_finite = "the loss or the gradients"
                agreed = agreed._replace(signals=agreed.signals._replace(non_finite=1))
            if (failure := describe(error)) and not agreed.news.problems:  # after its checks
                agreed.news.problems.append(failure)
            verdict = self._verdict(agreed, suspicion, checked=not agreed.news.problems)
            non_finite = verdict.non_finite
            if self._known.total or agreed.signals.alerted:
                self.schedule = Schedule(1)
        # An op with no check may have made it.
        is_new = (non_finite and not self._was_non_finite) or suspicion.recovered
        self.checks.in_doubt |= is_new
        if suspicion.recovered:
            self._watched_until = index + WATCHED_STEPS
        if is_new or index < self._watched_until:
            self.check_next()
        self._was_non_finite = non_finite or (agreed is None and self._was_non_finite)
        return verdict, agreed.own if agreed else None

    def inference(self, span: CheckedStep, error: BaseException | None, together: bool) -> Verdict:
        """``together`` gives all ranks one verdict, so all must come here alike."""
        own = span.attributor.result
        try:
            self.checks.conclude(span, interrupted=True)
        except Exception as failure:
            own.problems.append(f"it could not be concluded: {failure!r}")
        was_idle, own.idle = own.idle is not None, None
        if together and is_distributed():
            peers = Peers(self._options.process_group, span.gpu)
            agreed = self._consensus.reach(own, peers, error)
        else:
            mine = Signals(non_finite=bool(own.first_non_finite), partly_checked=own.partly_checked)
            agreed = Agreement(own, own.news(), mine)
        checked = not (agreed.news.problems or was_idle)
        verdict = self._verdict(agreed, Suspicion(), checked=checked)
        if verdict.findings and (together or not is_distributed()):  # the ranks keep one schedule
            self.schedule = Schedule(1)
        return verdict

    def report(self) -> Report:
        known, past, checks = self._known, self.history, self.checks
        shown = {name: n for name, n in vars(past).items() if name in Report.__dataclass_fields__}
        return Report(
            **shown,
            findings=publish(known.incidents, known.named),
            findings_total=known.total,
            totals={device: dict(counts) for device, counts in known.totals.items()},
            faulty_sms={device: list(sms) for device, sms in known.convicted.items() if sms},
            steps_after_last_check=past.steps - past.steps_at_last_check,
            unknown_flops=sorted(checks.coverage.unknown_flops),
            gemms_checked=checks.gemms_checked,
            tiles_replayed=checks.tiles_replayed,
            unchecked=dict(checks.unchecked),
            simulated=checks.simulated,
            coverage=checks.coverage.shares(),
        )

    def _peers(self) -> Peers:
        return Peers(self._options.process_group, self._gpu)

    def _verdict(self, agreed: Agreement, suspicion: Suspicion, *, checked: bool) -> Verdict:
        own = agreed.own
        self.history.add(agreed, suspicion, checked=checked)
        if news := agreed.news:
            self._known = merge([self._known, news])
        return Verdict(
            step=own.step,
            report=self.report(),
            inference=own.inference,
            checked=checked,
            findings=tuple(publish(news.incidents, self._known.named)),
            total=news.total,
            totals=news.totals,
            problems=tuple(news.problems),
            idle=agreed.idle,
            non_finite=bool(agreed.signals.non_finite),
            partly_checked=bool(agreed.signals.partly_checked),
            stops=policy.stops(self._options.on_fault, news.totals, news.problems),
            settled_step=self.history.settled_step,
            run=self._consensus.run,
            suspicion=suspicion,
            own_findings=tuple(publish(own.incidents, self._known.named | own.named)),
            gemms_checked=own.gemms_checked,
            tiles_replayed=own.tiles_replayed,
            unchecked=own.unchecked,
            first_non_finite=own.first_non_finite,
            coverage=own.coverage,
            unknown_flops=own.unknown_flops,
            devices=tuple(self.checks.devices.values()),
        )
