"""The faults that campaigns plant outside corechecker's own GEMMs, and the experiments on them."""

from dataclasses import dataclass
from typing import Literal

Setup = Literal["default", "vendor", "checkpointed", "compiled", "triton", "convolution"]

ADDED_KERNELS = ("compiled", "triton", "convolution")
"""These give the model a kind of kernel that it lacks."""


@dataclass(frozen=True)
class OpFault:
    """One stored bit flips in the result of one call, drawn from all calls of ``ops`` in a step."""

    description: str
    ops: tuple[str, ...]
    setup: Setup = "default"
    deterministic: bool = True
    """Whether healthy runs of the op have the same bits, so that any flip can be seen."""

    eager_ops: tuple[str, ...] = ()
    """In place of ``ops``, for a model that has no fused attention."""


OP_FAULTS = {
    "norm": OpFault("A norm's square, mean or root", ("pow", "mean", "rsqrt")),
    "activation": OpFault("The MLP's activation", ("silu", "gelu")),
    "activation-backward": OpFault("Its gradient", ("silu_backward", "gelu_backward")),
    "elementwise": OpFault("A sum or product of elements", ("add", "mul")),
    "reduction": OpFault("A sum along an axis", ("sum",)),
    "softmax": OpFault(
        "The loss's softmax, or its gradient", ("_log_softmax", "_log_softmax_backward_data")
    ),
    "copy": OpFault("A cast, a concatenation or the embedding", ("_to_copy", "cat", "embedding")),
    "attention": OpFault(
        "Fused attention, or eager attention's softmax", ("attention",), eager_ops=("_softmax",)
    ),
    "attention-backward": OpFault(
        "Its gradient, which if fused is compared within a bound",
        ("attention_backward",),
        deterministic=False,
        eager_ops=("_softmax_backward_data",),
    ),
    "vendor-gemm": OpFault('A GEMM under gemm="vendor"', ("mm",), "vendor"),
    "saved": OpFault("The activation that a checkpoint keeps", ("saved",), "checkpointed"),
    "recomputed": OpFault(
        "The activation in either run of a checkpoint", ("silu", "gelu"), "checkpointed"
    ),
    "compiled": OpFault(
        "A kernel of the last norm, under torch.compile", ("inductor",), "compiled"
    ),
    "triton": OpFault(
        "A Triton kernel that copies the last hidden states", ("triton::copy_kernel",), "triton"
    ),
    "convolution": OpFault(
        "A convolution that copies the last hidden states", ("convolution",), "convolution"
    ),
}

_STOCK = {name: f.setup for name, f in OP_FAULTS.items() if f.setup not in ADDED_KERNELS}
OP_EXPERIMENTS = {
    "one-off": tuple(OP_FAULTS),
    "recurring": tuple(_STOCK),
    "repeating": tuple(name for name, setup in _STOCK.items() if setup != "checkpointed"),
}

RECURRING_STEPS = 100
"""The most that such a trial runs. The others run one step."""
