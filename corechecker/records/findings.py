"""What users read: findings and reports, and their JSON form."""

import json
from dataclasses import asdict, dataclass, field
from typing import Any

FORMAT = "corechecker-report"
VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Finding:
    """One thing that went wrong with one tile. docs/interface.md describes every field."""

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

    def to_json(self) -> str:
        """The report as a JSON object, with its format's name and version."""
        return json.dumps({"format": FORMAT, "version": VERSION, **asdict(self)}, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> "Report":
        """Reads what ``to_json`` wrote, in this or any earlier release."""
        try:
            fields = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
        except ValueError as error:
            raise ValueError(f"This is not a whole corechecker report: {error}") from error
        if not isinstance(fields, dict) or fields.pop("format", None) != FORMAT:
            raise ValueError(f'This is not a corechecker report: its "format" is not "{FORMAT}".')
        if (version := fields.pop("version", None)) != VERSION:
            raise ValueError(
                f"This report has format version {version!r}, and this corechecker reads version "
                f"{VERSION}. Upgrade corechecker."
            )
        try:
            fields["findings"] = [
                Finding(**{name: _frozen(value) for name, value in finding.items()})
                for finding in fields["findings"]
            ]
            return cls(**fields)
        except (AttributeError, KeyError, TypeError) as error:
            raise ValueError(f"This corechecker report is damaged: {error!r}") from error


def _frozen(value: Any) -> Any:
    return tuple(value) if isinstance(value, list) else value
