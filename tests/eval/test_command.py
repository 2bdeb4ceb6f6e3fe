import csv
import errno
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import transformers

from eval import command, outputs, rivals, subject
from eval.arguments import INTERRUPTED
from eval.campaign import Campaign
from eval.errors import UsageError
from eval.files import claimed
from eval.models import MODELS, config_of, random_model
from eval.op_faults import OP_FAULTS
from eval.plan import PLANS, Key, Plan
from eval.results import Results

ROOT = Path(__file__).parents[2]
FIXTURE = ROOT / "tests" / "fixtures" / "eval-results-v1.json"
FAMILIES = ["llama3_2", "gemma3", "qwen3", "gemma2"]
KEYS = [Key("replay", "nan", 0), Key("element", "1", 0), Key("steps", "sign", 0)]


@pytest.fixture
def evaluate(tmp_path, monkeypatch, small_plan):
    """Runs the command on a campaign of three trials."""
    monkeypatch.setitem(PLANS, "tiny", small_plan)
    monkeypatch.setattr(Plan, "trials", lambda self: KEYS)

    def run(*arguments, out=tmp_path):
        return command.main(
            ["--model", "llama3.2-1b", "--scale", "tiny", "--out", str(out), *arguments]
        )

    return run


@pytest.fixture
def no_page(monkeypatch):
    monkeypatch.setattr("eval.report.write", lambda *_: None)


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("name", [name for name in MODELS if name != subject.ALWAYS_PRETRAINED])
def test_every_architecture_runs(evaluate, tmp_path, table_folder, name):
    assert evaluate("--model", name) == 0
    results = Results.load(tmp_path / "results.json")
    assert [trial.key for trial in results.trials] == KEYS
    assert results.trials[-1].convicted == results.trials[-1].planted
    assert results.trials[-1].exact
    assert results.settings["simulated"]
    assert results.overhead is None
    assert not table_folder.exists()


@pytest.mark.usefixtures("no_page")
def test_a_stopped_campaign_resumes_to_the_same_results(evaluate, tmp_path, monkeypatch):
    ran, run = [], Campaign.run

    def stopping(self, key):
        ran.append(key)
        if len(ran) == 2:
            raise KeyboardInterrupt
        return run(self, key)

    monkeypatch.setattr(Campaign, "run", stopping)
    assert evaluate() == INTERRUPTED
    assert Results.load(tmp_path / "results.json").pending == 2
    assert evaluate() == 0
    assert ran == [*KEYS[:2], *KEYS[1:]]
    assert evaluate(out=tmp_path / "whole") == 0
    resumed, whole = (Results.load(out / "results.json") for out in (tmp_path, tmp_path / "whole"))
    assert (resumed.trials, resumed.pending, len(resumed.invocations)) == (whole.trials, 0, 2)


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"seed": 0', '"seed": 5', "its seed is 5, not 0"),
        ('"version": 1', '"version": 5', "format version 5"),
        ("corechecker-evaluation", "other", '"format"'),
        ('"trials": [', '"trials": [{', "cannot be read"),
        ('"trials": [', '"trials": [{},', "is damaged"),
    ],
)
def test_other_results_are_never_overwritten(evaluate, tmp_path, capsys, old, new, message):
    (tmp_path / "results.json").write_text(text := FIXTURE.read_text().replace(old, new))
    assert evaluate() == 2
    assert message in capsys.readouterr().err
    assert (tmp_path / "results.json").read_text() == text


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--weights", "."], "needs --scale full"),
        (["--scale", "full", "--weights", "nowhere"], "is not a folder"),
        (["--model", "smollm2-135m", "--random-weights"], "always runs with its real weights"),
        (["--tokens", "1000000"], "Give more text"),
        (["--out", __file__], "cannot be used as a folder"),
    ],
)
def test_bad_options_are_explained(evaluate, capsys, arguments, message):
    assert evaluate(*arguments) == 2
    assert message in capsys.readouterr().err


def test_two_campaigns_cannot_share_a_folder(evaluate, tmp_path, capsys):
    with claimed(tmp_path):
        assert evaluate() == 2
    assert "Another evaluation" in capsys.readouterr().err


