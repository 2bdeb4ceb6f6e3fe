"""python -m eval.megatron, its scripts, and the ranks that it starts."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from eval import overhead
from eval.errors import UsageError
from eval.megatron import command, prepare
from eval.megatron.ranks import Ranks
from eval.models import MODELS, config_of
from eval.plan import Key, Plan
from eval.results import Results
from tests.megatron.test_prepare import save_tiny

FOLDER = Path(command.__file__).parent
SCRIPTS = {"llama3_1": "llama3.1-8b", "qwen2_5": "qwen2.5-7b", "qwen3": "qwen3-8b"}
SMS = 132


@pytest.fixture
def evaluate(on_four, tmp_path, monkeypatch):
    """Runs the command on the shared ranks, with only these trials."""
    monkeypatch.setattr(command, "Ranks", lambda size, on_gpu: contextlib.nullcontext(on_four))

    def run(keys, *more):
        monkeypatch.setattr(Plan, "trials", lambda self: keys)
        arguments = ["--model", "qwen3-8b", "--scale", "tiny", "--tokens", "16", *more]
        status = command.main([*map(str, arguments), "--out", str(tmp_path / "out")])
        return status, Results.load(tmp_path / "out/results.json")

    return run


def test_a_tiny_campaign_names_ranks_and_sms(evaluate, tmp_path):
    keys = [Key("replay", "nan", number) for number in range(8)]
    keys += [Key("onset", "nan", 0), Key("interval", "every=4 strikes=1", 0)]
    keys += [
        Key("element", "1", 0),
        Key("onset-steps", "nan", 0),
        Key("steps", "nan", 0),
        Key("training", "nan", 0),
    ]
    status, results = evaluate(keys, "--training-steps", 2, "--batch", 1)
    assert (status, results.pending, results.settings["sm_ids"]) == (0, 0, 4 * SMS)
    *replays, late, steps, training = results.trials
    assert len({trial.planted[0] // SMS for trial in replays if trial.rightly_named}) > 1
    assert not any(trial.wrongly_named or trial.problem for trial in results.trials)
    assert (late.named, late.exact) == (late.planted, True)
    assert (steps.convicted, steps.exact) == (steps.planted, True)
    assert (training.rightly_named, training.exact) == (True, True)
    assert training.losses["healthy"] == training.losses["protected"] != training.losses["faulty"]
    assert training.held_out["healthy"] == training.held_out["protected"]
    page = (tmp_path / "out/report.html").read_text()
    assert "4 ranks, at TP=2, PP=2" in page
    assert "Simulated" in page


@pytest.mark.slow
def test_a_campaign_runs_on_what_was_prepared(evaluate, tmp_path, monkeypatch):
    """Its loss is Hugging Face's, so the weights and the tokens have both arrived."""
    model = save_tiny(tmp_path / "weights", "llama")
    monkeypatch.setitem(MODELS, "smollm2-135m", {"config": model.config.to_dict(), "hub_id": ""})
    monkeypatch.setattr("eval.report.write", lambda *_: None)
    (tmp_path / "text.txt").write_text("the " * 200)
    given = ["--weights", tmp_path / "weights", "--data", tmp_path / "text.txt"]
    given += ["--model", "smollm2-135m", "--prepared", tmp_path / "prepared", "--training-steps", 2]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    _, results = evaluate([Key("training", "no-fault", 0)], *given)
    ids = torch.tensor([prepare.read_description(tmp_path / "weights")[1].encode("the " * 17)])
    expected = model(ids, labels=ids).loss.item()
    assert results.trials[0].losses["healthy"][0] == pytest.approx(expected, rel=0.03)


@pytest.mark.parametrize("seconds", [13, pytest.param(999, marks=pytest.mark.slow)])
def test_all_ranks_time_the_same_blocks(on_four, seconds):
    measured = on_four.call("tests.megatron.timed:measure", seconds)
    assert all(each["modes"] == measured[0]["modes"] for each in measured)
    last = measured[-1]
    assert last["modes"]["every=1"]["overhead"]["median"] == 1
    assert last["unprotected_peak_bytes"] == 3
    assert min(last["split_s"]["every=1"].values()) > 0
    assert "every=1" in overhead.describe("tiny", last)
    assert seconds < 100 or list(last["skipped"]) == ["sdcguard"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--scale", "full"], "needs 4 GPU(s), and torch sees 0"),
        (["--scale", "tiny", "--tp", "4"], "Give a --tp that divides"),
        (["--scale", "full", "--pp", "5"], "has 36 layers"),
    ],
)
def test_a_layout_that_cannot_run_is_refused(arguments, message, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    assert command.main(["--model", "qwen3-8b", "--out", str(tmp_path / "out"), *arguments]) == 2
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_a_rank_that_dies_ends_the_others():
    with Ranks(2) as ranks:
        pids = ranks.call("os:getpid")
        with pytest.raises(UsageError, match="process died"):
            ranks.call("tests.megatron.jobs:die_or_hang", 1)
    for pid in pids:
        with pytest.raises(ProcessLookupError):
            os.kill(pid, 0)


@pytest.mark.parametrize(("script", "name"), SCRIPTS.items())
def test_each_model_has_its_scripts(script, name):
    for kind, module in (("prepare", "eval.megatron.prepare"), ("eval", "eval.megatron")):
        path, echoing = FOLDER / f"{kind}_{script}.sh", os.environ | {"PYTHON": "echo"}
        said = subprocess.check_output([path, "--data", "mine"], env=echoing, text=True)
        assert said.startswith(f"-m {module} --model {name} ")
        assert said.endswith(" --data mine\n")
    command._require_divisible(name, config_of(name), tp=2, pp=2)


@pytest.mark.slow
def test_a_script_runs_its_own_four_ranks(tmp_path):
    sizes = shlex.split("--plan short --replay-trials 1 --element-trials 1")
    script = [FOLDER / "eval_qwen2_5.sh", "--scale", "tiny", "--out", tmp_path, *sizes]
    subprocess.run(script, env=os.environ | {"PYTHON": sys.executable}, cwd=tmp_path, check=True)
    assert json.loads((tmp_path / "results.json").read_text())["pending"] == 0
