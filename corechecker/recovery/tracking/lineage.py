"""Counts what checkers saw of the steps since the weights were loaded or made."""

from dataclasses import dataclass, field

from corechecker import policy
from corechecker.checker import Checker, history, open_checker
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.manifest import CheckRecord
from corechecker.runtime.verdict import Verdict


@dataclass(kw_only=True)
class Lineage:
    first_step: int = 0
    """The user's count of steps when it began."""

    base: CheckRecord = field(default_factory=CheckRecord)
    steps: int = 0
    checked: int = 0
    partly_checked: int = 0
    findings: int = 0
    faulty_sms: dict[str, list[int]] = field(default_factory=dict)
    last_clean: int | None = None  # as a value of steps

    @classmethod
    def after(cls, chosen: Checkpoint | None) -> "Lineage":
        """Of weights that were loaded from ``chosen``, or are new."""
        if chosen is None:
            return cls()
        step, suspect = chosen.step, bool(policy.suspicion(chosen))
        if chosen.manifest and not suspect:
            return cls(first_step=step, base=chosen.record)
        base = CheckRecord(steps=step, steps_since_clean_check=step, from_suspect=suspect)
        return cls(first_step=step, base=base)

    @classmethod
    def so_far(cls, checker: Checker) -> "Lineage":
        past = history(checker)
        clean = past.last_clean_step
        return cls(
            steps=past.steps,
            checked=past.steps_checked - past.steps_non_finite - past.steps_recovered,
            partly_checked=past.steps_partly_checked,
            findings=checker.report().findings_total,
            last_clean=None if clean is None else clean - past.first_step + 1,
        )

    def add(self, verdict: Verdict) -> None:
        self.steps += not verdict.inference
        self.checked += verdict.vouches
        self.partly_checked += verdict.checked and verdict.partly_checked and not verdict.inference
        if verdict.vouches and not verdict.total:
            self.last_clean = self.steps
        if verdict.findings:
            self.findings += max(verdict.total, len(verdict.findings))
            self.faulty_sms |= verdict.report.faulty_sms

    def record(self, step: int) -> CheckRecord:
        """Steps that the user counted and no checker saw are steps that were not checked."""
        base, checker = self.base, open_checker()
        steps = max(self.steps, step - self.first_step)
        if self.last_clean is None:
            since_clean = base.steps_since_clean_check + steps
        else:
            since_clean = (self.steps if checker else steps) - self.last_clean
        return CheckRecord(
            watched=bool(self.steps or checker) and base.steps + steps > 0,
            steps=base.steps + steps,
            steps_checked=base.steps_checked + self.checked,
            steps_partly_checked=base.steps_partly_checked + self.partly_checked,
            steps_since_clean_check=since_clean,
            findings=self.findings,
            # A quarantined SM makes no more findings, but after a rollback it is still in the job.
            faulty_sms=self.faulty_sms | (checker.report().faulty_sms if checker else {}),
            from_suspect=base.from_suspect,
        )
