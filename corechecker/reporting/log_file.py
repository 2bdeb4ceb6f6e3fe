"""A file of JSON lines that outlasts a crash, and whose failures never stop a run."""

import contextlib
import io
import os
from collections.abc import Iterable
from pathlib import Path

from corechecker.record.events import Event, Gap, encode
from corechecker.reporting import messages

MOST_WAITING = 1 << 22
"""How many bytes wait in memory for a disk that is full."""


class LogFile:
    """What cannot be written waits for the next write. The file never keeps half a line."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._file: io.FileIO | None = None
        self._head = b""
        self._waiting = bytearray()
        self._dropped = 0
        self._written = self._warned = self._flagged = False
        self._flag = path.with_name(f"{path.name}.lost")

    def introduce(self, event: Event) -> None:
        """Adds an event without which the rest cannot be read. A file begun anew repeats it."""
        line = encode(event)
        self._head += line
        self._waiting += line

    def append(self, events: Iterable[Event], *, durable: bool = False) -> None:
        """``durable`` events are on the disk when this returns, unless it warns."""
        # Routine events may fill only half of the room, so that they cannot crowd out a finding.
        room = MOST_WAITING if durable else MOST_WAITING // 2
        for event in events:
            if len(self._waiting) < room:
                self._waiting += encode(event)
            else:
                self._dropped += 1
        try:
            self._write(durable)
        except OSError as error:
            if durable or not self._warned:
                self._warned = True
                messages.warn(
                    f"corechecker could not write {self.path}: {error.strerror}. Checking goes on, "
                    "and findings are still raised and kept in checker.report(). The log catches "
                    "up once it can be written."
                )

    def flag_if_behind(self) -> None:
        """Leaves an empty file, which even a full disk mostly takes, until the log catches up."""
        if self._waiting:
            self._flagged = True
            with contextlib.suppress(OSError):
                self._flag.touch()

    def close(self) -> None:
        file, self._file = self._file, None
        if file is not None:
            with contextlib.suppress(OSError):
                file.close()

    def _write(self, durable: bool) -> None:
        if not self._is_in_place():  # its folder was cleared, or an editor saved it anew
            self.close()
        if self._file is None:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            self._file = io.FileIO(self.path, "a")
        size = self._file.seek(0, os.SEEK_END)
        head = self._head if self._written and size == 0 else b""
        gap = encode(Gap(self._dropped)) if self._dropped else b""
        rest = memoryview(head + self._waiting + gap)
        try:
            while rest:
                rest = rest[os.write(self._file.fileno(), rest) :]
        except OSError:
            with contextlib.suppress(OSError):
                self._file.truncate(size)
            raise
        self._waiting.clear()
        self._written, self._dropped = True, 0
        if durable:
            os.fsync(self._file.fileno())
        if self._flagged:
            self._flag.unlink(missing_ok=True)
            self._flagged = False

    def _is_in_place(self) -> bool:
        try:
            return self._file is None or os.path.samefile(self._file.fileno(), self.path)
        except OSError:
            return False
