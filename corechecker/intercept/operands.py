"""From the arguments of an aten op to a Gemm.

A reader returns None for a call that it cannot take. That includes invalid calls: they go on to
torch's own kernel, which raises its usual error.
"""

import functools
import math
import os
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corechecker.datatypes.gemm import Gemm, Precision, Ragged
from corechecker.datatypes.op_call import span_of
from corechecker.datatypes.tiling import cdiv

Reading = tuple[Gemm, Tensor]
"""The Gemm, and the tensor that the op returns once it has run."""

THIN = 16
"""A product with a side up to this long stays in fp32, even where TF32 is allowed.

TF32 is a permission, which cuBLAS often declines for vectors and short sums. Programs rely on that:
RoPE's angles are a product with K = 1, and TF32 cannot even hold the positions beyond 2,048.
"""

_LARGEST_SCALAR = torch.finfo(torch.float32).max
_HALVES: dict[torch.dtype, Precision] = {torch.bfloat16: "bf16", torch.float16: "fp16"}


class NoProduct(Exception):  # noqa: N818 - not an error
    """The call multiplies nothing, so there is nothing to check or to list."""


def precision_of(a: Tensor, shortest: int) -> Precision | None:
    """``shortest`` is the least of the product's m, n and k."""
    if a.dtype != torch.float32:
        return _HALVES.get(a.dtype)
    return "tf32" if shortest > THIN and allows_tf32(a.device) else "fp32"


def allows_tf32(device: torch.device) -> bool:
    return (
        device.type == "cuda"
        and torch.backends.cuda.matmul.fp32_precision == "tf32"
        and os.environ.get("NVIDIA_TF32_OVERRIDE") != "0"  # cuBLAS obeys it whatever torch says
    )


def _read_product(
    dims: int,
    addend: Tensor | None,
    a: Tensor,
    b: Tensor,
    out_dtype: torch.dtype | None = None,
    *,
    beta: Any = 1,
    alpha: Any = 1,
    out: Tensor | None = None,
) -> Reading | None:
    if a.dim() != dims or b.dim() != dims:
        return None
    shape = (*a.shape[:-1], b.shape[-1])
    if 0 in shape or a.shape[-1] == 0 or alpha == 0:
        raise NoProduct
    precision, dtype = precision_of(a, min(*shape[-2:], a.shape[-1])), out_dtype or a.dtype
    if (
        precision is None
        or b.shape[:-1] != (*a.shape[:-2], a.shape[-1])
        or dtype not in (a.dtype, torch.float32)
        or not _is_like(b, a, a.dtype)
        or isinstance(alpha, complex)
        or isinstance(beta, complex)
        or _LARGEST_SCALAR < abs(alpha) < math.inf
        or _LARGEST_SCALAR < abs(beta) < math.inf
    ):
        return None
    if addend is not None:
        fits = all(s in (1, t) for s, t in zip(addend.shape[::-1], shape[::-1], strict=False))
        if not (fits and addend.dim() <= dims and _is_like(addend, a, a.dtype, dtype)):
            return None
    if out is None:
        out = a.new_empty(shape, dtype=dtype)
    elif _is_like(out, a, dtype) and _can_hold(out, shape):
        if out.shape != shape:
            out.resize_(shape)
        a, b = _apart(a, out), _apart(b, out)
        if addend is not None and beta != 0:
            addend = _apart(addend, out)
    else:
        return None
    # With beta == 0 torch never reads the addend, so a NaN in it must not spread.
    addend = None if addend is None or beta == 0 else addend.expand(out.shape)
    gemm = Gemm(a=a, b=b, out=out, precision=precision, addend=addend, alpha=alpha, beta=beta)
    return gemm, out


def _is_like(x: Tensor, a: Tensor, *dtypes: torch.dtype) -> bool:
    return x.dtype in dtypes and x.get_device() == a.get_device()


def _can_hold(out: Tensor, shape: tuple[int, ...]) -> bool:
    """Whether ``out`` is empty, or has this shape and a place of its own for each element."""
    if out.numel() == 0:
        return True
    return out.shape == shape and all(s or n == 1 for s, n in zip(out.stride(), shape, strict=True))


def _apart(x: Tensor, out: Tensor) -> Tensor:
    """``x``, or a copy if writing ``out`` could change it: a replay needs the old values."""
    x_end, out_end = (each.data_ptr() + span_of(each) * each.itemsize for each in (x, out))
    return x.clone() if x.data_ptr() < out_end and out.data_ptr() < x_end else x


def _read_in_place(
    dims: int, target: Tensor, a: Tensor, b: Tensor, **scalars: Any
) -> Reading | None:
    if target.numel() == 0:
        raise NoProduct  # or a wrong shape, which torch reports: unlike out=, it is not resized
    return _read_product(dims, target, a, b, out=target, **scalars)


def _read_grouped(
    a: Tensor,
    b: Tensor,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> Reading | None:
    if not {a.dim(), b.dim()} <= {2, 3}:
        return None
    # The offsets are on the device, so any group may be a single token.
    precision = precision_of(a, min(*a.shape[-2:], b.shape[-1]) if offs is None else 1)
    if (
        precision is None
        or bias is not None
        or out_dtype not in (None, a.dtype)
        or not _is_like(b, a, a.dtype)
        or a.shape[-1] != b.shape[-2]
        or (offs is None) != (a.dim() == b.dim() == 3)
        or not (offs is None or (offs.dim() == 1 and _is_like(offs, a, torch.int32)))
    ):
        return None
    groups, m, n = len(a if offs is None else offs), a.shape[-2], b.shape[-1]
    if any(x.dim() == 3 and len(x) != groups for x in (a, b)):
        return None
    if groups == 0 or m == 0 or n == 0 or a.shape[-1] == 0:
        raise NoProduct
    pitch = cdiv(n * a.element_size(), 16) * 16 // a.element_size()  # as torch pads its rows
    if a.dim() == b.dim():
        result = a.new_empty_strided((groups, m, n), (m * pitch, pitch, 1))
    else:
        result = a.new_empty_strided((m, n), (pitch, 1))
    ragged: Ragged = "none" if offs is None else "depth" if a.dim() == b.dim() else "rows"
    ragged_columns = a.dim() > b.dim()
    a, b, out = (x.expand(groups, -1, -1) for x in (a, b, result))
    if ragged_columns:
        a, b, out = b.mT, a.mT, out.mT
    offsets = None if offs is None else offs.contiguous()
    return Gemm(a=a, b=b, out=out, precision=precision, ragged=ragged, offsets=offsets), result


READERS: dict[str, Callable[..., Reading | None]] = {
    "mm": functools.partial(_read_product, 2, None),
    "bmm": functools.partial(_read_product, 3, None),
    "addmm": functools.partial(_read_product, 2),
    "baddbmm": functools.partial(_read_product, 3),
    "addmm_": functools.partial(_read_in_place, 2),
    "baddbmm_": functools.partial(_read_in_place, 3),
    "_grouped_mm": _read_grouped,
}
"""For each op of ``OpKind.GEMM``, in all its overloads."""
