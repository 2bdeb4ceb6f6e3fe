"""The harness's one error."""

import contextlib
import textwrap
from collections.abc import Iterator

import torch

from corechecker import CheckError


class UsageError(Exception):
    """The command cannot run as it was given. It is shown without a traceback, with status 2."""


@contextlib.contextmanager
def explained(what: str, advice: str = "", kind: type[Exception] = Exception) -> Iterator[None]:
    """Turns an error into a UsageError that says what happened, its cause, and what to do.

    By default of any ``kind``: the hub, safetensors and tokenizers each have their own.
    """
    try:
        yield
    except (UsageError, CheckError, torch.OutOfMemoryError):
        raise
    except kind as error:
        cause = getattr(error, "strerror", None) or f"{type(error).__name__}: {error}"
        raise UsageError(f"{what} ({textwrap.shorten(cause, 300)}). {advice}".strip()) from error
