"""Writes the evaluation's files, and keeps two commands out of one folder."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import filelock

from corechecker.files import write_atomically
from eval.errors import UsageError, explained


def replace_file(path: Path, content: str | bytes) -> None:
    data = content.encode(errors="backslashreplace") if isinstance(content, str) else content
    with explained(f"{path} cannot be written", "", OSError):
        path.parent.mkdir(exist_ok=True)
        write_atomically(path, data)


@contextlib.contextmanager
def claimed(folder: Path, *, wait: bool = False) -> Iterator[None]:
    """Makes ``folder``, and keeps other evaluations out of it."""
    with explained(f"{folder} cannot be used as a folder", "", OSError):
        folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=wait)
    except filelock.Timeout as error:
        raise UsageError(
            f"Another evaluation is writing to {folder}. Wait for it, or give another --out."
        ) from error
    except (OSError, NotImplementedError):
        pass  # some cluster file systems have no locks
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            Path(lock.lock_file).unlink()
        lock.release()
