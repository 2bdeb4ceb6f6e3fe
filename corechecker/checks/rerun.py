"""Runs a checkpointed function once more, after the fact, and leaves the program as it was."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from corechecker import torch_private
from corechecker.checks.rewind import HOST_GENERATORS, SavedState
from corechecker.datatypes.op_call import tensors_in
from corechecker.distributed import is_distributed
from corechecker.intercept.overrides import on_this_thread
from corechecker.intercept.threads import is_alone

_ALLOCATIONS = ("aten::empty.memory_format", "aten::empty_strided")


class Conditions(NamedTuple):
    """What may rightly make one run round otherwise than another, given the same values."""

    grad: bool
    autocast: list[tuple[str, torch.dtype, bool]]
    layouts: list[tuple[tuple[int, ...], bool] | None]  # each tensor's strides and requires_grad

    @classmethod
    def now(cls, tensors: Sequence[Tensor], on_gpu: bool) -> "Conditions":
        kinds = ("cpu", "cuda") if on_gpu else ("cpu",)
        return cls(
            torch.is_grad_enabled(),
            [(k, torch.get_autocast_dtype(k), torch.is_autocast_enabled(k)) for k in kinds],
            [
                (x.stride(), x.requires_grad) if torch_private.local_data(x) is x else None
                for x in tensors
            ],
        )

    @contextlib.contextmanager
    def again(self, arguments: Sequence[Any]) -> Iterator[Sequence[Any]]:
        """Gives copies of the arguments, laid out as they were then."""
        pairs = zip(tensors_in(arguments), self.layouts, strict=True)
        copies = {id(x): x if layout is None else _laid_out(x, *layout) for x, layout in pairs}
        with torch.set_grad_enabled(self.grad), contextlib.ExitStack() as stack:
            for kind, dtype, enabled in self.autocast:
                stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            yield torch_private.map_tensors(lambda x: copies.get(id(x), x), arguments)


def _laid_out(x: Tensor, strides: tuple[int, ...], requires_grad: bool) -> Tensor:
    if x.numel() and not x.untyped_storage().nbytes():
        raise RuntimeError("The argument has been freed.")
    copy = x.new_empty_strided(x.shape, strides)
    once = tuple(slice(None if stride else 1) for stride in strides)
    copy[once].copy_(x.detach()[once])
    return copy.requires_grad_(requires_grad)


@contextlib.contextmanager
def sealed_off(filling: float) -> Iterator[None]:
    """New memory holds ``filling``, so that a result shows if it rests on what nobody wrote.

    A collective raises, because the other ranks would never join it.
    """

    def allocate(run: Callable[[], Tensor]) -> Tensor:
        fresh = run()
        return fresh.fill_(filling) if fresh.is_floating_point() else fresh

    def refuse(run: Callable[[], Any]) -> None:
        raise RuntimeError("One rank cannot run a collective again.")

    ops = torch_private.op_names() if is_distributed() else ()
    handlers = {op: refuse for op in ops if op.startswith("c10d::")}
    with on_this_thread({**handlers, **dict.fromkeys(_ALLOCATIONS, allocate)}):
        yield


def at_stake(model: nn.Module, entered: Sequence[nn.Module]) -> set[nn.Module]:
    """The modules that a function may change, which has ``entered`` these.

    Beside other threads, only those with their parts and their parents. Putting back the rest, such
    as an average of the model, would undo what those threads wrote.
    """
    everything = list(torch_private.all_modules(model))
    if not entered or is_alone():
        return {*everything, *entered}
    line = set(entered)
    for module in reversed(everything):
        if not line.isdisjoint(module.children()):
            line.add(module)
    return line.union(*map(torch_private.all_modules, entered))


@contextlib.contextmanager
def preserved(
    modules: Iterable[nn.Module], generators: Iterable[torch.Generator]
) -> Iterator[None]:
    """Puts back the generators, and the modules' attributes with what they directly hold."""
    parts: list[Any] = [*generators, *(HOST_GENERATORS if is_alone() else ())]
    for module in modules:
        parts += vars(module), *vars(module).values(), *torch_private.own_tensors(module)[1]
    state = SavedState(parts)
    try:
        yield
    finally:
        state.restore()
