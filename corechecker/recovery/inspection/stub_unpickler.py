"""Unpickles without importing or calling anything that the pickle names.

A few bytes can still make Python fill the memory, overflow its stack or hash for ever. So this
file is also a program, which tries the pickle on its standard input within limits, and exits 0 if
it stayed inside them. It imports only the standard library.
"""

import contextlib
import io
import pickle
import resource
import sys
from typing import Any


class Stub(dict[Any, Any]):
    """Stands for every class and function. It keeps an object's attributes and items as items."""

    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__

    def __init__(self, *arguments: object, **keywords: object) -> None:
        super().__init__()

    def __call__(self, *arguments: object) -> "Stub":
        return Stub()

    def __setstate__(self, state: object) -> None:
        if isinstance(state, dict):
            self.update(state)

    def append(self, item: object) -> None:
        pass

    def extend(self, items: object) -> None:
        pass


class StubUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> type[Stub]:
        return type("Stub", (Stub,), {})  # one each, since a pickle can set a class's attributes

    def persistent_load(self, pid: object) -> Stub:
        return Stub()


def load(data: bytes) -> dict[Any, Any]:
    return dict(StubUnpickler(io.BytesIO(data)).load().items())


def _try_within_limits(data: bytes) -> None:
    for kind, most in (
        (resource.RLIMIT_DATA, (128 << 20) + 40 * len(data)),
        (resource.RLIMIT_CPU, 2 + (len(data) >> 19)),
        (resource.RLIMIT_STACK, 1 << 19),
        (resource.RLIMIT_CORE, 0),
    ):
        with contextlib.suppress(ValueError):  # the limit is lower already
            resource.setrlimit(kind, (most, most))
    try:
        load(data)
    except MemoryError:
        raise
    except Exception:  # the caller will meet the same, and say what it is
        pass


if __name__ == "__main__":
    _try_within_limits(sys.stdin.buffer.read())