@pytest.mark.parametrize("code", [errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP])
def test_a_file_system_without_locks_can_be_used(tmp_path, monkeypatch, code):
    def refuse(*arguments):
        raise OSError(code, "no locks")

    monkeypatch.setattr("fcntl.flock", refuse)
    with claimed(tmp_path):
        (tmp_path / "results").touch()
    assert [path.name for path in tmp_path.iterdir()] == ["results"]


def test_a_missing_rival_is_said_to_be_missing(evaluate, tmp_path, monkeypatch, capsys):
    for module in (command, rivals):
        monkeypatch.setattr(module, "has_sdcguard", lambda: False)
    assert evaluate() == 0
    assert "sdcguard: not installed" in capsys.readouterr().out
    assert "sdcguard was not installed" in (tmp_path / "report.html").read_text()


def test_weights_from_a_folder(tmp_path, monkeypatch):
    tokenizers = pytest.importorskip("tokenizers")
    saved = random_model("qwen3-1.7b", torch.device("cpu"), tiny=True)
    saved.save_pretrained(tmp_path)
    words = tokenizers.Tokenizer(tokenizers.models.BPE({"a": 0, "b": 1}, []))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path)

    def load():
        return subject.load("qwen3-1.7b", str(tmp_path), ["abba"], torch.device("cpu"))

    with pytest.raises(UsageError, match=r"is not qwen3-1\.7b: its hidden_size is 64"):
        load()
    monkeypatch.setitem(MODELS, "qwen3-1.7b", {"config": saved.config.to_dict()})
    model, tokens = load()
    assert tokens.tolist() == [0, 1, 1, 0]
    assert torch.equal(model.lm_head.weight, saved.lm_head.weight)


@pytest.fixture
def saved_model(tmp_path):
    """Gives a folder with a tiny model of an architecture that the harness has no name for."""
    import tokenizers

    def save(architecture, **sizes):
        config = architecture.config_class(vocab_size=256, **sizes)
        architecture(config).save_pretrained(folder := tmp_path / "my model")
        letters = tokenizers.models.BPE({chr(code): code for code in range(256)}, [])
        words = tokenizers.Tokenizer(letters)
        transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
        return str(folder)

    return save


GPT2 = {"n_embd": 64, "n_layer": 2, "n_head": 2, "bos_token_id": 0, "eos_token_id": 0}


@pytest.mark.usefixtures("no_page")
@pytest.mark.parametrize("more", [[], ["--random-weights"]])
def test_any_causal_model_runs_from_its_folder(evaluate, saved_model, tmp_path, more):
    folder = saved_model(transformers.GPT2LMHeadModel, **GPT2)
    assert evaluate("--model", folder, "--plan", "tiny", *more) == 0
    last = Results.load(tmp_path / "results.json").trials[-1]
    assert (last.convicted, last.exact) == (last.planted, True)


@pytest.mark.usefixtures("no_page")
def test_a_fault_in_an_op_that_the_model_lacks_changes_nothing(
    evaluate, saved_model, tmp_path, monkeypatch
):
    monkeypatch.setattr(Plan, "trials", lambda self: [Key("one-off", "recomputed", 0)])
    assert evaluate("--model", saved_model(transformers.GPT2LMHeadModel, **GPT2)) == 0
    (trial,) = Results.load(tmp_path / "results.json").trials
    assert (trial.site, trial.changed, trial.found) == (None, False, False)


@pytest.mark.parametrize(
    ("architecture", "sizes", "message"),
    [
        ("T5Model", {"d_model": 8, "d_ff": 8, "num_layers": 1}, "cannot be loaded as a causal"),
        ("GPT2LMHeadModel", GPT2 | {"n_positions": 8}, "lower --tokens"),
    ],
)
def test_a_model_that_cannot_be_run_is_refused(
    evaluate, saved_model, capsys, architecture, sizes, message
):
    assert evaluate("--model", saved_model(getattr(transformers, architecture), **sizes)) == 2
    assert message in capsys.readouterr().err


@pytest.mark.usefixtures("evaluate", "no_page")
def test_each_scale_has_a_folder_of_its_own(table_folder, saved_model, monkeypatch):
    monkeypatch.chdir(Path(saved_model(transformers.GPT2LMHeadModel, **GPT2)).parent)
    for scale in "tiny", "full":
        assert command.main(["--model", "my model", "--scale", scale, "--plan", "tiny"]) == 0
    assert sorted(path.name for path in table_folder.iterdir()) == ["my-model", "my-model-tiny"]


