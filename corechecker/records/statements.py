"""Findings and problems in bounded form, for a rank, a step or a whole run."""

import dataclasses
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from corechecker.records.findings import Finding, count

MOST_FINDINGS = 1000
MOST_PROBLEMS = 8
LONGEST_PROBLEM = 1000


@dataclass(frozen=True, kw_only=True)
class Statement:
    findings: list[Finding] = field(default_factory=list)
    """A sample. ``sm`` is the SM that lost the vote, which is not yet a reason to name it."""

    total: int = 0
    totals: dict[str, dict[str, int]] = field(default_factory=dict)
    named: dict[str, list[int]] = field(default_factory=dict)
    convicted: dict[str, list[int]] = field(default_factory=dict)
    problems: list[str] = field(default_factory=list)

    def __bool__(self) -> bool:
        return bool(self.total or self.problems or self.named or self.convicted)

    @classmethod
    def of(
        cls,
        findings: Sequence[Finding],
        named: Mapping[str, Collection[int]],
        convicted: Mapping[str, Collection[int]],
        problems: Sequence[str],
    ) -> "Statement":
        return cls(
            findings=sample(findings, named),
            total=len(findings),
            totals=count(findings),
            named={device: sorted(sms) for device, sms in named.items()},
            convicted={device: sorted(sms) for device, sms in convicted.items()},
            problems=[problem[:LONGEST_PROBLEM] for problem in problems[:MOST_PROBLEMS]],
        )

    @classmethod
    def merge(cls, statements: Iterable["Statement"]) -> "Statement":
        """Of a device's named SMs the last statement holds: more evidence may withdraw a name."""
        parts = list(statements)
        totals: dict[str, Counter[str]] = {}
        convicted: dict[str, set[int]] = {}
        for part in parts:
            for device, counts in part.totals.items():
                totals.setdefault(device, Counter()).update(counts)
            for device, sms in part.convicted.items():
                convicted.setdefault(device, set()).update(sms)
        latest = {device: sms for part in parts for device, sms in part.named.items()}
        # Two ranks may share a GPU, and each knows only its own convictions.
        named = {d: sorted({*sms, *convicted.get(d, ())}) for d, sms in latest.items()}
        return cls(
            findings=sample([finding for part in parts for finding in part.findings], named),
            total=sum(part.total for part in parts),
            totals={device: dict(counts) for device, counts in totals.items()},
            named=named,
            convicted={device: sorted(sms) for device, sms in convicted.items()},
            problems=[problem for part in parts for problem in part.problems][:MOST_PROBLEMS],
        )


def naming(findings: Iterable[Finding], named: Mapping[str, Collection[int]]) -> list[Finding]:
    """The findings with only those SMs that the evidence allows to be named."""
    return [f if _named_sm(f, named) == f.sm else dataclasses.replace(f, sm=None) for f in findings]


def sample(findings: Sequence[Finding], named: Mapping[str, Collection[int]]) -> list[Finding]:
    """At most MOST_FINDINGS, in their order: the first of each kind, and then the earliest."""
    if len(findings) <= MOST_FINDINGS:
        return list(findings)
    kinds = [
        (
            f.outcome,
            f.check,
            f.device,
            (f.device, _named_sm(f, named)),
            (f.device, f.outcome, f.check),
            (f.device, f.sm),  # it may be convicted later
        )
        for f in findings
    ]
    chosen: list[int] = []
    for column in zip(*kinds, strict=True):
        firsts: dict[object, int] = {}
        for index, kind in enumerate(column):
            firsts.setdefault(kind, index)
        chosen += firsts.values()
    kept = list(dict.fromkeys([*chosen, *range(MOST_FINDINGS)]))[:MOST_FINDINGS]
    return [findings[index] for index in sorted(kept)]


def _named_sm(finding: Finding, named: Mapping[str, Collection[int]]) -> int | None:
    return finding.sm if finding.sm in named.get(finding.device, ()) else None
