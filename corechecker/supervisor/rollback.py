"""Puts Lightning's and Accelerate's checkpoints back as they were before the steps in doubt.

Those libraries delete and overwrite their checkpoints, and a script picks one by its name. So each
save is linked into a folder of ours, with a manifest. Before a restart the suspect ones are moved
there, and sound ones that have gone are linked back. This needs no torch.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from corechecker import policy
from corechecker.record import journal, markers
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.journal import Entry, Found
from corechecker.record.manifest import NOTES, FindingNote

SUFFIX = ".corechecker"
ORIGIN, SAVED, MOVED = "origin.txt", "saved", "moved"
"""In each of ours: where the library's is, the links to its files, and itself if it is suspect."""


def beside(folder: Path) -> Path:
    """Ours, for the checkpoints in this folder. A script may take all that is inside for one."""
    real = Path(os.path.realpath(folder))
    is_top = os.path.ismount(real) or Path.cwd().is_relative_to(real)
    return real / SUFFIX if is_top else Path(f"{real}{SUFFIX}")


def is_numbered(path: Path) -> bool:
    """Whether it is named as one checkpoint of a series."""
    return bool(re.fullmatch(r"(.*(step|iter|epoch|checkpoint|ckpt)\D*)?\d+", path.name, re.I))


def kept_in(store: Path) -> list[Checkpoint]:
    """Newest first."""
    found = []
    for path in store.glob(f"*/{ORIGIN}"):
        with contextlib.suppress(OSError):
            found.append(Checkpoint.read(path.parent))
    return sorted(found, key=lambda each: -each.saved_at)


def sound(kept: Iterable[Checkpoint]) -> list[Checkpoint]:
    return [each for each in kept if each.manifest and not policy.objection(each)]


def origin(kept: Checkpoint) -> Path:
    """Raises OSError."""
    return Path(os.path.normpath(kept.path / os.fsdecode((kept.path / ORIGIN).read_bytes())))


def pairs(kept: Checkpoint) -> list[tuple[Path, Path]]:
    """Each of our links, and the library's name for that file."""
    if kept.manifest is None:
        return []
    names, theirs = [Path(name) for name in kept.manifest.files if name != ORIGIN], origin(kept)
    return [(kept.path / name, theirs / name.relative_to(SAVED)) for name in names]


def is_in_place(kept: Checkpoint) -> bool:
    """Whether the library's files are still the ones that it saved then."""
    with contextlib.suppress(OSError):
        stamps = [(ours.stat(), theirs.stat()) for ours, theirs in pairs(kept)]
        same = [(a.st_size, a.st_mtime_ns) == (b.st_size, b.st_mtime_ns) for a, b in stamps]
        return bool(same) and all(same)
    return False


def link(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        os.link(source, target)
    except FileExistsError:  # another node's launcher was quicker
        pass
    except OSError:  # another file system, or one without links
        shutil.copy2(source, target)


def roll_back(job: Sequence[Entry]) -> Iterator[str]:
    """For the loops of an unfinished job. Tells what it does."""
    found = [each for each in journal.only(Found, job) if each.stops]
    stopped = {each.folder for each in journal.interrupted(job)}
    folders = dict.fromkeys(str(each.folder) for each in journal.loops(job))
    for folder in (each for each in folders if each.endswith(SUFFIX)):
        try:
            if found and folder in stopped:
                _mark_if_unheard(Path(folder), found[-1])
            if found or folder in stopped:
                yield from _roll_back(kept_in(Path(folder)))
        except OSError as error:
            yield f"the checkpoints in {folder} could not be rolled back: {error}."


def _mark_if_unheard(store: Path, found: Found) -> None:
    """Only rank 0 follows these checkpoints, and it may have been killed before it marked them."""
    for path in store.glob(NOTES):
        with contextlib.suppress(ValueError):
            if found.tied or found.device in FindingNote.read(path).devices:
                return
    for each in kept_in(store):
        if policy.is_at_risk(each) and each.saved_at < found.time:
            markers.mark_suspect(each.path, f"a finding on {found.device} may reach back to it")


def _roll_back(kept: Sequence[Checkpoint]) -> Iterator[str]:
    suspect = [each for each in kept if policy.suspicion(each) and is_in_place(each)]
    for each in suspect:
        if _is_only_a_checkpoint(each):
            with contextlib.suppress(FileNotFoundError):  # another node's launcher has it
                shutil.move(origin(each), each.path / MOVED)
            yield f"{origin(each)} is suspect, and was moved to {each.path / MOVED}."
    # With none, a save may yet have been killed after it had removed the one before.
    for each in sound(kept if suspect else kept[:1]):
        if not origin(each).exists():
            for ours, theirs in pairs(each):
                link(ours, theirs)
            yield f"{origin(each)} was put back as it was saved after step {each.step}."


def _is_only_a_checkpoint(kept: Checkpoint) -> bool:
    """A script may also save into a folder that holds other things. That one is only refused."""
    path = origin(kept)
    if path.is_file():
        return True
    saved = {theirs for _, theirs in pairs(kept)}
    others = [p for p in path.rglob("*") if p.is_file() and p not in saved]
    return is_numbered(path) or all(each.name.startswith("random_states_") for each in others)
