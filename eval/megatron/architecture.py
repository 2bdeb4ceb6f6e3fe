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


def layer_fields(config: Any) -> dict[str, Any]:
    """Those that have one name in ``TransformerConfig`` and among Megatron-LM's arguments."""
    heads = config.num_attention_heads
    return {
        "num_layers": config.num_hidden_layers,
        "hidden_size": config.hidden_size,
        "ffn_hidden_size": config.intermediate_size,
        "num_attention_heads": heads,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", 0) or config.hidden_size // heads,
        "normalization": "RMSNorm",
        "attention_dropout": 0.0,
        "hidden_dropout": 0.0,
        "add_qkv_bias": config.model_type == "qwen2",
        "qk_layernorm": config.model_type.startswith("qwen3"),
    }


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
    values = layer_fields(config) | {
        "padded_vocab_size": config.vocab_size,  # any padding would take part in the softmax
        "max_position_embeddings": config.max_position_embeddings,
        "position_embedding_type": "rope",
        "rotary_base": int(rope["rope_theta"]),
        "norm_epsilon": config.rms_norm_eps,
        "group_query_attention": True,
        "swiglu": True,
        "disable_bias_linear": True,
        "untie_embeddings_and_output_weights": not config.tie_word_embeddings,
    }
    if rope["rope_type"] == "llama3":
        values |= {"use_rope_scaling": True, "rope_scaling_factor": rope["factor"]}
    return [
        f"--{name.replace('_', '-')}" + ("" if value is True else f" {value}")
        for name, value in values.items()
        if value is not False
    ]
