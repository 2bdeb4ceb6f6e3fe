"""Counts steps by how well they were checked: in a checker, and again from its log."""

from dataclasses import dataclass


@dataclass(kw_only=True)
class StepCounts:
    steps: int = 0  # that were begun
    steps_checked: int = 0
    steps_failed: int = 0
    steps_partly_checked: int = 0
    steps_non_finite: int = 0
    steps_rerun: int = 0
    steps_recovered: int = 0  # their reruns did not repeat the anomaly
    steps_at_last_check: int = 0
    inferences_checked: int = 0
    inferences_partly_checked: int = 0

    @property
    def steps_after_last_check(self) -> int | None:
        """None if there was no check, or a stored report does not say."""
        return self.steps - self.steps_at_last_check if self.steps_at_last_check else None

    def count(
        self,
        *,
        inference: bool,
        checked: bool,
        failed: bool,
        partly: bool,
        non_finite: bool,
        rerun: bool = False,
        recovered: bool = False,
    ) -> None:
        if inference:
            self.inferences_checked += checked
            self.inferences_partly_checked += failed or partly or non_finite
            return
        self.steps_failed += failed
        self.steps_rerun += rerun
        self.steps_recovered += recovered
        if checked:
            self.steps_checked += 1
            self.steps_partly_checked += partly
            self.steps_non_finite += non_finite
            self.steps_at_last_check = self.steps
