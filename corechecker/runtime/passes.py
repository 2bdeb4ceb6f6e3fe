"""Records a step's forward and backward passes, measures them, and can run them again."""

import copy
import functools
import weakref
from collections.abc import Callable, Iterable, MutableMapping, Sequence
from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from corechecker import torch_private
from corechecker.checks.rewind import SavedState
from corechecker.intercept.patches import Patches
from corechecker.runtime.inventory import Inventory
from corechecker.runtime.peaks import highest, noting_peaks
from corechecker.runtime.trigger import Readings

T = TypeVar("T")

_NUMBER = Tensor, type(None), Real
_running: list["Passes"] = []


class Passes:
    """Of one step. A trainer sets the attributes that apply to it before the first pass."""

    def __init__(self, model: nn.Module, inventory: Inventory, patches: Patches) -> None:
        self._model, self._inventory, self._patches = model, inventory, patches
        self.others: Callable[[], Iterable[object]] = tuple
        """Besides the model, what holds state that the passes change."""

        self.obstacle: str | None = None
        """Why they cannot be run again."""

        self.clear_gradients = True
        """False if the first pass does that itself."""

        self.trained: Sequence[Tensor] = inventory.parameters
        self.scaler: Any = None
        self.norm: Any = None
        """The trainer's own, unscaled, if the last pass sets it."""

        self.losses: list[Any] = []
        self._peaks: list[Tensor] = []
        self._recorded: list[tuple[SavedState, Callable[[], Any]]] = []
        self._fixed: list[Tensor] = []  # there is no copy of these, so they must not change
        self._versions: list[int] = []
        self._held: dict[int, weakref.ref[Tensor]] = {}  # the gradients that the step began with
        self._held_norms: list[Tensor] = []
        self._after: SavedState | None = None

    def run(self, work: Callable[[], T], clip: Callable[[], Any] | None) -> T:
        """All passes at once, of a program that has not said whether it has a loss scaler."""

        def whole() -> T:
            loss, self.norm = with_clipping(work, clip)
            return loss

        self._patches.wrap(torch.amp.GradScaler, "scale", _noting_scaler)
        _running.append(self)
        try:
            return self.add(whole, whole)
        finally:
            _running.remove(self)

    def add(self, first: Callable[[], T], again: Callable[..., T], *inputs: Any) -> T:
        """Runs one pass, ``first()``. Its rerun is ``again(*inputs)``. Both give the loss."""
        if self.obstacle is None:
            try:
                self._record(again, inputs)
            except Exception as error:  # a batch may be any object, and the job must not notice
                self.obstacle = f"its batch or its state cannot be copied ({type(error).__name__})"
        loss = self._watched(first)
        if not isinstance(loss, _NUMBER):
            raise TypeError(
                f"A step's work must return its loss, as a tensor or a number, or else None. It "
                f"returned a {type(loss).__name__}."
            )
        self.losses.append(loss)
        return loss

    def measure(self) -> Readings:
        """Waits for the device."""
        scaled = self.scaler is not None and self.scaler.is_enabled()
        norms = _norms(_gradients(self.trained)) if self.norm is None else [self.norm]
        loss, norm = _total(self.losses), _total(norms)
        if scaled and norm is not None:
            if not norm < torch.inf:
                return Readings()  # the scaler skips this update
            norm /= self.scaler.get_scale() if self.norm is None else 1
        return Readings(loss, norm, highest(self._peaks))

    def why_not_again(self) -> str | None:
        if self.obstacle is not None:
            return self.obstacle
        if self._versions != list(map(torch_private.version, self._fixed)):
            return "its passes change a weight, a large buffer or their batch in place"
        if not self._inventory.is_whole():
            return "an attribute or a generator that seldom changes has done so, and has no copy"
        parameters = list(self._model.parameters())
        if not _gradients(parameters):
            return "its passes leave no gradients in the model"
        if any(map(self._is_held, parameters)) and _total(self._held_norms) != 0:
            return "it began with gradients from an earlier step, of which there is no copy"
        return None

    def run_again(self) -> None:
        """Each pass finds what the program had changed before it, such as by loading a batch."""
        self._after, _ = Inventory(self._model).save(self.others())
        for parameter in self._model.parameters() if self.clear_gradients else ():
            parameter.grad = parameter.grad.zero_() if self._is_held(parameter) else None  # type: ignore[union-attr]
        if self.scaler is not None and self.scaler.is_enabled():
            self.scaler.update(self.scaler.get_scale())  # it forgets that it has unscaled
        self.losses, self._peaks, previous = [], [], None
        for state, again in self._recorded:
            state.restore(previous)
            self.losses.append(self._watched(again))
            previous = state

    def finish(self, *, as_first: bool) -> None:
        """After a rerun, leaves the state as one run would have: the first, or else the second."""
        assert self._after is not None
        self._after.restore(None if as_first else self._recorded[-1][0])

    def forget(self) -> None:
        """The passes refer back to this, so their batches would wait for the garbage collector."""
        self._recorded.clear()

    def _watched(self, work: Callable[[], T]) -> T:
        norm = None if self.obstacle else self._inventory.last_norm
        return noting_peaks(norm, self._peaks, work)

    def _record(self, again: Callable[..., Any], inputs: Sequence[Any]) -> None:
        state, fixed = self._inventory.save(self.others())
        again = functools.partial(again, *_copied(inputs, fixed))
        fixed = [x for x in fixed if not x.is_inference()]  # which have no version
        if not self._recorded:
            fixed += self._inventory.parameters
            self._note_gradients()
        self._recorded.append((state, again))
        self._fixed += fixed
        self._versions += map(torch_private.version, fixed)

    def _note_gradients(self) -> None:
        if self.clear_gradients and (held := _gradients(self._inventory.parameters)):
            self._held, self._held_norms = {id(x): weakref.ref(x) for x in held}, _norms(held)

    def _is_held(self, parameter: Tensor) -> bool:
        held = self._held.get(id(parameter.grad))
        return held is not None and held() is parameter.grad


