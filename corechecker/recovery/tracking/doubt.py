"""Which weights of this process a finding has put in doubt, and whether they were replaced since.

The doubt is on the modules, so it outlasts the checker and the ``Checkpoints`` that heard of it.
"""

import contextlib
import weakref
from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from corechecker import torch_private
from corechecker.checker import checked_model, listen
from corechecker.runtime.verdict import Listener, Verdict

_SAMPLE = 16

_doubted: "weakref.WeakValueDictionary[int, nn.Module]" = weakref.WeakValueDictionary()


class _Doubter(Listener):
    def step_ended(self, verdict: Verdict) -> None:
        if verdict.findings:
            _doubted.update(_trained(checked_model()))


_LISTENER = _Doubter()
listen(_LISTENER)


def is_on(modules: Iterable[nn.Module]) -> bool:
    return bool(_doubted) and any(key in _doubted for key in _trained(modules))


def clear(modules: Iterable[nn.Module]) -> None:
    for module in modules:
        for part in module.modules():
            _doubted.pop(id(part), None)


def sample(modules: Iterable[nn.Module]) -> list[str]:
    """A few values of each trained parameter: enough to tell whether training has moved them."""
    return [_values(parameter) for parameter in _parameters(modules)]


class Snapshot:
    """Of these modules and all that are in doubt, to tell later whether something was loaded."""

    def __init__(self, modules: Iterable[nn.Module]) -> None:
        self._stamps = set(_stamps([*modules, *_doubted.values()]))

    def was_replaced_in(self, modules: Iterable[nn.Module]) -> bool:
        """A forward pass may write to a parameter or two, but not to most."""
        same = [stamp in self._stamps for stamp in _stamps(modules)]
        return 2 * sum(same) < len(same)


def _trained(modules: Iterable[nn.Module]) -> dict[int, nn.Module]:
    return {
        id(part): part
        for module in modules
        for part in module.modules()
        if any(parameter.requires_grad for parameter in part.parameters(recurse=False))
    }


def _parameters(modules: Iterable[nn.Module]) -> list[nn.Parameter]:
    return [p for module in modules for p in module.parameters() if p.requires_grad]


def _stamps(modules: Iterable[nn.Module]) -> Iterator[tuple[int, int, str]]:
    """A load of the same values moves the version, and one through ``.data`` only the values."""
    return ((id(p), torch_private.version(p), _values(p)) for p in _parameters(modules))


def _values(parameter: torch.Tensor) -> str:
    local = parameter.detach()
    local = local.to_local() if isinstance(local, DTensor) else local
    with contextlib.suppress(RuntimeError, TypeError):  # a meta tensor, or one with no storage
        return repr(local.flatten()[:: local.numel() // _SAMPLE + 1].tolist())
    return ""
