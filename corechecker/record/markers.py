"""What is learnt of a checkpoint after its manifest: small files, which count by being there."""

import contextlib
import os
import shutil
from pathlib import Path

from corechecker.files import regular, sync_folder
from corechecker.record import manifest

PREFIX = "corechecker-"
UNFINISHED = f"{PREFIX}unfinished.txt"
"""It is being written or removed. A manifest overrules this."""

TRAINER_UNFINISHED = "checkpoint-is-incomplete.txt"
"""The Trainer keeps this in a checkpoint while it saves on SIGTERM."""

SUSPECT = f"{PREFIX}suspect.txt"
CONFIRMED = f"{PREFIX}confirmed.txt"
"""A clean checked step came after it, so no finding will make it suspect."""

unwritten: set[Path] = set()
"""The checkpoints that this process knows to be suspect, on a disk that would not take the mark."""


def mark(folder: Path, name: str, text: str) -> None:
    """Any number of ranks may do this at once. It is on the disk when this returns."""
    before = folder.stat()
    try:
        descriptor = os.open(folder / name, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o666)
    except FileExistsError:
        return
    with contextlib.suppress(OSError), os.fdopen(descriptor, "wb") as file:
        file.write(f"{text}\n".encode())  # a full disk may take the name and not the text
        file.flush()
        os.fsync(descriptor)
    sync_folder(folder)
    with contextlib.suppress(OSError):  # the Trainer tells a checkpoint's age by its folder's time
        os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def mark_suspect(folder: Path, why: str) -> None:
    try:
        mark(folder, SUSPECT, why)
    except OSError:
        if not (folder / SUSPECT).exists():
            (folder / manifest.NAME).replace(folder / SUSPECT)  # this needs no room


def why_suspect(folder: Path) -> str:
    """What the mark says. A manifest that was renamed to be the mark says nothing."""
    line = ""
    with contextlib.suppress(OSError), regular(folder / SUSPECT).open("rb") as file:
        line = file.readline(500).decode(errors="replace").strip().removeprefix("{")
    return line or "a finding came before the next clean checked step"


def remove(folder: Path) -> None:
    """Deletes a checkpoint. What a kill leaves of it is known to be unfinished."""
    with contextlib.suppress(OSError):  # the disk may be full, which is why it has to go
        mark(folder, UNFINISHED, "")
    (folder / manifest.NAME).unlink(missing_ok=True)
    for path in sorted(folder.iterdir(), key=lambda path: path.name == UNFINISHED):
        if path.is_dir() and not path.is_symlink():
            shutil.rmtree(path)
        else:
            path.unlink()
    folder.rmdir()
