"""Lets the router see the kernels that torch.compile generates, with no recompilation.

A compiled region is a Python module that calls its kernels by name, so they can be wrapped there.
What it leaves to torch, such as most GEMMs, attention and collectives, is seen as in eager code.
"""

import functools
import math
import threading
from typing import Any

from corechecker import torch_private
from corechecker.datatypes.ops import INDUCTOR, INDUCTOR_GEMM, OpKind
from corechecker.intercept.hooks import SILENT, Check, Function, Router
from corechecker.intercept.inductor_source import Kernel, kernels_in
from corechecker.intercept.kernel_call import KernelCall

CHECK = Check("torch.compile's kernels", counts_flops=True)


class _RegionDepth(threading.local):
    regions = 0


_thread = _RegionDepth()
_runs = [0]  # of all regions, on all threads


def in_region() -> bool:
    return _thread.regions > 0


class RegionWatch:
    """Proves the hook on the program's own regions, since a probe would take seconds to compile.

    torch compiles a region only to run it, so the hook must fire in the step that loads one.
    """

    def __init__(self) -> None:
        self._has_missed = False
        self.begin()

    def begin(self) -> None:
        self._runs, self._loaded = _runs[0], len(torch_private.generated_modules())

    def failures(self) -> dict[Check, str]:
        """A miss stands until the hook fires."""
        new = torch_private.generated_modules()[self._loaded :]
        self._has_missed |= any(hasattr(module, "call") for module in new)
        self._has_missed &= self._runs == _runs[0]
        why = f"{SILENT} for what was compiled in the step. Call torch.compile before the step"
        return {CHECK: why} if self._has_missed else {}


def region(router: Router, call: Function) -> Function:
    known: dict[int, tuple[object, int]] = {}  # with its ops, if they are out of reach

    def run(region: Any, /, *args: Any, **kwargs: Any) -> Any:
        _runs[0] += 1
        if not router.active:
            return call(region, *args, **kwargs)
        if id(region) not in known:
            known[id(region)] = region, _wrap_kernels(router, region)
        if sites := known[id(region)][1]:
            router.list_unchecked(INDUCTOR, None, sites)
        _thread.regions += 1
        try:
            return call(region, *args, **kwargs)
        finally:
            _thread.regions -= 1

    torch_private.never_compile(run)
    return run


def _wrap_kernels(router: Router, region: Any) -> int:
    """Returns 0, or its ops if they are out of reach, as behind a wrapper that is in C++ too."""
    try:
        source, modules, ops = torch_private.region_code(region)
        kernels, calls = kernels_in(source)
    except (AttributeError, SyntaxError):
        return 1
    if not modules or "CppWrapperCodeCache" in source:
        return max(1, ops)
    # Fusion must not make the ops that have no check seem fewer.
    sites = max(1, math.ceil(ops / max(1, calls)))
    for module in modules:
        for name, kernel in kernels.items():
            wrapper = functools.partial(_routed, router, kernel, sites)
            compiled = getattr(module, name, None)
            if method := next((x for x in ("run", name) if hasattr(compiled, x)), None):
                router.patches.wrap(compiled, method, wrapper)
            else:
                router.patches.wrap(module, name, wrapper)
    return 0


def _routed(router: Router, kernel: Kernel, sites: int, launch: Function) -> Function:
    op, read_only, repeats = kernel.op, kernel.read_only, kernel.repeats.__bool__
    kind, sites = (OpKind.PRODUCT, 1) if op == INDUCTOR_GEMM else (OpKind.CUSTOM, sites)

    def routed(*args: Any, **kwargs: Any) -> Any:
        if not router.active:
            return launch(*args, **kwargs)
        flops = functools.partial(kernel.flops, args)
        call = KernelCall(op, launch, args, kwargs, repeats, flops, read_only, sites, kind)
        return router.run_kernel(call)

    return routed
