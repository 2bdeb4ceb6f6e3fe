"""A call that torch or a vendor computes, in the form that twins and the injector take."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor

from corechecker import torch_private
from corechecker.datatypes.ops import OpKind

_SEQUENCES = list, tuple
_CONTAINERS = list, tuple, dict
_BITS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

Swap = Callable[[Tensor], Tensor]


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, Tensor):
        return [value]
    if isinstance(value, dict):
        value = list(value.values())
    found: list[Tensor] = []
    for item in value if isinstance(value, _SEQUENCES) else ():
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _CONTAINERS):
            found += tensors_in(item)
    return found


def swapped(value: Any, swap: Swap) -> Any:
    """An op's arguments or result, with another tensor in the place of each."""
    if isinstance(value, Tensor):
        return swap(value)
    if type(value) is dict:
        return {name: swapped(item, swap) for name, item in value.items()}
    if type(value) in _SEQUENCES:
        return type(value)([swapped(item, swap) for item in value])
    return value


def bits_of(x: Tensor) -> Tensor:
    """A view as integers, in which a NaN equals itself."""
    return (torch.view_as_real(x) if x.is_complex() else x).view(_BITS[x.dtype.to_real().itemsize])


def unbroadcast(x: Tensor) -> Tensor:
    """A view with each stored element once, which can be written to."""
    return x.detach()[tuple(slice(None if stride else 1) for stride in x.stride())]


def span_of(x: Tensor) -> int:
    """The elements of memory from its first to its last."""
    return 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))


def version_of(x: Tensor | None) -> int:
    try:
        return 0 if x is None else torch_private.version(x)
    except RuntimeError:  # an inference tensor has none
        return 0


@dataclass(slots=True, kw_only=True)
class RerunSpec:
    """How to run one call again, and what to compare."""

    run: Callable[[int], Any]
    """Takes a placement, and gives the op's result. Placement 0 is the call as it was made."""

    outputs: Callable[[Any], list[Tensor]] = tensors_in
    """Views of those parts of a result that the op defines."""

    written: Sequence[Tensor] = ()
    """The arguments that a run changes."""

    generator: torch.Generator | None = None
    placements: int = 1
    """In how many ways the same work can be dealt to the SMs."""

    unplace: Callable[[list[Tensor], int], list[Tensor]] = lambda outputs, placement: outputs
    """Puts a placement's outputs in the order of placement 0."""

    slack: Callable[[], Sequence[Tensor]] | None = None
    """For each output, how far healthy runs may differ before rounding. None means not at all."""

    may_repeat: Callable[[], bool] | None = None
    """If given, later runs work on copies, and are made only if this holds after the first."""

    on: "Callable[[Swap], RerunSpec] | None" = None
    """Gives the same call on other tensors. Its runs then get copies that no other thread has."""

    writes_in_part: bool = False
    """Another thread may rightly be writing to other elements of ``written``."""

    watch: Callable[[], Callable[[], bool]] | None = None
    """For a call that has no ``on``. Called before the first run, it gives a test of whether
    somebody else has written to the arguments since."""


class OpCall(Protocol):
    """One call of an op."""

    @property
    def op(self) -> str: ...

    @property
    def kind(self) -> OpKind: ...

    @property
    def device(self) -> torch.device | None:
        """None if it only moves data between devices, or has no tensor to go by."""

    @property
    def inputs(self) -> list[Tensor]: ...

    @property
    def run(self) -> Callable[[], Any]: ...

    def rerun_spec(self) -> RerunSpec: ...

    @property
    def flops(self) -> Callable[[Any], int | None]:
        """Takes its result, and counts its matrix products. None if they are unknown."""


def default_generator(device: torch.device) -> torch.Generator:
    if device.type == "cuda":
        index = torch.cuda.current_device() if device.index is None else device.index
        return torch.cuda.default_generators[index]
    return torch.default_generator
