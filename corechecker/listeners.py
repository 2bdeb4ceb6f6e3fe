"""What a checker tells those who keep its record: logs, metrics and checkpoints."""

from dataclasses import dataclass, field
from typing import Protocol

from corechecker.records.findings import Finding, Report


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How one step ended, on all ranks that share the verdict."""

    step: int
    checked: bool
    """It was due, and every rank checked it to its end."""

    findings: list[Finding] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)
    """Why it could not be checked."""


class Listener(Protocol):
    def step_ended(self, verdict: Verdict) -> None:
        """Called after every step, checked or not, and before any exception is raised for it."""

    def closed(self, report: Report) -> None: ...
