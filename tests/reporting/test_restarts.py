"""The report of a job that was restarted, and the command that restarts one."""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest

import corechecker
from corechecker.distributed import _answered
from corechecker.record import journal
from corechecker.reporting import restart_command as module
from corechecker.reporting.restart_command import restart_command
from tests.recovery.support import command
from tests.reporting.support import FAULT, events, finding, log_in, run, small_model, step, verdict

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def restarted(tmp_path, monkeypatch):
    monkeypatch.setenv(journal.LAUNCHED, "{}")
    with pytest.warns(RuntimeWarning):
        run(tmp_path, faulty=[2])
    return Path(shutil.copy(FIXTURES / "journal-v1.jsonl", tmp_path))


def test_the_report_and_its_page_show_restarts_and_lost_steps(restarted, tmp_path):
    with pytest.warns(RuntimeWarning):  # the run that this journal tells of
        run(tmp_path / "run", steps=6, faulty=[5])
    start, *rest = events(log_in(tmp_path / "run"))
    lines = [each | {"time": "2026-12-27T10:36:37.000Z"} for each in (start, *rest)]
    log_in(tmp_path).write_text("".join(f"{json.dumps(each)}\n" for each in lines))
    shutil.rmtree(tmp_path / "run")
    status, out, _ = command("report", tmp_path, "--json", "--html", tmp_path / "page.html")
    (restart,) = json.loads(out)["restarts"]
    assert (status, restart["step"], restart["devices"]) == (1, 5, ["simulated-1"])
    assert (restart["ranks"], restart["resumed_step"], restart["lost_steps"]) == (2, 4, 1)
    for text in command("report", tmp_path)[1], (tmp_path / "page.html").read_text():
        for words in "rolled back to step 4", "1 step lost", "The job finished", "has rolled that":
            assert words in text


@pytest.mark.parametrize(
    "change",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data,
        lambda data: data.decode().encode("utf-16"),
        lambda data: data + b'\n{"event": "fou',
    ],
    ids=["crlf", "bom", "utf-16", "torn"],
)
def test_a_journal_that_was_saved_again_or_torn_reads_the_same(restarted, change):
    records = journal.read([restarted])
    restarted.write_bytes(change(restarted.read_bytes()))
    assert journal.read([restarted]) == records


def test_a_journal_of_a_later_release_is_mentioned(restarted, tmp_path):
    restarted.write_text(restarted.read_text().replace('"version": 1', '"version": 9'))
    status, out, _ = command("report", tmp_path)
    assert (status, "Upgrade corechecker" in out) == (1, True)


@pytest.mark.parametrize(
    ("ranks", "words", "told"),
    [
        (1, "python a$b.py --max_tokens 5", "python 'a$b.py' --max_tokens 5"),
        (
            1,
            "python t.py --hub_token x --password=y",
            """--hub_token "$HUB_TOKEN" --password="$P""",
        ),
        (1, "python", "-- YOUR_COMMAND"),
        (3, "python bin/torchrun --nproc-per-node 3 t.py", "--nproc-per-node '{gpus}' t.py"),
        (3, "python -m torch.distributed.run --nproc_per_node=3 t.py", "_node='{gpus}' t.py"),
        (3, "python accelerate launch t.py", "launch --num_processes='{gpus}' t.py"),
        (3, "slurmstepd", "-- YOUR_COMMAND"),
    ],
)
def test_the_error_gives_the_jobs_own_command(monkeypatch, ranks, words, told):
    monkeypatch.setattr(sys, "orig_argv", words.split())
    monkeypatch.setattr(Path, "read_bytes", lambda _: f"{words} ".replace(" ", "\0").encode())
    monkeypatch.setattr(module, "world_size", lambda: ranks)
    text = restart_command(verdict(finding()), "/a run")
    assert "corechecker run --run-dir '/a run' --resume --exclude GPU-a1 -- " in text
    assert told in text
    assert restart_command(verdict(finding(tied_with=(1,))), None) is None


def page_of(folder):
    assert command("report", folder, "--html", folder / "page.html")[0] == 1
    return (folder / "page.html").read_text()


@pytest.mark.parametrize("word", ["--wandb-key=KEY1", "https://me:KEY1@a/b", "a -- KEY1 && b"])
def test_the_log_and_the_page_hold_no_argument_and_no_exceptions_text(tmp_path, monkeypatch, word):
    monkeypatch.setattr(sys, "orig_argv", ["python", "KEY2.py", word])
    with corechecker.protect(model := small_model(), run_dir=tmp_path) as checker:
        with pytest.raises(OSError, match="KEY3"), checker.step():
            raise OSError("no access to\nhttps://a/b?key=KEY3")
        with pytest.raises(corechecker.CorruptionError, match=r"(?s)KEY2.*KEY1"):
            step(checker, model, FAULT)
    for text in log_in(tmp_path).read_text(), page_of(tmp_path):
        assert "KEY" not in text
        assert "the step raised OSError" in text
        assert "--exclude simulated-0 -- YOUR_COMMAND" in text


@pytest.mark.parametrize(
    ("failing", "error", "stored"),
    [
        ("runtime.checks.Checks.conclude", OSError, "could not be concluded: OSError"),
        ("devices.SimulatedDevice.drain", RuntimeError, "could not be read: RuntimeError"),
        ("distributed.Peers.all_reduce_max", RuntimeError, "did not answer: RuntimeError"),
    ],
)
def test_they_hold_no_text_of_an_exception_at_the_end_of_a_step(
    tmp_path, monkeypatch, failing, error, stored
):
    def refuse(*args, **kwargs):
        with _answered() if "Peers" in failing else contextlib.nullcontext():
            raise error("no access to /home/KEY/.triton")

    with corechecker.protect(model := small_model(), run_dir=tmp_path) as checker:
        with pytest.raises(corechecker.CorruptionError):
            step(checker, model, FAULT)
        monkeypatch.setattr(f"corechecker.{failing}", refuse)
        with pytest.raises(corechecker.CheckError, match="KEY"):
            step(checker, model)
    for text in log_in(tmp_path).read_text(), page_of(tmp_path):
        assert "KEY" not in text
        assert stored in text


def test_the_page_of_an_earlier_releases_log_leaves_them_out_too(tmp_path):
    with pytest.warns(RuntimeWarning):
        run(tmp_path, faulty=[2])
    *before, last, end = events(log := log_in(tmp_path))
    restart = "cd '/KEY1 -- a' && corechecker run --resume -- python t.py -- key=KEY2"
    last |= {"restart": restart, "problem": "on rank 1, the step raised OSError('KEY3')"}
    log.write_text("".join(f"{json.dumps(each)}\n" for each in (*before, last, end)))
    assert "KEY" not in page_of(tmp_path)
    assert "corechecker run --resume -- YOUR_COMMAND" in page_of(tmp_path)
    assert json.loads(command("report", tmp_path, "--json")[1])["runs"][0]["restart"] == restart
