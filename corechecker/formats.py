"""Names the stored formats, and checks that this release can read a file."""

import json
import math
import os
import time
import uuid
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

MOST_BYTES = 64 << 20
MOST_VALUES = 4_000_000
MOST_LEVELS = 64
"""The limits on one JSON text. Within them it takes under 1 GB to read."""

T = TypeVar("T")


class TooLargeError(ValueError):
    """The input is past a limit of size or nesting, so it was not read."""


def read_bytes(path: Path, most: int = MOST_BYTES) -> bytes:
    """Raises TooLargeError for a longer file. Its message is to follow the file's name."""
    with path.open("rb") as file:
        size = os.fstat(file.fileno()).st_size  # a pipe has none
        if size <= most and len(data := file.read(size or most + 1)) <= most:
            return data
    raise TooLargeError(f"it is over the limit of {most >> 20} MiB")


def read_json(path: Path) -> Any:
    """Raises OSError, or ValueError as ``parse_json`` does."""
    return parse_json(read_bytes(path))


def parse_json(text: str | bytes) -> Any:
    """``json.loads`` within the limits, for any Unicode encoding and a byte order mark.

    Raises:
        ValueError: It is not JSON, or it is a TooLargeError.
    """
    if len(text) > MOST_BYTES:
        raise TooLargeError(f"it is over the limit of {MOST_BYTES >> 20} MiB")
    if not isinstance(text, str):
        text = text.decode(json.detect_encoding(text), "surrogatepass")
    brackets = text.count("[") + text.count("{")
    if len(text) > MOST_VALUES and brackets + text.count(",") + text.count(":") > MOST_VALUES:
        raise TooLargeError(f"it is over the limit of {MOST_VALUES:,} JSON values")
    try:
        value = json.loads(text.removeprefix("\ufeff"))
        if brackets <= MOST_LEVELS or not _is_too_deep(value):
            return value
    except RecursionError:
        pass
    raise TooLargeError(f"it is nested over the limit of {MOST_LEVELS} levels")


def _is_too_deep(value: Any) -> bool:
    level: list[Any] = [[value]]
    for _ in range(MOST_LEVELS + 1):
        inside = (x for each in level for x in (each.values() if type(each) is dict else each))
        level = [x for x in inside if type(x) in (dict, list)]
    return bool(level)


def validated(fields: object, kind: type[T]) -> T:
    """Makes a dataclass of parsed JSON, and leaves out unknown fields. Raises ValueError."""
    import msgspec  # not above: a run that reads no stored file does without it

    try:
        return msgspec.convert(fields, kind)
    except msgspec.ValidationError as error:
        raise ValueError(str(error)) from error


def json_number(value: float | None) -> float | str | None:
    """JSON has no infinity, so that is the string "inf"."""
    return str(value) if value is not None and math.isinf(value) else value


def stamp(*middle: str, token: str | None = None) -> str:
    """For a new file's name: it sorts by time, and no other file has it."""
    now = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
    return "-".join([now, *middle, (token or uuid.uuid4().hex)[:8]])


class NewerFormatError(ValueError):
    """The file may be sound, but a later release wrote it."""


class Format(NamedTuple):
    name: str
    version: int = 1
    otherwise: str = "damaged"  # what a file of another format is said to be

    @property
    def header(self) -> dict[str, Any]:
        return {"format": self.name, "version": self.version}

    def dumps(self, **fields: object) -> str:
        return json.dumps(self.header | fields, indent=1)

    def check(self, fields: object, source: object) -> dict[str, Any]:
        """Returns what was stored beside the header, in this version or an earlier one.

        Raises:
            ValueError: Anything else was stored. The message begins with ``source``.
        """
        if not isinstance(fields, dict) or fields.get("format") != self.name:
            raise ValueError(f'{source} is {self.otherwise}: its "format" is not "{self.name}".')
        version = str(fields.get("version"))  # as safetensors' metadata has it
        if version not in map(str, range(1, self.version + 1)):
            raise (NewerFormatError if version.isdigit() else ValueError)(
                f"{source} has format version {version}, and this corechecker reads up to version "
                f"{self.version}. Upgrade corechecker."
            )
        return {name: value for name, value in fields.items() if name not in self.header}


REPORT = Format("corechecker-report", 4, otherwise="not a corechecker report")
EVENTS = Format("corechecker-events", 2)
SUMMARY = Format("corechecker-summary", 3)
DEVICES = Format("corechecker-devices", 2)
CHECKPOINTS = Format("corechecker-checkpoints")
SELFTEST, DEMO = Format("corechecker-selftest", 2), Format("corechecker-demo")
LISTING = Format("corechecker-listing")
NOTICE = Format("corechecker-notice")
VENDOR_GPU = Format("corechecker-gpu")
EVIDENCE = Format("corechecker-evidence", otherwise="not evidence")
SCAN, REPLAY = Format("corechecker-scan"), Format("corechecker-replay")
MANIFEST = Format("corechecker-manifest", 2)
FINDING_NOTE = Format("corechecker-finding-note")
JOURNAL = Format("corechecker-journal")
