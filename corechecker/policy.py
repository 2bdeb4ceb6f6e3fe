"""Every decision that follows from a finding, as pure functions of the record.

1. Which GPU is to blame.
2. Whether the job stops.
3. Which checkpoint is trusted.
4. How a batch fits the GPUs that are left.
5. Whether a job's model can be used.
"""

import math
from collections.abc import Iterable, Mapping, Sequence

from corechecker.identity import is_simulated
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.findings import Finding
from corechecker.record.gpus import GpuRecord, GpuRecords
from corechecker.record.jobs import JobRecord, Stop, began
from corechecker.record.journal import Attempt, Entry, Found, only
from corechecker.record.manifest import CheckRecord, Trust
from corechecker.record.reader import Record
from corechecker.record.runs import RunRecord
from corechecker.text import count, percent

# 1. Which GPU is to blame


def blame(gpu: GpuRecord) -> str | None:
    """Why a GPU is to be left out, if it is.

    Ranks that cannot be told apart are blamed only by a scan. A scan that passes clears nobody,
    since most faults come and go.
    """
    if gpu.convicted:
        return f"SM {', '.join(map(str, sorted(gpu.convicted)))} convicted"
    if gpu.failed_scan:
        return "it failed a scan"
    if gpu.listed:
        return gpu.listed.reason
    return "a finding names it" if gpu.named else None


def condemned(gpus: Mapping[str, GpuRecord]) -> dict[str, str]:
    """The GPUs that every command leaves out, with the reasons."""
    return {device: f"{why}, {where(gpu)}" for device, gpu in gpus.items() if (why := blame(gpu))}


def where(gpu: GpuRecord) -> str:
    """Where its blame is recorded."""
    if gpu.listed is None:
        return f"in {gpu.source}"
    since = f" since {gpu.listed.time[:10]}" if gpu.listed.time else ""
    listed = f"on this host's list{since}, until `corechecker devices --forget {gpu.device}`"
    return f"in {gpu.source}, and {listed}" if gpu.source else listed


def stays_out(gpu: GpuRecord, *, planted: bool, lists_simulated: bool) -> bool:
    """Whether it enters the host's list. One finding may be a flip in memory, so that does not."""
    return is_proven(gpu) and (lists_simulated if is_simulated(gpu.device) else not planted)


def blamed(findings: Iterable[Finding], faulty_sms: Mapping[str, Sequence[int]]) -> list[str]:
    """The same for a run that is under way, from a step's findings and the run's convictions."""
    gpus = GpuRecords()
    for finding in findings:
        gpus[finding.device].add(finding)
    for device, sms in faulty_sms.items():
        gpus[device].accuse(None, sms)
    return list(condemned(gpus))


def is_proven(gpu: GpuRecord) -> bool:
    """A conviction takes more than one lost vote, and a scan fails only if the fault is back."""
    return bool(gpu.convicted or gpu.failed_scan or gpu.listed)


def pattern(gpu: GpuRecord) -> str | None:
    again = len(gpu.spells) > 1 or any(first < last for first, last in gpu.spells.values())
    return blame(gpu) and ("recurring" if again or is_proven(gpu) else "one-off")


def must_go(gpu: GpuRecord, *, planted: bool) -> bool:
    """Whether to take it out of service. A trial says nothing of real hardware."""
    is_trial = planted and not (gpu.listed or is_simulated(gpu.device))
    return pattern(gpu) == "recurring" and not is_trial


# 2. Whether the job stops


def stops(on_fault: str, totals: Mapping[str, Mapping[str, int]], problems: Sequence[str]) -> bool:
    """A step goes on to its update only if it was checked, and nothing in it is unresolved.

    Args:
        totals: Its findings, by device and outcome.
        problems: Why it could not be checked.
    """
    unresolved = any("unresolved" in outcomes for outcomes in totals.values())
    return bool(problems or unresolved or (totals and on_fault == "raise"))


# 3. Which checkpoint is trusted


def is_in_doubt(saved_before_step: int, last_clean_step: int | None) -> bool:
    """Whether a finding reaches a save. The fault may have begun at any time since a clean step."""
    return last_clean_step is None or saved_before_step > last_clean_step


def is_at_risk(checkpoint: Checkpoint) -> bool:
    """Whether a finding may yet make it suspect."""
    return checkpoint.record.watched and not checkpoint.confirmed


