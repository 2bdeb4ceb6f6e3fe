"""The journal: what `corechecker run` and its job's processes did on one node.

They all append to one file, a line at a time. docs/formats.md describes the entries.
"""

import contextlib
import dataclasses
import glob
import json
import os
import socket
import time
import typing
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corechecker import formats
from corechecker.files import regular
from corechecker.formats import JOURNAL

PATTERN = "journal-*.jsonl"

LAUNCHED = "CORECHECKER_RUN"
"""The variable that holds the launcher's settings, in each process of its job."""


@dataclass(frozen=True, kw_only=True)
class Entry:
    time: float = field(default_factory=time.time)


@dataclass(frozen=True, kw_only=True)
class Attempt(Entry):
    """The launcher starts the command."""

    gpus: list[str]
    planted: bool
    planted_on: list[str] = field(default_factory=list)


@dataclass(frozen=True, kw_only=True)
class Training(Entry):
    """A loop begins that can be resumed."""

    call: int
    """How many such loops came before it: in this attempt and folder, or else in its process."""

    step: int
    checkpoint: str | None
    global_batch: int
    model_parallel: int
    folder: str | None = None
    """A Trainer's output_dir. What is saved there later than ``after`` is this loop's."""

    after: float = 0.0
    script: str | None = None
    """A digest of its arguments, by which it is known if its output_dir changes at each start."""

    named: bool = False
    """The user chose ``checkpoint``, and so gave up whatever this loop had saved before."""


@dataclass(frozen=True, kw_only=True)
class Trained(Entry):
    """A Trainer's loop has come to its end."""

    call: int
    folder: str


@dataclass(frozen=True, kw_only=True)
class GaveUp(Entry):
    """A process goes on with no checks, after an error of ours."""

    error: str


@dataclass(frozen=True, kw_only=True)
class Misfit(Entry):
    """A loop could not resume, because this many ranks cannot split its global batch."""

    call: int
    global_batch: int
    model_parallel: int


@dataclass(frozen=True, kw_only=True)
class Opened(Entry):
    """A process opens a checker."""

    ranks: int


@dataclass(frozen=True, kw_only=True)
class Checked(Entry):
    """A process has checked its first step."""


@dataclass(frozen=True, kw_only=True)
class Found(Entry):
    """A step had findings on this GPU. Every rank says so."""

    step: int
    device: str
    host: str
    sms: list[int]
    tied: bool
    stops: bool
    here: bool
    node: int
    nodes: int


@dataclass(frozen=True, kw_only=True)
class Scanned(Entry):
    device: str
    verdict: str
    sms: list[int]


@dataclass(frozen=True, kw_only=True)
class End(Entry):
    status: int
    finished: bool
    outcome: str


_KINDS = {kind.__name__.lower(): kind for kind in Entry.__subclasses__()}


def create(run_dir: Path) -> Path:
    """Raises OSError."""
    path = run_dir / PATTERN.replace("*", formats.stamp())
    _write(path, _line(JOURNAL.header | {"host": socket.gethostname()}))
    return path


def append(path: Path, *entries: Entry) -> None:
    """They are on the disk when this returns. Raises OSError."""
    _write(path, b"".join(map(encode, entries)))


def encode(entry: Entry) -> bytes:
    return _line({"event": type(entry).__name__.lower(), **dataclasses.asdict(entry)})


def _line(fields: dict[str, Any]) -> bytes:
    return f"{json.dumps(fields)}\n".encode()


def _write(path: Path, lines: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)  # a script may clear its output folder
    with path.open("ab", buffering=0) as file:
        # A line break comes first, so that a line torn by a crash cannot spoil the next.
        file.write(b"\n" + lines if file.tell() else lines)
        os.fsync(file.fileno())


def read(paths: Iterable[Path]) -> list[Entry]:
    """The entries of these journals, oldest first. A line that cannot be read is skipped.

    Raises:
        ValueError: A journal cannot be read at all, or a later release wrote it.
    """
    entries: list[Entry] = []
    for path in paths:
        try:
            data = formats.read_bytes(regular(path))
        except FileNotFoundError:
            continue
        except (OSError, ValueError) as error:
            raise ValueError(f"{path} cannot be read: {error}.") from error
        entries += decode(data, path)
    return sorted(entries, key=lambda entry: entry.time)


def decode(data: bytes, source: Path) -> Iterator[Entry]:
    for line in filter(None, data.decode(json.detect_encoding(data), "replace").split("\n")):
        try:
            fields = formats.parse_json(line)
            if "format" in fields:
                JOURNAL.check(fields, source)
            else:
                yield formats.validated(fields, _KINDS[fields["event"]])
        except formats.NewerFormatError:
            raise
        except (KeyError, TypeError, ValueError):
            continue


class JournalTail:
    """Reads what has been added to a journal, at a cost that does not depend on the rest."""

    def __init__(self, path: Path) -> None:
        self._path, self._offset, self._last = path, 0, b""

    def take(self) -> list[Entry]:
        """It begins anew if the file was replaced. A disk's trouble gives nothing, for now."""
        with contextlib.suppress(OSError, ValueError), regular(self._path).open("rb") as file:
            file.seek(self._offset - len(self._last))
            if file.read(len(self._last)) != self._last:
                self._offset, self._last = file.seek(0), b""
            data = file.read(formats.MOST_BYTES)
            data = data[: data.rfind(b"\n") + 1]  # the rest is still being written
            self._offset, self._last = self._offset + len(data), (self._last + data)[-256:]
            return list(decode(data, self._path))
        return []


def read_folder(run_dir: Path) -> list[Entry]:
    return read(sorted(map(Path, glob.glob(os.path.join(glob.escape(str(run_dir)), PATTERN)))))


def current_job(entries: Sequence[Entry]) -> Sequence[Entry]:
    """A run folder holds one job, through any number of launchers, until that has finished."""
    ends = [at for at, each in enumerate(entries) if isinstance(each, End) and each.finished]
    return entries[ends[-1] + 1 :] if ends else entries


def attempts(entries: Iterable[Entry]) -> list[list[Entry]]:
    """Those of one journal, by attempt."""
    divided: list[list[Entry]] = [[]]
    for entry in entries:
        divided += [[]] if isinstance(entry, Attempt) else []
        divided[-1].append(entry)
    return divided


def has_planted_faults(entries: Iterable[Entry]) -> bool:
    return any(attempt.planted for attempt in only(Attempt, entries))


def loops(entries: Iterable[Entry]) -> list[Training]:
    """Those with a folder, each once, though every rank tells of it."""
    return list(dict.fromkeys(each for each in only(Training, entries) if each.folder))


def interrupted(attempt: Sequence[Entry]) -> list[Training]:
    ended = {(each.folder, each.call) for each in only(Trained, attempt)}
    return [each for each in loops(attempt) if (each.folder, each.call) not in ended]


R = typing.TypeVar("R", bound=Entry)


def only(kind: type[R], entries: Iterable[Entry]) -> list[R]:
    return [entry for entry in entries if isinstance(entry, kind)]
