"""A scan or a replay as it is stored: from ``--json``, or in a run's folder by the launcher."""

import contextlib
import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from corechecker.files import write_atomically
from corechecker.formats import REPLAY, SCAN, stamp, validated

PATTERN = "launcher-scan-*.json"
FORMATS = {each.name: each for each in (SCAN, REPLAY)}


@dataclass
class _ScannedGpu:
    device: str
    symptoms: list[object]
    name: str | None = None
    sms: list[int] = field(default_factory=list)
    gpu: dict[str, str | None] = field(default_factory=dict)


@dataclass
class _ScannedHost:
    host: str | None = None


@dataclass
class StoredScan:
    verdict: str
    faulty_sms: dict[str, list[int]]
    simulated: bool
    injected: list[str]
    devices: list[_ScannedGpu]
    host: _ScannedHost = field(default_factory=_ScannedHost)


def parse(fields: dict[str, Any]) -> StoredScan:
    """Of JSON that names one of ``FORMATS``. Raises ValueError."""
    return validated(FORMATS[fields["format"]].check(fields, "it"), StoredScan)


def keep(run_dir: Path, scan: object) -> None:
    """For the vendor. The journal has its verdict, so a disk that refuses it loses only detail."""
    path = run_dir / PATTERN.replace("*", stamp())
    with contextlib.suppress(OSError):
        write_atomically(path, json.dumps(scan, indent=1).encode())
