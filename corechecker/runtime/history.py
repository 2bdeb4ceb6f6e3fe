"""Counts a checker's steps, and knows which was the last clean one."""

from dataclasses import dataclass

from corechecker.record.counts import StepCounts
from corechecker.runtime.consensus import Agreement
from corechecker.runtime.step_rerun import Suspicion


@dataclass(kw_only=True)
class History(StepCounts):
    first_step: int
    replica_checks: int = 0
    last_clean_step: int | None = None
    settled_step: int | None = None
    """The furthest back that differing replicas can move ``last_clean_step``."""

    @property
    def next_step(self) -> int:
        return self.first_step + self.steps

    def add(self, agreed: Agreement, suspicion: Suspicion, *, checked: bool) -> None:
        own, news, signals, replicas, _ = agreed
        self.count(
            inference=own.inference,
            checked=checked,
            failed=bool(news.problems),
            partly=bool(signals.partly_checked),
            non_finite=bool(signals.non_finite),
            rerun=suspicion.rerun,
            recovered=suspicion.recovered,
        )
        if own.inference:
            return
        # Replicas are compared before a step's update, so they speak of the earlier steps.
        if replicas.mismatch:
            self.last_clean_step = self.settled_step
        elif replicas.compared and checked:
            self.settled_step = self.last_clean_step
        self.replica_checks += replicas.mismatch or (replicas.compared and checked)
        if checked and not (signals.non_finite or news.total or suspicion.recovered):
            self.last_clean_step = own.step
            if not signals.has_replicas:
                self.settled_step = own.step
