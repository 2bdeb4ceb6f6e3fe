"""What users read: findings and reports, and their JSON form."""

import math
from collections import Counter
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from corechecker.formats import REPORT, TooLargeError, json_number, parse_json, validated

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
        return vars(self) | {"error": json_number(self.error)}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "Finding":
        infinite = fields.get("error") == "inf"
        return validated({**fields, "error": math.inf} if infinite else fields, cls)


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
    steps_rerun: int = 0
    steps_recovered: int = 0

    def to_json(self) -> str:
        """The report as a JSON object, with its format's name and version."""
        # Not vars(self): one that was read lacks the fields that its version did not have.
        fields = {name: getattr(self, name) for name in self.__dataclass_fields__}
        fields["findings"] = [finding.to_dict() for finding in self.findings]
        return REPORT.dumps(**fields)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Reads what ``to_json`` wrote, in this or any earlier release."""
        try:
            stored = parse_json(text)
        except TooLargeError as error:
            raise ValueError(f"This is no corechecker report: {error}.") from error
        except ValueError as error:
            raise ValueError(f"This is not a whole corechecker report: {error}") from error
        return cls.from_fields(stored)

    @classmethod
    def from_fields(cls, stored: Any) -> "Report":
        fields = REPORT.check(stored, "This JSON")
        try:
            listed = validated(fields.get("findings"), list[dict[str, Any]])
            report = validated(fields | {"findings": list(map(Finding.from_dict, listed))}, cls)
            require_shares(report.coverage)
        except ValueError as error:
            raise ValueError(f"This corechecker report is damaged: {error}") from error
        version, found = int(stored["version"]), report.findings
        if version == 1:  # it listed every finding
            report = replace(report, findings_total=len(found), totals=count(found))
        if version < 3 and checked_share(report.coverage) < MIN_COVERAGE:  # of all steps together
            report = replace(report, steps_partly_checked=report.steps_checked)
        return report


def require_shares(coverage: Mapping[str, Mapping[str, float]]) -> None:
    if not all(0 <= sum(shares.values()) <= 1.01 for shares in coverage.values()):
        raise ValueError("its coverage does not add up")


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
