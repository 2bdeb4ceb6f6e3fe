"""The two commands that evaluate reruns, at their smallest."""

import pytest

from corechecker.runtime import trigger
from eval import gross_faults, rerun_rate

pytestmark = pytest.mark.slow


def test_a_nan_spoils_an_unprotected_run_and_none_with_reruns(capsys):
    assert gross_faults.main(["--trials=1", "--steps=3"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if "%" in line]
    healthy = {name.strip("| "): share == "1 (100%)" for name, share, *_ in rows}
    assert not healthy["unprotected"]
    assert [healthy[f"every={every}, rerun=True"] for every in (1, 4, 100)] == [True] * 3


def test_the_rate_of_reruns_is_held_to_its_target(capsys, monkeypatch):
    arguments = ["--model=llama3.2-1b", "--scale=tiny", "--steps=3", "--tokens=16"]
    assert rerun_rate.main(arguments) == 0
    assert "0 of 3 steps were run again" in capsys.readouterr().out
    monkeypatch.setattr(trigger, "FAR_ABOVE", (0.5, 0.5, 0.5))
    assert rerun_rate.main(arguments) == 1
