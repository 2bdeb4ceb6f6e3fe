"""Notes the largest activation that enters a model's last norm.

A transformer's norms scale a huge activation down again, so that it spoils its token and moves
neither the loss nor the gradient norm. But it stays in the residual stream, up to that last norm.
"""

import math
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from corechecker import torch_private

T = TypeVar("T")

_KEY = -1
"""The public call takes a new key each time, and torch.compile would compile anew for each."""

_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
_noting: list[list[Tensor]] = []


def last_norm(model: nn.Module) -> nn.Module | None:
    return next((x for x in reversed([*model.modules()]) if "Norm" in type(x).__name__), None)


def noting_peaks(norm: nn.Module | None, peaks: list[Tensor], work: Callable[[], T]) -> T:
    hooks = {} if norm is None else vars(norm)["_forward_pre_hooks"]
    hooks[_KEY], _noting[:] = _note, [peaks]
    try:
        return work()
    finally:
        hooks.pop(_KEY, None)
        _noting.clear()


def highest(peaks: list[Tensor]) -> float | None:
    """Waits for the device. A NaN that matters reaches the loss, and one in padding does not."""
    return max(filter(math.isfinite, map(Tensor.item, peaks)), default=None)


def _note(module: nn.Module, args: tuple[Any, ...]) -> None:
    if torch.compiler.is_compiling() or not (args and isinstance(args[0], Tensor)):
        return
    x = torch_private.local_data(args[0])
    if x is not None and x.dtype in _FLOATS and x.numel():
        for peaks in _noting:
            peaks.append(torch.linalg.vector_norm(x.detach(), math.inf))
