"""Hooks the GEMMs of Megatron's CUDA extensions, which bypass torch's dispatcher.

Megatron looks each function up in its module at every call, so that is where it is replaced.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corechecker.listeners import Verdict
from corechecker.records.findings import Report
from corechecker.router import ROUTER


def _accumulate(op: str, native: Callable[..., Any], x: Tensor, dy: Tensor, dw: Tensor) -> None:
    """Apex's fused weight gradient: ``dw += dyᵀ·x``, with the leading dimensions joined."""
    if not ROUTER.active:
        native(x, dy, dw)
    elif ROUTER.rewrites_gemms and x.dtype == dy.dtype and dw.dtype in (x.dtype, torch.float32):
        with torch.no_grad():
            a, b = dy.flatten(0, -2).T, x.flatten(0, -2)
            if dw.is_cuda and dw.dtype != x.dtype:
                torch.addmm(dw, a, b, out_dtype=dw.dtype, out=dw)
            else:  # the CPU has no out_dtype
                dw.addmm_(a.to(dw.dtype), b.to(dw.dtype))
    else:
        flops = 2 * x.numel() * dy.shape[-1]
        ROUTER.run_foreign(op, lambda: native(x, dy, dw), written=(dw,), flops=flops)


def _grouped(
    op: str, native: Callable[..., Any], a: Tensor, b: Tensor, *rest: Any, **kw: Any
) -> Any:
    """The experts' GEMMs under ``--moe-use-legacy-grouped-gemm``."""
    result = native(a, b, *rest, **kw)
    if ROUTER.active:
        ROUTER.list_unchecked(op, flops=2 * a.numel() * result.shape[-1])
    return result


_HOOKS: dict[tuple[str, str], Callable[..., Any]] = {
    ("fused_weight_gradient_mlp_cuda", "wgrad_gemm_accum_fp32"): _accumulate,
    ("fused_weight_gradient_mlp_cuda", "wgrad_gemm_accum_fp16"): _accumulate,
    ("grouped_gemm.backend", "gmm"): _grouped,
}


class Hooks:
    """In place from now until the checker that this listens to is closed."""

    def __init__(self) -> None:
        self._natives = []
        for (path, name), hook in _HOOKS.items():
            # Importing Megatron has imported those that are installed.
            if (module := sys.modules.get(path)) is not None:
                native = getattr(module, name)
                op = f"{path.partition('.')[0]}::{name}"
                setattr(module, name, functools.partial(hook, op, native))
                self._natives.append((module, name, native))

    def step_ended(self, verdict: Verdict) -> None:
        pass

    def closed(self, report: Report) -> None:
        for module, name, native in self._natives:
            setattr(module, name, native)
