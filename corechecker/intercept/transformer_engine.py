"""Checks Transformer Engine's kernels, which bypass torch's dispatcher.

Its Python layer looks up the functions of its native module at each call, so they are wrapped
there. The router puts the hooks in and takes them out.
"""

import functools
import inspect
import math
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from types import BuiltinFunctionType, FunctionType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from corechecker.datatypes.ops import OpKind
from corechecker.errors import CheckError
from corechecker.intercept.attention import FIXED, PACKED, SDPA, Axes, gradient_slack
from corechecker.intercept.hooks import Check, Hook, Router
from corechecker.intercept.kernel_call import ExtensionCall

PACKAGE, NATIVE = "transformer_engine", "transformer_engine_torch"
OLDEST = (2, 12)
HALVES = (torch.bfloat16, torch.float16)
OUTPUT_DTYPES = {"kBFloat16": torch.bfloat16, "kFloat16": torch.float16, "kFloat32": torch.float32}
AXES = {"SBHD": Axes(1, 2, 0), "BSHD": FIXED, "BHSD": SDPA, "THD": PACKED}


class _Call(NamedTuple):
    """One call of a native function."""

    router: Router
    op: str
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def run(self) -> Any:
        return self.function(*self.args, **self.kwargs)

    def unchecked(self, why: str = "", flops: int | None = None) -> Any:
        self.router.list_unchecked(f"{self.op} ({why})" if why else self.op, flops)
        return self.run()

    def twinned(self, /, *facts: Any, **options: Any) -> Any:
        return self.router.run_extension(ExtensionCall(self.op, self.run, *facts, **options))


class _GemmArguments(NamedTuple):
    """Those of ``generic_gemm``, by their own names: ``D = alpha·op(B)·op(A) + beta·D + bias``."""

    A: Any
    transA: bool  # noqa: N815
    B: Any
    transB: bool  # noqa: N815
    D: Any
    quantizer: Any
    output_dtype: Any
    bias: Tensor | None
    bias_type: Any
    gelu: bool
    gelu_in: Tensor | None
    grad: bool
    workspace: Tensor
    workspace_size: int
    accumulate: bool
    use_split_accumulator: bool
    comm_overlap: Any = None
    comm_type: Any = None
    extra_output: Tensor | None = None
    bulk_overlap: bool = False
    alpha: float = 1.0
    beta: float | None = None


def _gemm(call: _Call) -> Any:
    given = _GemmArguments(*call.args, **call.kwargs)
    flops = _gemm_flops(given.A, given.transA, given.B)
    # A second run of either could start a collective that the other ranks do not join.
    if given.comm_overlap is not None or given.extra_output is not None:
        return call.unchecked("communication overlap", flops)
    if given.quantizer is not None or not (given.D is None or _is_plain(given.D)):
        return call.unchecked("quantized output", flops)
    if not flops:
        return call.run()
    if call.router.rewrites_gemms and (results := _multiply(given)):
        return results
    written = () if given.D is None else (given.D,)
    read = _data_of([given.A, given.B, None if given.grad else given.bias])
    return call.twinned(given.workspace.device, flops, read, written)


def _multiply(given: _GemmArguments) -> list[Tensor | None] | None:
    """The results of ``generic_gemm`` by torch's ops, which are checked. None if it is not plain.

    That includes invalid calls, which are left for Transformer Engine to refuse.
    """
    operands = [given.A, given.B, *(x for x in (given.D, given.bias) if x is not None)]
    if given.gelu or not all(_is_plain(x) and x.is_contiguous() for x in operands):
        return None
    if min(given.A.dim(), given.B.dim()) < 2:
        return None
    # Through .data, so that autograd sees as little of this as of the native function.
    right, left = given.A.data.flatten(0, -2), given.B.data.flatten(0, -2)
    right, left = right.T if given.transA else right, left.T if given.transB else left
    shape = (*(left.shape[:1] if given.transB else given.B.shape[:-1]), right.shape[1])
    dtype: torch.dtype | None = right.dtype if given.D is None else given.D.dtype
    if given.output_dtype is not None:
        dtype = OUTPUT_DTYPES.get(given.output_dtype.name)
    beta = float(given.accumulate) if given.beta is None else given.beta
    bias = None if given.grad else given.bias
    wants_bias_gradient = given.grad and given.bias is not None
    if (
        right.dtype not in HALVES
        or (left.dtype, left.shape[1]) != (right.dtype, right.shape[0])
        or dtype not in (right.dtype, torch.float32)
        or any(x.device != right.device for x in operands)
        or (given.D is not None and (given.D.shape, given.D.dtype) != (shape, dtype))
        or (beta and (given.D is None or not given.accumulate or bias is not None))
        or (bias is not None and (bias.shape, bias.dtype) != (shape[-1:], dtype))
        or (wants_bias_gradient and not given.transB)
    ):
        return None
    out = right.new_empty(shape, dtype=dtype) if given.D is None else given.D
    # With out=, no checksum is kept for a later GEMM. That would rest on torch's version counts,
    # which Transformer Engine's kernels do not advance.
    flat = out.data.view(len(left), -1)
    widened: tuple[Any, ...] = () if dtype == right.dtype else (dtype,)
    addend, beta = (flat, beta) if bias is None else (bias.data, 1)
    if beta or given.alpha != 1:
        torch.addmm(addend, left, right, *widened, beta=beta, alpha=given.alpha, out=flat)
    else:
        torch.mm(left, right, *widened, out=flat)
    bias_gradient = left.sum(1, dtype=torch.float32).to(dtype) if wants_bias_gradient else None
    return [out, bias_gradient, None, None]


