"""The runs of one call, each from the same start and hidden from the program's other threads.

Runs that differ accuse the GPU, so they must have had the same inputs. Any thread may write to any
tensor, and through an alias nothing shows it. So the runs get copies, and the program's own tensors
are written once, at the end. A call that cannot take copies is watched instead.
"""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from corechecker.datatypes.op_call import RerunSpec, bits_of, span_of, swapped, unbroadcast
from corechecker.intercept.threads import is_alone

_PIECE = 2**20


class UnjudgedError(Exception):
    """No further run could be compared with the first. It holds a run's result."""


class Runs:
    def __init__(self, spec: RerunSpec) -> None:
        self._copies: dict[int, Tensor] = {}
        self._targets = spec.written if spec.on else ()
        if spec.on is not None:
            placements, spec = spec.placements, spec.on(self._copy_of)
            spec.placements = placements
        self.spec, self._first, self.disputed = spec, True, False
        self._before = {id(x): (x, x.clone()) for x in spec.written if x.numel()}
        self._saw_a_write = spec.watch and spec.watch()
        self.standing: list[Any] = []  # the first result, if later runs cannot touch it
        self._may_rewind = spec.generator is not None and is_alone()
        self._draws = None if spec.generator is None else spec.generator.get_state()

    def next(self, placement: int = 0) -> tuple[Any, list[Tensor]]:
        spec, is_first = self.spec, self._first
        self.rewind()
        self._first = False
        result = spec.run(placement)
        for written, before in self._before.values():
            if written.shape != before.shape:
                raise UnjudgedError(result)
        if is_first and spec.generator is not None and self._draws is not None:
            if torch.equal(spec.generator.get_state(), self._draws):
                self._draws = None
            elif not self._may_rewind:  # another thread could be given the same numbers twice
                raise UnjudgedError(result)
        return result, spec.unplace(spec.outputs(result), placement)

    def rewind(self) -> None:
        if self._first:
            return
        for written, before in self._before.values():
            if written.shape == before.shape:
                written.data.copy_(before)  # through .data, or autograd would see two changes
        if self._may_rewind and self.spec.generator is not None and self._draws is not None:
            self.spec.generator.set_state(self._draws)

    def keep(self, outputs: list[Tensor]) -> list[Tensor]:
        """The outputs, safe from the next run."""
        return [x.clone() for x in outputs] if self.spec.written else outputs

    def dispute(self, result: Any) -> None:
        """Two runs have differed."""
        if self._saw_a_write and self._saw_a_write():
            raise UnjudgedError(result)
        self.disputed = True

    def are_current(self) -> bool:
        """Whether what the runs wrote to their copies still fits the program's own tensors."""
        return not self._targets or all(
            copy.shape == before.shape and torch.equal(bits_of(target), bits_of(before))
            for target, copy, before in self._pending()
        )

    def deliver(self, result: Any) -> Any:
        """Writes to the program's own tensors, and gives the result in terms of those."""
        if not self._targets:
            return result
        for target, copy, before in self._pending():
            if self.spec.writes_in_part:
                write_where(target, copy, bits_of(copy) != bits_of(before))
            else:
                target.data.copy_(copy)
        own = {id(copy): target for target, copy, _ in self._pending()}
        return swapped(result, lambda x: own.get(id(x), x))

    def _pending(self) -> Iterator[tuple[Tensor, Tensor, Tensor]]:
        for target in self._targets:
            if (copy := self._copies[id(target)]) is not target:
                yield target, copy, self._before[id(copy)][1]

    def _copy_of(self, x: Tensor) -> Tensor:
        if id(x) not in self._copies:
            has_values = x.numel() and x.untyped_storage().nbytes()
            self._copies[id(x)] = _copy(x) if has_values else x
        return self._copies[id(x)]


def _copy(x: Tensor) -> Tensor:
    """With all that a library may choose its kernel by, so that the result has the same bits."""
    if x.is_conj():
        return _copy(x.conj()).conj()
    lead = x.data_ptr() % (256 if x.is_cuda else 64) // x.itemsize
    if x.is_contiguous() and not lead:
        copy = x.clone()
    else:
        copy = x.new_empty(lead + span_of(x)).as_strided(x.shape, x.stride(), lead)
        unbroadcast(copy).copy_(unbroadcast(x))
    vars(copy).update(vars(x))
    return copy.requires_grad_() if x.requires_grad else copy


def write_where(target: Tensor, values: Tensor, chosen: Tensor) -> None:
    """Touches no other element, since a thread may be writing to it. ``chosen`` is of the bits."""
    for own, new, at in in_pieces(bits_of(target.data), bits_of(values), chosen):
        own[at] = new[at]


def in_pieces(*alike: Tensor) -> Iterator[tuple[Tensor, ...]]:
    """Indices or float64 copies of a long sequence's gradients would take gigabytes."""
    first = alike[0]
    if first.numel() <= _PIECE:
        return iter([alike])
    axis = max(range(first.dim()), key=first.size)
    length = max(1, _PIECE * first.shape[axis] // first.numel())
    return zip(*(x.split(length, axis) for x in alike), strict=True)
