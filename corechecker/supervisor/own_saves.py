"""Keeps a restarted script from loading what its own ``torch.save`` wrote in the steps in doubt.

Such a file is known by its size and its time of last change, which outlast a rename. Its mark is
an empty file of that name in the run folder.
"""

import contextlib
import io
import os
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from corechecker.supervisor import settings

if TYPE_CHECKING:  # a process that only loads a file has no need of the checks
    from corechecker.runtime.verdict import Verdict

_MARKS = "suspect-files"


class _Saves:
    def __init__(self) -> None:
        self.has_manifests = False
        """The script's checkpoints have, and those say more."""

        self._next_step: int | None = None
        self._has_stopped = False
        self._at_risk: list[tuple[int, Path]] = []  # the step that followed the save, and its mark

    def step_ended(self, verdict: "Verdict") -> None:
        from corechecker import policy

        stops = verdict.stops and bool(verdict.findings)
        clean = verdict.report.last_clean_step if stops else verdict.settled_step
        if stops or verdict.vouches:
            self._at_risk = [each for each in self._at_risk if policy.is_in_doubt(each[0], clean)]
        if not verdict.inference:
            self._next_step = verdict.step + 1
        self._has_stopped = stops or (self._has_stopped and verdict.inference)
        self._mark()

    def saved(self, file: Any) -> None:
        if self._next_step is not None and not self.has_manifests and (mark := _mark_of(file)):
            self._at_risk.append((self._next_step, mark))
            self._mark()

    def require_sound(self, file: Any) -> None:
        if not self._has_stopped and (mark := _mark_of(file)) and os.path.exists(mark):
            from corechecker.recovery.errors import ResumeError

            raise ResumeError(
                f"{getattr(file, 'name', file)} is refused: it was saved in the steps that a "
                f"finding has put in doubt. Move it away, so that the script takes an older one. "
                f"To load it all the same, delete {mark}."
            )

    def _mark(self) -> None:
        while self._has_stopped and self._at_risk:
            mark = self._at_risk.pop()[1]
            with contextlib.suppress(OSError):  # the launcher tells of a full disk
                mark.parent.mkdir(exist_ok=True)
                mark.touch()


SAVES = _Saves()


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


def save(original: Callable[..., None], /, obj: Any, f: Any, *args: Any, **kwargs: Any) -> None:
    original(obj, f, *args, **kwargs)
    SAVES.saved(f)


def load(original: Callable[..., Any], /, f: Any, *args: Any, **kwargs: Any) -> Any:
    SAVES.require_sound(f)
    return original(f, *args, **kwargs)
