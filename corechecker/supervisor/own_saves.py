"""Keeps a restarted script from loading what its own ``torch.save`` wrote in the steps in doubt.

Such a file is known by its size and its time of last change, which outlast a rename. Its mark is
an empty file of that name in the run folder.
"""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corechecker.supervisor import settings
from corechecker.supervisor.worker import PROGRESS

_MARKS = "suspect-files"

_at_risk: list[tuple[int, Path]] = []
"""The step that followed each save, and its mark."""


def save(original: Callable[..., None], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    """Where the script's checkpoints have manifests, those say more."""
    original(obj, f, *args, **kwargs)
    has_stepped = PROGRESS.next_step > PROGRESS.resumed_step
    if has_stepped and not PROGRESS.has_manifests and (mark := _mark_of(f)):
        _at_risk.append((PROGRESS.next_step, mark))
        _mark_if_stopped()


def load(original: Callable[..., Any], /, f: Any, *args: Any, **kwargs: Any) -> Any:
    if not PROGRESS.was_stopped and (mark := _mark_of(f)) and os.path.exists(mark):
        from corechecker.recovery.errors import ResumeError

        raise ResumeError(
            f"{getattr(f, 'name', f)} is refused: it was saved in the steps that a finding has put "
            "in doubt. Move it away, so that the script takes an older one. To load it all the "
            f"same, delete {mark}."
        )
    return original(f, *args, **kwargs)


def judge(last_clean_step: int | None) -> None:
    """After a step that is clean, or has stopped the job."""
    from corechecker import policy  # a process that only loads a file has no need of it

    _at_risk[:] = [each for each in _at_risk if policy.is_in_doubt(each[0], last_clean_step)]
    _mark_if_stopped()


def _mark_if_stopped() -> None:
    while PROGRESS.was_stopped and _at_risk:
        mark = _at_risk.pop()[1]
        with contextlib.suppress(OSError):  # the launcher tells of a full disk
            mark.parent.mkdir(exist_ok=True)
            mark.touch()


def _mark_of(file: Any) -> Path | None:
    with contextlib.suppress(OSError, ValueError):
        if type(file) in (io.BufferedReader, io.BufferedWriter):
            file.flush()
            status = os.fstat(file.fileno())
        elif isinstance(file, str | os.PathLike):
            status = os.stat(file)
        else:
            return None
        return Path(settings.given().run_dir, _MARKS, f"{status.st_size}-{status.st_mtime_ns}")
    return None
