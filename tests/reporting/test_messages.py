"""What a run says: two lines if it is healthy, and an error that can be acted on if not."""

import logging
import shlex

import pytest

import corechecker
from corechecker import CorruptionError
from corechecker.reporting.explanation import explain
from corechecker.text import percent
from tests.reporting.support import FAULT, finding, run, small_model, step, verdict


def test_the_error_says_where_what_is_in_doubt_and_what_to_run(tmp_path):
    model, folder = small_model(), tmp_path / "my run; $(true)"
    checker = corechecker.protect(model, run_dir=folder, every=3)
    for _ in range(6):
        step(checker, model)
    with pytest.raises(CorruptionError) as caught:
        step(checker, model, FAULT)
    text = str(caught.value)
    repaired = sum(f.outcome == "repaired" for f in caught.value.findings)
    assert text.startswith("Silent data corruption in step 6.\nsimulated-0 (host ")
    assert "SM 17 is convicted" in text
    assert f"{repaired} wrong and repaired" in text
    assert "In doubt: steps 4 to 6, after step 3 was checked and clean." in text
    assert "gradients may be wrong" not in text
    lines = text.split("Next:\n")[1].splitlines()
    commands = [shlex.split(line, comments=True) for line in lines if line.startswith(" ")]
    assert ["corechecker", "report", str(folder)] in commands
    (evidence,) = folder.glob("*.safetensors")
    assert ["corechecker", "replay", str(evidence), "--device", "simulated"] in commands


@pytest.mark.parametrize(
    ("fields", "said", "unsaid"),
    [
        ({"check": "twin", "op": "silu"}, "forward silu of 'mlp.up' gave another result", "tile"),
        ({"check": "recompute", "outcome": "unresolved"}, "gradients may be wrong", "tile"),
        ({"check": "recompute", "op": "checkpoint"}, "recompute=False", "memory"),
        ({"check": "recompute", "op": "saved"}, "changed in memory, at 'mlp.up'", "differed"),
        ({"check": "scan", "op": "fp32", "sm": 9}, "SM 9 failed the scan", "vote"),
        ({"check": "new", "outcome": "novel"}, "Findings: 1 novel.", "tile"),
        ({"check": "replica", "outcome": "unresolved", "tied_with": (4,)}, "may be sound", "move"),
        ({"host": "a\x1b[2J\nb"}, r"host a\x1b[2J\nb,", "\x1b"),
    ],
)
def test_the_error_fits_each_check(fields, said, unsaid):
    text = explain(verdict(finding(**fields)), None)
    assert said in text
    assert unsaid not in text
    assert "CUDA_VISIBLE_DEVICES=GPU-a1 corechecker scan" in text
    assert "every step of this run up to step 7" in text


def test_the_error_stays_short_and_gives_true_totals(tmp_path):
    for rank in (5, 55):
        (tmp_path / f"evidence-0-rank{rank}-0.safetensors").touch()
    totals = {f"GPU-{n}": {"repaired": 5000} for n in range(300)}
    text = explain(
        verdict(*(finding(device=f"GPU-{n}", tile=(0, 0, 0)) for n in range(99)), totals=totals),
        tmp_path,
    )
    assert len(text.splitlines()) < 40
    assert "5,000 wrong and repaired" in text
    assert "And 292 more GPUs." in text
    assert f"corechecker replay {tmp_path}/evidence-0-rank5-0.safetensors " in text


def test_a_healthy_run_prints_two_lines_that_can_be_silenced(capsys, monkeypatch, caplog):
    monkeypatch.setattr(logging.getLogger(), "handlers", [])
    run(None, steps=4, every=2)
    out, err = capsys.readouterr()
    first, last = err.splitlines()
    assert not out
    assert "checking one step in 2" in first
    assert "no corruption found, with 2 of 4 steps checked (6 GEMMs" in last
    assert "simulated" in last
    with caplog.at_level(logging.WARNING, logger="corechecker"):
        run(None)
    assert capsys.readouterr() == ("", "")


@pytest.mark.parametrize(
    ("options", "said"),
    [({"steps": 0}, "NOTHING WAS CHECKED"), ({"faulty": [1]}, "Convicted: SM 17 of simulated-0.")],
)
def test_bad_news_is_a_warning_and_goes_to_the_programs_own_handlers(options, said, capsys, caplog):
    run(None, **options)
    assert [record.levelname for record in caplog.records] == ["INFO", "WARNING"]
    assert said in caplog.messages[1]
    assert "no corruption" not in caplog.text
    assert not capsys.readouterr().err


def test_rounding_claims_neither_all_nor_nothing():
    shares = 0, 1e-6, 0.5, 0.9876, 0.99999, 1
    assert [*map(percent, shares)] == ["0%", "under 0.1%", "50%", "98.8%", "over 99.9%", "100%"]
