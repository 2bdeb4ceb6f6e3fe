"""Keeps a checker's report on disk."""

import os
import time
import uuid
import warnings
from pathlib import Path

from corechecker.ranks import this_rank
from corechecker.records.findings import Report


class ReportFile:
    """One file for each checker, so that a restart does not overwrite the evidence."""

    def __init__(self, run_dir: str | os.PathLike[str]) -> None:
        started = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        folder = Path(run_dir).expanduser().absolute()
        self._path = folder / f"report-{started}-rank{this_rank()}-{uuid.uuid4().hex[:8]}.json"
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise ValueError(
                f"run_dir {str(folder)!r} cannot be used: {error.strerror}. Name a folder that "
                "can be written to."
            ) from error

    def write(self, report: Report) -> None:
        """Replaces the file in one step. A failure is a warning: the verdict matters more."""
        draft = self._path.with_suffix(".tmp")
        try:
            with draft.open("w", encoding="utf-8") as file:
                file.write(report.to_json())
                file.flush()
                os.fsync(file.fileno())
            draft.replace(self._path)
        except OSError as error:
            warnings.warn(
                f"corechecker could not write {self._path}: {error.strerror}. "
                "checker.report() still has every finding.",
                RuntimeWarning,
                stacklevel=2,
            )
