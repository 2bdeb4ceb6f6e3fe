"""``corechecker report --bundle``."""

import json
import shutil
import sys
import zipfile
from pathlib import Path

import pytest

import corechecker
from corechecker import identity
from corechecker.record import scans
from corechecker.reporting.summary import summarise
from tests.recovery.support import command
from tests.reporting.pretended import Pretended
from tests.reporting.support import FAULT, events, log_in, small_model, step

FIXTURES = Path(__file__).parents[1] / "fixtures"


def bundle(folder, *flags):
    status, out, errors = command("report", folder, "--bundle", file := folder / "v.zip", *flags)
    assert status == 1, errors
    with zipfile.ZipFile(file) as archive:
        return {name: archive.read(name) for name in archive.namelist()}, out, errors


def test_it_holds_what_it_lists_of_that_gpu_and_no_path(tmp_path, monkeypatch):
    card = {"serial": "1650123", "pci": "0000:17:00.0", "vbios": "96.0", "driver": "580.1"}
    monkeypatch.setattr(identity, "gpu", lambda device: card)
    job = Pretended(tmp_path / "SECRET").recovers()
    scan = (FIXTURES / "scan-v1.json").read_text().replace("simulated-0", "GPU-a")
    scans.keep(job.run_dir, json.loads(scan))
    files, out, _ = bundle(job.run_dir)
    own = [f"GPU-a/{name}" for name in ("gpu.json", "events-1.jsonl", "scan-1.json")]
    assert sorted(files) == sorted(["README.txt", "report.html", *own])
    for name, data in files.items():
        assert f"  {name}: " in out
        assert f"  {name}: ".encode() in files["README.txt"]
        assert b"SECRET" not in data
        assert b"checkpoint-" not in data
    assert json.loads(files[own[0]]).items() > card.items()
    assert (
        json.loads(files[own[0]]).keys()
        == json.loads((FIXTURES / "gpu-v1.json").read_text()).keys()
    )
    assert json.loads(files[own[2]]) == json.loads(scan)
    assert b"CUDA_VISIBLE_DEVICES=GPU-a corechecker scan --seconds 60" in files["README.txt"]
    assert b"1650123" in files["report.html"]
    zipfile.ZipFile(job.run_dir / "v.zip").extractall(tmp_path / "vendor")
    theirs, ours = summarise([tmp_path / "vendor"]), summarise([job.run_dir])
    assert (theirs.faulty_sms, theirs.notes) == (ours.faulty_sms, [])
    assert theirs.gpus[0].examples == ours.gpus[0].examples


def test_a_tensor_goes_only_on_request_and_an_argument_never(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "orig_argv", ["python", "t.py", "--wandb-key=KEY1"])
    folder = tmp_path / "KEY2"
    checker = corechecker.protect(model := small_model(), run_dir=folder)
    with checker, pytest.raises(corechecker.CorruptionError):
        step(checker, model, FAULT)
    *before, last, end = events(log := log_in(folder))
    last |= {
        "restart": "python t.py KEY3",
        "problem": "the step raised OSError('KEY4')",
        "x": "KEY",
    }
    log.write_text("".join(f"{json.dumps(each)}\n" for each in (*before, last, end)))
    (tile,) = folder.glob("evidence-*")
    other = (
        (FIXTURES / "evidence-v1.safetensors").read_bytes().replace(b"simulated-0", b"simulated-1")
    )
    (folder / "evidence-0-rank1-0.safetensors").write_bytes(other)

    files, out, errors = bundle(folder, "--json")
    assert json.loads(out)["verdict"] == "corruption"
    assert "It has no tensor" in errors
    assert [name for name, data in files.items() if b"KEY" in data or "evidence" in name] == []

    files, out, _ = bundle(folder, "--with-evidence")
    assert [data for name, data in files.items() if "evidence" in name] == [tile.read_bytes()]
    assert ("WEIGHTS" in out, "no tensor" in out) == (True, False)
    assert b"corechecker replay simulated-0/evidence-1.safetensors" in files["README.txt"]
    assert (folder / "v.zip").stat().st_mode & 0o077 == 0


def test_what_cannot_be_bundled_is_explained_and_leaves_no_file(tmp_path):
    healthy = Pretended(tmp_path / "healthy").start().train(1).end().run_dir
    scan = shutil.copy(FIXTURES / "scan-v1.json", tmp_path)
    (tmp_path / "folder.zip").mkdir()
    before = sorted(tmp_path.iterdir())
    cases = {
        "nothing for a vendor": [healthy, "--bundle", tmp_path / "v.zip"],
        "ends in .zip": ["--bundle", scan, healthy],
        "goes with --bundle": [scan, "--with-evidence"],
        "was not written": [scan, "--bundle", tmp_path / "folder.zip"],
    }
    for said, arguments in cases.items():
        status, _, errors = command("report", *arguments)
        assert (status, said in errors, sorted(tmp_path.iterdir())) == (2, True, before)
