"""``corechecker report``, on the logs of real runs and on what becomes of such files."""

import contextlib
import errno
import gzip
import io
import json
import os
import shutil
import sys
from pathlib import Path

import hypothesis
import hypothesis.strategies as st
import pytest
import torch
import torch.distributed as dist

import corechecker
from corechecker import cli
from corechecker.faults import Fault
from corechecker.record.timeline import MOST_SPANS, Timeline
from corechecker.reporting import page
from corechecker.reporting.summary import summarise
from tests.processes import on_ranks
from tests.reporting.support import FAULT, events, log_in, run, small_model, step

FIXTURES = Path(__file__).parent.parent / "fixtures"
ONE_STRIKE = Fault(sm=17, bit=28, strikes=1, phase="forward")


@pytest.fixture
def report(monkeypatch, capsys):
    """Returns the status, the output (parsed, with --json) and the errors."""

    def call(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["corechecker", "report", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_:
            cli.main()
        out, err = capsys.readouterr()
        return exit_.value.code, json.loads(out) if "--json" in arguments else out, err

    return call


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("healthy")
    run(folder, steps=4, every=2)
    return folder


@pytest.fixture(scope="module")
def faulty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("faulty")
    return folder, run(folder, steps=6, faulty=[4], every=2, name="[red]up\x1b[2J")


def checks_of(out):
    """What follows the outcome."""
    return out.split("\n\nWhat the checks found\n")[1]


def test_a_clean_run_says_how_much_was_checked_and_that_it_was_simulated(report, healthy):
    status, out, _ = report(healthy)
    assert status == 0
    headline = "CLEAN. No finding, with 2 of 4 steps checked. 1 step followed the last check."
    assert checks_of(out).startswith(f"{headline}\nThe GPU was simulated")
    (only,) = report(healthy, "--json")[1]["runs"]
    assert [span["checked"] for span in only["timeline"]] == [1, 0, 1, 0]


def test_corruption_comes_first_with_names_as_text(report, healthy, faulty):
    status, out, _ = report(healthy, faulty[0])
    assert status == 1
    assert out.startswith("MODEL IN DOUBT.")
    assert checks_of(out).startswith("CORRUPTION. Convicted: SM 17 of simulated-0.")
    assert "[17]" in out
    assert r"[red]up\x1b[2J" in out
    assert "\x1b" not in out
    assert "In doubt: steps 3 to 5, after step 2 was checked and clean." in out


def test_json_agrees_with_the_checkers_own_report(report, faulty):
    folder, own = faulty
    status, out, _ = report(folder, "--json")
    assert (status, out["faulty_sms"], out["findings"]) == (1, own.faulty_sms, own.findings_total)
    (only,) = out["runs"]
    for name in ("steps", "steps_checked", "gemms_checked", "tiles_replayed", "simulated"):
        assert only[name] == getattr(own, name)
    for measure, shares in own.coverage.items():
        assert only["coverage"].get(measure, {}) == pytest.approx(shares, abs=1e-5)
    assert [span["checked"] for span in only["timeline"]] == [1, 0, 1, 0, 1, 1]
    assert [span["first_step"] for span in only["timeline"] if span["findings"]] == [4]


def test_a_fault_is_a_one_off_until_it_comes_again(report, tmp_path):
    run(tmp_path / "first", faulty=[1], fault=ONE_STRIKE)
    shutil.copytree(tmp_path / "first", tmp_path / "backup")
    _, out, _ = report(tmp_path, tmp_path / "first", "--json")
    assert [(gpu["pattern"], gpu["findings"]) for gpu in out["gpus"]] == [("one-off", 1)]
    assert "counted once" in out["notes"][0]
    run(tmp_path / "second", faulty=[1], fault=ONE_STRIKE)
    status, out, _ = report(tmp_path)
    assert status == 1
    assert "Recurring: 2 findings in 2 runs." in out


def test_neither_an_older_copy_nor_a_link_hides_a_finding(faulty, tmp_path):
    folder, own = faulty
    lines = log_in(folder).read_text().splitlines(keepends=True)
    (tmp_path / "first line.jsonl").write_text(lines[0])
    (tmp_path / "older but larger.jsonl").write_text("".join(lines[:4]) + "\n" * 10**5)
    (tmp_path / "node").symlink_to(folder)
    (tmp_path / "loop").symlink_to(tmp_path)
    (only,) = summarise([tmp_path]).runs
    assert (only.findings, only.last_clean_step) == (own.findings_total, 2)
    assert only.gemms_checked == own.gemms_checked


def four_ranks(folder):
    model, said = small_model(), io.StringIO()
    options = {"run_dir": folder, "replicas_every": 0, "evidence": False}
    with contextlib.redirect_stderr(said), corechecker.protect(model, **options) as checker:
        step(checker, model)
        with contextlib.suppress(corechecker.CorruptionError):
            step(checker, model, *[FAULT] * (dist.get_rank() == 2))
    return checker.report().findings_total, len(said.getvalue().splitlines())


def test_ranks_merge_and_a_missing_one_hides_nothing(report, tmp_path):
    (total, *_), lines_said = zip(*on_ranks(4, four_ranks, tmp_path), strict=True)
    assert lines_said == (2, 0, 0, 0)
    _, whole, _ = report(tmp_path, "--json")
    assert [(r["ranks"], r["steps_checked"]) for r in whole["runs"]] == [([0, 1, 2, 3], 2)]
    assert (whole["findings"], whole["notes"], len(whole["gpus"])) == (total, [], 4)
    next(tmp_path.glob("events-*-rank2-*")).unlink()
    status, out, _ = report(tmp_path, "--json")
    assert (status, out["faulty_sms"], out["findings"]) == (1, {"simulated-2": [17]}, total)
    assert out["runs"][0]["missing_ranks"] == out["gpus"][0]["ranks"] == [2]
    assert "rank 2 is missing" in out["notes"][0]


@pytest.mark.parametrize(
    ("change", "note"),
    [
        (lambda data: data.replace(b"\n", b"\r\n"), None),
        (lambda data: b"\xef\xbb\xbf" + data, None),
        (lambda data: data.decode().encode("utf-16"), None),
        (lambda data: data + b'{"event":"step","ti', "torn last line"),
        (lambda data: data + b'\n{"event":"invented later"}\n' + data, "counted once"),
    ],
    ids=["crlf", "bom", "utf-16", "torn", "joined"],
)
def test_an_odd_file_is_read_and_what_was_left_out_is_mentioned(
    report, healthy, faulty, tmp_path, change, note
):
    for folder in (healthy, faulty[0]):
        (tmp_path / "log.jsonl").write_bytes(change(log_in(folder).read_bytes()))
        status, out, _ = report(tmp_path, "--json")
        expected, original, _ = report(folder, "--json")
        assert (status, out["headline"]) == (expected, original["headline"])
        assert out["gpus"] == original["gpus"]
        assert [str(note) in text for text in out["notes"]] == [True] * bool(note)


def test_a_log_cut_anywhere_is_never_clean_once_a_finding_has_begun(faulty, tmp_path):
    data = log_in(faulty[0]).read_bytes()
    finding = data.index(b'{"event":"conviction"')
    for cut in [*range(0, len(data), 97), *range(finding + 1, finding + 30)]:
        (tmp_path / "events-0-rank0.jsonl").write_bytes(data[:cut])
        summary = summarise([tmp_path])
        assert summary.notes
        assert summary.verdict != "clean" or cut <= finding
    (tmp_path / "events-0-rank0.jsonl").write_bytes(data[:finding])
    assert summarise([tmp_path]).verdict == "clean"


@hypothesis.given(st.data())
@hypothesis.settings(max_examples=30)
def test_a_field_of_any_type_is_reported_and_never_crashes(faulty, tmp_path, data):
    lines = events(log_in(faulty[0]))
    line = data.draw(st.sampled_from(lines))
    name = data.draw(st.sampled_from(sorted(set(line) - {"version"})))
    line[name] = data.draw(st.sampled_from([None, "\ud800", -1, 10**30, 0.5, [], ["x"], {"a": []}]))
    (tmp_path / "events-0-rank0.jsonl").write_text("".join(json.dumps(e) + "\n" for e in lines))
    summary = summarise([tmp_path])
    assert json.loads(summary.to_json())["verdict"] != "clean"
    assert page.render(summary).encode()


def test_what_was_not_checked_or_cannot_be_read_is_never_clean(report, healthy, tmp_path):
    (tmp_path / "empty").mkdir()
    (tmp_path / "empty" / "config.json").write_text('{"format": "other"}')
    run(tmp_path / "idle", steps=0)
    lines = log_in(healthy).read_text().splitlines(keepends=True)
    (tmp_path / "damaged.jsonl").write_text("".join([*lines[:4], "garbage\n", *lines[4:]]))
    (tmp_path / "zipped").mkdir()
    (tmp_path / "zipped" / "events-0-rank0.jsonl.gz").write_bytes(gzip.compress(b"{}"))
    cases = {
        "zipped": ".gz cannot be read",
        "empty": "holds no event log",
        "idle": "Nothing was checked",
        "damaged.jsonl": "first line 5",
        "empty/config.json": "not a corechecker report",
    }
    for name, said in cases.items():
        for others in ([], [healthy]):
            status, out, _ = report(tmp_path / name, *others)
            assert (status, said in out) == (2, True)
            assert out.startswith(("MODEL UNCONFIRMED", "NO VERDICT"))
            assert checks_of(out).startswith("COULD NOT CHECK")


def test_other_signs_of_a_lost_finding_are_never_clean(report, healthy, tmp_path):
    log = Path(shutil.copy(log_in(healthy), tmp_path))
    evidence = tmp_path / "evidence-20270101T000000Z-rank0-0.safetensors"
    evidence.touch()
    assert (report(tmp_path)[0], report(log)[0]) == (2, 0)
    evidence.unlink()
    log.write_bytes(log.read_bytes() + bytes(300))
    assert report(tmp_path)[0] == 2


@pytest.mark.parametrize("flags", [[], ["--json"]])
@pytest.mark.parametrize("code", [errno.EPIPE, errno.ENOSPC])
def test_output_that_fails_is_not_corruption(healthy, tmp_path, monkeypatch, code, flags):
    class Refusing(io.StringIO):
        def write(self, text):
            raise OSError(code, os.strerror(code))

    monkeypatch.setattr(sys, "stdout", Refusing())
    page = tmp_path / "page.html"
    monkeypatch.setattr(
        sys, "argv", ["corechecker", "report", str(healthy), f"--html={page}", *flags]
    )
    with pytest.raises(SystemExit, match="2"):
        cli.main()
    assert page.exists()


def test_bad_input_is_explained(report, healthy, tmp_path):
    log = log_in(healthy).read_text()
    (tmp_path / "new.jsonl").write_text(log.replace('"version":2', '"version":3'))
    status, out, _ = report(tmp_path, healthy)
    assert (status, "Upgrade corechecker" in out) == (2, True)
    cases = {
        "does not exist": [tmp_path / "nowhere"],
        "cannot be written": [healthy, "--html", tmp_path],
        "would write over": ["--html", log_in(healthy), healthy],
    }
    for said, arguments in cases.items():
        status, _, err = report(*arguments)
        assert (status, said in err) == (2, True)
    assert log_in(healthy).read_text() == log


def test_stored_reports_are_read_and_not_counted_twice(report, faulty, tmp_path):
    status, out, _ = report(FIXTURES / "report-v1.json", "--json")
    assert (status, out["faulty_sms"], out["findings"]) == (1, {"simulated-0": [17]}, 2)
    folder, own = faulty
    (tmp_path / "mine.json").write_text(
        json.dumps(json.loads(own.to_json()), sort_keys=True, indent=99)
    )
    for paths in ([tmp_path], [tmp_path, folder]):
        status, out, _ = report(*paths, "--json", "--html", tmp_path / "new" / "page.html")
        assert (status, out["findings"], len(out["runs"])) == (1, own.findings_total, 1)
    (tmp_path / "mine.json").write_text(run(None).to_json())
    assert report(tmp_path)[0] == 0
    (tmp_path / "mine.json").write_text(run(None, steps=0).to_json())
    assert report(tmp_path)[0] == 2
    with corechecker.protect(torch.nn.Identity()) as checker:
        with checker.step():
            torch.eye(2) @ torch.eye(2)
        with pytest.raises(corechecker.CheckError), checker.step():
            pass
    (tmp_path / "mine.json").write_text(checker.report().to_json())
    assert report(tmp_path)[0] == 2


def test_version_1_of_the_log_gives_a_summary_with_all_that_each_version_had(report, monkeypatch):
    monkeypatch.chdir(FIXTURES)
    status, out, _ = report("events-v1.jsonl", "--json")
    *earlier, newest = (
        json.loads((FIXTURES / f"summary-v{n}.json").read_text()) for n in (1, 2, 3)
    )
    assert (status, out) == (1, newest)
    lists = {name: out.pop(name) for name in ("runs", "gpus", "restarts")}
    for old in earlier:
        for name in lists.keys() & old.keys():
            for now, then in zip(lists[name], old.pop(name), strict=True):
                assert now.items() >= then.items()
        assert out.items() > (old | {"version": 3}).items()


@pytest.mark.parametrize(
    ("name", "start", "said"),
    [
        ("model.safetensors", b"", "over the limit of 64 MiB"),
        ("events-0-rank0.jsonl", b"", "over the limit of 4 MiB"),
        ("r.json", b'{"format":"corechecker-report","findings":' + b"[" * 200_000, "64 levels"),
    ],
    ids=["size", "line", "nesting"],
)
def test_a_file_past_the_limits_is_refused(report, tmp_path, name, start, said):
    (tmp_path / name).write_bytes(start)
    os.truncate(tmp_path / name, len(start) or 3 << 30)
    status, out, _ = report(tmp_path / name)
    assert (status, said in out) == (2, True)


@hypothesis.given(st.lists(st.sets(st.integers(0, 10**4) | st.integers(0, 99)), max_size=3))
@hypothesis.settings(max_examples=30)
def test_timelines_merge_without_loss_in_bounded_room(ranks):
    merged = Timeline()
    for steps in ranks:
        own = Timeline()
        for index in steps:
            own.at(index)["logged"] += 1
        merged.add_rank(own)
    spans, every = merged.spans(), [index for steps in ranks for index in steps]
    assert len(spans) <= MOST_SPANS
    assert sum(span.findings for span in spans) == len(every)
    for span in spans:
        assert span.findings == sum(span.first_step <= index <= span.last_step for index in every)
