"""Tiny uses of other libraries, each of which must make one hook fire.

They draw no random numbers, call no module and start no backward pass, so a program's own hooks
and streams never notice them.
"""

import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.utils.checkpoint

from corechecker.datatypes.ops import INDUCTOR
from corechecker.intercept.hooks import Spy
from corechecker.intercept.overrides import on_this_thread

PRODUCTS: dict[str, Callable[[torch.Tensor], Any]] = {
    "mm": lambda x: x @ x,
    "addmm": lambda x: torch.nn.functional.linear(x, x, x[0]),
    "bmm": lambda x: torch.einsum("bij,bjk->bik", x[None], x[None]),
}


def product(op: str, spy: Spy) -> bool:
    def noted(run: Callable[[], Any]) -> Any:
        spy.seen.append(op)
        return run()

    with on_this_thread({f"aten::{op}": noted}):
        PRODUCTS[op](_ones())
    return bool(spy.seen)


def checkpoint(reentrant: bool, spy: Spy) -> bool | None:
    if "torch._dynamo" not in sys.modules:  # the first checkpoint takes a second to import it
        return None
    x = _ones().requires_grad_()
    y = torch.utils.checkpoint.checkpoint(
        torch.sin, x, use_reentrant=reentrant, preserve_rng_state=False
    )
    if not reentrant:  # what it saved comes from a recomputation
        _ = y.grad_fn._saved_self
    return [each.shape for each in spy.seen] == [x.shape] * (1 if reentrant else 2)


def launch(module: str, kind: str, spy: Spy) -> bool:
    getattr(sys.modules[module], kind)(_kernel)[(1,)](_ones())
    return spy.seen == ["triton::_kernel"]


def _kernel(x: object) -> None:
    pass


_kernel.__module__ = "probe"  # our own kernels are let through


def compiled(spy: Spy) -> bool | None:
    """It takes seconds. Where there is no compiler, there is nothing to prove."""
    x = _ones().cuda() if torch.cuda.is_available() else _ones()
    try:
        torch.compile(lambda x: x.sin())(x)
    except torch._inductor.exc.InductorError:
        return None
    return spy.seen == [INDUCTOR]


def _ones() -> torch.Tensor:
    return torch.ones(2, 2, dtype=torch.float64, device="cpu")  # which autocast leaves alone
