"""Brings the launcher the journal's entries that a full disk would not take."""

import contextlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path

from corechecker.record import journal


class JournalPipe:
    def __init__(self) -> None:
        self.path, self._end = Path(), -1
        with contextlib.suppress(OSError):  # the job can do without, and says so if it has to
            self._folder = tempfile.TemporaryDirectory(prefix="corechecker-")  # ours alone
            self.path = Path(self._folder.name, "pipe")
            os.mkfifo(self.path)
            self._end = os.open(self.path, os.O_RDWR | os.O_NONBLOCK)

    def take(self) -> list[journal.Entry]:
        with contextlib.suppress(OSError):
            return list(journal.decode(os.read(self._end, 1 << 20), self.path))
        return []


def send(path: str, entries: Iterable[journal.Entry]) -> None:
    """Each is short enough to arrive whole. Raises OSError."""
    with open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb", buffering=0) as pipe:
        for entry in entries:
            pipe.write(journal.encode(entry))
