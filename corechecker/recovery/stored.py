"""JSON files with a format name, a version, and a digest of their own contents."""

import hashlib
import json
from pathlib import Path
from typing import Any

from corechecker.recovery import files


class NewerFormatError(ValueError):
    """The file may be sound, but a later release wrote it."""


def write(path: Path, name: str, version: int, fields: dict[str, Any]) -> None:
    contents = {"format": name, "version": version, **fields}
    files.write(path, json.dumps({**contents, "sha256": _digest(contents)}, indent=1).encode())


def read(path: Path, name: str, version: int) -> dict[str, Any]:
    """The fields that were written. Every failure is a ValueError that names the file."""
    try:
        contents = json.loads(path.read_bytes())
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from error
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is not whole JSON: {error}") from error
    if not isinstance(contents, dict) or contents.get("format") != name:
        raise ValueError(f'{path} is damaged: its "format" is not "{name}"')
    found = contents.get("version")
    if isinstance(found, int) and found > version:
        raise NewerFormatError(
            f"{path} has format version {found}, and this corechecker reads version {version}: "
            "upgrade corechecker"
        )
    if contents.pop("sha256", None) != _digest(contents):
        raise ValueError(f"{path} has changed since it was written: its digest differs")
    return {key: value for key, value in contents.items() if key not in ("format", "version")}


def _digest(contents: dict[str, Any]) -> str:
    """Of the values, so that a change of line endings or indentation does no harm."""
    return hashlib.sha256(json.dumps(contents, sort_keys=True).encode()).hexdigest()
