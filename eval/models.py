"""The models that corechecker is measured on. Their dimensions come from their public configs."""

import contextlib
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from eval.errors import UsageError

MODELS: dict[str, dict[str, Any]] = json.loads(
    Path(__file__).with_name("models.json").read_text(encoding="utf-8")
)

TINY = {
    "hidden_size": 64,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 32,
    "vocab_size": 256,
}
TINY_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}


def config_of(name: str, *, tiny: bool = False) -> Any:
    """``tiny`` keeps the architecture of one of MODELS, and shrinks every size."""
    if name not in MODELS:
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    fields = dict(MODELS[name]["config"])
    if tiny:
        fields |= TINY | (TINY_EXPERTS if "num_experts" in fields else {})
    return transformers.AutoConfig.for_model(**fields)


def random_model(name: str, device: torch.device, *, tiny: bool = False, **options: Any) -> Any:
    """The model with random bf16 weights, made without the network."""
    torch.manual_seed(0)
    with device:
        model = transformers.AutoModelForCausalLM.from_config(
            config_of(name, tiny=tiny), dtype=torch.bfloat16, **options
        )
    return model.train()


def pretrained(source: str | Path, **options: Any) -> tuple[Any, set[str]]:
    """The model, whose weights are mapped from their files, and the tensors that it left there."""
    loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
        source,
        output_loading_info=True,
        ignore_mismatched_sizes=True,  # or the error would not name the tensor
        trust_remote_code=False,
        **options,
    )
    model, loading = loaded
    if missing := loading["missing_keys"]:
        raise UsageError(f"{source} lacks the tensor {min(missing)}. Fetch the model again.")
    if misshapen := [name for name, *_ in loading["mismatched_keys"]]:
        raise UsageError(f"In {source}, {min(misshapen)} does not have the shape in config.json.")
    return model, loading["unexpected_keys"]


def usual_attention(model: Any) -> str:
    """What people train with. The fused kernels cannot cap attention's logits, as Gemma 2 does."""
    is_capped = getattr(model.config, "attn_logit_softcapping", None)
    return "sdpa" if model._supports_sdpa and not is_capped else "eager"


@contextlib.contextmanager
def checkpointing(model: Any) -> Iterator[None]:
    """Gradient checkpointing, under whichever name this version of transformers gives it."""
    name = "activation" if hasattr(model, "activation_checkpointing_enable") else "gradient"
    if getattr(model, f"is_{name}_checkpointing"):
        yield
        return
    getattr(model, f"{name}_checkpointing_enable")()
    try:
        yield
    finally:
        getattr(model, f"{name}_checkpointing_disable")()
        model.disable_input_require_grads()
