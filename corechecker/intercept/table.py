"""Every place where corechecker hooks into another library, and the check that depends on it."""

from collections.abc import Iterator
from functools import partial

from corechecker.datatypes.ops import CUDA_GRAPH, OPS, OpKind, short_name
from corechecker.intercept import activation_checkpoint as recompute
from corechecker.intercept import apex, cuda_graphs, flash_attn, inductor, probes, triton_kernels
from corechecker.intercept import transformer_engine as te
from corechecker.intercept.hooks import Check, Hook, Wrapper, listing
from corechecker.torch_private import GRAPH_MODULE, REGION_MODULE

_TORCH = "torch.utils.checkpoint"
_COMPOSABLE = "torch.distributed._composable.checkpoint_activation"
_FORWARD = "CheckpointFunction.forward"
_GENERATOR = "_checkpoint_without_reentrant_generator_impl|_checkpoint_without_reentrant_generator"
_MEGATRON = "megatron.core.tensor_parallel.random"
_TE, _TE_CALLS = f"{te.PACKAGE}.pytorch.distributed", f"{te.PACKAGE}.pytorch.cpp_extensions"
_JIT, _INTERPRETER = "triton.runtime.jit", "triton.runtime.interpreter"
_WGRAD = "fused_weight_gradient_mlp_cuda"
_TRAINER, _LIGHTNING = "transformers.trainer", "lightning.pytorch.trainer.trainer"
_AUTOMATIC = "lightning.pytorch.loops.optimization.automatic"
_PRETRAIN = "megatron.training.training"

_TRITON = Check("Triton kernels", counts_flops=True)
_GRAPHS = Check("CUDA graphs", counts_flops=True)
_INDUCTOR_GRAPHS = Check("Inductor's CUDA graphs")  # without it, they are replayed and listed
_OWN_LOOP = Check("a plain loop's steps")


def _internal(check: Check, module: str, target: str, wrapper: Wrapper | None = None) -> Hook:
    """Of a target that its own module calls."""
    return Hook(check, module, target, wrapper, caller=module)


def _recompute(kind: str) -> Check:
    return Check(f"recompute of {kind}")


CHECKPOINTS = (
    *(
        Hook(_recompute(kind), _TORCH, target, wrapper, partial(probes.checkpoint, reentrant))
        for kind, target, wrapper, reentrant in (
            ("reentrant checkpoints", _FORWARD, recompute.reentrant, True),
            ("non-reentrant checkpoints", _GENERATOR, recompute.non_reentrant, False),
        )
    ),
    *(
        _internal(_recompute(f"{kind} checkpoints"), module, target, wrapper)
        for kind, module, target, wrapper in (
            ("composable", _COMPOSABLE, _GENERATOR, recompute.non_reentrant),
            ("Megatron's", _MEGATRON, _FORWARD, recompute.reentrant),
            ("TE's reentrant", _TE, "_CheckpointFunction.forward", recompute.reentrant),
            ("TE's non-reentrant", _TE, "_checkpoint_hook", recompute.te_non_reentrant),
        )
    ),
    Hook(
        _recompute("Megatron's discarded outputs"),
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
    _internal(_INDUCTOR_GRAPHS, GRAPH_MODULE, "CUDAGraphTreeManager._run", cuda_graphs.ungraphed),
    _internal(_INDUCTOR_GRAPHS, GRAPH_MODULE, "CUDAWarmupNode.run", cuda_graphs.counted),
    # A graph that the program has captured itself cannot be run in any other way.
    Hook(_GRAPHS, "torch.cuda", "CUDAGraph.replay", partial(listing, CUDA_GRAPH, None)),
    *(
        Hook(_TRITON, at, f"{kind}.run", triton_kernels.routed, partial(probes.launch, at, kind))
        for at, kind in ((_JIT, "JITFunction"), (_INTERPRETER, "InterpretedFunction"))
    ),
    _internal(_TRITON, "triton.runtime.autotuner", "Autotuner._bench", triton_kernels.unseen),
    *(
        Hook(
            _TRITON,
            _INTERPRETER,
            f"InterpreterBuilder.create_{op}",
            partial(triton_kernels.noted, op),
            caller="triton.language.semantic",
        )
        for op in ("atomic_rmw", "atomic_cas", "int_to_ptr", "print", "dot")
    ),
    *(
        Hook(Check(f"te::{name}", counts_flops=True), te.NATIVE, name, caller=f"{_TE_CALLS}.{file}")
        for name, file in (
            ("generic_gemm", "gemm"),
            ("te_general_grouped_gemm", "gemm"),
            ("fused_attn_fwd", "fused_attn"),
            ("fused_attn_bwd", "fused_attn"),
        )
    ),
    *(
        _internal(Check(op, counts_flops=True), flash_attn.INTERFACE, f"_flash_attn_{phase}")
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
        partial(listing, "grouped_gemm::gmm", apex.grouped_flops),
        caller="grouped_gemm.ops",
    ),
    # The integrations and `corechecker run` wrap these for as long as a job trains.
    _internal(Check("the Trainer's failed steps"), _TRAINER, "Trainer.training_step"),
    _internal(Check("the Trainer's evaluation"), _TRAINER, "Trainer.prediction_step"),
    _internal(Check("the Trainer's evaluation"), _TRAINER, "Trainer.evaluation_loop"),
    _internal(Check("the Trainer's best model"), _TRAINER, "Trainer._load_best_model"),
    _internal(Check("the Trainer's saves on a signal"), _TRAINER, "Trainer._save_checkpoint"),
    _internal(Check("the counters in the Trainer's logs"), _TRAINER, "Trainer.log"),
    _internal(Check("the Trainer's reruns"), _TRAINER, "Trainer._clip_grad_norm"),
    _internal(Check("the Trainer's reruns"), _TRAINER, "Trainer._get_grad_norm"),
    _internal(Check("Lightning's steps"), _LIGHTNING, "Trainer._fit_impl"),
    _internal(Check("Lightning's reruns"), _AUTOMATIC, "_AutomaticOptimization._make_closure"),
    _internal(Check("Megatron-LM's steps"), _PRETRAIN, "train"),
    _internal(Check("Megatron-LM's steps"), _PRETRAIN, "train_step"),
    Hook(_OWN_LOOP, "torch.autograd", "backward", caller="torch._tensor"),
    Hook(_OWN_LOOP, "torch.amp", "GradScaler.step"),
    Hook(_OWN_LOOP, "torch._dynamo.eval_frame", "_TorchDynamoContext"),
)


def others() -> Iterator[Hook]:
    """With the hooks whose names only the running process knows."""
    yield from OTHERS
    yield from te.hooks()
    yield from flash_attn.hooks()
