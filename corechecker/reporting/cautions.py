"""Warns, once each, of the ways in which a step with no finding may not be clean."""

import contextlib
import os
from pathlib import Path

from corechecker import policy
from corechecker.distributed import this_rank
from corechecker.options import Options
from corechecker.record import journal, reader
from corechecker.record.findings import checked_share
from corechecker.reporting.messages import LOG, warn
from corechecker.runtime.observations import Observations
from corechecker.runtime.verdict import Listener, Verdict
from corechecker.text import percent, printable, quoted, some


class Cautions:
    """Only a rank that has the cause itself speaks."""

    def __init__(self, options: Options) -> None:
        self._twins = ", with a twin for every op" if options.twins else ""
        self._told_non_finite = self._told_partly = False
        self._told_hooks: set[str] = set()

    def warn(self, verdict: Verdict, own: Observations) -> None:
        for check in sorted(own.failed_hooks.keys() - self._told_hooks):
            self._told_hooks.add(check)
            warn(
                f"corechecker cannot check {check}: its hook {own.failed_hooks[check]}. "
                "The report lists that as unchecked. `corechecker selftest` tries every hook; "
                "if it fails there too, upgrade corechecker or go back to an earlier release of "
                "that library."
            )
        if own.unseen_attention:
            warn(
                f"The model is set up for {own.unseen_attention!r}, but corechecker saw no "
                f"fused attention in {verdict.subject}. So it may have no check, and its "
                'FLOPs are missing from the coverage. attn_implementation="sdpa" is seen.'
            )
        if not verdict.checked or verdict.inference:
            return
        if own.first_non_finite and not self._told_non_finite:
            self._told_non_finite = True
            warn(
                f"Step {own.step} met non-finite values (NaN or infinity), first in "
                f"{own.first_non_finite}. No check can judge those, so the step does "
                "not count as clean, and no SM is blamed. Bad data, divergence or a fault in an "
                f"op with no check can make them. The next step is checked{self._twins}. If the "
                "weights are not finite now, resume from an earlier checkpoint."
            )
        if own.partly_checked and not self._told_partly:
            self._told_partly = True
            warn(
                f"Step {own.step} was only partly checked: {percent(checked_share(own.coverage))} "
                "of its matrix FLOPs had a check. Not checked: "
                f"{some(sorted(verdict.report.unchecked))}. twins=1.0 runs twice all that can be. "
                "Pass min_coverage to accept a lower share, or to make this an error."
            )


class PastFindings(Listener):
    """Warns of a GPU that the run's folder or the host's list condemns, once a step has used it."""

    def __init__(self, run_dir: str | os.PathLike[str] | None) -> None:
        self._run_dir, self._condemned = run_dir, {}
        # Every rank logs every conviction, so a large job need not have all read all logs.
        names = [f"events-*-rank{rank}-*.jsonl" for rank in {0, this_rank()}]
        if journal.LAUNCHED not in os.environ:  # which has left those GPUs out
            names.append(journal.PATTERN)
        with contextlib.suppress(OSError, ValueError):  # damage is for the report
            files = [file for name in names for file in Path(run_dir).glob(name)] if run_dir else []
            record = reader.read([file for file in files if file.is_file()], steps=False)
            self._condemned = policy.condemned(record.gpus)

    def step_ended(self, verdict: Verdict) -> None:
        for device in verdict.devices:
            if why := self._condemned.pop(device.id, None):
                which = "that this finds nothing against: corechecker devices"
                if self._run_dir:
                    which = (
                        f"that this prints: corechecker devices --healthy {quoted(self._run_dir)}"
                    )
                LOG.warning(
                    "corechecker: an earlier run condemned %s (%s), and this run is on that GPU, "
                    "where nothing is quarantined yet. Move the job to the GPUs %s",
                    *map(printable, (device.id, why, which)),
                )