def suspicion(checkpoint: Checkpoint) -> str | None:
    """Why it is suspect, if it is."""
    noted = (
        f"it has no manifest, and {file} puts steps after {note.suspect_after} in doubt"
        for file, note in checkpoint.notes.items()
        if note.suspect_after is not None and checkpoint.step > note.suspect_after
    )
    return suspicion_at_save(checkpoint.record) or checkpoint.marked or next(noted, None)


def suspicion_at_save(record: CheckRecord) -> str | None:
    if record.non_finite:
        return f"its weights are not finite: {record.non_finite[0]} holds a NaN or an infinity"
    return "it was saved after a finding" if record.findings or record.faulty_sms else None


def trust(checkpoint: Checkpoint) -> Trust:
    return "suspect" if suspicion(checkpoint) else trust_at_save(checkpoint.record)


def trust_at_save(record: CheckRecord) -> Trust:
    if suspicion_at_save(record):
        return "suspect"
    if not record.steps_checked:
        return "unknown"
    fully = record.steps_checked >= record.steps and not record.steps_partly_checked
    return "checked" if fully else "sampled"


def objection(
    checkpoint: Checkpoint, *, allow_suspect: bool = False, to_train: bool = True
) -> str | None:
    """Why it is passed over, going by what has been read of it. Unknown trust is no objection.

    Args:
        to_train: False if only its weights are wanted.
    """
    why = None if allow_suspect else suspicion(checkpoint)
    lacks = checkpoint.contents.lacks if to_train else None
    return checkpoint.flaw or (why and f"it is suspect: {why}") or lacks


# 4. How a batch fits the GPUs that are left. The global batch never changes.


def fits(global_batch: int, ranks: int, model_parallel: int) -> bool:
    """The ranks make whole replicas of the model, and each takes as many samples."""
    replicas, spare = divmod(ranks, max(1, model_parallel))
    return not spare and global_batch % replicas == 0


def most_gpus(healthy: int, nodes: int, loops: Sequence[tuple[int, int]]) -> int:
    """How many on each node fit every loop's global batch and model-parallel size. It may be 0."""
    counts = range(healthy, 0, -1)
    return next((n for n in counts if all(fits(batch, n * nodes, mp) for batch, mp in loops)), 0)


def split(global_batch: int, replicas: int, most: int) -> tuple[int, int]:
    """The largest micro-batch of at most ``most``, and its accumulation."""
    samples = global_batch // replicas
    micro_batch = max(size for size in divisors(samples) if size <= most)
    return micro_batch, samples // micro_batch


