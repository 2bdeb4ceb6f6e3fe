"""Sums the squares of many tensors, for the norm of a model's gradients.

torch makes a tensor for each one's norm, which takes the host far longer than our one launch.
"""

import functools
import logging
import operator
import os
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from corechecker import torch_private
from corechecker.devices import INTERPRET

Summer = Callable[[Sequence[Tensor]], Tensor]

_KIND = Tensor.get_device, operator.attrgetter("dtype"), Tensor.is_contiguous


def sums_of_squares(tensors: Sequence[Tensor]) -> list[Tensor]:
    """Scalars that add up to the sum over this rank's dense values. There is no host sync."""
    try:
        return _by_kind(tensors if set(map(type, tensors)) == {Tensor} else _dense(tensors))
    except RuntimeError:  # some sparse tensors cannot even say that they are not contiguous
        return _by_kind(_dense(tensors))


def _dense(tensors: Sequence[Tensor]) -> list[Tensor]:
    return [x for x in map(torch_private.local_data, tensors) if x is not None]


def _by_kind(tensors: Sequence[Tensor]) -> list[Tensor]:
    if not tensors:
        return []
    for key in _KIND:
        if len(set(map(key, tensors))) > 1:
            groups: dict[object, list[Tensor]] = {}
            for x in tensors:
                groups.setdefault(key(x), []).append(x)
            return [total for group in groups.values() for total in _by_kind(group)]
    first = tensors[0]
    if first.is_cuda and first.get_device() != torch.cuda.current_device():
        with torch.cuda.device(first.device):
            return _by_kind(tensors)
    if first.is_contiguous() and (kernel := _kernel(first.device, first.dtype)):
        return [kernel(tensors)]
    return [_by_torch(dense)] if (dense := _dense(tensors)) else []


def _by_torch(tensors: list[Tensor]) -> Tensor:
    with torch.no_grad():
        return torch.stack(torch._foreach_norm(tensors)).double().square().sum()


@functools.cache
def _kernel(device: torch.device, dtype: torch.dtype) -> Summer | None:
    """None if there is none for such tensors, or if it fails its self-test."""
    if not _has_kernels(device) or dtype not in (torch.bfloat16, torch.float16, torch.float32):
        return None
    try:
        kernel = _compile(device, dtype)
        values = torch.arange(20000, device=device).remainder(7).to(dtype)  # every sum is exact
        total = kernel([values[:3], values[3:]]).item()
        if total == sum((i % 7) ** 2 for i in range(len(values))):
            return kernel
        failure = "it gave a wrong sum"
    except Exception as error:
        failure = f"{error!r:.300}"
    logging.getLogger("corechecker").warning(
        f"corechecker's kernel for the gradients' norm failed its self-test on {device}: "
        f"{failure}. torch computes the norm instead. Run `corechecker scan`, and if that finds "
        "nothing, please report this as a bug."
    )
    return None


def _has_kernels(device: torch.device) -> bool:
    return device.type == ("cpu" if os.environ.get(INTERPRET) == "1" else "cuda")


def _compile(device: torch.device, dtype: torch.dtype) -> Summer:
    from corechecker.launch.runners import CompiledRunner, KernelRunner
    from corechecker.launch.squares import SquareSummer

    if device.type == "cpu":
        return SquareSummer(KernelRunner(), device, 1, dtype)
    sms = torch.cuda.get_device_properties(device).multi_processor_count
    return SquareSummer(CompiledRunner(device.index), device, sms, dtype)
