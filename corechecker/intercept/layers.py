"""Which module a GEMM belongs to.

The forward pass is read off the Python stack, and the backward pass is matched to it by autograd's
sequence numbers. Hooks would do too, but they would be copied and pickled with the model, and
make torch.compile recompile.
"""

import itertools
import sys
import threading
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from types import FrameType

import torch
from torch import nn

from corechecker import torch_private
from corechecker.torch_private import BACKWARD_CALL, MODULE_CALL, backward_id, running_node

_LINEAR = nn.Linear.forward.__code__

LayerAndPhase = tuple[nn.Module | None, str]


class Locator:
    """Follows the matrix ops of one step. It works out their layers only if it is asked."""

    def __init__(self) -> None:
        self._numbers = itertools.count()
        self._marks: deque[tuple[int, tuple[int, ...], nn.Module | None, bool, int | None, int]]
        self._marks = deque()  # those that have not been located
        self._located: dict[int, LayerAndPhase] = {}
        self._nodes: dict[tuple[int | None, ...], tuple[int, nn.Module]] = {}
        self._lock = threading.RLock()

    def mark(self, shape: tuple[int, ...], depth: int = 0) -> int:
        """Notes what cannot be learnt later of the op that this thread is running, for ``locate``.

        The search for its module skips ``depth`` frames of ours. In a linear layer, the next ends
        it. On a thread that C++ started there may be no next.
        """
        module, backward = None, backward_id() != -1
        # In a backward pass, only a recomputation calls modules.
        if not backward or torch.is_grad_enabled():
            frame = sys._getframe(depth).f_back
            while frame is not None and (code := frame.f_code) is not BACKWARD_CALL:
                if code is _LINEAR or code is MODULE_CALL:
                    module = frame.f_locals["self"]
                    break
                frame = frame.f_back
        if module is not None:
            node, thread = torch_private.next_node_number() - 1, threading.get_ident()
        else:
            node, thread = (running := running_node()) and torch_private.node_number(running), 0
        mark = next(self._numbers)
        self._marks.append((mark, shape, module, backward, node, thread))
        return mark

    def locate(self, mark: int) -> LayerAndPhase:
        with self._lock:
            while mark not in self._located:
                number, shape, module, backward, node, thread = self._marks.popleft()
                # A product and its two gradients have the same sizes in another order. With the
                # sizes in the key, two threads that count their nodes separately rarely collide.
                key = node, *sorted(shape)
                known_thread, known = self._nodes.get(key, (None, None))
                # Under no_grad the newest node is an earlier GEMM's, which keeps it.
                if module is not None and known_thread != thread:
                    self._nodes[key] = thread, module
                owner = known if module is None and backward else module
                self._located[number] = owner, "backward" if backward else "forward"
            return self._located[mark]


def current_phase() -> str:
    return "backward" if torch_private.in_backward() else "forward"


def calling_modules() -> Iterator[nn.Module]:
    """The modules that this thread's pass is in, the innermost first."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not BACKWARD_CALL:
        if frame.f_code is MODULE_CALL:
            yield frame.f_locals["self"]
        frame = frame.f_back


def layer_names(model: nn.Module) -> dict[int, str]:
    """By the module's ``id``."""
    return {id(each): torch_private.uncompiled_name(name) for name, each in model.named_modules()}


def owners_by_address(
    model: nn.Module, products: Mapping[int, tuple[int, int, int, int]]
) -> dict[int, nn.Module]:
    """Compiled code calls no modules, so its GEMMs are known by their weights and gradients.

    ``products`` has each one's addresses of A, B and the result, and the result's size.
    """
    weights: dict[int, nn.Module] = {}
    gradients: dict[tuple[int, int], nn.Module] = {}
    # Of two modules that share a weight, it is the linear one that multiplies by it.
    for module in sorted(model.modules(), key=lambda module: isinstance(module, nn.Linear)):
        for weight in module.parameters(recurse=False):
            if torch_private.local_data(weight) is weight and weight.dim() > 1:
                weights[weight.data_ptr()] = module
                if weight.grad is not None and not weight.grad.is_sparse:
                    gradients[weight.grad.data_ptr(), weight.numel()] = module
    owners = {}
    for call, (a, b, *result) in sorted(products.items(), reverse=True):
        # An earlier result may have lain where the gradient does now.
        found = gradients.pop((result[0], result[1]), None), weights.get(b), weights.get(a)
        if (owner := next((each for each in found if each is not None), None)) is not None:
            owners[call] = owner
    return owners


def name_between(
    before: Sequence[nn.Module], since: Sequence[nn.Module], names: Mapping[int, str]
) -> str | None:
    """The innermost layer that holds both the last layer of ``before`` and all of ``since``."""
    ends = [*[each for each in before if id(each) in names][-1:], *since]
    paths = [names[id(end)].split(".") for end in ends if id(end) in names]
    shared = itertools.takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
    return ".".join(parts[0] for parts in shared) if paths else None
