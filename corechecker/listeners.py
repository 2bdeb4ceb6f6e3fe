"""What a checker tells those who keep its record: logs, metrics and checkpoints."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from corechecker.devices import Device
from corechecker.records.findings import Finding, Report


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """How one step ended, on all ranks that share the verdict."""

    step: int
    checked: bool
    """It was due, and every rank checked it to its end."""

    findings: list[Finding] = field(default_factory=list)
    """A sample of bounded size, the same on all ranks."""

    findings_total: int = 0
    totals: dict[str, dict[str, int]] = field(default_factory=dict)
    """This step's findings, counted by device and outcome."""

    own: list[Finding] = field(default_factory=list)
    """Every finding that this rank made in the step."""

    problems: list[str] = field(default_factory=list)
    """Why it could not be checked."""

    coverage: dict[str, dict[str, float]] = field(default_factory=dict)
    """Of this step on this rank, in the form of ``Report.coverage``."""

    faulty_sms: dict[str, list[int]] = field(default_factory=dict)
    last_clean_step: int | None = None
    """This step, if it was checked and clean. Steps after it are in doubt."""

    settled_step: int | None = None
    """The furthest back that a later finding can move ``last_clean_step``."""

    run: str | None = None
    """An id that the ranks have in common, once they have met."""

    devices: Sequence[Device] = ()
    """Those that this rank has checked on so far."""

    report: Callable[[], Report] | None = None
    """Gives the report up to and with this step."""


class Listener(Protocol):
    def step_ended(self, verdict: Verdict) -> None:
        """Called after every step, checked or not, and before any exception is raised for it."""

    def closed(self, report: Report) -> None: ...
