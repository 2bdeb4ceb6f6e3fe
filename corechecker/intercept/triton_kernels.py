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
INTERPRETED_EFFECTS = ("atomic_rmw", "atomic_cas", "int_to_ptr", "print")
INTERPRETED_PRODUCTS = ("dot",)


class Traits(NamedTuple):
    has_effects: bool
    """It may give other bits another time, or reach memory that is not an argument's."""

    multiplies: bool


_run_once: "weakref.WeakSet[Function]" = weakref.WeakSet()
_multiplying: "weakref.WeakSet[Function]" = weakref.WeakSet()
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
            has_effects, multiplies = (
                map(operator.ne, before, _interpreted) if compiled is None else traits(compiled)
            )
            if has_effects:
                _run_once.add(function)
            if multiplies:
                _multiplying.add(function)
            return compiled

        return router.run_kernel(
            KernelCall(
                f"triton::{function.__name__}",
                launch,
                args,
                kwargs,
                repeats=lambda: function not in _run_once,
                flops=lambda _: None if function in _multiplying else 0,
            )
        )

    torch_private.never_compile(routing)
    return routing


def unseen(router: Router, bench: Function) -> Function:
    """An autotuner's trials are left alone."""
    return bypassed()(bench)


def noted(op: str, router: Router, create: Function) -> Function:
    def noting(*args: Any, **kwargs: Any) -> Any:
        _interpreted[op in INTERPRETED_PRODUCTS] += 1
        return create(*args, **kwargs)

    return noting


def traits(compiled: Any) -> Traits:
    if (known := _compiled.get(compiled.hash)) is None:
        ir = compiled.asm.get("ttir")
        found = (ir is None or bool(each.search(ir)) for each in (_EFFECTS, _PRODUCT))
        known = _compiled[compiled.hash] = Traits(*found)
    return known
