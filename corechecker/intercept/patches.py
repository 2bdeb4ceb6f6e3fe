"""Replaces other libraries' functions, and puts them back."""

import functools
from collections.abc import Callable
from typing import Any, Self

_INHERITED = object()


def around(ours: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    """Looks like ``original``, and calls ``ours`` with that as its first argument."""

    @functools.wraps(original)
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return ours(original, *args, **kwargs)

    return wrapper


class Patches:
    """Also a context manager, which removes them."""

    def __init__(self) -> None:
        self._patched: dict[tuple[int, str], tuple[Any, Any, Any]] = {}

    def wrap(self, owner: Any, name: str, wrapper: Callable[[Any], Any]) -> Self:
        """Replaces ``owner.name`` by ``wrapper(owner.name)``, if it exists and is not wrapped.

        Give the name a row in ``table.py``, which is what reports one that is gone.
        """
        if (id(owner), name) not in self._patched and getattr(owner, name, None) is not None:
            original, ours = vars(owner).get(name, _INHERITED), wrapper(getattr(owner, name))
            self._patched[id(owner), name] = owner, original, ours
            setattr(owner, name, ours)
        return self

    def around(self, owner: Any, name: str, ours: Callable[..., Any]) -> Self:
        return self.wrap(owner, name, functools.partial(around, ours))

    def remove(self) -> None:
        """Leaves alone what somebody else has put in place of ours since."""
        while self._patched:
            (_, name), (owner, original, ours) = self._patched.popitem()
            if vars(owner).get(name) is ours and original is _INHERITED:
                delattr(owner, name)
            elif vars(owner).get(name) is ours:
                setattr(owner, name, original)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.remove()
