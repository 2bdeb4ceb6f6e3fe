"""The small states that go along with the tensors: the scheduler, the RNGs and the user's own."""

import contextlib
import copy
import io
import random
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from torch import nn

from corechecker.datatypes.op_call import default_generator
from corechecker.record.manifest import Digests
from corechecker.recovery import digests
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError

NAME = "companions.pt"
SCHEDULER = "scheduler"
RANDOM = "random:"
"""Starts the names of the RNGs, which a rank can do without."""


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> Any: ...


class Accessors:
    """A state that is reached through two functions."""

    def __init__(self, get: Any, put: Any) -> None:
        self.state_dict, self.load_state_dict = get, put


def pack(state: object) -> bytes:
    buffer = io.BytesIO()
    torch.save(state, buffer)
    return buffer.getvalue()


def unpack(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=False)


def named(extra: Mapping[str, Stateful], scheduler: Stateful | None) -> dict[str, Stateful]:
    """Refuses what could not be saved."""
    for name in extra:
        if not isinstance(name, str) or name.startswith(RANDOM) or name == SCHEDULER:
            raise ValueError(f"{name!r} cannot be a name in extra. Choose another string.")
    given = dict(extra) | ({} if scheduler is None else {SCHEDULER: scheduler})
    for name, each in given.items():
        if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
            raise TypeError(f"{name!r} needs state_dict() and load_state_dict() to be saved.")
    return given


def generators(modules: Sequence[nn.Module]) -> dict[str, Stateful]:
    """A GPU's generator goes by its place among this rank's GPUs, whose indices may change."""
    gpus = [p.device for module in modules for p in module.parameters() if p.is_cuda]
    if not gpus and torch.cuda.is_initialized():  # the parameters are offloaded
        gpus = [torch.device("cuda", torch.cuda.current_device())]
    found: dict[str, Stateful] = {
        f"{RANDOM}python": Accessors(random.getstate, random.setstate),
        f"{RANDOM}numpy": Accessors(np.random.get_state, np.random.set_state),
        f"{RANDOM}torch": Accessors(torch.get_rng_state, torch.set_rng_state),
    }
    for index, gpu in enumerate(map(default_generator, dict.fromkeys(gpus))):
        found[f"{RANDOM}cuda{index}"] = Accessors(gpu.get_state, gpu.set_state)
    return found


def write(folder: Path, by_rank: list[dict[str, bytes]]) -> Digests:
    """A state that all ranks hold alike is stored once, and then fits any number of ranks."""
    states: dict[str, Any] = {}
    for name in dict.fromkeys(name for own in by_rank for name in own):
        each = [own.get(name) for own in by_rank]
        states[name] = each[0] if len(set(each)) == 1 or (name == SCHEDULER and each[0]) else each
    return digests.write(folder / NAME, pack(states))


def read(folder: Path, stateful: Mapping[str, Stateful], world: World) -> dict[str, Any]:
    """This rank's saved states for ``stateful``."""
    mine = world.scatter(lambda: _dealt(folder, world.size))
    with world.together():
        for name in stateful.keys() - mine.keys():
            if not name.startswith(RANDOM):
                raise ResumeError(
                    f"{folder} holds no state for {name!r}, which would start afresh. Pass it to "
                    "save() too, and leave it out of this one resume()."
                )
        if uneven := [name for name in stateful if mine.get(name, b"") is None]:
            raise ResumeError(
                f"The state of {uneven[0]!r} in {folder} differs from rank to rank, so it cannot "
                f"go to another number of ranks. Leave it out of resume(); for a data loader, the "
                "result's `samples` and `batches()` give the position."
            )
        states = {name: unpack(data) for name, data in mine.items() if data and name in stateful}
    if unused := [name for name in mine if name not in stateful and not name.startswith(RANDOM)]:
        warnings.warn(
            f"{folder} holds the state of {', '.join(map(repr, unused))}, which resume() was not "
            "given and has not restored.",
            RuntimeWarning,
            stacklevel=4,
        )
    return states


@contextlib.contextmanager
def restoring(
    stateful: Mapping[str, Stateful], states: Mapping[str, Any], world: World
) -> Iterator[None]:
    """Loads the states, and puts the old ones back if any rank or the block fails."""
    before: dict[str, Any] = {}
    try:
        with world.together():
            for name, state in states.items():
                before[name] = copy.deepcopy(stateful[name].state_dict())
                try:
                    stateful[name].load_state_dict(state)
                except Exception as error:
                    why = f"The saved state of {name!r} does not fit: {error!r}"
                    raise ResumeError(why) from error
        yield
    except Exception:
        for name, state in before.items():
            with contextlib.suppress(Exception):
                stateful[name].load_state_dict(state)
        raise


def _dealt(folder: Path, ranks: int) -> list[dict[str, bytes | None]]:
    """None stands for a state that cannot go to this many ranks."""
    dealt: list[dict[str, bytes | None]] = [{} for _ in range(ranks)]
    for name, saved in unpack((folder / NAME).read_bytes()).items():
        for rank, own in enumerate(dealt):
            if isinstance(saved, bytes):
                own[name] = saved
            elif len(saved) != ranks and not name.startswith(RANDOM):
                own[name] = None
            elif rank < len(saved) and saved[rank]:  # a new rank must not repeat another's numbers
                own[name] = saved[rank]
    return dealt
