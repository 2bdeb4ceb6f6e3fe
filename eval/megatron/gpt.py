"""A Megatron GPT with the architecture of a Hugging Face config, and its training step."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.distributed import (
    DistributedDataParallel,
    DistributedDataParallelConfig,
    finalize_model_grads,
)
from megatron.core.models.gpt import GPTModel, gpt_layer_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import (
    model_parallel_cuda_manual_seed,
    set_defaults_if_not_set_tensor_model_parallel_attributes,
)
from megatron.core.transformer import TransformerConfig

from eval.megatron import shims
from eval.megatron.architecture import layer_fields
from eval.megatron.ranks import TIMEOUT

FULL_RECOMPUTE: dict[str, Any] = {
    "recompute_granularity": "full",
    "recompute_method": "uniform",
    "recompute_num_layers": 1,
}

Layout = Mapping[str, int]
"""Each ``..._parallel_size``, as Megatron names it. Data parallelism takes the other ranks."""


def start(layout: Layout, *, seed: int = 0) -> torch.device:
    """Sets Megatron up in the running process group: on the CPU over gloo, else on this GPU."""
    on_cpu = dist.get_backend() == "gloo"
    if on_cpu:
        shims.install()
    _make_groups(dist.group.WORLD, **layout)
    torch.manual_seed(seed)
    model_parallel_cuda_manual_seed(seed, force_reset_rng=True)
    if on_cpu:
        # The line above has given each tensor-parallel rank a seed of its own, on the generator
        # from which they must all draw the same whole weights.
        torch.manual_seed(seed + parallel_state.get_pipeline_model_parallel_rank())
        return torch.device("cpu")
    return torch.device("cuda", torch.cuda.current_device())


@functools.lru_cache(maxsize=1)
def _make_groups(world: object, **layout: int) -> None:
    """Does nothing if the last call was for this layout in this default group."""
    parallel_state.destroy_model_parallel()
    minutes = TIMEOUT.seconds // 60
    parallel_state.initialize_model_parallel(**layout, distributed_timeout_minutes=minutes)


def build(
    config: Any,
    layout: Layout,
    device: torch.device,
    dtype: torch.dtype,
    *,
    transformer_engine: bool = False,
    **options: Any,
) -> list[Any]:
    """This rank's chunks, one for each virtual stage. ``options`` go to ``TransformerConfig``."""
    fields = layer_fields(config) | {
        "layernorm_epsilon": config.rms_norm_eps,
        "gated_linear_unit": True,
        "activation_func": torch.nn.functional.silu,
        "add_bias_linear": False,
        "attention_softmax_in_fp32": True,
        "bf16": dtype == torch.bfloat16,
        "params_dtype": dtype,
        "pipeline_dtype": dtype,
        "use_cpu_initialization": device.type == "cpu",
        "finalize_model_grads_func": finalize_model_grads,
    }
    transformer = TransformerConfig(**layout, **fields | options)
    kind = {"num_experts": transformer.num_moe_experts, "qk_layernorm": transformer.qk_layernorm}
    if transformer_engine:
        spec = gpt_layer_specs.get_gpt_layer_with_transformer_engine_spec(**kind)
    else:
        spec = gpt_layer_specs.get_gpt_layer_local_spec(**kind, normalization="RMSNorm")
    rope, stages = config.rope_parameters, transformer.virtual_pipeline_model_parallel_size
    chunks = []
    for stage in range(stages) if stages else [None]:
        place = {"ignore_virtual": False, "vp_stage": stage}
        chunk = GPTModel(
            transformer,
            spec,
            config.vocab_size,
            config.max_position_embeddings,
            pre_process=parallel_state.is_pipeline_first_stage(**place),
            post_process=parallel_state.is_pipeline_last_stage(**place),
            share_embeddings_and_output_weights=config.tie_word_embeddings,
            position_embedding_type="rope",
            rotary_base=rope["rope_theta"],
            rope_scaling=rope["rope_type"] == "llama3",
            rope_scaling_factor=rope.get("factor", 8.0),
            vp_stage=stage,
        )
        for parameter in chunk.parameters():
            set_defaults_if_not_set_tensor_model_parallel_attributes(parameter)
        chunks.append(chunk.to(device, dtype))
    return chunks


class Training:
    """A model with its DDP wrappers and optimizer, as Megatron-LM's ``pretrain`` sets them up.

    ``model`` is the list of wrapped chunks. Every rank makes one, with the same arguments.
    """

    def __init__(
        self,
        config: Any,
        layout: Layout,
        *,
        dtype: torch.dtype = torch.bfloat16,
        distributed_optimizer: bool = True,
        lr: float = 1e-3,
        seed: int = 0,
        **options: Any,
    ) -> None:
        self.device = start(layout, seed=seed)
        self.chunks = build(config, layout, self.device, dtype, **options)
        wrapping = DistributedDataParallelConfig(
            grad_reduce_in_fp32=True, use_distributed_optimizer=distributed_optimizer
        )
        self.model = [DistributedDataParallel(c.config, wrapping, c) for c in self.chunks]
        self.optimizer = get_megatron_optimizer(
            OptimizerConfig(
                lr=lr,
                bf16=dtype == torch.bfloat16,
                params_dtype=dtype,
                use_distributed_optimizer=distributed_optimizer,
            ),
            self.model,
        )

    def forward_backward(
        self, batches: Sequence[torch.Tensor], *, forward_only: bool = False
    ) -> torch.Tensor:
        """Leaves the gradients of the micro-batches, each (batch, sequence + 1) tokens.

        Returns their mean loss on the last pipeline stage, and 0 on the others.
        """
        for chunk in self.model:
            chunk.zero_grad_buffer()
        self.optimizer.zero_grad()
        losses = get_forward_backward_func()(
            forward_step_func=self._forward,
            data_iterator=[iter(batches) for _ in self.model],
            model=self.model,
            num_microbatches=len(batches),
            micro_batch_size=batches[0].shape[0],
            seq_length=batches[0].shape[1] - 1,
            forward_only=forward_only,
        )
        total = sum((each["loss"] for each in losses), torch.zeros((), device=self.device))
        return total / len(batches)

    def _forward(self, batches: Iterator[torch.Tensor], chunk: Any) -> tuple[torch.Tensor, Any]:
        tokens = next(batches).to(self.device)
        # Without a mask Megatron's attention is causal, and RoPE needs no positions.
        return chunk(tokens[:, :-1], None, None, labels=tokens[:, 1:]), _mean_loss


@contextlib.contextmanager
def recomputing(model: Any) -> Iterator[None]:
    """Turns on the recompute of whole layers in a list of chunks, which share one config."""
    with mock.patch.multiple(model[0].config, **FULL_RECOMPUTE):
        yield


def _mean_loss(losses: torch.Tensor) -> tuple[torch.Tensor, dict[str, torch.Tensor]]:
    loss = losses.float().mean()
    # The schedule scales the loss in place.
    return loss, {"loss": loss.detach().clone()}


def global_loss(loss: torch.Tensor) -> float:
    """What :meth:`Training.forward_backward` returned, averaged over the last stage's ranks."""
    total = loss.double()
    dist.all_reduce(total)
    stages = parallel_state.get_pipeline_model_parallel_world_size()
    return float(total * stages / dist.get_world_size())
