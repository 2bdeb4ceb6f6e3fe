"""What a measurement was made with."""

import datetime
import hashlib
import importlib.metadata
import os
import platform
import shlex
import subprocess
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

import corechecker
from corechecker.devices import open_device

ROOT = Path(corechecker.__file__).resolve().parent.parent
PACKAGES = ("torch", "triton", "transformers", "sdcguard")


def best_device() -> torch.device:
    return torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")


def hardware(device: torch.device) -> str:
    return open_device(device).name


def commit(root: Path = ROOT) -> str:
    """git's name for the library's code, or outside a clone a digest of its source."""

    def git(*arguments: str) -> str:
        command = ["git", "-C", str(root), *arguments]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()

    try:
        if (root / ".git").exists():
            dirty = git("status", "--porcelain", "--", "corechecker")
            return git("rev-parse", "--short", "HEAD") + ("-dirty" if dirty else "")
    except (OSError, subprocess.CalledProcessError):
        pass
    digest = hashlib.sha256()
    for path in sorted((root / "corechecker").rglob("*.py")):
        digest.update(path.read_bytes())
    return f"source-{digest.hexdigest()[:10]}"


def invocation(command: Sequence[str]) -> dict[str, Any]:
    return {
        "command": shlex.join(command),
        "started": datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds"),
        "commit": commit(),
        "host": f"{platform.machine()}, {os.cpu_count()} cores",
        "versions": {
            "corechecker": corechecker.__version__,
            "python": platform.python_version(),
            **{package: _version(package) for package in PACKAGES},
        },
    }


def _version(package: str) -> str:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"
