"""Which of a checker's steps were checked, and which of them were clean."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class History:
    first_step: int
    steps: int = 0
    """Steps begun."""

    steps_checked: int = 0
    last_clean_step: int | None = None
    """The newest checked step without a finding, unless replicas have disagreed about it since."""

    settled_step: int | None = None
    """The furthest back that a later finding can move ``last_clean_step``."""

    first_finding_step: int | None = None
