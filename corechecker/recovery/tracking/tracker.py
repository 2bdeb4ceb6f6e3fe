"""Listens to the checker on behalf of one folder: keeps the record, and marks the checkpoints."""

import dataclasses
import uuid
import weakref
from collections.abc import Sequence
from pathlib import Path

from torch import nn

from corechecker import policy
from corechecker.checker import checked_model, history, listen, open_checker
from corechecker.distributed import this_rank
from corechecker.record.findings import Report
from corechecker.record.manifest import NOTES, CheckRecord, FindingNote
from corechecker.recovery import digests
from corechecker.recovery.selection import Choice
from corechecker.recovery.tracking import doubt
from corechecker.recovery.tracking.at_risk import BEFORE_ALL, AtRisk
from corechecker.recovery.tracking.lineage import Lineage
from corechecker.reporting.messages import LOG
from corechecker.runtime.verdict import Listener, Verdict


@dataclasses.dataclass
class _Offer:
    """A start that the user's own code may make, or not."""

    lineage: Lineage
    snapshot: doubt.Snapshot | None
    """The weights at that time. None once they were seen to be replaced."""


class TrustTracker(Listener):
    """Only a real load, or fresh weights, begin the record anew."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._stopped = False
        self._note_path = directory / NOTES.replace("*", uuid.uuid4().hex[:12])
        self._note: FindingNote | None = None
        self.at_risk = AtRisk(directory)
        checker = open_checker()
        self._lineage = Lineage.so_far(checker) if checker else Lineage()
        self._offers: list[_Offer] = []
        self._model = weakref.WeakValueDictionary(enumerate(checked_model()))
        """That of the last checker, for as long as it lives."""

        self._next = history(checker).next_step if checker else BEFORE_ALL
        """The number that the open checker gives to its next step."""

        self._vouched: int | None = None
        """The user's count at the newest checkpoint that no finding can reach."""

        self._origin: Path | None = None
        """The checkpoint that was last chosen."""

        self._fresh: list[str] | None = None
        """A sample of the weights with which it last started afresh."""

        listen(self)

    def stop(self) -> None:
        self._stopped = True

    def loaded(self, taken: Choice, modules: Sequence[nn.Module]) -> None:
        """``modules`` now hold the weights of the chosen checkpoint, or new ones."""
        self._lineage, self._offers = self._after(taken), []
        self._vouched = self._lineage.first_step
        doubt.clear(modules)

    def offered(self, taken: Choice, modules: Sequence[nn.Module] = ()) -> None:
        """The user's code may load it now, or may only have asked."""
        if not self._lineage.steps:  # nothing is known that could be lost
            self.loaded(taken, ())
        snapshot = doubt.Snapshot([*modules, *self._model.values()])
        self._offers.append(_Offer(lineage := self._after(taken), snapshot))
        if self._vouched is None or lineage.first_step < self._vouched:
            self._vouched = lineage.first_step

    def afresh(self, taken: Choice, modules: Sequence[nn.Module], *, has_state: bool) -> bool:
        """Nothing was loaded. Returns False if the weights are still those in doubt.

        Args:
            has_state: The optimizer has, so setting the weights anew would not be enough.
        """
        weights = doubt.sample(modules)
        if not doubt.is_on(modules) or (weights == self._fresh and not has_state):
            self.loaded(taken, modules)
            self._fresh = weights
            return True
        if not has_state:
            self.offered(taken, modules)
        if this_rank() == 0:
            LOG.warning(
                "corechecker: nothing was loaded, and a finding has put this model's weights in "
                "doubt, so its saves will be suspect. Build a new model and a new optimizer."
            )
        return False

    def record(self, step: int, modules: Sequence[nn.Module]) -> CheckRecord:
        """For a save of ``modules``, or if there are none, of the checker's model."""
        modules = modules or checked_model() or list(self._model.values())
        self._look_at(modules)
        offers, self._offers = self._offers, []
        for lineage in (offer.lineage for offer in offers):
            # An update replaces the weights too, but then the user's count does not go back.
            if step == lineage.first_step + lineage.steps:
                self._lineage = lineage
                doubt.clear(() if lineage.findings else modules)
        record = self._lineage.record(step)
        return dataclasses.replace(record, findings=record.findings or int(doubt.is_on(modules)))

    def saved(self, path: Path, step: int, record: CheckRecord) -> None:
        """Call this once the folder exists, even if the save is still under way."""
        self.at_risk.forget(path)
        if record.watched and not policy.suspicion_at_save(record):
            self.at_risk.add(path, self._next, step, record)

    def fallback(self) -> list[Path]:
        """Until its first clean step, a finding condemns all that a run saves, not its start."""
        is_needed = open_checker() is not None and self._lineage.last_clean is None
        return [self._origin] if self._origin and is_needed else []

    def step_ended(self, verdict: Verdict) -> None:
        if self._stopped:
            return
        self._next = verdict.step + (not verdict.inference)
        self._model.update(enumerate(model := checked_model()))
        self._look_at(model)
        for lineage in (self._lineage, *(offer.lineage for offer in self._offers)):
            lineage.add(verdict)
        if verdict.findings:
            self.at_risk.condemn(verdict.findings[0], verdict.report.last_clean_step)
            self._leave_note(verdict)
        elif verdict.vouches and verdict.settled_step is not None:
            for step in self.at_risk.confirm(verdict.settled_step):
                self._vouched = max(step, self._vouched or 0)

    def closed(self, report: Report) -> None:
        self._next = BEFORE_ALL
        self.at_risk.checker_closed(report.last_clean_step)

    def _after(self, taken: Choice) -> Lineage:
        lineage = Lineage.after(taken.chosen)
        if taken.chosen:
            self._origin = taken.chosen.path
            clean_step = lineage.first_step - lineage.base.steps_since_clean_check
            self.at_risk.inherit([taken.chosen, *taken.others], clean_step)
        return lineage

    def _look_at(self, modules: Sequence[nn.Module]) -> None:
        """An offer that was not taken up by the next step or save is void."""
        self._offers = [
            _Offer(offer.lineage, None)
            for offer in self._offers
            if offer.snapshot is None or offer.snapshot.was_replaced_in(modules)
        ]

    def _leave_note(self, verdict: Verdict) -> None:
        if this_rank() not in (0, verdict.findings[0].rank) or not self._directory.is_dir():
            return
        known = self._note.devices if self._note else {}
        named: dict[str, list[int]] = {device: [] for device in verdict.blamed}
        devices = named | known | verdict.report.faulty_sms
        note = FindingNote(devices=devices, suspect_after=self._vouched)
        if note != self._note:
            self._note = note
            try:
                digests.write(self._note_path, note.encode())
            except OSError as error:
                LOG.warning("%s `corechecker devices` will not learn of this finding there.", error)
