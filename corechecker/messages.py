"""What a user is told about a step's findings."""

from collections import Counter
from collections.abc import Mapping, Sequence

from corechecker.records.findings import Finding

_MOST_DEVICES = 8
_MEANINGS = {
    "repaired": "wrong and repaired",
    "outvoted": "replayed wrongly by a witness, to no harm",
    "unexplained": "at odds with a checksum or with memory, though all votes agreed",
    "unresolved": "disputed and NOT repaired",
}


def describe(findings: Sequence[Finding], faulty_sms: Mapping[str, Sequence[int]]) -> str:
    by_device: dict[str, list[Finding]] = {}
    for finding in findings:
        by_device.setdefault(finding.device, []).append(finding)
    lines = [f"Silent data corruption in step {findings[0].step}."]
    for device, own in list(by_device.items())[:_MOST_DEVICES]:
        first, outcomes = own[0], Counter(finding.outcome for finding in own)
        counts = "; ".join(f"{n} {_MEANINGS[outcome]}" for outcome, n in outcomes.items())
        layer = f" of {first.layer!r}" if first.layer else ""
        lines += [
            f"{device} (host {first.host}, rank {first.rank}): "
            + _blame(own, faulty_sms.get(device, ())),
            f"  Tiles: {counts}. The first was in the {first.phase} {first.op}{layer}.",
        ]
    if len(by_device) > _MOST_DEVICES:
        lines.append(f"And {len(by_device) - _MOST_DEVICES} more GPUs.")
    if any(finding.outcome in ("unresolved", "unexplained") for finding in findings):
        lines.append("This step's gradients may be wrong.")
    lines.append(
        "Kernels that are not checked still use the same hardware: move the job to another GPU. "
        "checker.report() has every finding."
    )
    return "\n".join(lines)


def _blame(findings: Sequence[Finding], convicted: Sequence[int]) -> str:
    accused = sorted({f.sm for f in findings if f.sm is not None}.difference(convicted))
    parts = [f"SM {sm} is convicted and quarantined" for sm in convicted]
    parts += [f"SM {sm} lost a vote and is watched" for sm in accused]
    return (", ".join(parts) or "the evidence names no SM") + "."
