"""Which module a GEMM belongs to.

The forward pass is read off the Python stack, and the backward pass is matched to it by autograd's
sequence numbers. Hooks would do too, but they would be copied and pickled with the model, and
make torch.compile recompile.
"""

import itertools
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

from torch import nn

from corechecker.intercept import torch_private


class Locator:
    """Follows the GEMMs of one step."""

    def __init__(self) -> None:
        self._nodes: dict[tuple[int | None, ...], tuple[int, nn.Module]] = {}

    def locate(self, shape: tuple[int, ...]) -> tuple[nn.Module | None, str]:
        """The module and the phase of the GEMM that this thread is running."""
        module, phase = next(calling_modules(), None), current_phase()
        # A product and its two gradients have the same sizes in another order. With the sizes in
        # the key, two threads that count their nodes separately rarely collide.
        sizes = sorted(shape)
        if module is not None:
            key, thread = (torch_private.newest_node(), *sizes), threading.get_ident()
            # Under no_grad the newest node is an earlier GEMM's, which keeps it.
            if self._nodes.get(key, (None,))[0] != thread:
                self._nodes[key] = thread, module
        elif phase == "backward":
            _, module = self._nodes.get((torch_private.running_node(), *sizes), (None, None))
        return module, phase


def current_phase() -> str:
    return "backward" if torch_private.in_backward() else "forward"


def calling_modules() -> Iterator[nn.Module]:
    """The modules that this thread's pass is in, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not torch_private.BACKWARD_CALL:
        if frame.f_code is torch_private.MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def layer_names(model: nn.Module) -> dict[int, str]:
    """Names by the module's ``id``, without the wrapper that torch.compile adds."""
    return {
        id(module): ".".join(part for part in name.split(".") if part != "_orig_mod")
        for name, module in model.named_modules()
    }


def name_between(
    before: Sequence[nn.Module], module: nn.Module | None, names: Mapping[int, str]
) -> str | None:
    """The innermost layer that holds both ``module`` and the last layer entered before it."""
    ends = [*[each for each in before if id(each) in names][-1:], module]
    paths = [names[id(end)].split(".") for end in ends if id(end) in names]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared) if paths else None
