"""How a step ended, and who hears of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from corechecker import policy
from corechecker.devices import Device
from corechecker.record.findings import Finding, Report
from corechecker.runtime.step_rerun import Suspicion


@dataclass(frozen=True, kw_only=True)
class Verdict:
    """Of a step, or of the inference before one. A step that was not due has only the defaults."""

    step: int
    report: Report
    """Of the whole run, with this step."""

    # The same on all ranks.
    inference: bool = False
    checked: bool = False  # every rank checked it to its end
    findings: Sequence[Finding] = ()  # a sample, if there are very many
    total: int = 0
    totals: Mapping[str, Mapping[str, int]] = field(default_factory=dict)  # by device and outcome
    problems: Sequence[str] = ()  # why it could not be checked
    idle: bool = False  # the one problem is that no rank had anything to check
    non_finite: bool = False  # a forward pass met NaN or infinity, which no check can judge
    partly_checked: bool = False  # too few of a rank's matrix FLOPs had any check
    stops: bool = False
    settled_step: int | None = None  # the last clean step that no later finding can put in doubt
    run: str | None = None  # an id that the ranks have in common, once they have met
    suspicion: Suspicion = field(default_factory=Suspicion)

    # This rank's.
    own_findings: Sequence[Finding] = ()  # all of them
    gemms_checked: int = 0
    tiles_replayed: int = 0
    unchecked: Mapping[str, int] = field(default_factory=dict)
    first_non_finite: str | None = None
    coverage: Mapping[str, Mapping[str, float]] = field(default_factory=dict)
    unknown_flops: Sequence[str] = ()
    devices: Sequence[Device] = ()

    @property
    def subject(self) -> str:
        return f"inference before step {self.step}" if self.inference else f"step {self.step}"

    @property
    def is_empty(self) -> bool:
        """Nothing was checked, and nothing is amiss."""
        flawed = self.non_finite or self.partly_checked
        return not (self.checked or self.findings or self.problems or flawed)

    @property
    def vouches(self) -> bool:
        """Whether it speaks for the steps so far, unless it has a finding."""
        return self.checked and not (self.non_finite or self.inference or self.suspicion.recovered)

    @property
    def blamed(self) -> list[str]:
        return policy.blamed(self.findings, self.report.faulty_sms)

    def by_device(self) -> dict[str, list[Finding]]:
        found: dict[str, list[Finding]] = {}
        for finding in self.findings:
            found.setdefault(finding.device, []).append(finding)
        return found


class Listener:
    """Keeps a checker's record: in a log, in metrics or beside checkpoints."""

    def step_ended(self, verdict: Verdict) -> None:
        """Called after every step, checked or not, and before any exception is raised for it.

        Also after inference in which there was something to check.
        """

    def closed(self, report: Report) -> None:
        """Called once."""
