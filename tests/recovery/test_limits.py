"""Input past the limits is refused by name, and a save's work does not grow with the folder."""

import json
import os
import pickle
import resource
import zipfile
from pathlib import Path

import pytest
import torch

from corechecker import formats
from corechecker.record import manifest, markers
from corechecker.record.manifest import Contents
from corechecker.recovery import Checkpoints
from corechecker.recovery.inspection import external, pickles
from tests.recovery.support import Job, command, trusts


@pytest.fixture
def _capped():
    """This process may grow by 1 GB."""
    before = resource.getrlimit(resource.RLIMIT_DATA)
    used = int(Path("/proc/self/statm").read_text().split()[5]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_DATA, (used + (1 << 30), before[1]))
    yield
    resource.setrlimit(resource.RLIMIT_DATA, before)


def huge(path):
    path.touch()
    os.truncate(path, 3 << 30)


def deep(path):
    path.write_bytes(b"[" * 200_000)


def deep_tuple(path):
    """As a key, so that Python hashes it."""
    path.write_bytes(b"\x80\x02})" + pickle.TUPLE1 * 1_000_000 + b"Ns.")


def far_memo(path):
    path.write_bytes(b"\x80\x02}" + pickle.LONG_BINPUT + b"\xff\xff\xff\x7f.")


def inflating(path):
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", b"")
        archive.infolist()[0].file_size = pickles.MOST_BYTES + 1


@pytest.mark.usefixtures("_capped")
@pytest.mark.parametrize(
    ("name", "make", "message"),
    [
        (manifest.NAME, huge, "over the limit of 64 MiB"),
        (manifest.NAME, deep, "over the limit of 64 levels"),
        (manifest.NAME, os.mkfifo, "Not a regular file"),
        ("trainer_state.json", huge, "over the limit of 64 MiB"),
        ("trainer_state.json", deep, "over the limit of 64 levels"),
        (".metadata", huge, "over the limit of 512 MiB"),
        (".metadata", inflating, "over the limit of 512 MiB"),
        (".metadata", deep_tuple, "over the limit of memory, time or nesting"),
        (".metadata", far_memo, "over the limit of memory, time or nesting"),
        (markers.SUSPECT, huge, "it is suspect"),
        (markers.SUSPECT, os.mkfifo, "it is suspect"),
    ],
)
def test_a_checkpoints_file_past_the_limits_is_refused(tmp_path, name, make, message):
    (tmp_path / "step-1").mkdir()
    make(tmp_path / "step-1" / name)
    status, out, _ = command("checkpoints", tmp_path, "--json")
    (row,) = json.loads(out)["checkpoints"]
    assert status != 0
    assert message in row["problem"]


@pytest.mark.usefixtures("_capped")
@pytest.mark.parametrize("name", [manifest.NOTES.replace("*", "0"), "scan.json"])
def test_a_note_or_a_scan_past_the_limits_is_refused(tmp_path, name):
    (tmp_path / name).write_text('{"format": "corechecker-scan", ')
    huge(tmp_path / name)
    status, _, errors = command("devices", "--healthy", "--simulated", 2, tmp_path)
    assert status == 2
    assert "over the limit of 64 MiB" in " ".join(errors.split())


def test_a_long_runs_log_history_is_not_damage(tmp_path):
    history = ",".join(["0"] * (formats.MOST_VALUES + 1))
    (tmp_path / "trainer_state.json").write_text(f'{{"log_history": [{history}]}}\n')
    torch.save({}, tmp_path / "pytorch_model.bin")
    assert external.damage(tmp_path, Contents(kind="trainer"), read=True) is None


def test_a_config_that_no_resume_could_read_is_not_saved(tmp_path):
    with pytest.raises(TypeError, match="over the limit of 64 levels"):
        Job().save(Checkpoints(tmp_path), config=json.loads("[" * 99 + "]" * 99))


@pytest.mark.parametrize("keep", [None, 100])
def test_a_save_does_not_read_the_other_manifests_again(tmp_path, monkeypatch, keep):
    job, checkpoints, read, names = (
        Job(),
        Checkpoints(tmp_path, keep=keep),
        manifest.Manifest.read,
        [],
    )
    for step in range(5):
        job.save(checkpoints, step=step)
    monkeypatch.setattr(manifest.Manifest, "read", lambda p: names.append(p.name) or read(p))
    newest = job.save(checkpoints, step=5)
    assert set(names) <= {newest.name}


def test_the_order_of_saves_holds_when_another_writers_clock_was_ahead(tmp_path, monkeypatch):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    job.save(checkpoints, step=3)
    with monkeypatch.context() as patches:
        patches.setattr("time.time", lambda: 9e9)
        job.save(Checkpoints(tmp_path), step=2)
    job.save(checkpoints, step=1)
    job.save(checkpoints, step=0)
    assert [step for step, _ in trusts(tmp_path)] == [3, 2, 1, 0]