def test_smollm2_has_its_published_size():
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config_of("smollm2-135m"))
    assert model.num_parameters() == MODELS["smollm2-135m"]["parameters"]


def test_a_gpu_campaign_is_recorded_and_a_wrong_name_fails_it(tmp_path, table_folder):
    results = Results.load(FIXTURE)
    results.settings |= {"simulated": False, "hardware": "stand-in", "weights": "random"}
    spread = {"median": 0.125, "lowest": 0.1, "highest": 0.2, "blocks": 3}
    results.overhead = {
        **{"batch": 8, "tokens": 1024, "micro_batches": 1, "attention": "sdpa"},
        "unprotected_step_s": spread,
        "unprotected_peak_bytes": 2**30,
        "modes": {"every=1": {"overhead": spread, "steps": 9, "extra_peak_bytes": 2**21}},
        "skipped": {"sdcguard": "not installed"},
        "split_s": {"unprotected": {"head": 0.01}, "every=1": {"head": 0.013}},
    }
    results.trials = [trial for trial in results.trials if trial.experiment == "replay"][:1]
    results.trials[0].named.append(results.trials[0].planted[0] ^ 1)
    assert outputs.publish(results, tmp_path) == 1
    (row,) = csv.DictReader((table_folder / "detection.csv").read_text().splitlines())
    assert (row["gpu"], row["right_sm"], row["healthy_sm_named"]) == ("stand-in", "0", "1")
    page = (tmp_path / "report.html").read_text()
    assert all(
        text in page for text in ("<td>12.50</td>", "<td>2</td>", "<td>3.0</td>", "on stand-in")
    )


NO_TRIALS = [f"--{kind}-trials=0" for kind in ("replay", "step", "training", "onset", "interval")]
SMALL = ["--scale=tiny", "--batch=1", "--tokens=16", "--element-trials=1", *NO_TRIALS]


def arguments_of(family, folder, *arguments):
    """What a family's script gives to Python."""
    script, environment = ROOT / "eval" / f"eval_{family}.sh", {**os.environ, "PYTHON": "echo"}
    return subprocess.check_output([script, *arguments], env=environment, cwd=folder, text=True)


def test_a_script_runs_from_any_folder(tmp_path):
    script = ROOT / "eval" / "eval_gemma2.sh"
    environment = {**os.environ, "PYTHON": sys.executable, "PYTHONPATH": ""}
    said = subprocess.check_output([script, "--help"], env=environment, cwd=tmp_path, text=True)
    assert "--op-trials" in said


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_runs_a_small_campaign(tmp_path, monkeypatch, family):
    """In this process, which has the imports and the compiled kernels. One of them draws a page."""
    if family != FAMILIES[0]:
        monkeypatch.setattr("eval.report.write", lambda *_: None)
    monkeypatch.chdir(tmp_path)
    model = arguments_of(family, tmp_path).split()[2:4]
    assert command.main([*model, *SMALL, "--op-trials=1", "--out=x"]) == 0
    results = Results.load(tmp_path / "x" / "results.json")
    flips = {trial.fault: trial for trial in results.trials if trial.experiment == "one-off"}
    assert (flips.keys(), results.pending) == (OP_FAULTS.keys(), 0)
    assert all(trial.changed for trial in flips.values())
    assert all(flips[name].found for name, fault in OP_FAULTS.items() if fault.deterministic)
    eager, fused = ["_softmax", "_softmax_backward_data"], ["attention", "attention_backward"]
    sites = [flips[name].site.split()[0] for name in ("attention", "attention-backward")]
    assert sites == (eager if family == "gemma2" else fused)


@pytest.mark.parametrize("family", FAMILIES)
def test_scripts_pass_their_arguments_on(tmp_path, family):
    said = arguments_of(family, tmp_path, "--out", "x")
    assert said.startswith(f"-m eval --model {family.replace('_', '.')}-")
    assert said.split()[3] in MODELS
    assert said.endswith(" --out x\n")
    assert said.count("--out") == 1
