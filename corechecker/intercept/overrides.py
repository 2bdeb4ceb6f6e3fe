"""Replaces the CPU and CUDA kernels of ops, and puts them back."""

import contextlib
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterator, Mapping, Set
from typing import Any

import torch

from corechecker import torch_private
from corechecker.datatypes.ops import MATRIX_KINDS, OpKind, kind_of
from corechecker.intercept.calls import Call, Overload

KEYS = ("CPU", "CUDA")

_OVERRIDING = "(?s).*Overriding a previously registered kernel"
_NUMBERS = {bool: torch.bool, int: torch.int64, float: torch.float64, complex: torch.complex128}
_NUMBER_TYPES = frozenset(_NUMBERS)

Handler = Callable[[Call], Any]


class _DispatchState(threading.local):
    inside = False
    running: tuple[str, str] | None = None  # the outermost op whose own kernel is at work
    taking_numbers: Any = None


_thread = _DispatchState()
_registered: dict[tuple[str, str], Any] = {}  # by on_this_thread, as _Override.registered


@contextlib.contextmanager
def bypassed(unseen: bool = True) -> Iterator[None]:
    """Sends this thread's ops to torch's kernels, unseen. With False, they are seen again."""
    before, _thread.inside = _thread.inside, unseen
    try:
        yield
    finally:
        _thread.inside = before


def is_bypassed() -> bool:
    return _thread.inside