def divisors(number: int) -> list[int]:
    small = [each for each in range(1, math.isqrt(number) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


# 5. Whether a job's model can be used

UNSEEN = "A fault was planted{} with --inject, but it never struck, or no check saw it."


def unseen_fault(entries: Sequence[Entry]) -> str | None:
    """Says so, if a fault was planted and has no finding."""
    attempts, found = only(Attempt, entries), {each.device for each in only(Found, entries)}
    unseen = sorted({device for each in attempts for device in each.planted_on} - found)
    if not (unseen or (any(each.planted for each in attempts) and not found)):
        return None
    return UNSEEN.format(f" on {', '.join(unseen)}" * bool(unseen))


def has_finished(job: JobRecord) -> bool | None:
    """None without a launcher, which alone sees the exit status."""
    return bool(job.ends) and all(end.finished for end in job.ends) if job.entries else None


def last_good(job: JobRecord) -> Checkpoint | None:
    """The newest that a check speaks for, and that a resume would take."""
    return next((c for c in job.checkpoints if not objection(c) and trust(c) != "unknown"), None)


def is_rolled_back(job: JobRecord) -> bool:
    """Whether each finding stopped the job, which then went on from before the steps in doubt."""
    found = [run for run in job.runs if run.has_finding]
    return (
        all(each.stops for each in only(Found, job.entries))
        and all(is_undone(run, job.stops) for run in found)
        and all(any(stop is _stop_of(run, job.stops) for run in found) for stop in job.stops)
    )


def _stop_of(run: RunRecord, stops: Sequence[Stop]) -> Stop | None:
    return next((stop for stop in stops if stop.time >= began(run)), None)


def is_undone(run: RunRecord, stops: Sequence[Stop]) -> bool:
    """The same for one run that has a finding."""
    if (stop := _stop_of(run, stops)) is None or stop.resumed is None:
        return False
    # The log may count from 0 where the job went on from a later step.
    shift, clean = stop.step - (run.first_finding_step or 0), run.last_clean_step
    is_as_it_began = stop.resumed.step <= (stop.loop.step if stop.loop else 0)
    return is_as_it_began or not is_in_doubt(stop.resumed.step - shift, clean)


def model_trust(job: JobRecord, record: Record) -> tuple[Trust, str]:
    """Of the weights that the job has now, in a checkpoint's terms, and why."""
    if why := _spoiled(job, record):
        return "suspect", why
    if why := _unconfirmed(job, record):
        return "unknown", why
    undone = ", ".join(str(stop.step) for stop in job.stops)
    undone = undone and f"Corruption in step {undone} was caught, and the steps in doubt redone. "
    if why := _unchecked(job, record):
        return "sampled", f"{undone}{why} A fault in work with no check goes unseen."
    each = "Every step that was kept" if undone else "Every step"
    flops, sites = (percent(_least_share(job, measure)) for measure in ("flops", "sites"))
    seen = f"{flops} of its matrix FLOPs and {sites} of all its ops"
    return "checked", f"{undone}{each} passed its checks, which cover {seen}."


def _least_share(job: JobRecord, measure: str) -> float:
    shares = (run.coverage.get(measure) for run in job.runs if run.steps_checked)
    return min((1 - each.get("unchecked", 0) for each in shares if each), default=0)


def _spoiled(job: JobRecord, record: Record) -> str | None:
    steps = [each.step for each in only(Found, job.entries) if not each.stops]
    steps += [stop.step for stop in job.stops if not stop.restarted]
    steps += [run.first_finding_step or 0 for run in job.last_runs if run.has_finding]
    if steps:
        return f"Corruption was found in step {steps[0]}, and has not been rolled back."
    for origin in map(record.origin, job.loops[-1:]):
        if origin and (suspicion(origin) or origin.record.from_suspect):
            return f"It went on from {origin.path}, which is suspect or descends from one that is."
    if any(each.record.from_suspect for each in job.checkpoints[:1]):
        return "It went on from a suspect checkpoint."
    return None


def _unconfirmed(job: JobRecord, record: Record) -> str | None:
    only_if = "The model is good only if the job did not go on from the steps in doubt."
    if not (job.last_runs and any(run.steps_checked for run in job.runs)):
        return "No log here shows that its training steps were checked."
    if not is_rolled_back(job):
        return f"It was started again after corruption, from a point that is not known. {only_if}"
    if record.damage or record.unlogged or job.lacks_a_log:
        return "Part of the record is missing or damaged, and that part may have a finding."
    stopped = {device for stop in job.stops for device in stop.found}
    for run in job.runs:
        for device in sorted(run.devices if run in job.last_runs else run.devices - stopped):
            if why := blame(record.gpus[device]):
                return f"It ran on {device}, which is condemned: {why}."
    if record.has_finding and not job.loops:
        return f"There was corruption outside this job. {only_if}"
    if failed := sum(run.steps_failed for run in job.last_runs):
        return f"{count(failed, 'step')} could not be checked."
    if odd := sum(run.steps_non_finite for run in job.runs if not run.has_finding):
        return f"{count(odd, 'step')} met NaN or infinity, which no check can judge."
    return unseen_fault(job.entries)


def _unchecked(job: JobRecord, record: Record) -> str | None:
    steps, checked = (sum(getattr(r, n) for r in job.runs) for n in ("steps", "steps_checked"))
    if checked < steps:
        return f"Only {checked:,} of {count(steps, 'step')} had checks."
    if partly := sum(run.steps_partly_checked for run in job.runs):
        return f"{count(partly, 'step')} had too few matrix FLOPs checked."
    if recovered := sum(run.steps_recovered for run in job.runs):
        return f"A rerun recovered {count(recovered, 'step')} from an error that no check saw."
    if any(run.unknown_flops for run in job.runs):
        return "It ran ops of unknown size that had no check."
    if has_finished(job) and any(run.unfinished for run in job.last_runs):
        return "Its log has no end, so later steps may be missing."
    logged = min(run.timeline.first or 0 for run in job.runs if run.steps_checked)
    for first, origin in [(e.step, record.origin(e)) for e in job.starts] or [(logged, None)]:
        if first and not (origin and trust(origin) == "checked"):
            return f"It began at step {first}, and this record does not vouch for the steps before."
    return None
