"""What users read: findings and reports, and their JSON form."""

import json
import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from corechecker.formats import REPORT, TooLargeError, parse_json

MIN_COVERAGE = 0.5
"""A step is only partly checked if a smaller share of its matrix FLOPs had any check."""


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that went wrong with a tile, an op or a replica. See docs/interface.md."""

    step: int
    host: str
    rank: int
    device: str
    sm: int | None
    layer: str | None
    phase: str
    op: str
    check: str
    outcome: str
    gemm: int | None = None
    shape: tuple[int, ...] | None = None
    tile: tuple[int, ...] | None = None
    error: float | None = None
    tied_with: tuple[int, ...] | None = None

    def __post_init__(self) -> None:
        if self.error is not None:  # NaN would make a finding differ from its own copy
            error = float(self.error)
            object.__setattr__(self, "error", math.inf if math.isnan(error) else error)

    def to_dict(self) -> dict[str, Any]:
        """The fields, for JSON. That has no infinity, so such an error is the string "inf"."""
        infinite = self.error is not None and math.isinf(self.error)
        return vars(self) | {"error": str(self.error) if infinite else self.error}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Finding":
        return cls(**{name: _frozen(value) for name, value in fields.items()})


@dataclass(frozen=True, kw_only=True)
class Report:
    """What a checker has seen. Findings and faulty SMs are all ranks'; counts are this rank's."""

    findings: list[Finding]
    faulty_sms: dict[str, list[int]]
    steps: int
    steps_checked: int
    gemms_checked: int
    tiles_replayed: int
    unchecked: dict[str, int]
    simulated: bool
    coverage: dict[str, dict[str, float]] = field(default_factory=dict)
    findings_total: int = 0
    totals: dict[str, dict[str, int]] = field(default_factory=dict)
    last_clean_step: int | None = None
    replica_checks: int = 0
    steps_failed: int = 0
    steps_partly_checked: int = 0
    steps_non_finite: int = 0
    steps_after_last_check: int | None = None
    inferences_checked: int = 0
    inferences_partly_checked: int = 0
    unknown_flops: list[str] = field(default_factory=list)

    def to_json(self) -> str:
        """The report as a JSON object, with its format's name and version."""
        fields = vars(self) | {"findings": [finding.to_dict() for finding in self.findings]}
        return json.dumps(REPORT.header | fields, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Reads what ``to_json`` wrote, in this or any earlier release."""
        try:
            stored = parse_json(text)
        except TooLargeError as error:
            raise ValueError(f"This is no corechecker report: {error}.") from error
        except ValueError as error:
            raise ValueError(f"This is not a whole corechecker report: {error}") from error
        fields = REPORT.check(stored, "This JSON")
        try:
            fields["findings"] = findings = [Finding.from_dict(f) for f in fields["findings"]]
            if stored["version"] == 1:  # it listed every finding
                fields.update(findings_total=len(findings), totals=count(findings))
            if int(stored["version"]) < 3:  # only the coverage of all steps together is known
                partly = checked_share(fields.get("coverage", {})) < MIN_COVERAGE
                fields["steps_partly_checked"] = fields["steps_checked"] if partly else 0
            return cls(**fields)
        except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
            raise ValueError(f"This corechecker report is damaged: {error!r}") from error


def checked_share(coverage: Mapping[str, Mapping[str, float]]) -> float:
    """The share of matrix FLOPs that had any check. With no FLOPs, none was left out."""
    return 1 - coverage.get("flops", {}).get("unchecked", 0)


def proven_share(
    coverage: Mapping[str, Mapping[str, float]],
    unchecked: Collection[str],
    unknown_flops: Iterable[str],
) -> float:
    """What ``min_coverage`` is held against. Unchecked work of unknown size may be nearly all."""
    return 0 if any(op in unchecked for op in unknown_flops) else checked_share(coverage)


def count(findings: Iterable[Finding]) -> dict[str, dict[str, int]]:
    """How many there are, by device and outcome."""
    totals: dict[str, dict[str, int]] = {}
    for (device, outcome), n in Counter((f.device, f.outcome) for f in findings).items():
        totals.setdefault(device, {})[outcome] = n
    return totals


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
