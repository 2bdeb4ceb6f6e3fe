"""Replaces the CPU and CUDA kernels of the matrix ops, and puts them back."""

import contextlib
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import torch

from corechecker.intercept import torch_private
from corechecker.intercept.operands import READERS, UNCHECKED, Reader

Handler = Callable[[str, Reader | None, tuple[Any, ...], dict[str, Any]], torch.Tensor | None]
"""Gets the op's name, its reader and its arguments. Returns None to have torch's kernel run."""


class _Thread(threading.local):
    inside = False


_thread = _Thread()


@contextlib.contextmanager
def bypassed() -> Iterator[None]:
    """Sends this thread's ops to torch's kernels, unseen."""
    before, _thread.inside = _thread.inside, True
    try:
        yield
    finally:
        _thread.inside = before


class _Override:
    """Our kernel for one overload on one back end.

    It outlives its registration, because another thread may still be inside it.
    """

    def __init__(self, name: str, overload: Any, key: str, handler: Handler) -> None:
        self.overload, self.key = overload, key
        self.previous: Any = None
        op, reader = name.partition("::")[2], READERS.get(name)

        def kernel(keyset: Any, *args: Any, **kwargs: Any) -> Any:
            if _thread.inside:
                return self.previous.call_boxed(keyset, *args, **kwargs)
            _thread.inside = True
            try:
                result = handler(op, reader, args, kwargs)
                if result is None:
                    return self.previous.call_boxed(keyset, *args, **kwargs)
                return result
            finally:
                _thread.inside = False

        # Around a graph break, torch.compile would try to trace these frames too.
        self.kernel = torch.compiler.disable(kernel)


class Overrides:
    """The process's one registration. Two, removed out of order, would break the next ``mm``."""

    def __init__(self, handler: Handler) -> None:
        self._handler = handler
        self._known: dict[str, list[_Override]] = {}
        self._installed: set[str] = set()
        self._libraries: dict[str, torch.library.Library] = {}

    def install(self) -> None:
        """Registers what is not registered yet, such as the ops of a library imported since."""
        try:
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for name in (*READERS, *UNCHECKED):
                    if name not in self._installed:
                        for override in self._overrides_of(name):
                            self._register(name, override)
        except BaseException:
            self.remove()
            raise

    def remove(self) -> None:
        self._installed.clear()
        while self._libraries:
            torch_private.destroy(self._libraries.popitem()[1])

    def _register(self, name: str, override: _Override) -> None:
        self._installed.add(name)
        namespace = name.partition("::")[0]
        # Looked up each time, to chain to whatever torch or another library has put there since.
        override.previous = torch.library.get_kernel(override.overload, override.key)
        if namespace not in self._libraries:
            self._libraries[namespace] = torch.library.Library(namespace, "IMPL")
        self._libraries[namespace].impl(
            override.overload, override.kernel, override.key, with_keyset=True, allow_override=True
        )

    def _overrides_of(self, name: str) -> list[_Override]:
        if name not in self._known:
            namespace, _, op = name.partition("::")
            packet = getattr(getattr(torch.ops, namespace), op, None)
            if packet is None:
                return []  # its library may yet be imported
            self._known[name] = [
                _Override(name, overload, key, self._handler)
                for overload in (getattr(packet, each) for each in packet.overloads())
                for key in ("CPU", "CUDA")
                if _has_kernel(overload, key)
            ]
        return self._known[name]


def _has_kernel(overload: Any, key: str) -> bool:
    if key == "CUDA" and not torch.backends.cuda.is_built():
        return False
    try:
        torch.library.get_kernel(overload, key)
    except RuntimeError:
        return False
    return True
