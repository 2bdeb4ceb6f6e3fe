"""The ops that corechecker knows of, and what it can do about each."""

import enum
import re


class OpKind(enum.Enum):
    GEMM = enum.auto()  # our kernels can compute it
    PRODUCT = enum.auto()  # a vendor's GEMM that repeats bit for bit
    ATTENTION = enum.auto()
    OPAQUE = enum.auto()  # it multiplies matrices, and no check fits it
    REPEATABLE = enum.auto()  # any other op that repeats bit for bit
    UNREPEATABLE = enum.auto()  # it may add or choose in any order
    CUSTOM = enum.auto()  # a library's or a compiler's: it may do anything
    COUNTED = enum.auto()  # it has effects that its schema hides, or no promise that it repeats

    __hash__ = object.__hash__  # an Enum's own runs in Python, and each op's kind is looked up


MATRIX_KINDS = frozenset({OpKind.GEMM, OpKind.PRODUCT, OpKind.ATTENTION, OpKind.OPAQUE})
"""These are seen in every checked step, and each call that goes unchecked is listed."""

INDUCTOR, CUDA_GRAPH = "inductor", "cuda_graph"
"""What reports call a kernel that torch.compile has generated, and the replay of a graph."""

INDUCTOR_GEMM, INDUCTOR_TEMPLATE = f"{INDUCTOR}::gemm", f"{INDUCTOR}::template"
"""A generated GEMM, and any other generated kernel that multiplies matrices."""

FLASH_NAMESPACE = re.compile(r"flash_attn_3|_\w*flash_attn\w*")
"""A build on Hugging Face's hub has one of its own, such as _vllm_flash_attn3_cuda_9aa33c0."""

_ATEN = {
    OpKind.GEMM: "mm bmm addmm baddbmm addmm_ baddbmm_ _grouped_mm",
    OpKind.PRODUCT: """
        mv addmv addmv_ dot vdot addr addr_ addbmm addbmm_ _addmm_activation
        _scaled_mm _scaled_mm_v2 _scaled_grouped_mm _scaled_grouped_mm_v2 _int_mm
        convolution convolution_backward
    """,
    OpKind.ATTENTION: " ".join(
        f"_scaled_dot_product_{backend}{phase}"
        for backend in (
            "flash_attention",
            "flash_attention_for_cpu",
            "efficient_attention",
            "cudnn_attention",
        )
        for phase in ("", "_backward")
    ),
    OpKind.OPAQUE: """
        _foreach_mm _mixed_dtypes_linear _weight_int4pack_mm _weight_int4pack_mm_for_cpu
        _weight_int8pack_mm _dyn_quant_matmul_4bit _cslt_sparse_mm _sparse_semi_structured_mm
        _sparse_semi_structured_addmm _sparse_semi_structured_linear
        _cudnn_rnn _cudnn_rnn_backward
        mkldnn_rnn_layer mkldnn_rnn_layer_backward
        _flash_attention_forward _flash_attention_backward
        _efficient_attention_forward _efficient_attention_backward
        _cudnn_attention_forward _cudnn_attention_backward
    """,
    # A name after the dot picks one overload; with no dot it is the default one.
    OpKind.REPEATABLE: """
        native_layer_norm native_layer_norm_backward _fused_rms_norm _fused_rms_norm_backward
        native_group_norm native_group_norm_backward mse_loss mse_loss_backward
        leaky_relu leaky_relu_backward elu elu_backward mish mish_backward glu glu_backward
        _softmax _softmax_backward_data _log_softmax _log_softmax_backward_data
        nll_loss_forward nll_loss_backward
        silu silu_ silu_backward gelu gelu_backward relu relu_ threshold_backward
        tanh tanh_backward sigmoid sigmoid_backward softplus softplus_backward
        sum.dim_IntList mean.dim amax logsumexp linalg_vector_norm var_mean.correction
        add.Tensor add_.Tensor sub.Tensor sub_.Tensor mul.Tensor mul_.Tensor div.Tensor div_.Tensor
        addcmul addcmul_ addcdiv addcdiv_ pow.Tensor_Scalar
        neg abs exp expm1 log log1p sqrt rsqrt reciprocal sin cos erf
        clamp where.self masked_fill.Scalar
        native_dropout native_dropout_backward bernoulli_.float
        _to_copy cat embedding index_select gather index.Tensor
    """,
    OpKind.UNREPEATABLE: """
        index_add index_add_ scatter_add scatter_add_ scatter_reduce.two scatter_reduce_.two
        _index_put_impl_ embedding_dense_backward cumsum
    """,
    OpKind.COUNTED: """
        native_batch_norm native_batch_norm_backward cudnn_batch_norm cudnn_batch_norm_backward
        topk sort.stable argmax max.dim histc bincount
        max_pool2d_with_indices max_pool2d_with_indices_backward avg_pool2d avg_pool2d_backward
    """,
}

REDUCTIONS = (
    "allreduce_",
    "allreduce_coalesced_",
    "reduce_scatter_",
    "_reduce_scatter_base_",
    "reduce_scatter_tensor_coalesced_",
)
"""The collectives that NCCL may add up in a switch. They are intercepted only where that may not
repeat."""

OPS: dict[str, OpKind] = {
    **{f"aten::{name}": kind for kind, names in _ATEN.items() for name in names.split()},
    **{
        f"flash_attn::_flash_attn_{form}{phase}": OpKind.ATTENTION
        for form in ("", "varlen_")
        for phase in ("forward", "backward")
    },
    **{f"c10d::{name}": OpKind.UNREPEATABLE for name in REDUCTIONS},
    "bitsandbytes::int8_linear_matmul": OpKind.OPAQUE,
    "bitsandbytes::gemv_4bit": OpKind.OPAQUE,
}
"""By full name. A matrix op stands for all its overloads."""


def kind_of(full_name: str) -> OpKind:
    """Also for an op that is found at run time."""
    namespace, _, op = full_name.partition("::")
    if full_name not in OPS and FLASH_NAMESPACE.fullmatch(namespace):
        return OpKind.OPAQUE if op == "fwd_kvcache" else OpKind.ATTENTION
    return OPS.get(full_name, OpKind.CUSTOM)


def short_name(full_name: str) -> str:
    """What reports and faults call an op: ``"mul"`` for ``"aten::mul.Tensor"``."""
    return full_name.partition("::")[2].partition(".")[0] if full_name in OPS else full_name


FULL_NAMES = {short_name(name): name for name in OPS}
