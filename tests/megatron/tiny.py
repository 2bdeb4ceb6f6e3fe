"""A tiny Megatron GPT, also in the layouts that no campaign has, and its batches."""

from types import SimpleNamespace

import torch
from megatron.core import parallel_state
from megatron.core.transformer.moe import moe_utils

from eval.megatron import gpt

KINDS = {"tp": "tensor", "pp": "pipeline", "ep": "expert", "virtual_stages": "virtual_pipeline"}


def layout_of(sizes):
    return {f"{KINDS[kind]}_model_parallel_size": size for kind, size in sizes.items()}


def tiny_config(*, layers=2, model_type="llama"):
    """What ``gpt.build`` reads of a Hugging Face config, without the import of transformers."""
    return SimpleNamespace(
        model_type=model_type,
        vocab_size=128,
        hidden_size=64,
        intermediate_size=128,
        num_hidden_layers=layers,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
        max_position_embeddings=128,
        rms_norm_eps=1e-6,
        rope_parameters={"rope_type": "default", "rope_theta": 10_000},
        tie_word_embeddings=False,
    )


class TinyTraining(gpt.Training):
    def __init__(self, sizes, *, layers=2, experts=None, **options):
        if "virtual_stages" in sizes:  # batched transfers mix up two stages' two directions
            options |= {"overlap_p2p_comm": True, "batch_p2p_comm": False}
        if experts:
            # Without Transformer Engine, 0.16 leaves this name undefined and then reads it.
            vars(moe_utils).setdefault("te_general_gemm", None)
            options |= {
                "num_moe_experts": experts,
                "moe_router_topk": 2,
                "moe_ffn_hidden_size": 32,
                "moe_router_load_balancing_type": "none",
            }
        config = tiny_config(layers=layers, model_type="qwen3_moe" if experts else "llama")
        super().__init__(config, layout_of(sizes), **options)

    def step(self, batches):
        """One optimizer step. Every rank gets the mean loss over the global batch."""
        loss = self.forward_backward(batches)
        self.optimizer.step()
        return gpt.global_loss(loss)


def random_batches(step, *, count=2, sequence=16):
    """This rank's share of a step's ``count`` micro-batches, which no layout changes."""
    generator = torch.Generator().manual_seed(step)
    tokens = torch.randint(128, (count, 2, sequence + 1), generator=generator)
    replicas = parallel_state.get_data_parallel_world_size()
    return list(tokens[parallel_state.get_data_parallel_rank() :: replicas])
