"""Hooks the GEMMs of Megatron's CUDA extensions, which bypass torch's dispatcher.

Megatron looks each function up in its module at every call, so that is where it is replaced.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from corechecker.intercept.hooks import Function, Router
from corechecker.intercept.kernel_call import ExtensionCall


def accumulate(op: str, router: Router, native: Function) -> Function:
    """Apex's fused weight gradient: ``dw += dyᵀ·x``, with the leading dimensions joined."""

    def checked(x: Tensor, dy: Tensor, dw: Tensor, /) -> None:
        if not router.active:
            native(x, dy, dw)
        elif router.rewrites_gemms and x.dtype == dy.dtype and dw.dtype in (x.dtype, torch.float32):
            with torch.no_grad():
                a, b = dy.flatten(0, -2).T, x.flatten(0, -2)
                if dw.is_cuda and dw.dtype != x.dtype:
                    torch.addmm(dw, a, b, out_dtype=dw.dtype, out=dw)
                else:  # the CPU has no out_dtype
                    dw.addmm_(a.to(dw.dtype), b.to(dw.dtype))
        else:
            flops, run = 2 * x.numel() * dy.shape[-1], functools.partial(native, x, dy, dw)
            router.run_extension(ExtensionCall(op, run, dw.device, flops, (x, dy), (dw,)))

    return checked


def grouped_flops(result: Tensor, /, a: Tensor, *others: Any, **options: Any) -> int:
    """Of the experts' GEMMs under ``--moe-use-legacy-grouped-gemm``."""
    return 2 * a.numel() * result.shape[-1]