def _grouped_gemm(call: _Call) -> Any:
    if len(call.args) != 17:
        return call.unchecked("unknown arguments")
    a, transposed, b, _, outs, _, _, biases, _, _, before_gelu, grad, *_ = call.args
    flops = sum(_gemm_flops(one, transposed, other) for one, other in zip(a, b, strict=True))
    if not outs or not all(map(_is_plain, outs)):
        return call.unchecked("quantized output", flops)
    return _twinned_in_place(call, (*outs, *(biases if grad else before_gelu)), flops)


def _grouped_tensor_gemm(call: _Call) -> Any:
    """The groups' sizes are on the device, so their FLOPs are unknown."""
    out = call.args[4]
    if not isinstance(out, list):
        out = [out.rowwise_data if getattr(out, "quantizer", True) is None else None]
    if not all(map(_is_plain, out)):
        return call.unchecked("quantized output")
    return _twinned_in_place(call, out, None)


def _twinned_in_place(call: _Call, outs: Iterable[Tensor], flops: int | None) -> Any:
    """What such a function returns is one of its arguments, and may be an input."""
    if not (written := [x for x in outs if x.numel()]):
        return call.run()
    read = _data_of([call.args[0], call.args[2]])
    return call.twinned(written[0].device, flops, read, written, outputs=lambda _: written)


def _attention(call: _Call, *, backward: bool) -> Any:
    """Most arguments move from one version to the next, so they are told by their types."""
    if any(hasattr(x, "quantize") or hasattr(x, "get_data_tensors") for x in call.args):
        return call.unchecked("FP8")
    tensors = [x for x in call.args if isinstance(x, Tensor) and x.is_floating_point()]
    masks = _enums(call, "NVTE_Mask_Type")
    if len(tensors) < (5 if backward else 3) or len(masks) != 1:
        return call.unchecked("unknown arguments")
    q, k, v = tensors[:3]
    longest = call.args[1]
    flops = q.numel() * longest * (10 if backward else 4) // (2 if "CAUSAL" in masks[0] else 1)
    # Only for packed sequences, which have three dimensions, is the padding known to be zeroed.
    if "PADDING" in masks[0] and q.dim() != 3:
        return call.unchecked("padded batch", flops)
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        return call.unchecked(flops=flops)
    if not backward:
        drawn = next((x for x in call.args if isinstance(x, torch.Generator)), None)
        # The softmax's statistics are partly unset, so only the first result is compared.
        read = _data_of([q, k, v])
        return call.twinned(q.device, flops, read, generator=drawn, outputs=lambda x: x[:1])
    # A name such as NVTE_SBH3D or NVTE_BSHD_BS2HD spells out the order of the dimensions.
    layouts = [x for x in _enums(call, "NVTE_QKV_Layout", "NVTE_QKV_Format") if "NOT_SET" not in x]
    orders = {re.sub(r"\d", "", part) for name in layouts for part in name.split("_")[1:]}
    axes = AXES.get(orders.pop()) if len(orders) == 1 else None
    gradient, (scale, dropout) = tensors[4], call.args[2:4]
    if axes is None or gradient.shape[:-1] != q.shape[:-1] or not (q.numel() and k.numel()):
        return call.unchecked("mixed layouts", flops)
    slack = functools.partial(
        gradient_slack, gradient, q, k, v, axes, scale=scale, dropout=dropout, longest=longest
    )
    read, kind = _data_of(tensors[:5]), OpKind.ATTENTION
    return call.twinned(q.device, flops, read, kind=kind, outputs=lambda x: x[:3], slack=slack)


def _enums(call: _Call, *kinds: str) -> list[str]:
    return [x.name for x in call.args if type(x).__name__ in kinds]


