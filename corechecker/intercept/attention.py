"""Fused attention as a RerunSpec: PyTorch's SDPA back ends, and the builds of FlashAttention."""

import dataclasses
import functools
import math
from collections.abc import Collection, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import current_flash_attention_impl

from corechecker.datatypes.op_call import RerunSpec, unbroadcast

KEYS_PER_BLOCK = 32
"""The fewest that a backward kernel is taken to add up at a time."""

UNIT_ROUNDOFF = 2.0**-24
BACKWARD = "backward", "bwd"
"""How such an op's name ends."""

Named = Mapping[str, Any]
"""A call's arguments, by their ``usual_name``."""

_USUAL = {"query": "q", "key": "k", "value": "v", "grad_out": "dout"}  # SDPA's
_USUAL |= {"p_dropout": "dropout_p", "gen": "generator"}
_QKV, _MASKS = ("q", "k", "v"), ("attn_mask", "attn_bias")


class Axes(NamedTuple):
    """Of the queries, keys, values and output."""

    batch: int | None
    head: int
    token: int


SDPA, FIXED, PACKED = Axes(0, 1, 2), Axes(0, 2, 1), Axes(None, 1, 0)


@functools.cache
def _axes(op: str) -> Axes:
    return SDPA if op.startswith("_scaled_dot") else PACKED if "varlen" in op else FIXED


def fits(op: str, arguments: Collection[str]) -> bool:
    """Whether this release of the op has the arguments that its twin goes by."""
    needed = {*_QKV, "softmax_scale" if "::" in op else "dropout_p"}
    if _axes(op) is not SDPA and op.endswith(BACKWARD):
        needed |= {"dout", "dq", "dk", "dv"}
    if _axes(op) is PACKED:
        needed |= {"cu_seqlens_q", "cu_seqlens_k"}
    return needed.issubset(map(usual_name, arguments))


def usual_name(argument: str) -> str:
    """What flash-attn's own ops call an argument of SDPA's, or of another build's."""
    return _USUAL.get(name := argument.rstrip("_"), name)


def is_usual(op: str, named: Named) -> bool:
    """Whether a call of another build is as in training. Caches and padding leave gaps."""
    given = {name for name, x in named.items() if isinstance(x, Tensor)}
    given -= {"alibi_slopes", "rng_state"}
    if {"cu_seqlens_q", "cu_seqlens_k"} <= given:
        given -= {"cu_seqlens_q", "cu_seqlens_k"}
    gradients = {"dout", "out", "softmax_lse", "dq", "dk", "dv"} if op.endswith(BACKWARD) else ()
    return given == {*_QKV, *gradients}


def rerun_spec(op: str, named: Named, plain: RerunSpec) -> RerunSpec:
    # From version 3 on, one op of FlashAttention takes both fixed and packed batches.
    axes = _axes(op) if named.get("cu_seqlens_k") is None else PACKED
    if any(named[name].dim() != 3 + (axes.batch is not None) for name in _QKV):
        return plain  # torch will refuse it
    if op.endswith(BACKWARD):
        return _backward(op, named, axes, plain)
    return _forward(named, axes, plain)


def flops(op: str, named: Named) -> int:
    """As if no window cut the keys short, and every packed sequence had the mean length."""
    q, k, v = map(named.get, _QKV)
    if not (isinstance(q, Tensor) and isinstance(k, Tensor) and isinstance(v, Tensor)):
        return 0
    ends, causal = named.get("cu_seqlens_k"), named.get("is_causal") or named.get("causal")
    return _flops(op, q.shape, k.shape, v.shape, 0 if ends is None else len(ends), bool(causal))


@functools.lru_cache(maxsize=256)
def _flops(op: str, q: torch.Size, k: torch.Size, v: torch.Size, ends: int, causal: bool) -> int:
    keys = k[(PACKED if len(k) == 3 else _axes(op)).token] // max(1, ends - 1)
    forward = 2 * math.prod(q[:-1]) * keys * (q[-1] + v[-1]) // (2 if causal else 1)
    return forward * 5 // 2 if op.endswith(BACKWARD) else forward


def _forward(named: Named, axes: Axes, plain: RerunSpec) -> RerunSpec:
    """A placement rotates the batch and the heads. Each (batch, head) is a problem of its own."""
    q, k, v = named["q"], named["k"], named["v"]
    batch = 1 if axes.batch is None else q.shape[axes.batch]
    heads = k.shape[axes.head]
    group = q.shape[axes.head] // max(heads, 1)
    masks = [named[name] for name in _MASKS if named.get(name) is not None]

    def outputs(result: Any) -> list[Tensor]:
        out, sums = (result, None) if isinstance(result, Tensor) else result[:2]
        tokens = _tokens(named, "q", q.shape[axes.token])
        defined = [out.narrow(axes.token, 0, tokens)]
        if named.get("compute_log_sumexp", True) and sums is not None and sums.numel():
            defined.append(sums.narrow(1 if axes is PACKED else 2, 0, tokens))  # it may be padded
        return defined

    def run(placement: int) -> Any:
        if not placement:
            return plain.run(0)
        by_head, by_batch = divmod(placement, batch)
        rotated = {
            id(x): _rotated(x, {axes.batch: by_batch, axes.head: by_head * step})
            for x, step in ((q, group), (k, 1), (v, 1))
        }
        rotated |= {id(x): _rotated(x, {-4: by_batch, -3: by_head * group}) for x in masks}
        assert plain.on is not None
        return plain.on(lambda x: rotated.get(id(x), x)).run(0)

    def unplace(outputs: list[Tensor], placement: int) -> list[Tensor]:
        by_head, by_batch = divmod(placement, batch)
        head_axes = axes.head, 0 if axes is PACKED else 1
        return [
            _rotated(x, {axes.batch: -by_batch, head: -by_head * group})
            for x, head in zip(outputs, head_axes, strict=False)
        ]

    # Dropout draws by position. Any other tensor, such as ALiBi's slopes, a paged cache or FP8's
    # scales, is laid out by batch or head in its own way.
    known = {*_QKV, *_MASKS, "cu_seqlens_q", "cu_seqlens_k", "seqused_k", "leftpad_k"}
    tensors = {name: x for name, x in named.items() if isinstance(x, Tensor)}
    pinned = (
        named.get("dropout_p") or tensors.keys() - known or any(map(_overlaps, tensors.values()))
    )
    placements = 1 if pinned or not q.numel() or not k.numel() else batch * heads
    return dataclasses.replace(
        plain, run=run, outputs=outputs, unplace=unplace, placements=placements
    )


