"""Preparing a model and its data. No test reaches the hub but for SmolLM2-135M."""

import contextlib
import errno
import json
import os
import shutil
import types
from pathlib import Path

import huggingface_hub
import pytest
import safetensors.torch
import tokenizers
import torch
import transformers
from huggingface_hub.errors import GatedRepoError

from eval.errors import UsageError
from eval.megatron import prepare
from eval.megatron.ranks import Ranks
from eval.models import MODELS

FIXTURES = Path(__file__).parent.parent / "fixtures"
WORDS = ["<end>", "the", "text", "of", "a", "document"]
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 5e5,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 8192,
}


def save_tiny(folder, family, **fields):
    """No parameter keeps its initial value, so that biases and norms cannot be swapped unseen."""
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=128,
        hidden_size=64,
        intermediate_size=96,
        num_hidden_layers=2,
        num_attention_heads=8,
        num_key_value_heads=4,
        head_dim=16,
        max_position_embeddings=16384,
        **fields,
    )
    model = transformers.AutoModelForCausalLM.from_config(config).eval()
    for parameter in model.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder, max_shard_size="150KB")
    words = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({w: i for i, w in enumerate(WORDS)}, "a")
    )
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=words, eos_token=WORDS[0]
    ).save_pretrained(folder)
    return model


@pytest.fixture(scope="module")
def shared_rank():
    with Ranks(1) as rank:
        yield rank


@pytest.fixture
def rank(shared_rank, monkeypatch):
    """All preparations share one process, which also outlives an error."""
    monkeypatch.setattr(shared_rank, "close", lambda: None)
    monkeypatch.setattr(prepare, "Ranks", lambda size: contextlib.nullcontext(shared_rank))
    return shared_rank


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    save_tiny(folder := tmp_path_factory.mktemp("weights"), "llama")
    return folder


@pytest.fixture
def run(rank, weights, tmp_path, capsys):
    """The command. Returns its status and its messages."""
    (tmp_path / "data.jsonl").write_text('{"text": "the text"}\n{"text": "of a document"}\n')

    def command(*more, weights=weights, data=tmp_path / "data.jsonl"):
        arguments = ["--model", "llama3.1-8b", "--out", tmp_path / "out", *more]
        arguments += ["--weights", weights] * bool(weights) + ["--data", data] * bool(data)
        return prepare.main(list(map(str, arguments))), capsys.readouterr().err

    return command


def files_in(folder):
    return {file: file.stat().st_mtime_ns for file in folder.rglob("*")}


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE}),
        ("qwen2", {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6}}),
        ("qwen3", {"tie_word_embeddings": True}),
    ],
)
def test_a_converted_model_gives_hugging_faces_logits(on_four, rank, tmp_path, family, fields):
    model, ids = save_tiny(tmp_path, family, **fields), torch.randint(128, (2, 48))
    (out := tmp_path / "out").mkdir()
    rank.call("eval.megatron.convert:write_checkpoint", tmp_path, model.config, out)
    results = on_four("logits", model.config, out, {"tp": 2, "pp": 2}, ids.tolist())
    expected = model(ids).logits
    for logits in results[2:]:
        torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=2e-4)


def test_smollm2_converted_gives_hugging_faces_logits(rank, tmp_path):
    prepare.prepare("smollm2-135m", None, None, tmp_path)
    config, tokenizer = prepare.read_description(tmp_path / prepare.HUGGING_FACE)
    ids = tokenizer(["Silent data corruption is an error that no hardware reports."]).input_ids
    (logits,) = rank.call("tests.megatron.jobs:logits", config, tmp_path / "checkpoint", {}, ids)
    name = MODELS["smollm2-135m"]["hub_id"]
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    with torch.no_grad():
        expected = model(torch.tensor(ids)).logits
    torch.testing.assert_close(torch.from_numpy(logits), expected, rtol=0, atol=5e-4)
    shutil.rmtree(tmp_path)


