"""What the reader makes of folders that hold more, or less, than one whole log."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import corechecker
from corechecker import policy
from corechecker.record import markers, reader
from corechecker.reporting.summary import summarise
from tests.record.test_agreement import log, save
from tests.recovery.support import command
from tests.reporting.support import FAULT, log_in, small_model, step

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.mark.parametrize(("before", "faulty", "after"), [(20, 20, 1), (2, 1, 20)])
def test_a_log_that_was_moved_away_hides_no_finding(tmp_path, before, faulty, after):
    model, options = small_model(), {"evidence": False, "on_fault": "continue"}
    with corechecker.protect(model, run_dir=tmp_path, **options) as checker:
        for index in range(before + after):
            if index == before:
                log_in(tmp_path).rename(tmp_path / "moved.jsonl")
            step(checker, model, *[FAULT] * (index == faulty))
    assert summarise([tmp_path]).findings == checker.report().findings_total > 0
    assert list(policy.condemned(reader.read([tmp_path], steps=False).gpus)) == ["simulated-0"]


def test_a_file_goes_by_its_own_format_and_not_by_one_within_it(tmp_path):
    log(tmp_path, "simulated-0")
    replay = json.loads((FIXTURES / "replay-v1.json").read_text())
    (tmp_path / "theirs.json").write_text(json.dumps({"last": replay}))
    assert summarise([tmp_path]).verdict == "clean"
    log(tmp_path, "simulated-0", sm=None)
    (tmp_path / "sorted.json").write_text(json.dumps(replay, sort_keys=True))
    (why,) = policy.condemned(reader.read([tmp_path]).gpus).values()
    assert why == f"SM 77 convicted, in {tmp_path / 'sorted.json'}"


def test_one_source_does_not_make_up_for_another(tmp_path):
    log(tmp_path / "healthy", "simulated-0")
    saved = save(tmp_path / "other")
    assert command("report", tmp_path / "healthy", tmp_path / "other")[0] == 2
    log(tmp_path / "faulty", "simulated-0", sm=None)
    markers.mark_suspect(saved, "a finding came")
    status, _, errors = command("devices", "--healthy", "--simulated=2", *tmp_path.iterdir())
    assert (status, "the note that names the GPU is not beside it" in errors) == (2, True)


def test_a_failed_scan_alone_is_corruption(tmp_path):
    shutil.copy(FIXTURES / "scan-v1.json", tmp_path)
    status, out, _ = command("report", tmp_path, "--html", tmp_path / "page.html")
    assert (status, "Convicted: SM 77 of simulated-0" in out, "simulated" in out) == (1, True, True)


def test_a_checker_opens_beside_pipes_that_have_our_names(tmp_path):
    log(tmp_path, "simulated-0")
    for name in "journal-0.jsonl", "events-0-rank0-0.jsonl":
        os.mkfifo(tmp_path / name)
    with corechecker.protect(model := small_model(), run_dir=tmp_path) as checker:
        step(checker, model)
    (lost,) = reader.read([tmp_path]).damage
    assert "Not a regular file" in lost


def test_a_run_that_reads_no_stored_file_needs_no_msgspec(tmp_path, monkeypatch):
    """gpu-check must run on a machine that lacks it."""
    monkeypatch.setitem(sys.modules, "msgspec", None)
    checker = corechecker.protect(model := small_model(), run_dir=tmp_path)
    with checker, pytest.raises(corechecker.CorruptionError):
        step(checker, model, FAULT)
    imports = "import sys, corechecker.reporting.summary; sys.exit('msgspec' in sys.modules)"
    subprocess.run([sys.executable, "-c", imports], check=True)
