"""Hooks the GEMMs of Megatron's CUDA extensions, which bypass torch's dispatcher.

Megatron looks each function up in its module at every call, so that is where it is replaced.
"""

from typing import Any

import torch
from torch import Tensor

from corechecker.intercept.hooks import Function, Router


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
            flops = 2 * x.numel() * dy.shape[-1]
            router.run_extension(
                op, lambda: native(x, dy, dw), read=(x, dy), written=(dw,), flops=flops
            )

    return checked


def grouped(router: Router, native: Function) -> Function:
    """The experts' GEMMs under ``--moe-use-legacy-grouped-gemm``."""

    def listed(*args: Any, **kwargs: Any) -> Any:
        result, a = native(*args, **kwargs), args[0] if args else kwargs["a"]
        router.list_unchecked("grouped_gemm::gmm", flops=2 * a.numel() * result.shape[-1])
        return result

    return listed