def _other(call: _Call) -> Any:
    """Norms, activations, casts, and whatever a later version adds. A query takes no tensor."""
    given = (*call.args, *call.kwargs.values())
    firsts = (x[0] if isinstance(x, list) and x else x for x in given)
    computes = any(isinstance(x, Tensor) or hasattr(x, "get_data_tensors") for x in firsts)
    multiplies = "gemm" in call.op or "fused_attn" in call.op
    return call.unchecked(flops=None if multiplies else 0) if computes else call.run()


def _is_plain(x: object) -> bool:
    """A quantized tensor is a subclass, which claims the dtype that it stands for."""
    return type(x) in (Tensor, torch.nn.Parameter)


def _data_of(operand: Any) -> list[Tensor]:
    """The plain tensors in a list, or among the attributes of a quantized or grouped tensor."""
    if isinstance(operand, list):
        return [x for each in operand for x in _data_of(each)]
    parts = [operand] if _is_plain(operand) else getattr(operand, "__dict__", {}).values()
    return list(filter(_is_plain, parts))


def _gemm_flops(a: Any, transposed: bool, b: Any) -> int:
    a_shape, b_shape = a.size(), b.size()
    depth = math.prod(a_shape[-1:] if transposed else a_shape[:-1])
    return 2 * math.prod(a_shape) * math.prod(b_shape) // max(int(depth), 1)


_HANDLERS: dict[str, Callable[[_Call], Any]] = {
    "generic_gemm": _gemm,
    "te_general_grouped_gemm": _grouped_gemm,
    "te_general_grouped_gemm_for_grouped_tensor": _grouped_tensor_gemm,
    "te_general_grouped_gemm_for_discrete_in": _grouped_tensor_gemm,
    "te_general_grouped_gemm_for_discrete_out": _grouped_tensor_gemm,
    "fused_attn_fwd": functools.partial(_attention, backward=False),
    "fused_attn_bwd": functools.partial(_attention, backward=True),
}


_wrappers: set[Callable[..., Any]] = set()


def hooks() -> Iterator[Hook]:
    """One for each native function, and for each module that has imported one by name."""
    if (native := sys.modules.get(NATIVE)) is None or PACKAGE not in sys.modules:
        return
    functions = {
        name: function
        for name, function in vars(native).items()
        if isinstance(function, BuiltinFunctionType | FunctionType)
        and not name.startswith(("_", "get_"))
    }
    for path, module in list(sys.modules.items()):
        if module and (module is native or path.startswith(f"{PACKAGE}.")):
            for name in vars(module).keys() & functions:
                if inspect.unwrap(vars(module)[name]) is inspect.unwrap(functions[name]):
                    wrapper = functools.partial(_hook, name, _misfit(name, functions[name]))
                    yield Hook(Check(f"te::{name}", counts_flops=True), path, name, wrapper)


@functools.cache
def _hook(
    name: str, misfit: str | None, router: Router, function: Callable[..., Any]
) -> Callable[..., Any]:
    """Wraps a native function. A module that is imported meanwhile may keep the wrapper."""
    if function in _wrappers:
        return function
    op = f"te::{name}".replace("attn_fwd", "attn_forward").replace("attn_bwd", "attn_backward")
    handler = _HANDLERS.get(name, _other)

    @functools.wraps(function)
    def hook(*args: Any, **kwargs: Any) -> Any:
        if not router.active:
            return function(*args, **kwargs)
        if misfit is not None:
            raise CheckError(misfit)
        return handler(_Call(router, op, function, args, kwargs))

    untraced: Callable[..., Any] = torch.compiler.disable(hook)
    _wrappers.add(untraced)
    return untraced


def _misfit(name: str, function: Callable[..., Any]) -> str | None:
    """Why a call of this function must be refused. Many programs import it, and make none."""
    if name not in _HANDLERS and "gemm" not in name:
        return None
    version = str(getattr(sys.modules[PACKAGE], "__version__", "of unknown version"))
    if tuple(map(int, re.findall(r"\d+", version)[:2])) < OLDEST:
        return (
            f"The model uses Transformer Engine {version}, whose kernels cannot be checked: "
            "corechecker needs 2.12 or later. Upgrade it."
        )
    # pybind11 starts a docstring with the signature, which `inspect` cannot read.
    found = re.findall(r"(?:\(|, )(\w+): ", (function.__doc__ or "").partition("\n")[0])
    if name == "generic_gemm" and found != list(_GemmArguments._fields):
        return (
            f"Transformer Engine {version} cannot be checked: its generic_gemm takes "
            f"({', '.join(found)}), and corechecker knows ({', '.join(_GemmArguments._fields)}). "
            "Upgrade corechecker, or use a Transformer Engine from 2.12 to 2.21."
        )
    return None
