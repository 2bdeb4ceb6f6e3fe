"""The text of the exception or the warning that ends a step."""

from collections.abc import Iterator, Sequence
from pathlib import Path

from corechecker.identity import is_simulated
from corechecker.record.findings import Finding
from corechecker.record.reader import evidence_in
from corechecker.reporting import messages
from corechecker.reporting.messages import Folder
from corechecker.reporting.restart_command import restart_command
from corechecker.runtime.schedule import WATCHED_STEPS
from corechecker.runtime.verdict import Verdict
from corechecker.text import count, printable, some

_MOST_DEVICES = 8
_HINTS = {
    "recompute": "If this forward pass is not meant to repeat bit for bit, pass recompute=False.",
    "replica": "If your code updates the replicas differently on purpose, pass replicas_every=0.",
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


def explain(verdict: Verdict, run_dir: Folder | None) -> str:
    """Of a step with findings: where, what was repaired, what is in doubt, and what to do."""
    by_device, blamed, report = verdict.by_device(), verdict.blamed, verdict.report
    lines = [f"Silent data corruption in {verdict.subject}."]
    for device, own in list(by_device.items())[:_MOST_DEVICES]:
        if device in blamed:
            blame = _sms_at_fault(own, report.faulty_sms.get(device, ()))
        else:
            others = some([str(rank) for rank in own[0].tied_with or ()])
            blame = f"the evidence cannot tell it from rank {others}, so this GPU may be sound"
        lines += [
            f"{device} (host {own[0].host}, rank {own[0].rank}): {blame}.",
            f"  Findings: {messages.outcomes(verdict.totals[device])}.",
            f"  The first: {_sign(own[0])}.",
        ]
    if (more := len(verdict.totals) - min(len(by_device), _MOST_DEVICES)) > 0:
        lines.append(f"And {count(more, 'more GPU')}.")
    if verdict.problems:
        lines.append(explain_failure(verdict))
    lines.append(f"In doubt: {messages.in_doubt(report.last_clean_step, verdict.step)}.")
    seen = {outcome for counts in verdict.totals.values() for outcome in counts}
    if verdict.problems or seen - messages.HARMLESS:
        what = "Its results" if verdict.inference else "This step's gradients"
        lines.append(f"{what} may be wrong.")
    elif verdict.suspicion.recovered:
        lines.append("The step was run again, and has the rerun's gradients.")
    checks = {finding.check for finding in verdict.findings}
    lines += [hint for check, hint in _HINTS.items() if check in checks]
    if blamed:
        lines.append(
            "Kernels that are not checked still use the same hardware: move the job to another GPU."
        )
    first = min(verdict.findings, key=lambda finding: finding.device not in blamed)
    lines += ["Next:", *(f"  {line}" for line in _next(first, run_dir))]
    if restart := restart_command(verdict, run_dir):
        lines += [messages.RESTART, f"  {restart}"]
    return "\n".join(map(printable, lines))


def explain_recovery(verdict: Verdict) -> str:
    """Of a step with no finding, whose anomaly was gone when it was run again."""
    return (
        f"Step {verdict.step} had {verdict.suspicion.sign}. It was run again on the same batches, "
        "and the anomaly was gone, so the rerun's gradients replace the first. A fault in the "
        "hardware does that, but so do a race and uninitialised memory: no GPU is accused. The "
        f"next {WATCHED_STEPS} steps are all checked."
    )


def explain_failure(verdict: Verdict) -> str:
    return f"{verdict.subject.capitalize()} could not be checked: {verdict.problems[0]}"


def _sms_at_fault(findings: Sequence[Finding], convicted: Sequence[int]) -> str:
    scanned = {f.sm for f in findings if f.sm is not None and f.check == "scan"}
    accused = {f.sm for f in findings if f.sm is not None} - scanned
    parts = [f"SM {sm} is convicted and quarantined" for sm in convicted]
    parts += [f"SM {sm} failed the scan" for sm in sorted(scanned.difference(convicted))]
    parts += [f"SM {sm} lost a vote and is watched" for sm in sorted(accused.difference(convicted))]
    return some(parts) or "the evidence names no SM"


def _next(finding: Finding, run_dir: Folder | None) -> Iterator[str]:
    if run_dir is not None:
        yield messages.report_command(run_dir)
    yield f"{messages.scan_command(finding.device)}  # on {finding.host}"
    if run_dir is None:
        yield "checker.report() has the findings. Pass run_dir to keep them on disk too."
    elif finding.tile and (files := evidence_in(Path(run_dir), finding.rank)):
        command = messages.replay_command(files[-1], simulated=is_simulated(finding.device))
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
