"""Gives a model kernels of the kinds that it lacks, for faults to strike. Its results stay."""

import contextlib
from collections.abc import Iterator
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn
from triton.runtime.interpreter import InterpretedFunction

from corechecker.intercept.patches import Patches

BLOCK = 4096


def copy_kernel(source: Any, target: Any, size: Any, BLOCK: tl.constexpr) -> None:  # noqa: N803
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, at < size), at < size)


_KERNELS: dict[bool, Any] = {True: triton.jit(copy_kernel), False: InterpretedFunction(copy_kernel)}


class _Copy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        # Not empty: memory that holds the result already would hide which tensor the kernel writes.
        copy, blocks = x.new_zeros(x.shape), triton.cdiv(x.numel(), BLOCK)
        _KERNELS[x.is_cuda][(blocks,)](x.contiguous(), copy, x.numel(), BLOCK)
        return copy

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> Tensor:
        return gradients[0]


def _convolved(x: Tensor) -> Tensor:
    width = x.shape[-1]
    return nn.functional.conv1d(x.mT, x.new_ones(width, 1, 1), groups=width).mT


@contextlib.contextmanager
def added_to(module: nn.Module, kind: str) -> Iterator[None]:
    if kind == "compiled":
        with Patches().wrap(module, "forward", torch.compile):
            yield
        return
    after = _convolved if kind == "convolution" else _Copy.apply
    cudnn = torch.backends.cudnn
    with (
        module.register_forward_hook(lambda module, args, y: after(y)),
        cudnn.flags(enabled=cudnn.enabled, deterministic=True, allow_tf32=cudnn.allow_tf32),
    ):
        yield
