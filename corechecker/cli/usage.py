"""What the commands make of the user's input, as far as that needs no torch."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from typing import Any

from corechecker.datatypes.fault import fault_of
from corechecker.text import printable

_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_DTYPES |= {name: name for name in _DTYPES.values()}
_FORMS = {
    "dtype": " It is bf16, fp16 or fp32.",
    "magnitudes": " It is LOW:HIGH.",
    "repeats": " It is true or false.",
}


def _range(text: str) -> str:
    low, high = map(float, text.split(":"))
    return f"{low}:{high}"


FAULT_FIELDS: dict[str, Callable[[str], Any]] = {
    **dict.fromkeys(["sm", "bit", "bits", "rows", "columns", "run", "period", "strikes"], int),
    **dict.fromkeys(["onset", "seed", "rank", "call"], int),
    **dict.fromkeys(["rate", "size"], float),
    **dict.fromkeys(["unit", "kind", "site", "phase"], str.lower),
    "op": str,
    "magnitudes": _range,
    "dtype": lambda text: _DTYPES[text.lower().removeprefix("torch.")],
    "repeats": lambda text: {"true": True, "false": False}[text.lower()],
}
"""Each gives plain data, which it would read again as it prints."""


class UsageError(Exception):
    """The user's input cannot be used. The message says why."""


@contextlib.contextmanager
def blaming_input(*errors: type[Exception], lead: str = "") -> Iterator[None]:
    """In this block, these errors are the user's to mend."""
    try:
        yield
    except errors as error:
        raise UsageError(printable(f"{lead}{error}")) from error


def parse_fault(
    text: str, counts: Collection[str] = (), example: str = "sm=77,unit=fp32"
) -> dict[str, Any]:
    """Valid fields for ``fault_of``, and those of ``counts``, which are whole numbers."""
    known = FAULT_FIELDS | dict.fromkeys(counts, int)
    fields: dict[str, Any] = {}
    try:
        for part in text.split(","):
            name, _, value = (word.strip() for word in part.partition("="))
            if name not in known or name in fields:
                raise ValueError(f"it takes {', '.join(known)}, each once, not {name!r}.")
            try:
                fields[name] = known[name](value)
            except (KeyError, ValueError):
                raise ValueError(f"{name} cannot be {value!r}.{_FORMS.get(name, '')}") from None
            if name in counts and fields[name] < 0:
                raise ValueError(f"{name} counts from 0, so it cannot be {value}.")
        # The dtype is valid by now, and would take torch.
        fault_of({name: fields[name] for name in fields.keys() - {*counts, "dtype"}})
    except ValueError as error:
        raise UsageError(f"--inject {text!r}: {error} An example: {example}") from error
    return fields