def _tokens(named: Named, side: str, rows: int) -> int:
    """Rows after the last packed sequence are not written."""
    ends = named.get(f"cu_seqlens_{side}")
    return rows if ends is None else min(rows, int(ends[-1]))


def _overlaps(x: Tensor) -> bool:
    """Whether two elements may share a place, other than by broadcasting."""
    span = 1
    for stride, size in sorted(zip(x.stride(), x.shape, strict=True)):
        if stride and size > 1:
            if stride < span:
                return True
            span += (size - 1) * stride
    return False


def _rotated(x: Tensor, shifts: Mapping[int | None, int]) -> Tensor:
    """With the same strides, on which a back end's choice of kernel depends."""
    moving = {
        axis: shift
        for axis, shift in shifts.items()
        if axis is not None and shift and axis >= -x.dim() and x.shape[axis] > 1 and x.stride(axis)
    }
    if not moving:
        return x
    moved = x.new_empty_strided(x.shape, x.stride())
    unbroadcast(moved).copy_(unbroadcast(x).roll(list(moving.values()), list(moving)))
    return moved


def _backward(op: str, named: Named, axes: Axes, plain: RerunSpec) -> RerunSpec:
    q, k, v, grad = named["q"], named["k"], named["v"], named["dout"]
    if grad is None or not (q.numel() and k.numel()):
        return plain
    queries = _tokens(named, "q", q.shape[axes.token])
    keys = _tokens(named, "k", k.shape[axes.token])

    def used(x: Tensor, tokens: int) -> Tensor:
        return x.narrow(axes.token, 0, tokens)

    def outputs(result: Any) -> list[Tensor]:
        gradients = result[:3] if axes is SDPA else [named[name] for name in ("dq", "dk", "dv")]
        return [
            q.new_empty(0) if x is None else used(x, tokens)
            for x, tokens in zip(gradients, (queries, keys, keys), strict=True)
        ]

    def slack() -> list[Tensor]:
        return gradient_slack(
            used(grad, queries),
            used(q, queries),
            used(k, keys),
            used(v, keys),
            axes,
            scale=named.get("scale", named.get("softmax_scale")),
            dropout=named.get("dropout_p", 0),
            longest=named.get("max_seqlen_k"),
            heads_in_order=_adds_heads_in_order(op),
        )

    return dataclasses.replace(plain, outputs=outputs, slack=slack if queries and keys else None)


def _adds_heads_in_order(op: str) -> bool:
    """FlashAttention 2 does. Later versions do not, and torch can put one behind its own op."""
    if _axes(op) is not SDPA:
        return "::" not in op
    return "flash" in op and current_flash_attention_impl() is None


def gradient_slack(
    grad: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    axes: Axes,
    *,
    scale: float | None,
    dropout: float,
    longest: int | None = None,
    heads_in_order: bool = False,
) -> list[Tensor]:
    """How far dQ, dK and dV may differ between healthy runs, before they are rounded.

    Two fp32 sums of the same n terms differ by at most 2·(n - 1)·u·Σ|term|. The terms that come in
    any order are dQ's blocks of keys and, unless ``heads_in_order``, the query heads that share a
    dK and a dV. docs/what-is-checked.md bounds Σ|term|.
    """

    def largest(x: Tensor) -> Tensor:
        row: Tensor = torch.linalg.vector_norm(x, math.inf, dim=-1, keepdim=True)
        return row.double()

    def norms(x: Tensor) -> Tensor:
        wide = torch.promote_types(x.dtype, torch.float32)
        exact, peak = torch.linalg.vector_norm(x, dim=-1, keepdim=True, dtype=wide), largest(x)
        # The squares of tiny gradients vanish.
        return torch.where(peak < 1e-15, peak * x.shape[-1] ** 0.5, exact)

    def over_queries(x: Tensor) -> Tensor:
        return x.sum(axes.token).max() * group

    group = q.shape[axes.head] // k.shape[axes.head]
    blocks = math.ceil((longest or k.shape[axes.token]) / KEYS_PER_BLOCK)
    scale = q.shape[-1] ** -0.5 if scale is None else abs(scale)
    weight = 1 / max(1 - dropout, UNIT_ROUNDOFF)  # the most that a query's weights add up to
    scores = 2 * weight * scale * norms(grad) * norms(v).max()  # Σ|dS| along each query's row
    totals = (
        scores * largest(k).max(),
        over_queries(scores * largest(q)),
        over_queries(largest(grad)) * weight,
    )
    heads = 1 if heads_in_order else group
    terms = blocks, heads, heads
    return [2 * (n - 1) * UNIT_ROUNDOFF * total for n, total in zip(terms, totals, strict=True)]
