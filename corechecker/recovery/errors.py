"""The two ways in which recovery fails. Each is raised on all ranks together."""

import contextlib
from collections.abc import Iterator


class ResumeError(RuntimeError):
    """A resume was refused. The message says why."""


class SaveError(OSError):
    """A checkpoint could not be written. The earlier ones are as they were."""


@contextlib.contextmanager
def refusing(what: str) -> Iterator[None]:
    """Whatever goes wrong in the block is a ResumeError."""
    try:
        yield
    except ResumeError:
        raise
    except Exception as error:
        raise ResumeError(f"{what}: {error}") from error
