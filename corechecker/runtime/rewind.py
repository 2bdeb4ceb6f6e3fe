"""Saves what a pass may change besides the gradients, and puts it back.

That is the random states, the buffers, and the attributes of the program's own modules and of its
trainer. Every step saves them, so where they are is looked up only now and then.
"""

import functools
import random
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from corechecker import torch_private
from corechecker.checks.snapshots import LARGEST_STATE
from corechecker.runtime.peaks import last_norm

MOST_BYTES = 64 << 20
"""Buffers that take more than this together are weights or tables. Only small ones are copied."""

MOST_ITEMS, MOST_LEVELS = 4096, 3
"""A longer list or dict is taken for a data set or a vocabulary."""

_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_ABSENT = object()

Attributes = dict[Any, Any]


class Inventory:
    """Where a model keeps its state."""

    def __init__(self, model: nn.Module) -> None:
        self.parameters = [x for x in model.parameters() if not x.is_inference()]
        self.last_norm = last_norm(model)
        self.holders: list[Attributes] = []
        self.mutable: list[tuple[Attributes, Any]] = []
        """Which of their entries can change in place."""

        for module in torch_private.all_modules(model):
            attributes = vars(module)
            self.holders += [attributes["_buffers"]] if attributes["_buffers"] else []
            self.holders += [] if _is_torchs(type(module)) else [attributes]
        for holder in self.holders:
            names = holder.keys() - _OF_EVERY_MODULE
            self.mutable += [(holder, name) for name in names if _saver(type(holder[name]))]
        self._as_found = [(holder, dict(holder)) for holder in self.holders]

    def settle(self) -> None:
        """Most holders never change. Call this after a step, and those are no longer saved."""
        self.holders = [holder for holder, was in self._as_found if not _is_same(holder, was)]
        self._as_found = [each for each in self._as_found if _is_same(*each)]

    def is_whole(self) -> bool:
        """Whether every holder that has changed is among those that are saved."""
        saved = set(map(id, self.holders))
        return all(id(each[0]) in saved or _is_same(*each) for each in self._as_found)


class SavedState:
    def __init__(self, inventory: Inventory, others: Iterable[object]) -> None:
        """``others`` are dicts, or objects whose attributes count too."""
        self._containers: list[tuple[Any, Any]] = []
        self._holders, self._copies = inventory.holders, list(map(dict.copy, inventory.holders))
        self._draws: list[Callable[[], object]] = []
        self._found: list[Tensor] = []
        values = [holder.get(name) for holder, name in inventory.mutable]
        for other in others:
            holder = other if isinstance(other, dict) else vars(other)
            self._containers.append((holder, dict(holder)))
            values += [value for name, value in holder.items() if name not in _OF_EVERY_MODULE]
        for value in *values, torch.default_generator, *torch.cuda.default_generators:
            if save := _saver(type(value)):
                save(self, value)
        self._add_pythons(random)
        if (numpy := sys.modules.get("numpy.random")) is not None:
            self._draws.append(functools.partial(numpy.set_state, numpy.get_state(legacy=False)))
        fits = sum(x.nbytes for x in self._found) <= MOST_BYTES
        self._tensors = [(x, x.clone()) for x in self._found if fits or x.numel() <= LARGEST_STATE]
        self.left_out = [] if fits else [x for x in self._found if x.numel() > LARGEST_STATE]

    def restore(self, unless_changed_since: "SavedState | None" = None) -> None:
        """Generators are always put back."""
        since = unless_changed_since
        known = (
            {id(x): was for x, was in (*since._all_containers(), *since._tensors)} if since else {}
        )
        for container, saved in self._all_containers():
            before = known.get(id(container), container)
            if isinstance(container, list):
                if list(map(id, container)) == list(map(id, before)):
                    container[:] = saved
                continue
            for key in [*saved, *(container.keys() - saved.keys())]:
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
        for put_back in self._draws:
            put_back()

    def _all_containers(self) -> list[tuple[Any, Any]]:
        return [*zip(self._holders, self._copies, strict=True), *self._containers]

    def _add_list(self, items: list[Any]) -> None:
        if len(items) <= MOST_ITEMS:
            self._containers.append((items, list(items)))

    def _add_dict(self, entries: Attributes, levels: int = MOST_LEVELS) -> None:
        if len(entries) <= MOST_ITEMS:
            self._containers.append((entries, dict(entries)))
            is_flat = levels == 1 or not any(map(_saver, set(map(type, entries.values()))))
            for value in () if is_flat else entries.values():
                if isinstance(value, dict):
                    self._add_dict(value, levels - 1)
                elif isinstance(value, list):
                    self._add_list(value)

    def _add_tensor(self, x: Tensor) -> None:
        """Unless it cannot be read, as a weight that FSDP has freed."""
        local = None if x.requires_grad else torch_private.local_data(x)
        if local is not None and local.untyped_storage().nbytes():
            self._found.append(local)

    def _add_torchs(self, generator: torch.Generator) -> None:
        self._draws.append(functools.partial(generator.set_state, generator.get_state()))

    def _add_pythons(self, generator: Any) -> None:
        self._draws.append(functools.partial(generator.setstate, generator.getstate()))

    def _add_numpys(self, generator: Any) -> None:
        bits = generator.bit_generator
        self._draws.append(functools.partial(setattr, bits, "state", bits.state))


def _is_same(one: Attributes, other: Attributes) -> bool:
    return one.keys() == other.keys() and all(one[key] is other[key] for key in one)


def _find_saver(kind: type) -> Callable[[SavedState, Any], None] | None:
    """None for values that need no saving."""
    savers: dict[type, Callable[[SavedState, Any], None]] = {
        list: SavedState._add_list,
        dict: SavedState._add_dict,
        Tensor: SavedState._add_tensor,
        torch.Generator: SavedState._add_torchs,
    }
    if kind is random.Random:
        return SavedState._add_pythons
    if hasattr(kind, "bit_generator"):
        return SavedState._add_numpys
    return next((save for base, save in savers.items() if issubclass(kind, base)), None)


_saver: Callable[[type], Callable[[SavedState, Any], None] | None] = functools.lru_cache(1024)(
    _find_saver
)


def _is_torchs(kind: type) -> bool:
    """Its own layers keep all state in buffers, and its wrappers' state is theirs to keep."""
    return all(each.__module__.startswith(("torch.", "builtins")) for each in kind.__mro__)
