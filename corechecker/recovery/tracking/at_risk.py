"""The checkpoints that a finding can still make suspect, wherever the user moves them."""

import contextlib
import os
import weakref
from pathlib import Path

from corechecker import policy
from corechecker.distributed import this_rank
from corechecker.record import markers
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.findings import Finding
from corechecker.record.manifest import CheckRecord
from corechecker.recovery.inspection import discovery
from corechecker.reporting.messages import LOG

_MOST_FOLLOWED = 128  # each takes a file descriptor

BEFORE_ALL = -1


class _Entry:
    def __init__(
        self, path: Path, before: int, step: int, record: CheckRecord, *, follow: bool
    ) -> None:
        self.before, self.step, self.record = before, step, record
        self._path: Path | None = path
        self._link = path
        with contextlib.suppress(OSError):
            if follow:
                descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
                self._link = Path(f"/proc/self/fd/{descriptor}")
                weakref.finalize(self, os.close, descriptor)

    def path(self) -> Path | None:
        """Where it is now, or was last. None if we have deleted it or saved over it."""
        with contextlib.suppress(OSError):
            if self._path and (now := self._link.resolve(strict=True)) != self._path.resolve():
                return now
        return self._path


class AtRisk:
    """A checker counts its own steps and the user counts theirs, so the two are never compared.

    A checkpoint is placed among the checker's steps by the moment at which it was saved.
    """

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._entries: list[_Entry] = []
        self._out_of_reach: set[float] = set()
        """When those of earlier runs were saved. A save before any step looks like their copy."""

    def add(self, path: Path, before: int, step: int, record: CheckRecord) -> None:
        """``before`` is the checker's number for the step that follows the save."""
        follow = len(self._entries) < _MOST_FOLLOWED
        self._entries.append(_Entry(path, before, step, record, follow=follow))

    def inherit(self, found: list[Checkpoint], clean_step: int) -> None:
        """Steps that an earlier run left unchecked stay in doubt until this run has a clean one."""
        known = {entry.path() for entry in self._entries}
        ours = [(entry.step, entry.record) for entry in self._entries]
        for each in found:
            unchecked = each.record.steps_since_clean_check and each.step > clean_step
            if unchecked and _can_be_marked(each) and each.path not in known:
                self.add(each.path, BEFORE_ALL, each.step, each.record)
            elif each.manifest and (each.step, each.record) not in ours:
                self._out_of_reach.add(each.manifest.saved_at)

    def forget(self, path: Path) -> None:
        """It is being deleted or saved over. A copy of it is still at risk."""
        markers.unwritten.discard(path)
        for entry in self._entries:
            if entry.path() == path:
                entry._path = None

    def checker_closed(self, last_clean_step: int | None) -> None:
        """A later checker's finding does not reach back into steps that this one checked."""
        in_doubt, _ = self._divide(last_clean_step)
        self._entries = [entry for entry in in_doubt if entry.record.steps_since_clean_check]
        for entry in self._entries:
            entry.before = BEFORE_ALL

    def confirm(self, settled: int) -> list[int]:
        """Returns the steps of those that no finding can reach any more."""
        self._entries, confirmed = self._divide(settled)
        for entry in confirmed if this_rank() == 0 else ():
            with contextlib.suppress(OSError):  # without it, one more checkpoint is kept
                if path := entry.path():
                    markers.mark(path, markers.CONFIRMED, "A clean checked step came after it.")
        return [entry.step for entry in confirmed]

    def condemn(self, finding: Finding, last_clean_step: int | None) -> None:
        """Every rank does this, since the first to raise may get the others killed."""
        why = f"a finding on {finding.device} came before any clean check that followed its save"
        condemned, self._entries = self._divide(last_clean_step)
        paths = [path for entry in condemned if (path := entry.path())]
        for path in paths:
            _mark(path, why)
        if not condemned or this_rank() not in (0, finding.rank):
            return
        originals = [(entry.step, entry.record) for entry in condemned]
        for folder in {self._directory, *(path.parent for path in paths)}:
            try:
                found = discovery.list_checkpoints(folder) if folder.exists() else []
            except OSError as error:
                LOG.error("Copies of suspect checkpoints could not be marked: %s.", error)
                continue
            for each in found:
                if each.manifest and each.manifest.saved_at in self._out_of_reach:
                    continue
                if _can_be_marked(each) and (each.step, each.record) in originals:
                    _mark(each.path, why)

    def _divide(self, clean_step: int | None) -> tuple[list[_Entry], list[_Entry]]:
        """Those that are in doubt after this clean step of the open checker, and the others."""
        in_doubt = [each for each in self._entries if policy.is_in_doubt(each.before, clean_step)]
        return in_doubt, [each for each in self._entries if each not in in_doubt]


def _can_be_marked(checkpoint: Checkpoint) -> bool:
    return policy.is_at_risk(checkpoint) and not policy.suspicion(checkpoint)


def _mark(path: Path, why: str) -> None:
    try:
        markers.mark_suspect(path, why)
    except FileNotFoundError:
        LOG.error(
            "%s is suspect, but could not be marked: it is no longer there. If it was moved, do "
            "not resume from it.",
            path,
        )
    except OSError as error:
        markers.unwritten.add(path)
        LOG.error(
            "%s is suspect, but could not be marked: %s. Move it away, or the next run will "
            "resume from it.",
            path,
            error.strerror,
        )
