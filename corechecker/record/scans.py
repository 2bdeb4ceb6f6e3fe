"""Keeps the launcher's scan of a GPU in the run's folder, for the vendor."""

import contextlib
import json
import time
import uuid
from pathlib import Path

from corechecker.files import write_atomically

PATTERN = "launcher-scan-*.json"


def keep(run_dir: Path, scan: object) -> None:
    """The journal has its verdict, so a disk that refuses it loses only the detail."""
    name = f"{time.strftime('%Y%m%dT%H%M%SZ', time.gmtime())}-{uuid.uuid4().hex[:8]}"
    with contextlib.suppress(OSError):
        write_atomically(run_dir / PATTERN.replace("*", name), json.dumps(scan, indent=1).encode())
