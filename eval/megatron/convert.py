"""Writes and reads Megatron's own formats. It runs on a rank, where Megatron can be imported."""

import itertools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from megatron.core import dist_checkpointing
from megatron.core.datasets import indexed_dataset
from torch.distributed.checkpoint.api import CheckpointException

from eval.errors import UsageError, explained
from eval.megatron import gpt
from eval.models import pretrained

RELEASE = "release"
"""Megatron-LM's name for a checkpoint of weights alone, from which training starts at step 0."""

_WHOLE = {
    "embedding.word_embeddings": "model.embed_tokens",
    "decoder.final_layernorm": "model.norm",
    "output_layer": "lm_head",
}
_IN_LAYER = {
    "input_layernorm": ["input_layernorm"],
    "self_attention.linear_qkv": ["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
    "self_attention.q_layernorm": ["self_attn.q_norm"],
    "self_attention.k_layernorm": ["self_attn.k_norm"],
    "self_attention.linear_proj": ["self_attn.o_proj"],
    "pre_mlp_layernorm": ["post_attention_layernorm"],
    "mlp.linear_fc1": ["mlp.gate_proj", "mlp.up_proj"],
    "mlp.linear_fc2": ["mlp.down_proj"],
}


def write_checkpoint(source: Path, config: Any, folder: Path) -> None:
    """Converts the safetensors files in ``source``. It needs the model's size in memory."""
    config.dtype = None  # so that the weights keep the one that they are stored in
    advice = "Give a folder that save_pretrained wrote, or fetch the model again."
    with explained(f"The weights in {source} cannot be read", advice):
        theirs, unused = pretrained(source, config=config, dtype="auto", use_safetensors=True)
    if unused:
        raise UsageError(f"{source} has tensors that its config has no place for: {min(unused)}.")
    (model,) = gpt.build(config, {}, gpt.start({}), theirs.dtype, perform_initialization=False)
    for name, parameter in model.named_parameters():
        # Megatron keeps each group's queries, key and value together, and the MLP's gate first.
        groups = config.num_key_value_heads if "linear_qkv" in name else 1
        parts = [theirs.get_parameter(each).unflatten(0, (groups, -1)) for each in _sources(name)]
        parameter.data.copy_(torch.cat(parts, dim=1).flatten(0, 1).detach())
    (folder / RELEASE).mkdir()
    state = {"model": model.sharded_state_dict(), "checkpoint_version": 3.0, "iteration": 0}
    try:
        dist_checkpointing.save(
            state, str(folder / RELEASE), content_metadata={"singleton_local_shards": False}
        )
    except (CheckpointException, RuntimeError) as error:  # torch's writer hides the OSError
        raise OSError(str(error).strip().splitlines()[-1]) from error
    (folder / "latest_checkpointed_iteration.txt").write_text(RELEASE)


def _sources(name: str) -> list[str]:
    """Hugging Face's names for the parts of one of Megatron's parameters."""
    module, _, kind = name.rpartition(".")
    if layer := re.fullmatch(r"decoder\.layers\.(\d+)\.(.+)", module):
        return [f"model.layers.{layer[1]}.{part}.{kind}" for part in _IN_LAYER[layer[2]]]
    return [f"{_WHOLE[module]}.{kind}"]


def load_checkpoint(chunks: Sequence[Any], folder: Path) -> None:
    """Fills this rank's chunks, in any layout."""
    for chunk in chunks:
        # Extra state holds FP8's scales, and differs with the kind of layer.
        wanted = {k: v for k, v in chunk.sharded_state_dict().items() if "_extra_state" not in k}
        loaded = dist_checkpointing.load({"model": wanted}, str(folder / RELEASE))["model"]
        for name, parameter in chunk.named_parameters():
            parameter.data.copy_(loaded[name])


def write_tokens(documents: Sequence[str], tokenizer: Any, prefix: Path) -> None:
    """Each document ends with the end-of-text token."""
    dtype = indexed_dataset.DType.optimal_dtype(len(tokenizer))
    builder = indexed_dataset.IndexedDatasetBuilder(f"{prefix}.bin", dtype)
    for start in range(0, len(documents), 256):
        for ids in tokenizer(list(documents[start : start + 256]), verbose=False).input_ids:
            builder.add_document([*ids, tokenizer.eos_token_id], [len(ids) + 1])
    builder.finalize(f"{prefix}.idx")


def read_tokens(prefix: Path, most: int) -> torch.Tensor:
    """The first tokens, across documents."""
    data = indexed_dataset.IndexedDataset(str(prefix))
    starts = itertools.accumulate(map(int, data.sequence_lengths), initial=0)
    count = min(len(data), sum(start < most for start in starts))
    return torch.from_numpy(np.concatenate(data[:count])[:most].astype(np.int64))
