"""Every place where corechecker hooks into another library, and the check that depends on it."""

from collections.abc import Iterator
from functools import partial

from corechecker.intercept import activation_checkpoint as recompute
from corechecker.intercept import (
    apex,
    cuda_graphs,
    flash_attn,
    inductor,
    probes,
    transformer_engine,
    triton_kernels,
)
from corechecker.intercept.hooks import Check, Hook
from corechecker.records.ops import OPS, OpKind, short_name
from corechecker.torch_private import GRAPH_MODULE, REGION_MODULE

_TORCH = "torch.utils.checkpoint"
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"
_GENERATOR = "_checkpoint_without_reentrant_generator_impl|_checkpoint_without_reentrant_generator"
_MEGATRON = "megatron.core.tensor_parallel.random"
_TE = "transformer_engine.pytorch.distributed"
_JIT, _INTERPRETER, _AUTOTUNER = (
    f"triton.runtime.{name}" for name in ("jit", "interpreter", "autotuner")
)
_WGRAD = "fused_weight_gradient_mlp_cuda"
_TRAINER, _LIGHTNING = "transformers.trainer", "lightning.pytorch.trainer.trainer"
_DYNAMO, _PRETRAIN = "torch._dynamo.eval_frame", "megatron.training.training"

_TRITON = Check("Triton kernels", counts_flops=True)
_INDUCTOR_GRAPHS = Check("Inductor's CUDA graphs")  # without it, they are replayed and listed
_OWN_LOOP = Check("a plain loop's steps")

CHECKPOINTS = (
    Hook(
        Check("recompute of reentrant checkpoints"),
        _TORCH,
        "CheckpointFunction.forward",
        recompute.reentrant,
        partial(probes.checkpoint, True),
    ),
    Hook(
        Check("recompute of non-reentrant checkpoints"),
        _TORCH,
        _GENERATOR,
        recompute.non_reentrant,
        partial(probes.checkpoint, False),
    ),
    *(
        Hook(Check(f"recompute of {kind}"), module, target, wrapper, caller=module)
        for kind, module, target, wrapper in (
            ("composable checkpoints", _COMPOSABLE, _GENERATOR, recompute.non_reentrant),
            (
                "Megatron's checkpoints",
                _MEGATRON,
                "CheckpointFunction.forward",
                recompute.reentrant,
            ),
            ("TE's reentrant checkpoints", _TE, "_CheckpointFunction.forward", recompute.reentrant),
            ("TE's non-reentrant checkpoints", _TE, "_checkpoint_hook", recompute.te_non_reentrant),
        )
    ),
    Hook(
        Check("recompute of Megatron's discarded outputs"),
        _MEGATRON,
        "CheckpointWithoutOutput.checkpoint",
        recompute.without_output,
    ),
)
"""These are in place only for the recompute check."""

OTHERS = (
    # overrides.py replaces the kernels of torch's ops.
    *(
        Hook(
            Check(op if kind is OpKind.GEMM else "fused attention", counts_flops=True),
            "torch",
            f"ops.aten.{op}",
            probe=partial(probes.product, op) if op in probes.PRODUCTS else None,
        )
        for name, kind in OPS.items()
        if name.startswith("aten::") and kind in (OpKind.GEMM, OpKind.ATTENTION)
        for op in [short_name(name)]
    ),
    Hook(
        inductor.CHECK,
        REGION_MODULE,
        "CompiledFxGraph.__call__",
        inductor.region,
        caller="torch._inductor.compile_fx",
        slow_probe=probes.compiled,
    ),
    *(
        Hook(_INDUCTOR_GRAPHS, GRAPH_MODULE, target, wrapper, caller=GRAPH_MODULE)
        for target, wrapper in (
            ("CUDAGraphTreeManager._run", cuda_graphs.ungraphed),
            ("CUDAWarmupNode.run", cuda_graphs.counted),
        )
    ),
    Hook(
        Check("CUDA graphs", counts_flops=True),
        "torch.cuda",
        "CUDAGraph.replay",
        cuda_graphs.listed,
    ),
    *(
        Hook(
            _TRITON,
            module,
            f"{kind}.run",
            triton_kernels.routed,
            partial(probes.triton_launch, module, kind),
        )
        for module, kind in ((_JIT, "JITFunction"), (_INTERPRETER, "InterpretedFunction"))
    ),
    Hook(_TRITON, _AUTOTUNER, "Autotuner._bench", triton_kernels.unseen, caller=_AUTOTUNER),
    *(
        Hook(
            _TRITON,
            _INTERPRETER,
            f"InterpreterBuilder.create_{op}",
            partial(triton_kernels.noted, op),
            caller="triton.language.semantic",
        )
        for op in (*triton_kernels.INTERPRETED_EFFECTS, *triton_kernels.INTERPRETED_PRODUCTS)
    ),
    *(
        Hook(
            Check(f"te::{name}", counts_flops=True),
            transformer_engine.NATIVE,
            name,
            caller=f"transformer_engine.pytorch.cpp_extensions.{caller}",
        )
        for name, caller in (
            ("generic_gemm", "gemm"),
            ("te_general_grouped_gemm", "gemm"),
            ("fused_attn_fwd", "fused_attn"),
            ("fused_attn_bwd", "fused_attn"),
        )
    ),
    *(
        Hook(
            Check(op, counts_flops=True),
            flash_attn.INTERFACE,
            f"_flash_attn_{phase}",
            caller=flash_attn.INTERFACE,
        )
        for phase, op in flash_attn.VERSION_4.items()
    ),
    *(
        Hook(
            Check("fused weight gradients", counts_flops=True),
            _WGRAD,
            name,
            partial(apex.accumulate, f"{_WGRAD}::{name}"),
            caller="megatron.core.tensor_parallel.layers",
        )
        for name in ("wgrad_gemm_accum_fp32", "wgrad_gemm_accum_fp16")
    ),
    Hook(
        Check("grouped_gemm::gmm", counts_flops=True),
        "grouped_gemm.backend",
        "gmm",
        apex.grouped,
        caller="grouped_gemm.ops",
    ),
    # The integrations and `corechecker run` wrap these for as long as a job trains.
    *(
        Hook(Check(check), module, target, caller=caller)
        for check, module, target, caller in (
            ("the Trainer's failed steps", _TRAINER, "Trainer.training_step", _TRAINER),
            ("the Trainer's evaluation", _TRAINER, "Trainer.prediction_step", _TRAINER),
            ("the Trainer's evaluation", _TRAINER, "Trainer.evaluation_loop", _TRAINER),
            ("the Trainer's best model", _TRAINER, "Trainer._load_best_model", _TRAINER),
            ("the Trainer's saves on a signal", _TRAINER, "Trainer._save_checkpoint", _TRAINER),
            ("the counters in the Trainer's logs", _TRAINER, "Trainer.log", _TRAINER),
            ("Lightning's steps", _LIGHTNING, "Trainer._fit_impl", _LIGHTNING),
            ("Megatron-LM's steps", _PRETRAIN, "train", _PRETRAIN),
            ("Megatron-LM's steps", _PRETRAIN, "train_step", _PRETRAIN),
        )
    ),
    Hook(_OWN_LOOP, "torch.autograd", "backward", caller="torch._tensor"),
    Hook(_OWN_LOOP, "torch.amp", "GradScaler.step"),
    Hook(_OWN_LOOP, _DYNAMO, "_TorchDynamoContext"),
)


def others() -> Iterator[Hook]:
    """With the hooks whose names only the running process knows."""
    yield from OTHERS
    yield from transformer_engine.hooks()
    yield from flash_attn.hooks()
