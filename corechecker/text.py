"""Turns names, paths and numbers into text that is safe to print."""

import os
import shlex
from collections.abc import Sequence


def quoted(path: str | os.PathLike[str]) -> str:
    """A path that can be pasted into a shell in any folder."""
    return printable(shlex.quote(os.path.abspath(os.path.expanduser(path))))


def printable(text: str) -> str:
    """With control characters spelled out, so that a name cannot steer the terminal."""
    if text.isprintable():
        return text
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}{'' if number == 1 else 's'}"


def some(items: Sequence[str], most: int = 8) -> str:
    rest = f" and {len(items) - most:,} more" if len(items) > most else ""
    return ", ".join(items[:most]) + rest


def percent(share: float) -> str:
    """Only all is 100%, and only nothing is 0%."""
    if 0.999 < share < 1 - 1e-9:
        return "over 99.9%"
    return "under 0.1%" if 1e-9 < share < 0.001 else f"{abs(100 * share):.1f}%".replace(".0%", "%")
