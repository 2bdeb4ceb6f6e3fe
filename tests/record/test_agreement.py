"""Whatever has happened in a folder, all that read it come to the same conclusions."""

import contextlib
import json
import logging
import tempfile
from pathlib import Path
from types import SimpleNamespace

import hypothesis.strategies as st
import pytest
from hypothesis import example, given, settings

from corechecker import policy
from corechecker.options import Options
from corechecker.record import journal, manifest, markers
from corechecker.record.manifest import CheckRecord, Contents, FindingNote, Manifest
from corechecker.recovery import Checkpoints, ResumeError
from corechecker.reporting.cautions import PastFindings
from corechecker.reporting.event_log import EventLog
from corechecker.supervisor import processes
from tests.recovery.support import command
from tests.reporting.support import REPORT, finding, verdict

GPUS = [f"simulated-{number}" for number in range(5)]  # the last stays healthy


def log(folder, device, **fields):
    written = EventLog(folder, Options())
    written.step_ended(verdict(*[finding(device=device, **fields)] * bool(fields)))
    written.closed(REPORT)


def found(folder, device, tied):
    where = {"host": "h", "here": True, "node": 0, "nodes": 1}
    entry = journal.Found(step=7, device=device, sms=[], tied=tied, stops=True, **where)
    journal.append(journal.create(folder), entry)


def scanned(folder, device, said):
    journal.append(journal.create(folder), journal.Scanned(device=device, verdict=said, sms=[]))


def scan_file(folder, device):
    fields = json.loads((Path(__file__).parents[1] / "fixtures/scan-v1.json").read_text())
    (folder / f"{device}.json").write_text(json.dumps(fields).replace("simulated-0", device))


def note(folder, device):
    (folder / "saves").mkdir(exist_ok=True)
    text = FindingNote(devices={device: []}, suspect_after=None).encode()
    (folder / "saves" / manifest.NOTES.replace("*", device)).write_bytes(text)


def save(folder, **fields):
    step = len(list(folder.glob("saves/step-*"))) + 1
    (path := folder / f"saves/step-{step}").mkdir(parents=True)
    record = CheckRecord(watched=True, steps=step, steps_checked=step, **fields)
    sealed = Manifest(
        contents=Contents(step=step, global_batch=4),
        adopted=True,
        saved_at=step,
        trust=policy.trust_at_save(record),
        record=record,
        files={},
    )
    (path / manifest.NAME).write_bytes(sealed.encode())
    return path


def marked_save(folder, device):
    markers.mark_suspect(save(folder), "a finding came")
    note(folder, device)


# What can happen: whether it condemns its GPU, and whether a checker that opens looks there.
EVENTS = {
    "clean log": (log, False, False),
    "logged finding": (lambda *where: log(*where, sm=None), True, True),
    "logged tie": (lambda *where: log(*where, tied_with=(1,)), False, False),
    "journalled finding": (lambda *where: found(*where, False), True, True),
    "journalled tie": (lambda *where: found(*where, True), False, False),
    "scan passed": (lambda *where: scanned(*where, "clean"), False, False),
    "scan failed": (lambda *where: scanned(*where, "corruption"), True, True),
    "scan's file": (scan_file, True, False),
    "note": (note, True, False),
    "sound save": (lambda folder, _: save(folder), False, False),
    "marked save": (marked_save, True, False),
    "save after a conviction": (lambda f, gpu: save(f, faulty_sms={gpu: [17]}), True, False),
}


@given(st.lists(st.tuples(st.sampled_from(sorted(EVENTS)), st.sampled_from(GPUS[:-1])), max_size=6))
@example([("logged tie", GPUS[0]), ("journalled tie", GPUS[0]), ("scan failed", GPUS[0])])
@example([("logged finding", GPUS[1]), ("scan passed", GPUS[1])])
@settings(max_examples=40)
def test_all_readers_agree(caplog, history):
    with tempfile.TemporaryDirectory() as name, pytest.MonkeyPatch.context() as patches:
        folder = Path(name)
        log(folder, GPUS[0])
        for event, device in history:
            EVENTS[event][0](folder, device)
        bad = {device for event, device in history if EVENTS[event][1]}
        healthy = ",".join(gpu[-1] for gpu in GPUS if gpu not in bad)

        status, out, _ = command("report", folder, "--json")
        assert {gpu["device"] for gpu in json.loads(out)["gpus"] if gpu["pattern"]} == bad
        assert status == int(bool(bad) or any("tie" in event for event, _ in history))
        assert command("devices", "--healthy", "--simulated=5", folder)[:2] == (0, f"{healthy}\n")

        caplog.clear()
        with caplog.at_level(logging.WARNING):
            devices = [SimpleNamespace(id=gpu) for gpu in GPUS]
            PastFindings(folder).step_ended(verdict(devices=devices))
        warned = {gpu for gpu in GPUS if f"condemned {gpu}" in caplog.text}
        assert warned == {device for event, device in history if EVENTS[event][2]}

        given_to_job = []
        patches.setattr(processes.signal, "signal", lambda *handler: None)
        patches.setattr(processes.Runner, "run", lambda *call: given_to_job.append(call[2]) or 0)
        assert command("run", "--run-dir", folder, "--simulated=5", "true")[0] == 0
        assert [each["CORECHECKER_SIMULATED_DEVICES"] for each in given_to_job] == [healthy]

        saves = [event for event, _ in history if "save" in event]
        sound = [at + 1 for at, event in enumerate(saves) if event == "sound save"]
        expected = str(folder / f"saves/step-{sound[-1]}") if sound else None
        resumed = None
        with contextlib.suppress(ResumeError):
            resumed = str(Checkpoints(folder / "saves").choose(global_batch=4).path)
        assert resumed == expected
        if saves:
            listed = command("checkpoints", folder / "saves", "--json")[1]
            assert json.loads(listed)["resume_from"] == expected
