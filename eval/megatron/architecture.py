"""Which Hugging Face models have a Megatron GPT that computes the same, and its options."""

from typing import Any

from eval.errors import UsageError

FAMILIES = ("llama", "qwen2", "qwen3")
_LLAMA3_ROPE = {
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 8192,
}
"""Megatron has no options for these."""


def head_size(config: Any) -> int:
    return int(getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads)


def require_convertible(config: Any, source: str) -> None:
    """Whatever the conversion left out would give other logits, and no error."""
    if config.model_type not in FAMILIES:
        raise UsageError(
            f"{source} is a {config.model_type} model. Give one of: {', '.join(FAMILIES)}."
        )
    fields = config.to_dict() | config.rope_parameters
    unset = ("attention_bias", "mlp_bias", "use_sliding_window", "quantization_config")
    odd = [name for name in unset if fields.get(name)]
    needed = {"hidden_act": "silu", "partial_rotary_factor": 1}
    needed |= _LLAMA3_ROPE if fields["rope_type"] == "llama3" else {"rope_type": "default"}
    odd += [name for name, value in needed.items() if fields.get(name) not in (None, value)]
    if odd:
        raise UsageError(
            f"{source} has {odd[0]}={fields[odd[0]]!r} in its config.json, which the conversion "
            "cannot carry over. Give the model as it was released."
        )


def pretrain_arguments(config: Any) -> list[str]:
    """Those that make Megatron-LM's pretrain_gpt.py build this model."""
    rope = config.rope_parameters
    values = {
        "num-layers": config.num_hidden_layers,
        "hidden-size": config.hidden_size,
        "ffn-hidden-size": config.intermediate_size,
        "num-attention-heads": config.num_attention_heads,
        "num-query-groups": config.num_key_value_heads,
        "kv-channels": head_size(config),
        "padded-vocab-size": config.vocab_size,  # any padding would take part in the softmax
        "max-position-embeddings": config.max_position_embeddings,
        "position-embedding-type": "rope",
        "rotary-base": int(rope["rope_theta"]),
        "normalization": "RMSNorm",
        "norm-epsilon": config.rms_norm_eps,
        "attention-dropout": 0,
        "hidden-dropout": 0,
    }
    if scaled := rope["rope_type"] == "llama3":
        values["rope-scaling-factor"] = rope["factor"]
    switches = {
        "group-query-attention": True,
        "swiglu": True,
        "disable-bias-linear": True,
        "use-rope-scaling": scaled,
        "add-qkv-bias": config.model_type == "qwen2",
        "qk-layernorm": config.model_type == "qwen3",
        "untie-embeddings-and-output-weights": not config.tie_word_embeddings,
    }
    return [
        *(f"--{name} {value}" for name, value in values.items()),
        *(f"--{name}" for name, on in switches.items() if on),
    ]
