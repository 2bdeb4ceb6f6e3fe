"""What a user is told about findings, in the same words wherever it is said."""

import logging
import os
import shlex
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from corechecker.identity import cuda_names, is_simulated
from corechecker.records.findings import Finding
from corechecker.reporting.restart_command import restart_command
from corechecker.runtime.result import StepResult
from corechecker.text import count, printable, quoted

SIMULATED = "The GPU was simulated, so no hardware was tested."
RESTART = (
    "This starts the job again without that GPU. A Trainer, or a loop with Checkpoints.resume, "
    "goes on from its newest trustworthy checkpoint:"
)
MEASURES = {"flops": "matrix FLOPs", "sites": "op sites"}
HARMLESS = frozenset({"repaired", "outvoted"})

_MOST_DEVICES = 8
_HINTS = {
    "recompute": "If this forward pass is not meant to repeat bit for bit, pass recompute=False.",
    "replica": "If your code updates the replicas differently on purpose, pass replicas_every=0.",
}
_MEANINGS = {
    "repaired": "wrong and repaired",
    "outvoted": "wrong only in a replay, a twin or a test",
    "unexplained": "unexplained by any vote, and NOT repaired",
    "unresolved": "unresolved, and NOT repaired",
}
_SIGNS = {
    "checksum": "a tile failed its checksum in {where}",
    "audit": "a replayed tile differed in {where}",
    "twin": "{where} gave another result when run again",
    "recompute": "the recomputation differed from the forward pass{layer}",
    "recompute saved": "a saved activation changed in memory{layer}",
    "scan": "an SM failed the scan's {op} probe",
    "selftest": "an SM failed the {op} self-test",
    "replica": "the replicas differed in their {op}{layer}",
}

Folder = str | os.PathLike[str]


def explain(result: StepResult, run_dir: Folder | None) -> str:
    """The text of a CorruptionError: where, what was repaired, what is in doubt, what to do."""
    by_device: dict[str, list[Finding]] = {}
    for finding in result.findings:
        by_device.setdefault(finding.device, []).append(finding)
    blamed = [own[0] for own in by_device.values() if not all(f.tied_with for f in own)]
    lines = [f"Silent data corruption in {subject(result)}."]
    for device, own in list(by_device.items())[:_MOST_DEVICES]:
        lines += [
            f"{device} (host {own[0].host}, rank {own[0].rank}): "
            + _blame(own, result.faulty_sms.get(device, ())),
            f"  Findings: {outcomes(result.totals[device])}.",
            f"  The first: {_sign(own[0])}.",
        ]
    if (more := len(result.totals) - min(len(by_device), _MOST_DEVICES)) > 0:
        lines.append(f"And {count(more, 'more GPU')}.")
    if result.problems:
        lines.append(f"{subject(result).capitalize()} could not be checked: {result.problems[0]}")
    lines.append(f"In doubt: {in_doubt(result.last_clean_step, result.step)}.")
    seen = {outcome for counts in result.totals.values() for outcome in counts}
    if result.problems or seen - HARMLESS:
        what = "Its results" if result.inference else "This step's gradients"
        lines.append(f"{what} may be wrong.")
    checks = {finding.check for finding in result.findings}
    lines += [hint for check, hint in _HINTS.items() if check in checks]
    if blamed:
        lines.append(
            "Kernels that are not checked still use the same hardware: move the job to another GPU."
        )
    lines += ["Next:", *(f"  {line}" for line in _next((blamed or result.findings)[0], run_dir))]
    if restart := restart_command(result.findings, run_dir):
        lines += [RESTART, f"  {restart}"]
    return "\n".join(map(printable, lines))


def subject(result: StepResult) -> str:
    return f"inference before step {result.step}" if result.inference else f"step {result.step}"


def _blame(findings: Sequence[Finding], convicted: Sequence[int]) -> str:
    if not convicted and all(finding.tied_with for finding in findings):
        others = some([str(rank) for rank in findings[0].tied_with or ()])
        return f"the evidence cannot tell it from rank {others}, so this GPU may be sound."
    scanned = {f.sm for f in findings if f.sm is not None and f.check == "scan"}
    accused = {f.sm for f in findings if f.sm is not None} - scanned
    parts = [f"SM {sm} is convicted and quarantined" for sm in convicted]
    parts += [f"SM {sm} failed the scan" for sm in sorted(scanned.difference(convicted))]
    parts += [f"SM {sm} lost a vote and is watched" for sm in sorted(accused.difference(convicted))]
    return (some(parts) or "the evidence names no SM") + "."


