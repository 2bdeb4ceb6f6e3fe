"""Finds the checkpoints in a folder by what they hold, and tells which are whole."""

import contextlib
import math
import os
import time
from dataclasses import replace
from pathlib import Path

from corechecker import policy
from corechecker.record import manifest, markers
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.manifest import CheckRecord, Contents, Manifest
from corechecker.recovery import digests
from corechecker.recovery.collective import World
from corechecker.recovery.inspection import external, finite


class Cache:
    """Spares a job that lists its folder at every save from reading each manifest again."""

    def __init__(self) -> None:
        self._known: dict[Path, tuple[object, Checkpoint | None]] = {}
        self._names: set[str] = set()
        self._latest = 0.0

    def examine(self, path: Path) -> Checkpoint | None:
        try:
            status = os.stat(path / manifest.NAME)
            marks = os.listdir(path), path in markers.unwritten
            stamp = status.st_ino, status.st_size, status.st_ctime_ns, marks
        except OSError:
            return examine(path)
        if path not in self._known or self._known[path][0] != stamp:
            self._known[path] = stamp, examine(path)
        return self._known[path][1]

    def next_time(self, folder: Path, directory: Path) -> float:
        """A ``saved_at`` for ``folder`` that is later than all others, whatever the clocks say."""
        names = set(os.listdir(directory))
        for name in names - self._names - {folder.name}:
            with contextlib.suppress(ValueError):
                self._latest = max(self._latest, Manifest.read(directory / name).saved_at)
        self._names = names
        self._known = {path: each for path, each in self._known.items() if path.name in names}
        self._latest = max(time.time(), math.nextafter(self._latest, math.inf))
        return self._latest


def list_checkpoints(directory: Path, cache: Cache | None = None) -> list[Checkpoint]:
    """The checkpoints in ``directory``, newest first, with none of their tensors read yet."""
    folders: dict[str, Path] = {}
    real = os.path.realpath(directory)
    for entry in sorted(os.scandir(directory), key=lambda entry: (entry.is_symlink(), entry.name)):
        if os.path.isdir(entry):  # a link such as "latest" is not one more
            own = os.path.realpath(entry) if entry.is_symlink() else os.path.join(real, entry.name)
            folders.setdefault(own, directory / entry.name)
    found = [each for each in map(cache.examine if cache else examine, folders.values()) if each]
    ordered = sorted((each for each in found if each.manifest), key=lambda each: -each.saved_at)
    # Copying changes a file's time, so one with no manifest is placed by its step.
    for each in sorted((each for each in found if not each.manifest), key=_step):
        older = (at for at, other in enumerate(ordered) if _step(other) < _step(each))
        ordered.insert(next(older, len(ordered)), each)
    return ordered


def examine(path: Path) -> Checkpoint | None:
    """None if this folder is no checkpoint."""
    by_name = Contents(step=external.step_in_name(path))
    try:
        found = Checkpoint.read(path)
    except FileNotFoundError:
        return None
    except OSError as error:
        flaw = f"{path} cannot be read: {error.strerror}"
        found = Checkpoint(path=path, contents=by_name, integrity="unreadable", flaw=flaw)
        return None if by_name.step is None else found  # such as lost+found
    if found.manifest:
        return found
    contents = external.recognise(path)
    is_one = contents or found.flaw or found.marked
    return replace(found, contents=contents or by_name) if is_one else None


def verified(found: Checkpoint, world: World, *, read: bool = True) -> Checkpoint:
    """With its files looked at, by all ranks together. Without ``read``, only their sizes."""
    if found.flaw:
        return found
    if found.manifest:
        flaw = digests.damage(found.path, found.manifest.files, world, read=read)
    else:
        flaw = world.on_rank0(lambda: external.damage(found.path, found.contents, read=read))
    if flaw:
        return replace(found, flaw=flaw, integrity="damaged")
    if read and found.record.non_finite is None and not policy.suspicion(found):
        seen = CheckRecord(non_finite=finite.in_folder(found.path, world))
        found = replace(found, marked=policy.suspicion_at_save(seen))
    return replace(found, integrity="whole" if read and found.manifest else "unverified")


def _step(checkpoint: Checkpoint) -> int:
    return -1 if checkpoint.contents.step is None else checkpoint.contents.step
