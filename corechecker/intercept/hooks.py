"""A hook into another library: finding its target, proving that it fires, and putting it in."""

import contextlib
import functools
import importlib.util
import inspect
import sys
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from contextlib import AbstractContextManager
from types import CodeType
from typing import Any, NamedTuple, Protocol

import torch

from corechecker import torch_private
from corechecker.intercept.kernel_call import ExtensionCall, KernelCall
from corechecker.intercept.overrides import bypassed
from corechecker.intercept.patches import Patches

Function = Callable[..., Any]
Observer = Callable[[Sequence[Any], Function | None], AbstractContextManager[Callable[[Any], None]]]
"""Is entered for each run of one checkpointed call, the forward run first, with its arguments and,
at least for a recomputation, the function that takes them. It gives a function to which a run that
finishes may pass its result."""

FIRES, CALLED, PRESENT = "fires", "named", "present"
ABSENT, LOADING = "not loaded", "being imported"
MISSING, SILENT, UNCALLED = FAILURES = "is missing", "did not fire", "is no longer called"

_CALLED_THROUGH_THEIR_CLASS = "forward", "run", "__call__"
_find_spec = functools.cache(importlib.util.find_spec)


class Router(Hashable, Protocol):
    """``corechecker.runtime.router`` describes each of these."""

    patches: Patches

    @property
    def active(self) -> bool: ...

    @property
    def rewrites_gemms(self) -> bool: ...

    def run_extension(self, call: ExtensionCall) -> Any: ...

    def run_kernel(self, call: KernelCall) -> Any: ...

    def list_unchecked(self, op: str, flops: int | None = 0, sites: int = 1) -> None: ...

    def observe(self) -> Observer: ...


Wrapper = Callable[[Router, Any], Any]


def listing(op: str, flops: Callable[..., int] | None, router: Router, function: Function) -> Any:
    """Wraps a function that no check fits. ``flops`` takes its result, and then its arguments."""

    @functools.wraps(function)  # with its attributes, where it may keep its compiled kernels
    def listed(*args: Any, **kwargs: Any) -> Any:
        result = function(*args, **kwargs)
        router.list_unchecked(op, None if flops is None else flops(result, *args, **kwargs))
        return result

    return listed


class Spy:
    """A probe's Router. It notes what a hook hands over on this thread, and runs none of it."""

    rewrites_gemms = False

    def __init__(self) -> None:
        self.seen: list[Any] = []
        self.patches = Patches()
        self._thread = threading.get_ident()

    @property
    def active(self) -> bool:
        return threading.get_ident() == self._thread

    def run_kernel(self, call: KernelCall | ExtensionCall) -> None:
        self.seen.append(call.op)

    run_extension = run_kernel

    def list_unchecked(self, op: str, flops: int | None = 0, sites: int = 1) -> None:
        """What is only listed proves no check."""

    def observe(self) -> Observer:
        def observer(arguments: Sequence[Any], function: Function | None) -> Any:
            self.seen += arguments
            return contextlib.nullcontext(lambda result: None)

        return observer


class Check(NamedTuple):
    """What depends on some hooks. If one of them fails, none is put in."""

    name: str
    counts_flops: bool = False  # without it, matrix products would go uncounted


class Hook(NamedTuple):
    check: Check
    module: str
    target: str
    """Its path in the module. Of last names like ``new|old``, the first that exists."""

    wrapper: Wrapper | None = None
    """Takes the target, and gives its replacement. None if another part of corechecker does."""

    probe: Callable[[Spy], bool | None] | None = None
    """Uses the library as a program would, and tells whether the hook fired. None if not yet."""

    caller: str | None = None
    """Where a probe would need a GPU or a job: the module whose functions must name the target."""

    slow_probe: Callable[[Spy], bool | None] | None = None
    """One that only the self-test has time for."""


class Trial(NamedTuple):
    hook: Hook
    state: str
    owner: Any = None
    name: str = ""

    @property
    def target(self) -> str:
        *path, names = self.hook.target.split(".")
        return ".".join([self.hook.module, *path, self.name or names.partition("|")[0]])