def _noting_scaler(scale: Callable[..., Any]) -> Callable[..., Any]:
    def noted(scaler: Any, /, *args: Any, **kwargs: Any) -> Any:
        for passes in _running:
            passes.scaler = scaler
        return scale(scaler, *args, **kwargs)

    return noted


def with_clipping(work: Callable[[], T], clip: Callable[[], Any] | None) -> tuple[T, Any]:
    loss, norm = work(), clip and clip()
    if not isinstance(norm, _NUMBER):
        raise TypeError(f"clip must return the gradients' norm, not a {type(norm).__name__}.")
    return loss, norm


def _gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [gradient for each in parameters if (gradient := each.grad) is not None]


def _norms(gradients: Sequence[Tensor]) -> list[Tensor]:
    """Of this rank's shards, one for each device. A norm over all ranks would be a collective."""
    by_device: dict[int, list[Tensor]] = {}
    for x in gradients:
        local = (
            x if type(x) is Tensor and x.layout is torch.strided else torch_private.local_data(x)
        )
        if local is not None:
            by_device.setdefault(local.get_device(), []).append(local)
    # get_total_norm does the same in twice the host's time.
    with torch.no_grad():
        return [torch.stack(torch._foreach_norm(each)).norm() for each in by_device.values()]


def _total(values: Iterable[Any]) -> float | None:
    """The sum of their magnitudes."""
    total = None
    for x in values:
        if isinstance(x, Tensor) and (x := torch_private.local_data(x)) is not None:
            x = (x.detach().mean() if x.ndim else x).item()
        if x is not None:
            total = (total or 0.0) + float(abs(x))
    return total


def _copied(value: Any, tensors: list[Tensor]) -> Any:
    """A batch in containers of its own, since a pass may pop its labels. Collects its tensors."""
    if isinstance(value, Tensor):
        tensors.append(value)
    elif isinstance(value, list | tuple):
        items = [_copied(each, tensors) for each in value]
        if type(value) in (list, tuple):
            return type(value)(items)
    elif isinstance(value, MutableMapping):
        mine = copy.copy(value)
        for key, each in value.items():
            mine[key] = _copied(each, tensors)
        return mine
    elif hasattr(value, "__dict__"):
        tensors += [each for each in vars(value).values() if isinstance(each, Tensor)]
        return copy.copy(value)
    return value
