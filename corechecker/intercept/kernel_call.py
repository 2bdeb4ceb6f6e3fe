"""One launch of a kernel that is not ours and bypasses torch's dispatcher, as an OpCall."""

import contextlib
import copy
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from corechecker import torch_private
from corechecker.datatypes.op_call import (
    RerunSpec,
    bits_of,
    default_generator,
    tensors_in,
    unbroadcast,
)
from corechecker.datatypes.ops import OpKind
from corechecker.intercept.threads import WriteWatch

Storages = dict[int, torch.UntypedStorage]


@dataclass(slots=True)
class ExtensionCall:
    """Of an extension's function whose effects are known. The ops inside it are not seen."""

    op: str  # as "library::op"
    run: Callable[[], Any]
    device: torch.device
    known_flops: int | None = 0
    read: Sequence[Tensor] = ()
    written: Sequence[Tensor] = ()  # in place
    kind: OpKind = OpKind.PRODUCT
    generator: torch.Generator | None = None  # that it may draw from, if not the device's own
    outputs: Callable[[Any], list[Tensor]] | None = None  # by default its result and ``written``
    slack: Callable[[], Sequence[Tensor]] | None = None

    @property
    def inputs(self) -> list[Tensor]:
        return list(self.written)

    def flops(self, result: Any) -> int | None:
        return self.known_flops

    def rerun_spec(self) -> RerunSpec:
        def everything(result: Any) -> list[Tensor]:
            return list({id(x): x for x in (*tensors_in(result), *self.written)}.values())

        return RerunSpec(
            run=lambda placement: self.run(),
            outputs=self.outputs or everything,
            written=self.written,
            generator=self.generator or default_generator(self.device),
            watch=lambda: WriteWatch(self.read).saw_a_write,
            slack=self.slack,
        )


@dataclass(slots=True)
class KernelCall:
    """Of a user's or Inductor's kernel.

    Nothing says what it writes, and other streams may be at work in the same memory. So only its
    first run gets the real arguments, and they are never put back. Later runs work on copies.
    """

    op: str
    launch: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    repeats: Callable[[], bool]
    """Whether it gives the same bits each time, and reaches only its arguments. A launch may be
    what shows that it does not."""

    flops: Callable[[Any], int | None]
    """Of its matrix products, once it has run. None if they are unknown."""

    read_only: Collection[int] = ()
    """The places of the arguments that it is known not to write."""

    sites: int = 1
    """How many ops it stands for."""

    kind: OpKind = OpKind.CUSTOM

    @property
    def inputs(self) -> list[Tensor]:
        return list(_tensors((*self.args, *self.kwargs.values())))

    @property
    def device(self) -> torch.device | None:
        """None also if some argument is no plain tensor, which could not be copied."""
        devices = {x.device if torch_private.local_data(x) is x else None for x in self.inputs}
        return devices.pop() if len(devices) == 1 else None

    def run(self) -> Any:
        return self.launch(*self.args, **self.kwargs)

    def rerun_spec(self) -> RerunSpec:
        runs = _Runs(self)
        return RerunSpec(
            run=runs.run,
            outputs=lambda _: runs.outputs,
            may_repeat=runs.may_repeat,
            watch=runs.watch,
        )


class _Runs:
    def __init__(self, call: KernelCall) -> None:
        self._call, self._has_run = call, False
        given = (x for at, x in enumerate(call.args) if at not in call.read_only)
        self._written = [unbroadcast(x) for x in _tensors((*given, *call.kwargs.values()))]
        self._before: Storages = {}
        self.outputs: list[Tensor] = []
        """Those of the latest run."""

    def may_repeat(self) -> bool:
        # Triton compiles another kernel for other alignments, and copies are always aligned.
        return bool(self._before) and self._call.repeats() and not any(x % 16 for x in self._before)

    def watch(self) -> Callable[[], bool]:
        written = {x.untyped_storage().data_ptr() for x in self._written}
        read = [x for x in self._call.inputs if x.untyped_storage().data_ptr() not in written]
        arguments = WriteWatch(read, self._written)
        return lambda: self._another_has_written() or arguments.saw_a_write()

    def run(self, placement: int) -> Any:
        call = self._call
        if self._has_run:
            copies = self._copies()
            self.outputs = [_moved(x, copies) for x in self._written]
            return self._launch_on(copies)
        with contextlib.suppress(torch.OutOfMemoryError):
            storages = {x.untyped_storage().data_ptr(): x.untyped_storage() for x in self._written}
            self._before = {address: each.clone() for address, each in storages.items() if address}
        result, self._has_run = call.run(), True
        if self._before and not call.read_only:
            self._written = list(filter(self._has_changed, self._written)) or self._written
        self.outputs = self._written
        return result

    def _copies(self) -> Storages:
        return {address: storage.clone() for address, storage in self._before.items()}

    def _launch_on(self, copies: Storages) -> Any:
        named = {name: _moved(x, copies) for name, x in self._call.kwargs.items()}
        return self._call.launch(*_moved(self._call.args, copies), **named)

    def _another_has_written(self) -> bool:
        """Whether an element has changed that the kernel does not write.

        One that the second run left as it was may have held its result already. So a further run
        starts from what is there now, and shows whether the kernel overwrites that.
        """
        copies, planted = self._copies(), []
        for x, second in zip(self._written, self.outputs, strict=True):
            now, before = bits_of(x).clone(), bits_of(_moved(x, self._before))
            if (changed := (now != before) & (bits_of(second) == before)).any():
                (values := bits_of(_moved(x, copies)))[changed] = now[changed]
                planted.append((values, now, changed))
        if planted:
            self._launch_on(copies)
        return any(((values == now) & changed).any() for values, now, changed in planted)

    def _has_changed(self, x: Tensor) -> bool:
        return not torch.equal(bits_of(x), bits_of(_moved(x, self._before)))


def _tensors(values: tuple[Any, ...]) -> Iterator[Tensor]:
    """Triton also takes tuples, and descriptors and wrappers that have a tensor as their base."""
    for value in values:
        if isinstance(value, tuple):
            yield from _tensors(value)
        elif isinstance(x := value, Tensor) or isinstance(x := getattr(x, "base", None), Tensor):
            yield x


def _moved(value: Any, storages: Storages) -> Any:
    """The same argument, in those storages that have taken the place of its own."""
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(_moved(each, storages) for each in value)
    if isinstance(value, Tensor):
        if (storage := storages.get(value.untyped_storage().data_ptr())) is None:
            return value
        return value.new_empty(0).set_(storage, value.storage_offset(), value.shape, value.stride())
    if isinstance(getattr(value, "base", None), Tensor):
        value = copy.copy(value)
        value.base = _moved(value.base, storages)
    return value