def test_only_what_has_changed_is_made_again(run, rank, tmp_path, monkeypatch):
    out, read = tmp_path / "out", "tests.megatron.jobs:documents"
    (out / ".checkpoint.draft").mkdir(parents=True)  # as a killed run leaves it
    assert run()[0] == 0
    assert sorted(os.listdir(out)) == ["checkpoint", "data"]
    assert rank.call(read, out / prepare.TOKENS) == [[[1, 2, 0], [3, 4, 5, 0]]]
    (first,) = rank.call("eval.megatron.convert:read_tokens", out / prepare.TOKENS, 5)
    assert first.tolist() == [1, 2, 0, 3, 4]
    assert "--num-query-groups 4\n" in (out / "checkpoint/arguments.txt").read_text()
    made, checkpoint = files_in(out), files_in(out / "checkpoint")
    with monkeypatch.context() as nothing_runs:
        for name in ("Ranks", "read_documents", "huggingface_hub"):
            nothing_runs.delattr(prepare, name)
        assert run() == run(weights=None, data=None) == (0, f"{out} is up to date.\n")
    assert files_in(out) == made

    (tmp_path / "data.jsonl").write_text('{"text": "a text"}')
    assert run()[0] == 0
    assert rank.call(read, out / prepare.TOKENS) == [[[4, 2, 0]]]
    save_tiny(tmp_path / "other", "llama")
    status, said = run(weights=tmp_path / "other")
    assert (status, "other weights" in said) == (2, True)
    assert files_in(out / "checkpoint") == checkpoint

    shutil.rmtree(out / "checkpoint")
    tokens = files_in(out / "data")
    assert (run(data=None)[0], files_in(out / "data")) == (0, tokens)

    os.truncate(out / f"{prepare.TOKENS}.bin", 1)
    assert "text_document.bin is missing, or has changed" in run()[1]


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (GatedRepoError.__new__(GatedRepoError), "meta-llama/Llama-3.1-8B is gated. Accept"),
        (OSError(errno.ENOSPC, "No space left on device"), "set HF_HOME to another disk"),
        (ConnectionError("unreachable"), "Check the network"),
    ],
)
def test_a_failed_download_is_explained(run, tmp_path, monkeypatch, error, message):
    def download(*args, **kwargs):
        raise error

    monkeypatch.setattr(huggingface_hub, "snapshot_download", download)
    status, said = run(weights=None)
    assert (status, message in said, os.listdir(tmp_path / "out")) == (2, True, [])


def test_a_full_disk_is_noticed_before_the_work(run, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: types.SimpleNamespace(free=1000))
    monkeypatch.delattr(prepare, "Ranks")
    status, said = run()
    assert (status, "No space left" in said, os.listdir(tmp_path / "out")) == (2, True, [])


def test_a_write_that_fails_midway_leaves_nothing_half_written(run, rank, tmp_path):
    def limited():
        """A limit on the size of the rank's files stands in for the disk's end."""
        rank.call("tests.megatron.jobs:limit_files", 20_000)
        try:
            return run()
        finally:
            rank.call("tests.megatron.jobs:limit_files", None)

    out = tmp_path / "out"
    status, said = limited()
    assert (status, "checkpoint cannot be written" in said, os.listdir(out)) == (2, True, [])
    assert run()[0] == 0
    before = files_in(out)
    (tmp_path / "data.jsonl").write_text(json.dumps({"text": "the text " * 6000}))
    status, said = limited()
    assert (status, "data cannot be written" in said, files_in(out)) == (2, True, before)


def configured(**fields):
    def change(folder):
        path = folder / "config.json"
        path.write_text(json.dumps(json.loads(path.read_text()) | fields))

    return change


def with_a_bias(folder):
    path = min(folder.glob("*.safetensors"))
    tensors = safetensors.torch.load(path.read_bytes()) | {"lm_head.bias": torch.ones(128)}
    safetensors.torch.save_file(tensors, path)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (shutil.rmtree, "is not a folder"),
        (configured(model_type="mistral"), "is a mistral model"),
        (configured(attention_bias=True), "attention_bias=True"),
        (configured(hidden_act="gelu"), "hidden_act='gelu'"),
        (configured(rope_parameters=LLAMA3_ROPE | {"high_freq_factor": 2.0}), "high_freq_factor"),
        (configured(rope_parameters={"rope_type": "linear", "factor": 2.0}), "rope_type='linear'"),
        (configured(num_hidden_layers=3), "lacks the tensor model.layers.2"),
        (configured(intermediate_size=64), "down_proj.weight does not have the shape"),
        (with_a_bias, "no place for: lm_head.bias"),
        (lambda folder: os.truncate(min(folder.glob("*.safetensors")), 999), "cannot be read"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "model and its tokenizer"),
    ],
)
def test_a_model_that_would_convert_wrongly_is_refused(run, weights, tmp_path, spoil, message):
    spoil(folder := shutil.copytree(weights, tmp_path / "spoilt"))
    status, said = run(weights=folder)
    assert message in said
    assert (status, os.listdir(tmp_path / "out")) == (2, [])


def test_the_stamp_of_version_1_opens_and_a_newer_one_is_left_alone(tmp_path):
    stamp = json.loads((FIXTURES / "prepared-v1.json").read_text())
    with pytest.raises(UsageError, match="no readable prepared"):
        prepare.read_stamp(tmp_path)
    for name, size in stamp["files"].items():
        (tmp_path / name).write_bytes(bytes(size))
    (tmp_path / prepare.STAMP).write_text(json.dumps(stamp))
    assert prepare.read_stamp(tmp_path)["source"] == "data.jsonl"
    (tmp_path / prepare.STAMP).write_text(json.dumps(stamp | {"version": 2}))
    with pytest.raises(UsageError, match="version 2, and this corechecker reads") as raised:
        prepare.read_stamp(tmp_path)
    assert str(raised.value).startswith(f"{tmp_path} has format version 2")
