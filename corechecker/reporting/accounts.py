"""One run and one GPU of the record: in sentences, and for JSON."""

from collections.abc import Iterator
from typing import Any

from corechecker import policy
from corechecker.identity import is_simulated
from corechecker.record.gpus import FACTS, GpuRecord
from corechecker.record.runs import RunRecord
from corechecker.reporting import messages
from corechecker.reporting.restarts import clock
from corechecker.text import count, percent, some

_OF_A_RUN = (
    "id simulated started last_heard missing_ranks steps steps_checked steps_failed problem "
    "steps_partly_checked steps_non_finite first_non_finite steps_after_last_check restart "
    "findings first_finding_step last_clean_step inferences_checked inferences_partly_checked "
    "unknown_flops gemms_checked tiles_replayed unchecked coverage options versions steps_rerun "
    "steps_recovered"
)
_NOT_IN_AN_EXAMPLE = ("host", "device", "gemm")


def verdict(run: RunRecord) -> str:
    return messages.verdict(run, run.has_finding)


def title(run: RunRecord) -> str:
    when = f" of {run.started[:16].replace('T', ' ')} UTC" if run.started else ""
    return f"Run {run.id[:8]}{when}{' (simulated)' if run.simulated else ''}"


def doubt(run: RunRecord) -> str:
    """Steps after a finding count too, because they ran on the same hardware."""
    last = max(run.first_finding_step or 0, run.timeline.last or 0)
    return messages.in_doubt(run.last_clean_step, last)


def account(run: RunRecord) -> Iterator[str]:
    """What was checked and what is in doubt."""
    where = f"on {count(len(run.ranks), 'rank')}" if run.ranks else "in a stored report"
    yield (
        f"Checked {run.steps_checked:,} of {count(run.steps, 'step')} {where}: "
        f"{count(run.gemms_checked, 'GEMM')}, {count(run.tiles_replayed, 'tile')} replayed."
    )
    if run.has_finding:
        yield f"{count(run.findings, 'finding')}, the first in step {run.first_finding_step}."
        yield f"In doubt: {doubt(run)}."
    if run.steps_failed:
        why = f", first {run.problem}" if run.problem else "."
        yield f"{count(run.steps_failed, 'step')} could not be checked{why}"
    yield from messages.gaps([run])
    if run.first_non_finite:
        yield f"The first NaN or infinity: {run.first_non_finite}."
    if ops := [f"{op} ({count(calls, 'call')})" for op, calls in run.unchecked.most_common()]:
        yield f"Not checked: {some(ops)}."


def shares(run: RunRecord) -> dict[str, dict[str, float]]:
    """Each check's share, under the words for what it is a share of."""
    coverage = run.coverage
    return {words: coverage[key] for key, words in messages.MEASURES.items() if key in coverage}


def unseen_ops(run: RunRecord) -> str:
    """Those at the sites that no check sees, most first."""
    left = sorted(run.coverage.get("left", {}).items(), key=lambda item: -item[1])
    return some([f"{op} {percent(share)}" for op, share in left])


def run_as_json(run: RunRecord) -> dict[str, Any]:
    return {
        **{name: getattr(run, name) for name in _OF_A_RUN.split()},
        "verdict": verdict(run),
        "source": str(run.source),
        "ranks": sorted(run.ranks),
        "timeline": [span._asdict() for span in run.timeline.spans()],
    }


def ranks(gpu: GpuRecord) -> str:
    return some([str(rank) for rank in sorted(gpu.ranks)]) or "unknown"


def facts(gpu: GpuRecord) -> list[tuple[str, str]]:
    return [(FACTS[name], value) for name, value in gpu.facts.items() if value]


def history(gpu: GpuRecord) -> list[tuple[str, str]]:
    """When it had findings, and how its scans went."""
    labels = "First finding", "Last finding"
    times = dict.fromkeys(map(clock, gpu.found_between or ()))
    rows = list(zip(labels if len(times) > 1 else ["Found"], times, strict=False))
    if gpu.listed:
        rows.append(("On the host's list", f"since {clock(gpu.listed.time)}"))
    return rows + [("Scan", said) for said in gpu.scans.values()]


def grounds(gpu: GpuRecord) -> str:
    """For its pattern, as a sentence."""
    if (pattern := policy.pattern(gpu)) is None:
        tied = "Ranks differed, and the evidence cannot tell which is wrong."
        return tied if gpu.findings else "No finding."
    lead = "Recurring" if pattern == "recurring" else "One-off so far"
    if not gpu.spells:
        return f"{lead}: {policy.blame(gpu)}{f', in {gpu.source.name}' if gpu.source else ''}."
    (first, last), *others = gpu.spells.values()
    when = f"{len(gpu.spells)} runs" if others else messages.steps(first, last)
    proof = f"{policy.blame(gpu)}, with " if policy.is_proven(gpu) else ""
    return f"{lead}: {proof}{count(gpu.findings, 'finding')} in {when}."


def gpu_as_json(gpu: GpuRecord) -> dict[str, Any]:
    return {
        "device": gpu.device,
        "host": gpu.host,
        "ranks": sorted(gpu.ranks),
        **gpu.facts,
        "simulated": is_simulated(gpu.device),
        "sms": gpu.sms,
        "convicted": sorted(gpu.convicted),
        "pattern": policy.pattern(gpu),
        "listed_since": gpu.listed and gpu.listed.time,
        "found_between": gpu.found_between,
        "scans": list(gpu.scans.values()),
        "findings": gpu.findings,
        "by_outcome": dict(gpu.outcomes.most_common()),
        "by_check": dict(gpu.checks.most_common()),
        "by_sm": dict(gpu.by_sm.most_common()),
        "by_layer": dict(gpu.layers.most_common()),
        "examples": [
            {"run": run, "time": time}
            | {k: v for k, v in finding.to_dict().items() if k not in _NOT_IN_AN_EXAMPLE}
            for run, time, finding in gpu.examples
        ],
    }
