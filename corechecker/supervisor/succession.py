"""Tells which loop of an earlier attempt a trainer's loop takes up again, and what that saved."""

import contextlib
import os
import sys
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from corechecker.distributed import this_rank
from corechecker.record import journal
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.journal import Entry, Found, Training, only
from corechecker.recovery import selection
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError
from corechecker.reporting.messages import LOG
from corechecker.supervisor import settings, worker
from corechecker.text import printable

SCRIPT = f"{zlib.crc32(os.fsencode(' '.join(sys.argv))):08x}"

_ELASTIC = "TORCHELASTIC_RUN_ID"


class Past:
    """What the journals say of a loop that begins. ``mine`` has its earlier runs."""

    def __init__(self, folder: Path) -> None:
        given, self.folder = settings.given(), folder
        self.job = journal.current_job(journal.read_folder(Path(given.run_dir)))
        self.own = without_earlier_workers(journal.read([Path(given.journal)]))
        self.call, self.mine = earlier_runs(self.job, self.own, str(folder), SCRIPT)

    @property
    def goes_on(self) -> bool:
        return bool(self.mine) or settings.given().resume

    @property
    def had_finding(self) -> bool:
        return any(only(Found, self.job)) or settings.given().resume

    def is_new(self, name: str | None) -> bool:
        """Of a checkpoint that the script names. If it always names that, its mind is the same."""
        return name is not None and not (self.mine and self.mine[0].checkpoint == name)

    def take_up(self, world: World, *, is_named: bool) -> Checkpoint | None:
        """What it goes on from, if that is not the start that the script names, or scratch."""
        if self.goes_on:
            chosen = self.newest(world)
            if chosen is None and not is_named:
                why = f"no checkpoint in {self.folder} can be trusted"
                warn(f"corechecker run starts from scratch: {why}.")
            return chosen
        ours = {each.folder for each in journal.loops(self.own)}
        if any(each.folder not in ours for each in journal.loops(self.job)):
            warn(
                f"corechecker run starts from scratch in {self.folder}. The unfinished job in "
                f"{settings.given().run_dir} has other folders."
            )
        return None

    def global_batch(self, start: Checkpoint | None) -> int | None:
        """The one to keep. With no start or finding, the user may have mended one that failed."""
        if self.goes_on and start:
            return start.contents.global_batch
        return self.mine[-1].global_batch if self.mine and self.had_finding else None

    def beginning(self, **fields: Any) -> Training:
        """The entry for this run of it."""
        found = selection.candidates(self.folder, None)
        after = max((each.saved_at for each in found), default=0.0)
        folder = str(self.folder)
        return Training(call=self.call, folder=folder, after=after, script=SCRIPT, **fields)

    def note_end(self) -> None:
        worker.note(journal.Trained(call=self.call, folder=str(self.folder)))

    def newest(self, world: World) -> Checkpoint | None:
        """Of its checkpoints that can be trusted. With no earlier run, of all in the folder."""
        choice = selection.choose(world.on_rank0(self._saved), world)
        for path, why in choice.reasons().items():
            warn(f"corechecker passed over {path}: {why}.")
        unreadable = [each for each in choice.passed_over if each.integrity == "unreadable"]
        if self.goes_on and choice.chosen:
            warn(
                f"corechecker run goes on with the job in {settings.given().run_dir}. To start a "
                "new one, give another --run-dir."
            )
        elif self.goes_on and unreadable:
            raise ResumeError(
                f"Starting afresh could lose a good checkpoint: {unreadable[0].flaw}."
            )
        return choice.chosen

    def _saved(self) -> list[Checkpoint]:
        """Its checkpoints and what it began from, newest first. A folder may hold others."""
        if not self.mine:
            return selection.candidates(self.folder, None)
        loops = journal.loops(self.job)

        def is_mine(each: Checkpoint, folder: str) -> bool:
            begun = [loop for loop in loops if loop.folder == folder and loop.after < each.saved_at]
            return bool(begun) and begun[-1] in self.mine

        folders = dict.fromkeys(each.folder for each in reversed(self.mine) if each.folder)
        found = [c for f in folders for c in selection.candidates(Path(f), None) if is_mine(c, f)]
        if (first := self.mine[0]).checkpoint is not None and not os.path.isfile(first.checkpoint):
            origin = Path(first.checkpoint)
            beside = str(origin.parent) == first.folder
            older = selection.candidates(origin.parent, None if beside else origin)
            found += [c for c in older if c.step <= first.step and c not in found]
        return found


def warn(text: str) -> None:
    if this_rank() == 0:
        LOG.warning("%s", printable(text))


def warn_of_batch(global_batch: int, how: str) -> None:
    warn(f"corechecker run keeps the global batch at {global_batch}, with {how}.")


def warn_of_samples(why: str) -> None:
    warn(f"corechecker run cannot keep this job's samples and steps as they were: {why}.")


def without_earlier_workers(own: Sequence[Entry]) -> Sequence[Entry]:
    """torchrun restarts its workers by itself, as when a node joins. Theirs is another attempt."""
    with contextlib.suppress(psutil.Error):
        this, parent = psutil.Process(), psutil.Process(os.getppid())
        if _ELASTIC in os.environ and _ELASTIC not in parent.environ():
            return [
                e
                for e in own
                if not parent.create_time() < e.time < this.create_time()
                or isinstance(e, journal.Attempt)
            ]
    return own


def earlier_runs(
    job: Sequence[Entry], own: Sequence[Entry], folder: str, script: str
) -> tuple[int, list[Training]]:
    """The ``call`` of a loop that begins, and its earlier runs since the user last named a start.

    A loop is known by its output folder, and by how many loops of its attempt have used that. So it
    never takes up one of its own attempt, as the seeds of a sweep would.

    Args:
        job: The entries of the unfinished job, from all launchers.
        own: Those of this launcher.
    """
    *before, now = journal.attempts(own)
    begun = journal.loops(now)
    call = sum(each.folder == folder for each in begun)
    runs = [each for each in journal.loops(job) if (each.folder, each.call) == (folder, call)]
    if not runs and before:
        # A script may make a new folder at each start. Only in our own restart, of the loop that we
        # interrupted, is it sure to be the same script with the same settings.
        taken = {each.folder for each in begun}
        runs = [
            each
            for each in journal.loops(before[-1])[len(begun) :][:1]
            if each in journal.interrupted(before[-1])
            and each.script == script
            and each.folder not in taken
        ]
    chosen = [at for at, each in enumerate(runs) if each.named]
    return call, runs[max(chosen, default=0) :]