class _Override:
    """Our kernel for one overload on one back end.

    It outlives its registration, because another thread may still be inside it.
    """

    def __init__(
        self, of: Overload, handler: Handler, callers: set[tuple[str, str]], owner: "Overrides"
    ) -> None:
        """``callers`` gathers the ops whose kernels call this one."""
        self.of = of
        self.previous: Any = None
        self.stamp: object = None  # while this is the registration stamp, ``previous`` is current
        self.registered: Any = None
        entry, on_gpu, keyset = (of.name, of.key), of.on_gpu, torch_private.keyset_of(of.key)

        def chain(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            if not of.is_matrix_op and not _NUMBER_TYPES.isdisjoint(map(type, args)):
                return self._chain_with_numbers(keyset, args, kwargs)
            return self.previous.call_boxed(keyset, *args, **kwargs)

        def outermost(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            _thread.running = entry
            try:
                return chain(args, kwargs)
            finally:
                _thread.running = None

        own = chain if of.is_matrix_op else outermost  # a matrix op is always intercepted

        def kernel(*args: Any, **kwargs: Any) -> Any:
            if _thread.inside:
                if _thread.running is not None:
                    callers.add(_thread.running)
                return chain(args, kwargs)
            _thread.inside = True
            try:
                return handler(Call(of, own, args, kwargs))
            finally:
                _thread.inside = False

        def mm_kernel(a: torch.Tensor, b: torch.Tensor) -> Any:
            if (shortcut := owner.mm) is not None and not _thread.inside:
                _thread.inside = True
                try:
                    if (out := shortcut(a, b, on_gpu)) is not None:
                        return out
                finally:
                    _thread.inside = False
            return kernel(a, b)

        self.kernel = mm_kernel if of.overload is torch.ops.aten.mm.default else kernel
        # Around a graph break, torch.compile would try to trace these frames too.
        torch_private.never_compile(self.kernel)

    def _chain_with_numbers(self, keyset: Any, args: tuple[Any, ...], kwargs: Any) -> Any:
        """The 2 of ``x * 2`` is a special tensor in C++, which reaches Python as a number.

        ``call_boxed`` turns it back only during a call from Python of an op that takes numbers.
        """
        overload = self.of.overload
        if _thread.taking_numbers is not overload and (
            numbers := [i for i in self.of.tensors if i < len(args) and type(args[i]) in _NUMBERS]
        ):
            if self.of.takes_numbers:
                before, _thread.taking_numbers = _thread.taking_numbers, overload
                try:
                    return overload(*args, **kwargs)
                finally:
                    _thread.taking_numbers = before
            args = tuple(
                torch.tensor(x, dtype=_NUMBERS[type(x)], device="cpu") if i in numbers else x
                for i, x in enumerate(args)
            )
        return self.previous.call_boxed(keyset, *args, **kwargs)


class Overrides:
    """The one registration of some ops. Two, removed out of order, would break the next call."""

    def __init__(self, *, gemms: Handler, others: Handler) -> None:
        self._gemms, self._others = gemms, others
        self.mm: Callable[[torch.Tensor, torch.Tensor, bool], torch.Tensor | None] | None = None
        """Takes each ``mm`` first. Nearly all of a step's GEMMs are plain ones, and end there."""

        self._known: dict[tuple[str, str], list[_Override]] = {}
        self._libraries: dict[tuple[str, str], torch.library.Library] = {}
        self._active: set[tuple[str, str]] = set()
        self._callers: dict[tuple[str, str], set[tuple[str, str]]] = {}
        self._stamp: object = None
        self._wanted: object = None  # the last that was put in place

    def replace(self, wanted: Set[tuple[str, str]]) -> None:
        """Leaves our kernels in place for just these ops and back ends, where the ops exist.

        Ops known to call them stay too. A call inside an intercepted op is not seen, so the calls
        of a step would otherwise be numbered differently from one step to the next.
        """
        stamp = torch_private.definition_stamp()
        if wanted is self._wanted and stamp == self._stamp:
            return
        self._wanted, given = None, wanted
        wanted = set(wanted).union(*(self._callers.get(entry, ()) for entry in wanted))
        for entry in self._active - wanted:
            torch_private.unregister(self._libraries[entry])
        self._active &= wanted
        if stamp != self._stamp:  # an op that was absent may have been defined
            self._known = {entry: known for entry, known in self._known.items() if known}
            self._stamp = stamp
        if missing := [entry for entry in wanted - self._active if self._overrides_of(*entry)]:
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("ignore", _OVERRIDING)
                    for entry in missing:
                        self._register(*entry)
            except BaseException:
                self.replace(set())
                raise
        self._wanted = given

    def _register(self, name: str, key: str) -> None:
        if (name, key) not in self._libraries:
            self._libraries[name, key] = torch.library.Library(name.partition("::")[0], "IMPL")
        library = self._libraries[name, key]
        self._active.add((name, key))
        for override in self._known[name, key]:
            overload = override.of.overload
            # We chain to whatever torch or another library has put there. Each lookup holds a few
            # bytes for as long as that kernel lives, so one that is compiled in is not repeated.
            if override.stamp != (stamp := torch_private.registration_stamp(overload, key)):
                override.previous = torch.library.get_kernel(overload, key)
                may_go = torch_private.is_python_kernel(override.previous)
                override.stamp = None if may_go else stamp
            override.registered = torch_private.register(library, overload, key, override.kernel)

    def _overrides_of(self, name: str, key: str) -> list[_Override]:
        if (name, key) not in self._known:
            is_matrix_op = kind_of(name) in MATRIX_KINDS
            has_all = is_matrix_op or kind_of(name) is OpKind.CUSTOM
            # Matrix ops call each other, but all of them are always intercepted.
            callers = set() if is_matrix_op else self._callers.setdefault((name, key), set())
            handler = self._gemms if kind_of(name) is OpKind.GEMM else self._others
            if name == "aten::addr_":
                handler = functools.partial(_checking_addr, handler)
            self._known[name, key] = [
                _Override(Overload(name, overload, key), handler, callers, self)
                for overload in _overloads(name, key, every=has_all)
            ]
        return self._known[name, key]


@contextlib.contextmanager
def on_this_thread(handlers: Mapping[str, Callable[[Callable[[], Any]], Any]]) -> Iterator[None]:
    """Gives each call of these ops to its handler, even one made inside another op.

    It goes on top of ``Overrides``, which must not change those ops meanwhile.
    """
    thread = threading.get_ident()

    def kernel(handler: Any, previous: Any, key: str, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(previous.call_boxed, torch_private.keyset_of(key), *args, **kwargs)
        return handler(run) if threading.get_ident() == thread else run()

    torch_private.never_compile(kernel)
    with contextlib.ExitStack() as undo:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", _OVERRIDING)
            for name, key in itertools.product(handlers, KEYS):
                for overload in _overloads(name, key):
                    library = torch.library.Library(overload.namespace, "IMPL")
                    undo.callback(torch_private.unregister, library)
                    previous = torch.library.get_kernel(overload, key)
                    ours = functools.partial(kernel, handlers[name], previous, key)
                    _registered[name, key] = torch_private.register(library, overload, key, ours)
        yield


def _checking_addr(handler: Handler, call: Call) -> Any:
    """``addr_`` calls ``addr.out``, which knows it by C++ references that do not survive Python.

    It would resize a target of the wrong shape, so these are the two checks that it then skips.
    """
    target, u, v = call.args
    if u.dim() == v.dim() == 1 and target.shape != (len(u), len(v)):
        if target.dim() != 2:
            raise RuntimeError(f"2D tensor expected, got {target.dim()}D tensor for input")
        raise RuntimeError(
            f"size mismatch, input: {list(target.shape)}, v1: {list(u.shape)}, v2: {list(v.shape)}"
        )
    return handler(call)


def _overloads(name: str, key: str, *, every: bool = False) -> list[Any]:
    """Those with a kernel to replace. An op has none until its library is imported."""
    namespace, _, rest = name.partition("::")
    op, _, only = rest.partition(".")
    if (packet := getattr(getattr(torch.ops, namespace), op, None)) is None:
        return []
    chosen = (getattr(packet, x) for x in (packet.overloads() if every else [only or "default"]))
    return [overload for overload in chosen if _has_kernel(overload, key)]


def _has_kernel(overload: Any, key: str) -> bool:
    if key == "CUDA" and not torch.backends.cuda.is_built():
        return False
    try:
        torch.library.get_kernel(overload, key)
    except RuntimeError:
        return False
    # A kernel in place of a decomposition would cut the op off from autograd.
    return not torch_private.is_decomposed(overload, key)
