"""Which of a checker's steps were checked, and which of them were clean."""

from dataclasses import dataclass, replace


@dataclass(frozen=True, kw_only=True)
class History:
    first_step: int
    steps: int = 0
    """Steps begun."""

    steps_checked: int = 0
    steps_failed: int = 0
    last_clean_step: int | None = None
    """The newest checked step without a finding, unless replicas have disagreed about it since."""

    settled_step: int | None = None
    """The furthest back that a later finding can move ``last_clean_step``."""

    first_finding_step: int | None = None
    replica_checks: int = 0

    def begun(self) -> "History":
        return replace(self, steps=self.steps + 1)

    def ended(self, step: int, *, checked: bool, found: bool, replicated: bool) -> "History":
        """``replicated``: a replica check may yet find fault with this step's update."""
        clean = checked and not found
        first = self.first_finding_step
        return replace(
            self,
            steps_checked=self.steps_checked + checked,
            steps_failed=self.steps_failed + (not checked),
            last_clean_step=step if clean else self.last_clean_step,
            settled_step=step if clean and not replicated else self.settled_step,
            first_finding_step=step if found and first is None else first,
        )

    def compared(self, *, mismatch: bool, counts: bool) -> "History":
        """Replicas are compared before a step's update, which tells about the earlier ones."""
        sound = self.settled_step if mismatch else self.last_clean_step
        checks = self.replica_checks + counts
        return replace(self, last_clean_step=sound, settled_step=sound, replica_checks=checks)
