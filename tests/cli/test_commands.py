"""The command line, the example and the wheel, run as a user runs them."""

import json
import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

from corechecker import cli
from corechecker.devices.simulated import arithmetic
from corechecker.devices.simulated import device as simulated
from corechecker.reporting.summary import summarise
from hf_patches import finetune
from tests.models import same_weights

ROOT = Path(__file__).parents[2]
SMOL = "HuggingFaceTB/SmolLM2-135M"


@pytest.fixture
def call(monkeypatch, capsys):
    """Runs a main() with these arguments. Returns its status, output and errors."""

    def run(main, *arguments):
        monkeypatch.setattr(sys, "argv", ["command", *map(str, arguments)])
        try:
            status = main()
        except SystemExit as exit_:
            status = exit_.code
        return status, *capsys.readouterr()

    yield run
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """A tiny model with a byte tokenizer, as save_pretrained writes them."""
    path = tmp_path_factory.mktemp("[bold]model")
    config = transformers.LlamaConfig(
        vocab_size=384,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
    )
    transformers.LlamaForCausalLM(config).save_pretrained(path)
    transformers.ByT5Tokenizer().save_pretrained(path)
    return path


def python(*arguments, cwd, **environment):
    command = [sys.executable, *map(str, arguments)]
    return subprocess.run(
        command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True
    )


def test_demo_on_the_real_model(call):
    status, out, errors = call(cli.main, "demo", "--json", "--steps=1", "--device=simulated")
    summary = json.loads(out)
    if "out of reach" in errors:
        pytest.skip("needs the hub, or the model in its cache")
    assert (status, summary["model"], summary["weights_equal"]) == (0, SMOL, True)
    assert summary["report"]["faulty_sms"] == {"simulated-0": [17]}
    healthy, faulty, repaired = summary["losses"].values()
    assert healthy == repaired != faulty
    assert healthy[0] < 4  # a trained model, on real text


def test_demo_on_a_folder(call, folder):
    status, out, _ = call(cli.main, "demo", "--model", folder, "--device=simulated")
    assert status == 0
    assert "[bold]model" in out.replace("\n", "")
    assert "16  [17]  18" in out
    assert "The repaired weights equal" in out
    assert "The unprotected weights differ" in out


def test_demo_fails_when_the_repair_does(call, folder, monkeypatch):
    monkeypatch.setattr(simulated._Stages, "replay", lambda *arguments: None)
    status, out, _ = call(cli.main, "demo", "--model", folder, "--device=simulated")
    assert status == 1
    assert "The repaired weights differ" in out


def test_the_wheel_runs_the_demo_outside_the_checkout_and_without_a_hub(tmp_path):
    built = python("-m", "build", "--wheel", "--no-isolation", "--outdir", tmp_path, cwd=ROOT)
    assert built.returncode == 0, built.stderr
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert all(name.startswith("corechecker") for name in wheel.namelist())
        wheel.extractall(tmp_path)
    result = python(
        "-m", "corechecker", "demo", cwd=tmp_path, HF_HUB_OFFLINE="1", HF_HUB_CACHE="empty"
    )
    assert result.returncode == 0, result.stderr
    assert "hub is out of reach" in result.stderr
    assert "small random Llama" in result.stdout


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["demo", "--model", "./missing"], "not a folder with a causal language model"),
        (["demo", "--model", ROOT / "docs"], "not a folder with a causal language model"),
        (["demo", "--model", "not/a/hub/id"], "neither a folder nor a model"),
        (["demo", "--steps=0"], "steps"),
        (["selftest", "--device=tpu"], "auto, cuda"),
        (["selftest", "--device=simulated", "--inject=sm=132"], "has no SM 132"),
        (["selftest", "--device=simulated", "--inject=sm=1,unit=shuffle"], "corechecker scan"),
        (["selftest", "--device=cuda:99"], "There is no cuda:99"),
    ],
)
def test_bad_input_is_exit_2_with_a_reason(call, arguments, complaint):
    status, out, errors = call(cli.main, *arguments)
    assert (status, out) == (2, "")
    assert complaint in errors
    assert "Traceback" not in errors


def test_selftest_says_when_no_gpu_was_tested(call):
    status, out, _ = call(cli.main, "selftest", "--device=simulated")
    assert status == 0
    assert "no GPU was tested" in out


def test_selftest_names_a_faulty_sm_and_exits_1(call, monkeypatch, tmp_path):
    monkeypatch.setenv("CORECHECKER_STATE_DIR", str(tmp_path))
    monkeypatch.setattr("corechecker.cli.selftest.DTYPES", ["fp32"])
    status, out, _ = call(cli.main, "selftest", "--device=simulated", "--inject=sm=77,bit=25")
    assert status == 1
    assert "SM 77 computed wrong results" in " ".join(out.split())
    assert "SM 77 convicted" in " ".join(call(cli.main, "devices")[1].split())


def test_a_failed_selftest_is_exit_2(call, monkeypatch):
    monkeypatch.setattr("corechecker.cli.selftest.DTYPES", ["fp32"])
    monkeypatch.setattr(arithmetic, "finish", lambda acc, gemm, torch_device: acc * 2)
    status, out, _ = call(cli.main, "selftest", "--device=simulated", "--json")
    assert (status, json.loads(out)["passed"]) == (2, False)


@pytest.mark.usefixtures("deterministic")
def test_the_example_trains_stops_and_repairs(call, folder, tmp_path):
    def run(name, *options):
        common = ["--model", folder, "--text", ROOT / "LICENSE", "--steps=2", "--batch-size=8"]
        return call(finetune.main, *common, "--out", tmp_path / name, *options)

    assert run("healthy")[0] == run("lora", "--lora=4", "--gradient-checkpointing")[0] == 0
    status, _, errors = run("stopped", "--inject=7")
    assert (status, "SM 7 is convicted" in errors) == (1, True)
    assert list(summarise([tmp_path / "stopped"]).faulty_sms.values()) == [[7]]
    assert not (tmp_path / "stopped" / "model.safetensors").exists()
    assert run("repaired", "--inject=7", "--on-fault=continue")[0] == 1
    load = transformers.AutoModelForCausalLM.from_pretrained
    assert same_weights(load(tmp_path / "repaired"), load(tmp_path / "healthy"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_example_reads_text_as_people_save_it(tmp_path, encoding):
    (tmp_path / "text").write_bytes("café\r\nau lait".encode(encoding))
    assert finetune.read_text(tmp_path / "text") == "café\nau lait"


@pytest.mark.parametrize(
    ("content", "complaint"),
    [(b"", "Lower --length"), (b"one\ncaf\xe9!", "line 2"), (b"a\0b\0", "not plain text")],
)
def test_the_example_explains_text_that_it_cannot_use(call, folder, tmp_path, content, complaint):
    (tmp_path / "text").write_bytes(content)
    status, _, errors = call(
        finetune.main, "--model", folder, "--text", tmp_path / "text", "--out", tmp_path
    )
    assert (status, complaint in errors) == (2, True)
