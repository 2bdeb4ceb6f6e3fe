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

    def add(
        self, step: int, agreed: Agreement, suspicion: Suspicion, *, inference: bool, checked: bool
    ) -> None:
        self.count(
            inference=inference,
            checked=checked,
            failed=bool(agreed.news.problems),
            partly=agreed.partly_checked,
            non_finite=agreed.non_finite,
            rerun=suspicion.rerun,
            recovered=suspicion.recovered,
        )
        if inference:
            return
        # Replicas are compared before a step's update, so they speak of the earlier steps.
        if agreed.replicas_differ:
            self.last_clean_step = self.settled_step
        elif agreed.replicas_compared and checked:
            self.settled_step = self.last_clean_step
        self.replica_checks += agreed.replicas_differ or (agreed.replicas_compared and checked)
        if checked and not (agreed.non_finite or agreed.news.total or suspicion.recovered):
            self.last_clean_step = step
            if not agreed.has_replicas:
                self.settled_step = step
