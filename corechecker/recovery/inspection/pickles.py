"""Looks into other people's pickles, within limits, and runs nothing that they name."""

import subprocess
import sys
import zipfile
from pathlib import Path
from typing import Any

from corechecker.files import regular
from corechecker.formats import TooLargeError, read_bytes
from corechecker.recovery.inspection import stub_unpickler

MOST_BYTES = 512 << 20
"""The metadata of a distributed checkpoint takes about 150 bytes for each shard of a tensor."""


def look(path: Path) -> dict[Any, Any]:
    """The items or attributes of what was pickled, or saved by torch, with no tensor read."""
    try:
        data = _pickle_in(regular(path))
        trial = [sys.executable, "-I", "-S", stub_unpickler.__file__]
        if subprocess.run(trial, input=data, capture_output=True).returncode:
            raise TooLargeError("unpickling it goes over the limit of memory, time or nesting")
        return stub_unpickler.load(data)
    except FileNotFoundError as error:
        raise ValueError(f"{path} is missing") from error
    except TooLargeError as error:
        raise ValueError(f"{path} cannot be read: {error}") from error
    except Exception as error:  # a damaged pickle can raise anything
        raise ValueError(f"{path} cannot be read: {error!r}") from error


def _pickle_in(path: Path) -> bytes:
    with path.open("rb") as file:
        if file.peek(2)[:2] != b"PK":
            return read_bytes(path, MOST_BYTES)
        with zipfile.ZipFile(file) as archive:
            member = next(m for m in archive.infolist() if m.filename.endswith("/data.pkl"))
            if member.file_size > MOST_BYTES:
                raise TooLargeError(f"its pickle is over the limit of {MOST_BYTES >> 20} MiB")
            with archive.open(member) as stream:
                return stream.read(member.file_size)
