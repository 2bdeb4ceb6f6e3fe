"""What a user is told about findings, in the same words wherever it is said."""

import logging
import os
import shlex
import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence

from corechecker.identity import cuda_names, is_simulated
from corechecker.record.findings import Report
from corechecker.record.runs import RunRecord
from corechecker.text import count, quoted, some

VERDICTS = "corruption", "could not check", "partly checked", "clean"
"""The gravest first."""

CORRUPTION, COULD_NOT_CHECK, PARTLY_CHECKED, CLEAN = VERDICTS
SIMULATED = "The GPU was simulated, so no hardware was tested."
RESTART = (
    "This starts the job again without that GPU. A Trainer, or a loop with Checkpoints.resume, "
    "goes on from its newest trustworthy checkpoint:"
)
MEASURES = {"flops": "matrix FLOPs", "sites": "op sites"}
HARMLESS = frozenset({"repaired", "outvoted"})
_MEANINGS = {
    "repaired": "wrong and repaired",
    "outvoted": "wrong only in a replay, a twin or a test",
    "unexplained": "unexplained by any vote, and NOT repaired",
    "unresolved": "unresolved, and NOT repaired",
}

Folder = str | os.PathLike[str]


class _Fallback(logging.Handler):
    """Writes to standard error, unless the program has handlers of its own."""

    def emit(self, record: logging.LogRecord) -> None:
        if len(LOG.handlers) == 1 and not (LOG.propagate and logging.getLogger().handlers):
            logging.StreamHandler(sys.stderr).emit(record)


LOG = logging.getLogger("corechecker")
LOG.addHandler(_Fallback())
if LOG.level == logging.NOTSET:
    LOG.setLevel(logging.INFO)


def warn(text: str) -> None:
    try:
        warnings.warn(text, RuntimeWarning, stacklevel=2)
    except RuntimeWarning:  # under -W error it would take the place of the step's verdict
        LOG.warning(text)


def verdict(run: Report | RunRecord, has_finding: bool) -> str:
    if has_finding:
        return CORRUPTION
    if run.steps_failed or not (run.steps_checked or run.inferences_checked):
        return COULD_NOT_CHECK
    return PARTLY_CHECKED if is_partial(run) else CLEAN


def is_partial(run: Report | RunRecord) -> bool:
    flawed = run.steps_partly_checked or run.steps_non_finite or run.steps_recovered
    return bool(flawed or run.inferences_partly_checked)


def gaps(runs: Sequence[Report | RunRecord]) -> Iterator[str]:
    """What no finding does not speak for, and what the counts of steps and FLOPs leave out."""
    if n := sum(run.steps_partly_checked for run in runs):
        yield f"{count(n, 'step')} had too few matrix FLOPs checked."
    if n := sum(run.steps_non_finite for run in runs):
        yield f"{count(n, 'step')} met NaN or infinity, which no check can judge."
    if n := sum(run.steps_recovered for run in runs):
        yield f"A rerun recovered {count(n, 'step')} from an anomaly that did not come back."
    if n := sum(run.steps_rerun - run.steps_recovered for run in runs):
        yield f"In {count(n, 'step')} a rerun did not remove the anomaly."
    if n := sum(run.steps_after_last_check or 0 for run in runs if run.steps_checked):
        yield f"{count(n, 'step')} followed the last check."
    if n := sum(run.inferences_checked for run in runs):
        yield f"Inference was checked {count(n, 'time')}."
    if n := sum(run.inferences_partly_checked for run in runs):
        yield f"{count(n, 'time').capitalize()}, inference was not wholly checked."
    if unknown := sorted({op for run in runs for op in run.unknown_flops}):
        yield f"The share of FLOPs leaves out {some(unknown)}, for which they are unknown."


def outcomes(counts: Mapping[str, int]) -> str:
    return "; ".join(f"{n:,} {_MEANINGS.get(outcome, outcome)}" for outcome, n in counts.items())


def in_doubt(last_clean_step: int | None, step: int) -> str:
    """The steps that a fault found in ``step`` may have spoiled, in work that no check saw."""
    if last_clean_step is None:
        return f"every step of this run up to step {step}"
    span = steps(min(last_clean_step + 1, step), step)
    return f"{span}, after step {last_clean_step} was checked and clean"


def steps(first: int, last: int) -> str:
    return f"step {last}" if first == last else f"steps {first} to {last}"


def convictions(faulty_sms: Mapping[str, Sequence[int]]) -> str:
    named = some([f"SM {sm} of {device}" for device, sms in faulty_sms.items() for sm in sms])
    return f"Convicted: {named}." if named else "No SM is convicted."


def report_command(run_dir: Folder) -> str:
    return f"corechecker report {quoted(run_dir)}"


def replay_command(file: Folder, *, simulated: bool) -> str:
    return f"corechecker replay {quoted(file)}{' --device simulated' if simulated else ''}"


def scan_command(device: str) -> str:
    if not is_simulated(device):
        name = cuda_names().get(device, device)
        return f"CUDA_VISIBLE_DEVICES={shlex.quote(name)} corechecker scan"
    return "corechecker scan --device simulated"
