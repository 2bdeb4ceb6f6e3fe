"""Tells whether another thread may have changed a module's weights during a step.

GEMMs and recomputations read the weights in place, since copies would cost too much. A weight sync,
an average or an update writes a whole tensor, so a sample shows it. A flip in memory hardly does.
"""

import itertools

import torch
from torch import Tensor, nn

from corechecker import torch_private
from corechecker.datatypes.op_call import bits_of, version_of
from corechecker.intercept.threads import is_alone

SAMPLE = 64


class Weights:
    """Those of a model as a step begins. In a program of one thread it does nothing."""

    @torch.no_grad()
    def __init__(self, model: nn.Module) -> None:
        self._modules: dict[int, list[tuple[Tensor, int, slice]]] = {}
        """Each weight, its version, and its sample among those of its device and dtype."""

        parts: dict[tuple[torch.device, torch.dtype], list[Tensor]] = {}
        taken = dict[tuple[torch.device, torch.dtype], int]()
        self._had_company = not is_alone()
        for module in torch_private.all_modules(model) if self._had_company else ():
            weights = self._modules[id(module)] = []
            for x in itertools.chain(*torch_private.own_tensors(module)):
                if x is not None and (sample := _sample(x)) is not None:
                    start = taken.get(kind := (sample.device, sample.dtype), 0)
                    taken[kind] = start + sample.numel()
                    parts.setdefault(kind, []).append(sample)
                    weights.append((x, version_of(x), slice(start, taken[kind])))
        self._samples = {kind: torch.cat(samples) for kind, samples in parts.items()}

    @torch.no_grad()
    def may_have_changed(self, module: nn.Module | None) -> bool:
        """With its submodules'. Of weights that were not there to be sampled, nothing is known."""
        if module is None or (not self._had_company and is_alone()):
            return False
        return any(
            any(itertools.starmap(self._has_changed, self._modules[id(each)]))
            if id(each) in self._modules
            else next(each.parameters(recurse=False), None) is not None
            for each in torch_private.all_modules(module)
        )

    def _has_changed(self, x: Tensor, version: int, sample: slice) -> bool:
        if (now := _sample(x)) is None:  # FSDP has freed it
            return False
        before = self._samples.get((now.device, now.dtype))
        if before is None or version_of(x) != version:
            return True
        return not torch.equal(bits_of(now), bits_of(before[sample]))


def _sample(x: Tensor) -> Tensor | None:
    """It ends at the last value, for a write that is under way as the step begins."""
    local = torch_private.local_data(x)
    if local is None or not (local.is_floating_point() and local.untyped_storage().nbytes()):
        return None
    size, local = local.numel(), local.contiguous()
    stride = size // SAMPLE | 1  # odd, so that it meets all columns
    count = -(-size // stride)
    return local.as_strided((count,), (stride,), local.storage_offset() + (size - 1) % stride)
