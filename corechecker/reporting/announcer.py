"""Prints one line at a run's start and one at its end, and what becomes of suspicious steps."""

import logging

import torch

from corechecker.identity import __version__
from corechecker.options import Options
from corechecker.record.findings import Report, checked_share
from corechecker.reporting import messages
from corechecker.reporting.explanation import explain_recovery
from corechecker.reporting.messages import LOG
from corechecker.runtime.verdict import Listener, Verdict
from corechecker.text import count, percent, quoted, some


class Announcer(Listener):
    def __init__(self, options: Options) -> None:
        self._run_dir, self._expects_reruns = options.run_dir, options.rerun
        if options.budget is not None:
            which = f"steps within {100 * options.budget:g}% of the run's time"
        else:
            which = "every step" if options.every == 1 else f"one step in {options.every}"
        where = "" if torch.cuda.is_available() else " on a simulated GPU"
        log = "" if self._run_dir is None else f", and logging to {quoted(self._run_dir)}"
        LOG.info("corechecker %s: checking %s%s%s.", __version__, which, where, log)

    def step_ended(self, verdict: Verdict) -> None:
        found = verdict.suspicion
        if found.recovered and not verdict.findings:
            messages.warn(explain_recovery(verdict))
        is_suspicious = found.sign or (verdict.non_finite and not verdict.inference)
        if is_suspicious and found.obstacle and self._expects_reruns:
            self._expects_reruns = False
            LOG.warning(
                "corechecker: step %d had %s, and cannot be run again: %s. This is said only once.",
                verdict.step,
                found.sign or "NaN or infinity",
                found.obstacle,
            )

    def closed(self, report: Report) -> None:
        checked = f"{report.steps_checked:,} of {count(report.steps, 'step')}"
        if report.findings_total:
            found = f"CORRUPTION: {count(report.findings_total, 'finding')}"
            parts = [f"{found}, with {checked} checked.", messages.convictions(report.faulty_sms)]
        elif report.steps_checked or report.inferences_checked:
            work = count(report.gemms_checked, "GEMM")
            if report.coverage.get("flops"):
                work += f", {percent(checked_share(report.coverage))} of matrix FLOPs"
            found = (
                "PARTLY CHECKED: no finding"
                if messages.is_partial(report)
                else "no corruption found"
            )
            parts = [f"{found}, with {checked} checked ({work})."]
        else:
            parts = [f"NOTHING WAS CHECKED in {count(report.steps, 'step')}."]
        if report.steps_failed:
            parts.append(f"{count(report.steps_failed, 'step')} could not be checked.")
        parts += messages.gaps([report])
        if report.unchecked:
            parts.append(f"Not checked: {some(sorted(report.unchecked))}.")
        if report.simulated:
            parts.append(messages.SIMULATED)
        if report.findings_total and self._run_dir is not None:
            parts.append(f"Next: {messages.report_command(self._run_dir)}")
        is_clean = messages.verdict(report, bool(report.findings_total)) == messages.CLEAN
        LOG.log(logging.INFO if is_clean else logging.WARNING, "corechecker: %s", " ".join(parts))
