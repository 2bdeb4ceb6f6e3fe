"""Lets the router see users' Triton kernels, and tells which may run twice and which multiply.

That is read off the kernel's Triton IR, which has all that it calls. The interpreter makes none, so
there the first run is watched: a second one, from the same arguments, does no more.
"""

import operator
import re
import weakref
from typing import Any, NamedTuple

from corechecker import torch_private
from corechecker.intercept.hooks import Function, Router
from corechecker.intercept.kernel_call import KernelCall
from corechecker.intercept.overrides import bypassed

_EFFECTS = re.compile(
    r"tt\.(atomic_|descriptor_reduce|int_to_ptr|print)|!tt\.ptr<!tt\.ptr|isVolatile = true"
    r"|pure = false"
    # Assembly is pure only by its author's word. This kind touches memory or asks where it runs.
    r'|inline_asm "[^"]*(\b(st|ld|atom|red|multimem|cp)\.|%(n?smid|n?warpid|clock|globaltimer))'
)
_PRODUCT = re.compile(r"\btt\.dot")


class Traits(NamedTuple):
    has_effects: bool
    """It may give other bits another time, or reach memory that is not an argument's."""

    multiplies: bool


_shown: "weakref.WeakKeyDictionary[Function, Traits]" = weakref.WeakKeyDictionary()  # in any launch
_compiled: dict[str, Traits] = {}  # by the kernel's hash
_interpreted = [0, 0]  # the effects and the products that the interpreter has had


def routed(router: Router, run: Function) -> Function:
    def routing(kernel: Any, /, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> Any:
        function = kernel.fn
        if warmup or not router.active or function.__module__.startswith("corechecker."):
            return run(kernel, *args, grid=grid, warmup=warmup, **kwargs)

        def launch(*args: Any, **kwargs: Any) -> Any:
            before = tuple(_interpreted)
            compiled = run(kernel, *args, grid=grid, warmup=False, **kwargs)
            now = map(operator.ne, before, _interpreted) if compiled is None else traits(compiled)
            _shown[function] = Traits(*map(operator.or_, _shown[function], now))
            return compiled

        def flops(result: Any) -> int | None:
            return None if _shown[function].multiplies else 0

        _shown.setdefault(function, Traits(False, False))
        op, repeats = f"triton::{function.__name__}", lambda: not _shown[function].has_effects
        return router.run_kernel(KernelCall(op, launch, args, kwargs, repeats, flops))

    torch_private.never_compile(routing)
    return routing


def unseen(router: Router, bench: Function) -> Function:
    """An autotuner's trials are left alone."""
    return bypassed()(bench)


def noted(op: str, router: Router, create: Function) -> Function:
    def noting(*args: Any, **kwargs: Any) -> Any:
        _interpreted[op == "dot"] += 1
        return create(*args, **kwargs)

    return noting


def traits(compiled: Any) -> Traits:
    if compiled.hash not in _compiled:
        ir = compiled.asm.get("ttir")
        found = (ir is None or bool(each.search(ir)) for each in (_EFFECTS, _PRODUCT))
        _compiled[compiled.hash] = Traits(*found)
    return _compiled[compiled.hash]
