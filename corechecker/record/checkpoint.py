"""What is stored about one checkpoint: its manifest, its markers and the notes beside it."""

import contextlib
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Literal

from corechecker.formats import NewerFormatError
from corechecker.record import markers
from corechecker.record.manifest import NAME, NOTES, CheckRecord, Contents, FindingNote, Manifest


@dataclass(frozen=True, kw_only=True)
class Checkpoint:
    """The facts. ``policy`` says what they mean."""

    path: Path
    contents: Contents = field(default_factory=Contents)
    manifest: Manifest | None = None
    marked: str | None = None
    """Why it was found to be suspect after its save."""

    confirmed: bool = False
    notes: dict[Path, FindingNote] = field(default_factory=dict)
    """Those beside it, if it has no manifest."""

    integrity: Literal["whole", "unverified", "damaged", "unfinished", "unreadable"] = "unverified"
    flaw: str | None = None

    @property
    def step(self) -> int:
        return self.contents.step or 0

    @property
    def saved_at(self) -> float:
        """With no manifest, it counts as the oldest."""
        return self.manifest.saved_at if self.manifest else 0.0

    @property
    def record(self) -> CheckRecord:
        return self.manifest.record if self.manifest else CheckRecord()

    @classmethod
    def read(cls, path: Path) -> "Checkpoint":
        """Of any folder, whether it is a checkpoint or not. Raises OSError."""
        names = os.listdir(path)
        is_marked = markers.SUSPECT in names or path in markers.unwritten
        marked = markers.why_suspect(path) if is_marked else None
        found = cls(path=path, marked=marked, confirmed=markers.CONFIRMED in names)
        if NAME in names:
            try:
                manifest = Manifest.read(path)
            except ValueError as error:
                sound = isinstance(error, NewerFormatError) or isinstance(error.__cause__, OSError)
                return replace(
                    found, integrity="unreadable" if sound else "damaged", flaw=str(error)
                )
            return replace(found, manifest=manifest, contents=manifest.contents)
        for marker, flaw in (
            (markers.UNFINISHED, f"its save did not finish: {NAME} is missing"),
            (markers.TRAINER_UNFINISHED, "the Trainer's save on SIGTERM did not finish"),
        ):
            if marker in names:
                return replace(found, integrity="unfinished", flaw=flaw)
        for file in sorted(path.parent.glob(NOTES)):
            with contextlib.suppress(ValueError):
                found.notes[file] = FindingNote.read(file)
        return found
