"""One job's folder of checkpoints, whoever writes and loads the tensors in them."""

import contextlib
import dataclasses
import itertools
import logging
import math
import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from corechecker.messages import printable
from corechecker.recovery import choice, discovery, files, foreign, manifest, marks
from corechecker.recovery.discovery import Checkpoint
from corechecker.recovery.errors import ResumeError, SaveError, refusing
from corechecker.recovery.manifest import Contents, Kind, Manifest, Record
from corechecker.recovery.start import Start
from corechecker.recovery.team import Team
from corechecker.recovery.watch import Watch

_LOG = logging.getLogger("corechecker")
_OUR_NAMES = re.compile(r"step-\d{8,}(\.\d+)?")


class Store:
    """All ranks call each method that takes a team."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.watch = Watch(directory)
        self._position = (0, 0)
        """The step, and the samples consumed, at the last save or resume."""

    def locate(self, path: str | os.PathLike[str]) -> Path:
        """A bare name is that of a checkpoint in the folder."""
        path = Path(path).expanduser()
        return self.directory / path if len(path.parts) == 1 else path.absolute()

    def samples(self, step: int, global_batch: int, given: int | None) -> int:
        last_step, consumed = self._position if step >= self._position[0] else (0, 0)
        return int(consumed + (step - last_step) * global_batch if given is None else given)

    def open(self, contents: Contents, team: Team) -> tuple[Path, Record]:
        """A new folder to save into, which a finding can mark from now on."""
        record = self._agreed_record(contents, team)
        with saving(None, team):
            folder = team.lead(lambda: self._new_folder(contents.step or 0))
        self._saved(folder, contents, record)
        return folder, record

    def adopt(
        self, folder: Path, team: Team, step: int, global_batch: int, samples: int | None
    ) -> None:
        with saving(None, team):
            seen = team.lead(lambda: _recognised(folder))
            given = seen.samples if samples is None else samples
            contents = dataclasses.replace(
                seen,
                step=int(step),
                samples=self.samples(step, global_batch, given),
                global_batch=int(global_batch),
                topology=seen.topology | {"world_size": team.size},
            )
            record = self._agreed_record(contents, team)
            digests = files.digest_folder(folder, team, but=marks.PREFIX)
            self.seal(folder, contents, record, digests, team, adopted=True)
        self._saved(folder, contents, record)

    def seal(
        self,
        folder: Path,
        contents: Contents,
        record: Record,
        digests: files.Digests,
        team: Team,
        *,
        adopted: bool,
    ) -> None:
        """The manifest is what makes a checkpoint, so it is written last."""

        def seal() -> None:
            flaws = (files.flaw(folder / name, each, read=False) for name, each in digests.items())
            if flaw := files.listed(list(filter(None, flaws))):
                raise SaveError(f"For rank 0, {flaw}. All ranks must see one folder.")
            others = discovery.survey(self.directory)
            times = [math.nextafter(o.manifest.saved_at, math.inf) for o in others if o.manifest]
            files.sync_folder(folder)
            files.sync_folder(folder.parent)
            Manifest(
                contents=contents,
                record=record,
                adopted=adopted,
                adopted_as=folder.name if adopted else None,
                saved_at=max([time.time(), *times]),
                files=digests,
            ).write(folder)
            # Other code saves a step again into the same folder, whose marks were the old one's.
            for name in (marks.UNFINISHED, *[marks.SUSPECT, marks.CONFIRMED] * adopted):
                (folder / name).unlink(missing_ok=True)

        team.lead(seal)

    def choose(
        self,
        team: Team,
        *,
        only: Path | None,
        kind: Kind | None = None,
        allow_suspect: bool | None = None,
        start_afresh: bool | None = None,
    ) -> choice.Choice:
        """With a ``kind``, only what ``Checkpoints.save`` wrote for it will do.

        An option that is None is one that the caller does not offer to the user.
        """
        where = only or self.directory

        def judged(each: Checkpoint) -> Checkpoint:
            if each.path in self.watch.unmarked:
                each = dataclasses.replace(each, suspicion="a finding came after its save")
            ours = each.manifest is not None and not each.manifest.adopted
            if kind is None or each.flaw or (ours and each.contents.kind == kind):
                return each
            lacks = f"other code saved it, or its {manifest.NAME} is missing: see choose()"
            lacks = f"it is of a {each.contents.kind} model, not a {kind} one" if ours else lacks
            contents = dataclasses.replace(each.contents, lacks=lacks)
            return dataclasses.replace(each, contents=contents)

        with refusing(f"{where} cannot be searched"):
            found = team.lead(lambda: list(map(judged, choice.candidates(self.directory, only))))
            taken = choice.choose(found, team, allow_suspect=bool(allow_suspect))
            # What this release or this user cannot read may well be sound.
            final = only is not None or any(each.integrity == "unreadable" for each in found)
            if taken.chosen is not None or (start_afresh and not final):
                return taken
            lines = [f"There is no checkpoint to resume from in {where}."]
            lines += [f"  {path.name}: {why}." for path, why in taken.reasons().items()]
            lines += [] if found else [team.lead(lambda: _what_is_in(where))]
        if allow_suspect is False and any(each.suspicion and not each.flaw for each in found):
            lines.append("To take a suspect checkpoint all the same, pass allow_suspect=True.")
        if start_afresh is False and not final:
            lines.append("To start from scratch, pass start_afresh=True.")
        raise ResumeError("\n".join(map(printable, lines)))

    def begin(self, taken: choice.Choice, start: Start, team: Team) -> Start:
        """The run goes on from ``start``."""
        self.watch.restart(taken.chosen, taken.older)
        self._position = (start.step, start.samples)
        if team.rank != 0:
            return start
        for path, why in start.passed_over.items():
            _LOG.warning("corechecker passed over %s.", printable(f"{path}: {why}"))
        if start.path is None:
            with contextlib.suppress(OSError):  # so that a finding before any save leaves its note
                self.directory.mkdir(parents=True, exist_ok=True)
            where = printable(str(self.directory))
            _LOG.warning("corechecker starts from scratch: %s has nothing to resume from.", where)
        else:
            level = (
                logging.WARNING if start.passed_over or start.trust == "suspect" else logging.INFO
            )
            told = start.step, printable(str(start.path)), start.trust
            _LOG.log(level, "corechecker resumes at step %d from %s (trust: %s).", *told)
        return start

    def _saved(self, folder: Path, contents: Contents, record: Record) -> None:
        self._position = (contents.step or 0, contents.samples or 0)
        self.watch.saved(folder, contents.step or 0, record)

    def _agreed_record(self, contents: Contents, team: Team) -> Record:
        def merge(parts: list[tuple[object, Record]]) -> Record:
            if len(said := {said for said, _ in parts}) > 1:
                raise ValueError(f"The ranks disagree on (step, global_batch): {said}.")
            return Record.worst([record for _, record in parts])

        mine = (contents.step, contents.global_batch)
        return team.combine(lambda: (mine, self.watch.record(contents.step or 0)), merge)

    def _new_folder(self, step: int) -> Path:
        """A step that is saved again, after a rollback, gets a folder of its own."""
        folder = self.directory
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                folder = self.directory / (f"step-{step:08}" + f".{attempt}" * (attempt > 1))
                with contextlib.suppress(FileExistsError):
                    folder.mkdir()
                    break
            marks.mark(folder, marks.UNFINISHED, "This checkpoint's save has not finished.")
        except OSError as error:
            raise files.unwritable(error.filename or folder, error) from error
        return folder


def is_ours(checkpoint: Checkpoint) -> bool:
    """Whether pruning may delete it. One that the user has renamed, say to "best", is theirs."""
    if checkpoint.manifest and checkpoint.manifest.adopted:
        numbered = foreign.step_in_name(checkpoint.path) == checkpoint.contents.step
        return numbered and checkpoint.path.name == checkpoint.manifest.adopted_as
    named = _OUR_NAMES.fullmatch(checkpoint.path.name) is not None
    return named and (checkpoint.manifest is not None or checkpoint.flaw is not None)


@contextlib.contextmanager
def saving(folder: Path | None, team: Team) -> Iterator[None]:
    """A save into ``folder`` that failed gives its room back."""
    try:
        yield
    except Exception as error:
        if folder is not None and team.rank == 0:
            with contextlib.suppress(OSError):
                if not (folder / manifest.NAME).exists():
                    marks.remove(folder)
        if isinstance(error, OSError):
            raise SaveError(f"{error} Earlier checkpoints are as they were.") from error
        raise


def _recognised(folder: Path) -> Contents:
    if not folder.is_dir() or not any(folder.iterdir()):
        raise SaveError(f"There is no checkpoint in {folder}.")
    contents = foreign.recognise(folder) or Contents(kind="torch")
    if contents.kind == "megatron" and contents.pinned:
        raise SaveError(
            f"{folder} could not be resumed on other GPUs: {contents.pinned}, which cannot be "
            "resharded. Give Megatron-LM --ckpt-format torch_dist and "
            "--dist-ckpt-optim-fully-reshardable, or save with Checkpoints.save()."
        )
    if flaw := foreign.damage(folder, contents, read=False):
        raise SaveError(f"The checkpoint is not complete: {flaw}.")
    return contents


def _what_is_in(folder: Path) -> str:
    if not folder.is_dir():
        return "  That is not a folder." if folder.exists() else "  That folder does not exist."
    names = files.listed([path.name for path in folder.iterdir()])
    return f"  None of what it holds is a checkpoint: {names}." if names else "  It is empty."