class Hooks:
    """Those of one table. The router installs them for checked steps and faults."""

    def __init__(self, table: Callable[[], Iterable[Hook]]) -> None:
        self._table, self.patches = table, Patches()
        self._installed: list[Trial] | None = None
        self.forget()

    def forget(self) -> None:
        """Has every hook tried again."""
        self._trials: list[Trial] = []
        self._modules, self._probed = 0, dict[Hook, Trial]()
        self._failures: dict[Check, str] = {}

    def failures(self) -> dict[Check, str]:
        """The checks that cannot be made, and why. Only an import makes it look again."""
        if self._modules != len(sys.modules):
            self._try_all()
        return self._failures

    def _try_all(self) -> None:
        with torch_private.no_modes(), torch.inference_mode(False), torch.enable_grad():
            self._trials = trials = [self._probed.get(x) or try_hook(x) for x in self._table()]
        self._probed = {each.hook: each for each in trials if each.state in (FIRES, SILENT)}
        failed = (each for each in reversed(trials) if each.state in FAILURES)
        self._failures = {each.hook.check: f"{each.target} {each.state}" for each in failed}
        self._modules = 0 if any(each.state == LOADING for each in trials) else len(sys.modules)

    torch_private.never_compile(_try_all)

    def install(self, router: Router) -> None:
        """Covers the libraries that the program has imported. It may be called again."""
        failures = self.failures()
        if self._installed is not self._trials:
            for hook, _, owner, name in self._trials:
                if hook.wrapper and name and hook.check not in failures:
                    self.patches.wrap(owner, name, functools.partial(hook.wrapper, router))
            self._installed = self._trials

    def remove(self) -> None:
        self._installed = None
        self.patches.remove()


def try_hook(hook: Hook) -> Trial:
    """It imports no library, and leaves the target as it was."""
    owner = sys.modules.get(hook.module)
    if owner is None:
        return Trial(hook, MISSING if _has_moved(hook.module) else ABSENT)
    if getattr(getattr(owner, "__spec__", None), "_initializing", False):
        return Trial(hook, LOADING)
    *path, names = hook.target.split(".")
    for part in path:
        owner = getattr(owner, part, None)
    if owner is None or not (name := next((x for x in names.split("|") if _has(owner, x)), "")):
        return Trial(hook, MISSING)
    state, caller = PRESENT, sys.modules.get(hook.caller or "")
    if hook.probe is not None and (fired := _fires(hook, owner, name)) is not None:
        state = FIRES if fired else SILENT
    elif caller and (used := _names_used(getattr(caller, "__loader__", None), str(hook.caller))):
        word = path[-1] if name in _CALLED_THROUGH_THEIR_CLASS else name
        state = CALLED if word in used else UNCALLED
    return Trial(hook, state, owner, name)


def _has(owner: Any, name: str) -> bool:
    """A class does not have a method just because ``type`` or ``object`` does."""
    if isinstance(owner, type):
        return any(name in vars(base) for base in owner.__mro__[:-1])
    return getattr(owner, name, None) is not None


def _fires(hook: Hook, owner: Any, name: str) -> bool | None:
    assert hook.probe is not None
    spy = Spy()
    with spy.patches, bypassed():
        try:
            if hook.wrapper is not None:
                spy.patches.wrap(owner, name, functools.partial(hook.wrapper, spy))
            return hook.probe(spy)
        except Exception:  # the wrapper no longer fits, and would break the program too
            return False


def _has_moved(module: str) -> bool:
    """Whether its package is loaded, and has no such module."""
    package = sys.modules.get(module.rpartition(".")[0])
    return hasattr(package, "__path__") and _find_spec(module) is None


@functools.cache
def _names_used(loader: Any, module: str) -> frozenset[str]:
    """The globals and attributes that its functions name. Empty if it has no code to read."""
    names, pending = set[str](), []
    with contextlib.suppress(AttributeError, ImportError, OSError):
        pending = [loader.get_code(module)]
    for code in filter(None, pending):
        pending += [each for each in code.co_consts if isinstance(each, CodeType)]
        if code.co_flags & inspect.CO_OPTIMIZED:  # the body of a module or a class only defines
            names.update(code.co_names)
    return frozenset(names)
