"""Saves dicts, lists, tensors and random generators, and puts them back in place."""

import functools
import pickle
import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from numpy.random import Generator, RandomState
from torch import Tensor

from corechecker import torch_private

HOST_GENERATORS = [each.random.__self__ for each in (random, np.random)]
"""Those behind the functions of these two modules."""

_ABSENT = object()


class SavedState:
    def __init__(self, parts: Iterable[Any]) -> None:
        """It looks into no container, and passes over what cannot change in place."""
        self._containers: list[tuple[Any, Any]] = []
        self._tensors: list[tuple[Tensor, Tensor]] = []
        self._generators: list[tuple[Any, Any]] = []
        for part in parts:
            if save := saver(type(part)):
                save(self, part)

    def restore(self, unless_changed_since: "SavedState | None" = None) -> None:
        """Generators are always put back."""
        since = unless_changed_since
        known = {id(x): was for x, was in (*since._containers, *since._tensors)} if since else {}
        for container, saved in self._containers:
            before = known.get(id(container), container)
            if isinstance(container, list):
                if _is_same(container, before):
                    container[:] = saved
                continue
            for key in [*saved, *(container.keys() - saved.keys())]:  # others may be reading it
                now, value = container.get(key, _ABSENT), saved.get(key, _ABSENT)
                if now is value or now is not before.get(key, _ABSENT):
                    continue
                if value is _ABSENT:
                    del container[key]
                else:
                    container[key] = value
        for tensor, values in self._tensors:
            was_changed = id(tensor) in known and not torch.equal(tensor, known[id(tensor)])
            if was_changed or torch.equal(tensor, values):
                continue
            if tensor.shape == values.shape:
                tensor.data.copy_(values)
            else:
                tensor.data = values.clone()
        for generator, state in self._generators:
            if isinstance(generator, torch.Generator):
                generator.set_state(state)
            else:
                getattr(generator, "bit_generator", generator).__setstate__(state)

    def is_current(self) -> bool:
        """Whether its containers and generators are as saved. Tensors would sync the host."""
        return all(_is_same(*pair) for pair in self._containers) and all(
            pickle.dumps(_state_of(each)) == pickle.dumps(was) for each, was in self._generators
        )

    def _add_list(self, items: list[Any]) -> None:
        self._containers.append((items, list(items)))

    def _add_dict(self, entries: dict[Any, Any]) -> None:
        self._containers.append((entries, dict(entries)))

    def _add_tensor(self, x: Tensor) -> None:
        """Unless it cannot be read, as a weight that FSDP has freed."""
        if (local := torch_private.local_data(x)) is not None and local.untyped_storage().nbytes():
            self._tensors.append((local, (local.detach() if x.requires_grad else local).clone()))

    def _add_generator(self, generator: Any) -> None:
        self._generators.append((generator, _state_of(generator)))


def _find_saver(kind: type) -> Callable[[SavedState, Any], None] | None:
    """None for values that need no saving."""
    if kind in (random.Random, RandomState, Generator) or issubclass(kind, torch.Generator):
        return SavedState._add_generator
    savers: dict[type, Callable[[SavedState, Any], None]] = {
        list: SavedState._add_list,
        dict: SavedState._add_dict,
        Tensor: SavedState._add_tensor,
    }
    return next((save for base, save in savers.items() if issubclass(kind, base)), None)


saver: Callable[[type], Callable[[SavedState, Any], None] | None] = functools.lru_cache(1024)(
    _find_saver
)


def _state_of(generator: Any) -> Any:
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    return getattr(generator, "bit_generator", generator).__getstate__()


def _is_same(one: Any, other: Any) -> bool:
    if isinstance(one, list):
        return list(map(id, one)) == list(map(id, other))
    return one.keys() == other.keys() and all(one[key] is other[key] for key in one)
