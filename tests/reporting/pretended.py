"""Writes the record that a job leaves under the launcher, with no job."""

import dataclasses
import time

from corechecker import policy
from corechecker.options import Options
from corechecker.record import journal, manifest, markers
from corechecker.record.manifest import CheckRecord, Contents, Digest, Manifest
from corechecker.reporting.event_log import EventLog
from tests.reporting.support import REPORT, finding, verdict

COVERAGE = {"flops": {"checksum": 1.0}, "sites": {"checksum": 0.25, "unchecked": 0.75}}


@dataclasses.dataclass
class Card:
    id: str
    name = "H100"
    sms = tuple(range(132))


class Pretended:
    """A Trainer that saves every second step."""

    def __init__(self, folder):
        self.run_dir, self.out = folder / "run", folder / "out"
        self._journal = journal.create(self.run_dir)

    def note(self, *entries):
        journal.append(self._journal, *entries)
        time.sleep(0.002)  # a log's times are cut to milliseconds
        return self

    def start(self, step=0, *, planted=False, planted_on=(), resumable=True):
        self.note(journal.Attempt(gpus=[], planted=planted, planted_on=[*planted_on]))
        self._step, path = step, str(self.out / f"checkpoint-{step}") if step else None
        batch = {"global_batch": 4, "model_parallel": 1, "folder": str(self.out)}
        loop = journal.Training(call=0, step=step, checkpoint=path, **batch)
        return self.note(*[loop] * resumable, journal.Opened(ranks=1))

    def train(self, last, gpu="GPU-a", *, found=False, stops=True, every=1, nodes=1, **fields):
        """Up to step ``last``, which has the finding. ``fields`` are of that step's verdict."""
        log, first, clean = EventLog(self.run_dir, Options()), self._step, None
        for step in range(first, last + 1):
            is_found = found and step == last
            if step % every == 0 or step == last:
                clean = clean if is_found else step
                convicted = {gpu: [17]} if is_found else {}
                report = dataclasses.replace(
                    REPORT, steps=step - first + 1, last_clean_step=clean, faulty_sms=convicted
                )
                usual = {
                    "step": step,
                    "report": report,
                    "run": str(time.time_ns()) * (step == first) or None,
                }
                usual |= {"devices": [Card(gpu)], "coverage": COVERAGE}
                findings = [finding(step=step, device=gpu, sm=17)] * is_found
                log.step_ended(verdict(*findings, **usual | (fields if step == last else {})))
            if step % 2 and not is_found:
                self.save(step + 1, steps_checked=(step + 1) // every)
        log.closed(report)
        self.note(journal.Checked())
        if found:
            where = {"host": "node-3", "here": True, "node": 0, "nodes": nodes, "tied": False}
            self.note(journal.Found(step=last, device=gpu, sms=[17], stops=stops, **where))
        return self

    def save(self, step, **counts):
        (path := self.out / f"checkpoint-{step}").mkdir(parents=True, exist_ok=True)
        (path / markers.SUSPECT).unlink(missing_ok=True)
        (path / "weights").write_text("1234")
        record = CheckRecord(watched=True, steps=step, **counts)
        sealed = Manifest(
            contents=Contents(step=step),
            adopted=True,
            saved_at=time.time(),
            trust=policy.trust_at_save(record),
            record=record,
            files={"weights": Digest(4, "")},
        )
        (path / manifest.NAME).write_bytes(sealed.encode())
        return self

    def mark(self, step):
        markers.mark_suspect(self.out / f"checkpoint-{step}", "a finding came")
        return self

    def end(self, status=0):
        return self.note(journal.End(status=status, finished=not status, outcome="It ended."))

    def recovers(self):
        self.start().train(5, found=True)
        self.note(journal.Scanned(device="GPU-a", verdict="corruption", sms=[17]))
        return self.start(4).train(7, "GPU-b").end()
