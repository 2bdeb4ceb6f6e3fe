"""A checkpoint's manifest, and the note that a finding leaves beside the checkpoints.

Each is JSON with a digest of its own values. docs/formats.md describes every field.
"""

import hashlib
import json
from dataclasses import asdict, dataclass, field
from pathlib import Path, PurePosixPath
from typing import Any, Literal, TypeVar

from corechecker.files import regular
from corechecker.formats import (
    FINDING_NOTE,
    MANIFEST,
    Format,
    TooLargeError,
    read_json,
    validated,
)

NAME = "corechecker-manifest.json"
NOTES = "corechecker-finding-*.json"
CONFIG = "config.json"

Trust = Literal["checked", "sampled", "suspect", "unknown"]
Framework = Literal["torch", "trainer", "megatron"]
T = TypeVar("T")


@dataclass(frozen=True)
class Digest:
    bytes: int
    xxh3_128: str


Digests = dict[str, Digest]
"""By the file's path within its checkpoint."""


@dataclass(frozen=True, kw_only=True)
class CheckRecord:
    """What checkers saw of the steps that led to a checkpoint, in all runs since the first."""

    watched: bool = False
    """A checker ran in the process that saved it, so that a later finding may bear on it."""

    steps: int = 0
    steps_checked: int = 0
    steps_partly_checked: int = 0
    steps_since_clean_check: int = 0
    findings: int = 0
    faulty_sms: dict[str, list[int]] = field(default_factory=dict)
    from_suspect: bool = False
    """The user chose to go on from a suspect checkpoint. No check before that counts."""

    non_finite: list[str] | None = None
    """A weight that holds a NaN or an infinity, if any does. None: version 1 did not look."""

    @classmethod
    def worst(cls, records: list["CheckRecord"]) -> "CheckRecord":
        """Ranks differ if they do not all share one verdict."""
        return cls(
            watched=any(record.watched for record in records),
            steps=max(record.steps for record in records),
            steps_checked=min(record.steps_checked for record in records),
            steps_partly_checked=max(record.steps_partly_checked for record in records),
            steps_since_clean_check=max(record.steps_since_clean_check for record in records),
            findings=max(record.findings for record in records),
            faulty_sms={gpu: sms for record in records for gpu, sms in record.faulty_sms.items()},
            from_suspect=any(record.from_suspect for record in records),
            non_finite=max(record.non_finite or [] for record in records),
        )


@dataclass(frozen=True, kw_only=True)
class Contents:
    """What a checkpoint holds. None and empty stand for what cannot be told."""

    kind: Framework = "torch"
    step: int | None = None
    samples: int | None = None
    global_batch: int | None = None
    micro_batch: int | None = None
    topology: dict[str, int] = field(default_factory=dict)
    model: dict[str, int] = field(default_factory=dict)
    """The dimensions that limit a topology: layers, attention_heads, query_groups and experts."""

    lacks: str | None = None
    """Why training cannot go on from it, though nothing is damaged."""

    pinned: str | None = None
    """Why it loads only on the topology that saved it."""


@dataclass(frozen=True, kw_only=True)
class Manifest:
    contents: Contents
    adopted: bool
    """Other code wrote the files, and must load them."""

    adopted_as: str | None = None
    """Its folder's name then. Under another, it is the user's to keep."""

    saved_at: float
    """Seconds since 1970, but later than all others in the folder whatever the clocks say."""

    trust: Trust
    """As it was then, for people to read."""

    record: CheckRecord
    files: Digests

    def __post_init__(self) -> None:
        for name in map(PurePosixPath, self.files):
            if name.is_absolute() or ".." in name.parts:
                raise ValueError(f"{name} is outside the checkpoint")

    def encode(self) -> bytes:
        fields = asdict(self)
        return encode(MANIFEST, fields.pop("contents") | fields)

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return _read(folder / NAME, MANIFEST, cls)


@dataclass(frozen=True, kw_only=True)
class FindingNote:
    """It outlasts the pruning of the checkpoints."""

    devices: dict[str, list[int]]
    """Each GPU that is to blame, and its convicted SMs."""

    suspect_after: int | None
    """A checkpoint of a later step is suspect if a crash left it with no manifest."""

    def encode(self) -> bytes:
        return encode(FINDING_NOTE, asdict(self))

    @classmethod
    def read(cls, path: Path) -> "FindingNote":
        return _read(path, FINDING_NOTE, cls)


def encode(stored_as: Format, fields: dict[str, Any]) -> bytes:
    contents = stored_as.header | fields
    return json.dumps({**contents, "sha256": _digest(contents)}, indent=1).encode()


def _read(path: Path, stored_as: Format, kind: type[T]) -> T:
    """Every failure is a ValueError that names the file."""
    try:
        contents = read_json(regular(path))
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    except TooLargeError as error:
        raise ValueError(f"{path} is damaged: {error}") from error
    except ValueError as error:
        raise ValueError(f"{path} is not whole JSON: {error}") from error
    try:
        fields = stored_as.check(contents, path)
    except ValueError as error:  # callers put these messages into sentences of their own
        raise type(error)(str(error).rstrip(".")) from error
    if contents.pop("sha256", None) != _digest(contents):
        raise ValueError(f"{path} has changed since it was written: its digest differs")
    try:
        return validated(fields | {"contents": fields}, kind)  # those are stored at the top level
    except ValueError as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def _digest(contents: dict[str, Any]) -> str:
    """Of the values, so that a change of line endings or indentation does no harm."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