def _next(finding: Finding, run_dir: Folder | None) -> Iterator[str]:
    if run_dir is not None:
        yield report_command(run_dir)
    yield f"{scan_command(finding.device)}  # on {finding.host}"
    if run_dir is None:
        yield "checker.report() has the findings. Pass run_dir to keep them on disk too."
    elif finding.tile and (files := evidence_in(Path(run_dir), finding.rank)):
        command = replay_command(files[-1], simulated=is_simulated(finding.device))
        yield f"{command}  # the newest evidence of rank {finding.rank}"


def _sign(finding: Finding) -> str:
    """What showed that something was wrong."""
    layer = f" of {finding.layer!r}" if finding.layer else ""
    usual = _SIGNS.get(finding.check, "the {check} check failed in {where}")
    return _SIGNS.get(f"{finding.check} {finding.op}", usual).format(
        where=f"the {finding.phase} {finding.op}{layer}",
        op=finding.op,
        check=finding.check,
        layer=f", at {finding.layer!r}" if finding.layer else "",
    )


def outcomes(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{n:,} {_MEANINGS.get(outcome, outcome)}" for outcome, n in counts.items())


def in_doubt(last_clean_step: int | None, step: int) -> str:
    """The steps that a fault found in ``step`` may have spoiled, in work that no check saw."""
    if last_clean_step is None:
        return f"every step of this run up to step {step}"
    span = steps(min(last_clean_step + 1, step), step)
    return f"{span}, after step {last_clean_step} was checked and clean"


def non_finite_place(result: StepResult) -> str:
    if result.first_non_finite is None:
        return "another rank's forward pass"
    op, layer = result.first_non_finite
    return f"the forward {op}" + (f" of {layer!r}" if layer else "")


def gaps(*, partly_checked: int, non_finite: int, after_last_check: int | None) -> Iterator[str]:
    """What no finding does not speak for, from counts of steps."""
    if partly_checked:
        yield f"{count(partly_checked, 'step')} had too few matrix FLOPs checked."
    if non_finite:
        yield f"{count(non_finite, 'step')} met NaN or infinity, which no check can judge."
    if after_last_check:
        yield f"{count(after_last_check, 'step')} followed the last check."


def extras(inferences: int, partly_checked: int, unknown_flops: Sequence[str]) -> Iterator[str]:
    """What the counts of steps and the share of FLOPs leave out."""
    if inferences:
        yield f"Inference was checked {count(inferences, 'time')}."
    if partly_checked:
        yield f"{count(partly_checked, 'time').capitalize()}, inference was not wholly checked."
    if unknown_flops:
        yield f"The share of FLOPs leaves out {some(unknown_flops)}, for which they are unknown."


def warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # under -W error it would take the place of the step's verdict
        logging.getLogger("corechecker").warning(text)


def steps(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


def convictions(faulty_sms: Mapping[str, Sequence[int]]) -> str:
    return some([f"SM {sm} of {device}" for device, sms in faulty_sms.items() for sm in sms])


def evidence_in(folder: Path, rank: int | str = "*") -> list[Path]:
    """Oldest first."""
    try:
        return sorted(folder.glob(f"evidence-*-rank{rank}-*.safetensors"))
    except OSError:
        return []


def report_command(run_dir: Folder) -> str:
    return f"corechecker report {quoted(run_dir)}"


def replay_command(file: Folder, *, simulated: bool) -> str:
    return f"corechecker replay {quoted(file)}{' --device simulated' if simulated else ''}"


def scan_command(device: str) -> str:
    if not is_simulated(device):
        name = cuda_names().get(device, device)
        return f"CUDA_VISIBLE_DEVICES={shlex.quote(name)} corechecker scan"
    return "corechecker scan --device simulated"


def some(items: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    if 0.999 < share < 1 - 1e-9:
        return "over 99.9%"
    return "under 0.1%" if 1e-9 < share < 0.001 else f"{abs(100 * share):.1f}%".replace(".0%", "%")
