"""What the report leads with: how the job ended, what may be used, and what to do next."""

from collections.abc import Sequence
from typing import Any

from corechecker import policy
from corechecker.record import jobs
from corechecker.record.gpus import GpuRecord
from corechecker.record.journal import Found, has_planted_faults, only
from corechecker.record.manifest import Trust
from corechecker.record.reader import Record
from corechecker.reporting import messages, restarts
from corechecker.reporting.redaction import UNKNOWN
from corechecker.text import count, quoted, some

_TRUST = {  # its title, its tone, and what is said of the model
    "checked": ("Model good", "good", "can be trusted"),
    "sampled": ("Model spot-checked", "warn", "passed spot checks"),
    "unknown": ("Model unconfirmed", "warn", "cannot be vouched for"),
    "suspect": ("Model in doubt", "bad", "must not be trusted"),
}


class JobOutcome:
    """Of the record's newest job, or of its GPUs alone if it has only scans."""

    def __init__(self, record: Record, suspects: Sequence[GpuRecord], verdict: str) -> None:
        self._record, self._suspects = record, suspects
        self._job = job = jobs.newest(record)
        planted = record.has_planted_faults
        self.to_remove = [gpu for gpu in suspects if policy.must_go(gpu, planted=planted)]
        self.finished = job and policy.has_finished(job)
        self.trust: Trust | None = None
        self.reason: str | None = None
        if job:
            self.trust, self.reason = policy.model_trust(job, record)
        self.checkpoint = job and policy.last_good(job)
        self.is_rolled_back = bool(job and job.stops and policy.is_rolled_back(job))
        self.is_planted = has_planted_faults(job.entries) if job else record.has_planted_scan
        self.title, self.sentence, self.tone = self._lead(verdict)

    def _lead(self, verdict: str) -> tuple[str, str, str]:
        job, trust = self._job, self.trust
        if job is None or trust is None:
            return self._lead_of_scans(verdict)
        (title, tone, judgement), model = _TRUST[trust], "its final model"
        newest = "newest " * (len(self._record.runs) > len(job.runs))
        if self.finished:
            how = "finished"
            if self.is_rolled_back:
                how = "was rolled back after corruption and finished"
                title = "Recovered" if trust in ("checked", "sampled") else title
                found = {device for stop in job.stops for device in stop.found}
                used = {device for run in job.last_runs for device in run.devices}
                how += " without the faulty GPU" * bool(used and not used & found)
        elif job.entries or any(run.unfinished for run in job.runs):
            model, tone = "its latest weights", "warn" if tone == "good" else tone
            if job.ends:
                title, how = "Not finished", f"did not finish (exit status {job.ends[-1].status})"
            elif job.entries:
                title, how = "Not finished", "is still running, or was killed"
            else:
                title = title if trust == "suspect" else "Not ended"
                how = "is still running, or did not close its log"
        else:  # only a launcher sees an exit status
            last = max((run.timeline.last or 0 for run in job.runs), default=0)
            is_known = any(run.steps and run.started for run in job.runs)
            how, model = f"ran up to step {last}" if is_known else "left a record", "its model"
        joint = "but" if self.finished and trust in ("unknown", "suspect") else "and"
        return title, f"The {newest}job {how}, {joint} {model} {judgement}.", tone

    def _lead_of_scans(self, verdict: str) -> tuple[str, str, str]:
        no_job = "No job's log is here, so this says nothing of any model."
        if verdict == messages.CORRUPTION:
            return "GPU faulty" if self.to_remove else "GPU in doubt", no_job, "bad"
        if verdict == messages.CLEAN:
            return "Scan passed", no_job, "good"
        return "No verdict", no_job, "warn"

    def lines(self) -> list[tuple[str, str]]:
        """Each under its label."""
        lines = [("Why", self.reason)] if self.reason else []
        if self._job:
            lines.append(("Last good checkpoint", self._checkpoint(self._job)))
        return [*lines, ("GPU to take out", self._gpus())]

    def _checkpoint(self, job: jobs.JobRecord) -> str:
        if found := self.checkpoint:
            how = "" if policy.trust(found) == "checked" else ", not checked throughout"
            return f"{found.path.absolute()} (step {found.step}{how})."
        if job.checkpoints:
            others = f"`corechecker checkpoints {quoted(job.checkpoints[0].path.parent)}`"
            return f"None of this job's. {others} says why, and looks at any others."
        if any(loop.folder for loop in job.loops):
            return f"None was found in {job.loops[-1].folder}."
        clean = [run.last_clean_step for run in job.last_runs if run.has_finding]
        earliest = min((step or 0 for step in clean), default=0)
        when = "this run" if None in clean else f"its step {earliest} ran"
        advice = f" Take one saved before {when}." * bool(clean)
        return f"Not in this record.{advice} `corechecker checkpoints FOLDER` judges a folder."

    def _gpus(self) -> str:
        def why(gpu: GpuRecord) -> str:
            meaning = ": that part of it computes wrong results" * bool(gpu.convicted)
            return f"{_named(gpu)} ({policy.blame(gpu)}{meaning})"

        if self.to_remove:
            text = f"{some([*map(why, self.to_remove)], 3)}."
        elif self._suspects:
            text = f"None for certain. Under suspicion: {some([*map(_named, self._suspects)], 3)}."
        elif self._record.has_finding:
            text = "Unknown: no file here names it."
        else:
            text = "None is known to be faulty."
        is_found = bool(only(Found, self._job.entries)) if self._job else self._record.has_finding
        unseen = policy.unseen_fault(self._job.entries) if self._job else None
        if self.is_planted and not (is_found or unseen):  # in a scan
            unseen = policy.UNSEEN.format("")
        if unseen and unseen != self.reason:
            text = f"{text} {unseen}"
        return f"{text} {restarts.PLANTED}" if self.is_planted and is_found else text

    def next_step(self) -> tuple[str, str] | None:
        """A sentence and a command. The job comes first, then the GPU."""
        job = self._job
        if job and job.ends and not self.finished:
            again = f"corechecker run --run-dir {quoted(job.folder)} -- {UNKNOWN}"
            return f"{job.ends[-1].outcome} With your own command and flags, this starts it:", again
        for run in job.runs if job and not job.entries else ():
            if run.restart:
                return messages.RESTART, run.restart
        for gpu in self._suspects:
            if not (gpu.failed_scan or {"passed", "failed"} & {*gpu.scans.values()}):
                return f"Scan {_named(gpu)}, while it is idle:", messages.scan_command(gpu.device)
        if self.to_remove:
            paths = " ".join(map(quoted, self._record.holds))
            what = "the GPU" if len(self.to_remove) == 1 else count(len(self.to_remove), "GPU")
            text = f"Take {what} out of service, and send the vendor the file that this writes:"
            return text, f"corechecker report {paths} --bundle vendor.zip"
        return None

    def to_dict(self) -> dict[str, Any]:
        found, (text, command) = self.checkpoint, self.next_step() or (None, None)
        return {
            "text": self.sentence,
            "finished": self.finished,
            "rolled_back": self.is_rolled_back,
            "trust": self.trust,
            "reason": self.reason,
            "checkpoint": found and str(found.path.absolute()),
            "checkpoint_step": found and found.step,
            "remove": [gpu.device for gpu in self.to_remove],
            "planted": self.is_planted,
            "next": text,
            "command": command,
        }


def _named(gpu: GpuRecord) -> str:
    return f"{gpu.device} on host {gpu.host or 'unknown'}"
