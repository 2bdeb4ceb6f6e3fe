"""Finds what a pass may change besides the gradients.

That is the random states, the buffers, and the attributes of the program's own modules and of its
trainer. Every step saves them, so what has never been seen to change is only watched.
"""

import functools
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from corechecker import torch_private
from corechecker.checks.rewind import HOST_GENERATORS, SavedState, saver
from corechecker.checks.snapshots import LARGEST_STATE
from corechecker.runtime.peaks import last_norm

MOST_BYTES = 64 << 20
"""Buffers that take more than this together are weights or tables. Only small ones are copied."""

MOST_ITEMS, MOST_LEVELS = 4096, 3
"""A longer list or dict is taken for a data set or a vocabulary."""

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_HOSTS = [{"generator": each} for each in HOST_GENERATORS]

Attributes = dict[Any, Any]


class Inventory:
    """Where a model keeps its state."""

    def __init__(self, model: nn.Module, earlier: "Inventory | None" = None) -> None:
        """With no ``earlier`` one to show what stays the same, all of it is saved in each step."""
        self.parameters = [x for x in model.parameters() if not x.is_inference()]
        self.last_norm = last_norm(model)
        self._saved: list[Attributes] = []
        self._steady: dict[int, SavedState] = {}  # by holder: so far, it has only been read
        for holder in *_HOSTS, *_holders(model):
            was = None if earlier is None else earlier._steady.get(id(holder))
            is_steady = earlier is None or (was is not None and was.is_current())
            parts = _parts(holder)
            if is_steady and not any(isinstance(x, Tensor | torch.Generator) for x in parts):
                self._steady[id(holder)] = SavedState(parts)
            if earlier is None or id(holder) not in self._steady:
                self._saved.append(holder)
        self._watched = [] if earlier is None else list(self._steady.values())

    def is_whole(self) -> bool:
        """Whether all that has changed is among what is saved."""
        return all(map(SavedState.is_current, self._watched))

    def save(self, others: Iterable[object]) -> tuple[SavedState, list[Tensor]]:
        """``others`` are dicts, or objects whose attributes count too.

        Returns:
            The state, and the tensors that are too large to be in it.
        """
        parts: list[Any] = [torch.default_generator, *torch.cuda.default_generators]
        for holder in *self._saved, *others:
            parts += _parts(holder if isinstance(holder, dict) else vars(holder))
        tensors = [x for x in parts if isinstance(x, Tensor)]
        if sum(x.nbytes for x in tensors) <= MOST_BYTES:
            return SavedState(parts), []
        large = {id(x): x for x in tensors if x.numel() > LARGEST_STATE}
        return SavedState(x for x in parts if id(x) not in large), list(large.values())


def _holders(model: nn.Module) -> list[Attributes]:
    holders = []
    for module in torch_private.all_modules(model):
        if buffers := vars(module)["_buffers"]:
            holders.append(buffers)
        if not _is_torchs(type(module).__mro__):
            holders.append(vars(module))
    return holders


@functools.lru_cache(1024)
def _is_torchs(bases: tuple[type, ...]) -> bool:
    """Its own layers keep all state in buffers, and its wrappers' state is theirs to keep."""
    return all(each.__module__.startswith(("torch.", "builtins")) for each in bases)


def _parts(holder: Attributes) -> list[Any]:
    """It, and what can change in place among its entries."""
    parts: list[Any] = [holder]
    for name, value in holder.items():
        if name in _OF_EVERY_MODULE or not saver(type(value)):
            continue
        if isinstance(value, dict | list):
            parts += _containers(value, MOST_LEVELS)
        elif not isinstance(value, Tensor):
            parts.append(value)
        elif not value.requires_grad and (local := torch_private.local_data(value)) is not None:
            parts.append(local)
    return parts


def _containers(value: Any, levels: int) -> list[Any]:
    if not isinstance(value, dict | list) or len(value) > MOST_ITEMS:
        return []
    if isinstance(value, list) or levels == 1:
        return [value]
    return [value, *(part for each in value.values() for part in _containers(each, levels - 1))]
