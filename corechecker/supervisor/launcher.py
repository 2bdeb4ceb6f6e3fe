"""Runs the command, and after a finding runs it again without the GPU at fault."""

import dataclasses
import math
import os
import shlex
import time
from collections.abc import Sequence
from pathlib import Path

from corechecker import policy
from corechecker.record import journal, reader
from corechecker.record.journal import (
    Attempt,
    Checked,
    End,
    Entry,
    Found,
    Misfit,
    Opened,
    Training,
    only,
)
from corechecker.reporting import restarts
from corechecker.reporting.launchers import GPUS
from corechecker.supervisor import commands, rollback
from corechecker.supervisor.claim import claim
from corechecker.supervisor.gpus import Gpus
from corechecker.supervisor.notices import Notifier, say
from corechecker.supervisor.pipe import JournalPipe
from corechecker.supervisor.processes import Runner
from corechecker.supervisor.settings import Settings
from corechecker.text import count, quoted

NEEDS_OTHER_GPUS = 75
"""EX_TEMPFAIL of sysexits.h."""

GRACE = 600.0
"""Seconds for a job to clean up and end after a finding. One that trains on is stopped at once."""


class _NoGpusError(Exception):
    """The job cannot go on here. The message says why."""


class Launcher:
    """Raises ValueError or OSError if the run folder cannot be used, before anything starts."""

    def __init__(
        self,
        command: Sequence[str],
        gpus: Gpus,
        settings: Settings,
        notifier: Notifier,
        max_restarts: int,
    ) -> None:
        self._command, self._gpus, self._notifier = command, gpus, notifier
        self._max_restarts, self._records = max_restarts, Path(settings.run_dir)
        node = gpus.simulated and gpus.simulated.start  # a range of its own stands for a node
        self._run_dir, self._lock = claim(self._records, node or 0)
        if self._run_dir != self._records:
            say(
                f"another job is using {quoted(self._records)}, so this one stays apart. To resume "
                f"it, give --run-dir {quoted(self._run_dir)}."
            )
        self._earlier = journal.current_job(journal.read_folder(self._run_dir))
        self._journal = journal.create(self._run_dir)
        self._tail, self._pipe = journal.JournalTail(self._journal), JournalPipe()
        self._settings = dataclasses.replace(
            settings,
            run_dir=str(self._run_dir),
            journal=str(self._journal),
            pipe=str(self._pipe.path),
        )
        self._own: list[Entry] = []
        self._seen: set[bytes] = set()
        self._obstacle = commands.obstacle(command)
        self._why = self._condemned()
        self._left_out = {*settings.left_out, *self._why}
        self._runner = Runner()

    def run(self) -> int:
        try:
            end = self._supervise()
        except _NoGpusError as why:
            outcome = f"{why} Run the same command on other GPUs."
            end = End(status=NEEDS_OTHER_GPUS, finished=False, outcome=outcome)
        self._note(end)
        self._tell(end)
        self._lock.close()
        return end.status

    def _supervise(self) -> End:
        devices, restart, nodes = self._first_devices(), 0, 1
        while True:
            status, entries = self._attempt(devices)
            found = [each for each in only(Found, entries) if each.stops]
            if (misfits := only(Misfit, entries)) and nodes == 1 and not self._runner.interrupted:
                fewer = self._choose(misfits)
                if fewer and len(fewer) < (len(devices) if devices else self._gpus.count):
                    devices = fewer
                    continue
            # A node that is quick to restart can meet the rendezvous that is closing.
            too_early = (
                nodes > 1 and status and not (only(Opened, entries) + only(Training, entries))
            )
            if self._runner.interrupted or not (found or too_early):
                return self._ended(status, found, entries)
            if found:
                nodes = found[0].nodes
                self._scan(found)
                devices = self._next_devices(found)
            if self._runner.interrupted:
                return self._ended(128 + self._runner.interrupted, found, entries)
            if refusal := self._refusal(restart, entries, found):
                return End(status=status or 1, finished=False, outcome=refusal)
            if found and not only(Training, entries):
                say("on fewer ranks, this script's global batch shrinks unless it sees to that.")
            restart += 1
            say(f"restart {restart} of {self._max_restarts}.")

    def _attempt(self, devices: list[str] | None) -> tuple[int, list[Entry]]:
        number = self._gpus.count if devices is None else len(devices)
        limited = devices is not None or self._gpus.simulated is not None
        settings = dataclasses.replace(
            self._settings, most_ranks=number if limited else None, left_out=sorted(self._left_out)
        )
        environment = self._gpus.environment(devices) | settings.environment()
        environment[GPUS] = str(number)
        for line in rollback.roll_back([*self._earlier, *self._own]):
            say(line)
        planted_on = sorted({each.device for each in settings.planted if each.device})
        self._note(
            Attempt(gpus=devices or [], planted=bool(settings.planted), planted_on=planted_on)
        )
        first, deadline = len(self._own), math.inf

        def must_stop() -> bool:
            nonlocal deadline
            for entry in self._news():
                if isinstance(entry, Found) and entry.stops:
                    deadline = min(deadline, time.monotonic() + GRACE)
                elif isinstance(entry, Training | Opened | Checked) and deadline < math.inf:
                    deadline = 0
            return time.monotonic() > deadline

        command = commands.fitted(
            self._command, number, lower=devices is not None, ranks=self._ranks_alone()
        )
        if command != commands.fitted(self._command, number, lower=False):
            say(f"the command is changed to start {count(number, 'rank')}.")
        status = self._runner.run(command, environment, must_stop)
        self._news()
        return status, self._own[first:]

    def _news(self) -> list[Entry]:
        """What the job has told since the last look."""
        before = len(self._own)
        for entry in self._tail.take():
            self._hear(entry)
        for entry in self._pipe.take():
            self._note(entry)
        news = self._own[before:]
        if self._obstacle and any(each.ranks > 1 for each in only(Opened, news)):
            say(f"this command may not get through a restart on fewer GPUs: {self._obstacle}")
            self._obstacle = None
        return news

    def _ranks_alone(self) -> int:
        """The most that the job has had, unless that takes several nodes."""
        most = max((e.ranks for e in only(Opened, [*self._earlier, *self._own])), default=0)
        return most if most <= self._gpus.count else 0

    def _scan(self, found: Sequence[Found]) -> None:
        for device in dict.fromkeys(each.device for each in found if each.here):
            say(f"scanning {device}.")
            self._note(self._gpus.scan(device, self._settings, self._runner))

    def _first_devices(self) -> list[str] | None:
        """None for all of them."""
        bad = self._bad()
        if any(each.nodes > 1 and each.device in bad for each in only(Found, self._earlier)):
            raise _NoGpusError(f"This node stays out of the job, because of {', '.join(bad)}.")
        if bad:
            say(f"leaving out {', '.join(bad)}.")
        for device in filter(self._why.__contains__, bad):
            say(f"{device}: {self._why[device]}.")
        # How many nodes there will be is known only after the rendezvous.
        alone = all(each.ranks <= self._gpus.count for each in only(Opened, self._earlier)[-1:])
        return self._choose(_binding(self._earlier) if alone else [])

    def _next_devices(self, found: Sequence[Found]) -> list[str] | None:
        before = self._bad()
        self._left_out |= self._condemned().keys()
        if not self._gpus.count:
            raise _NoGpusError("There is no other GPU here.")
        nodes, loops = found[0].nodes, _binding(self._own)
        if nodes > 1 and self._bad() != before:
            raise _NoGpusError("This node leaves the job. The others go on without it.")
        nodes -= len({each.node for each in found if not (each.tied or each.here)})
        return self._choose(loops, nodes=max(1, nodes), may_wait=found[0].nodes > 1)

    def _condemned(self) -> dict[str, str]:
        record = reader.read(filter(os.path.isdir, [self._records]), steps=False)
        for text in () if self._own else record.damage:
            say(f"a finding may have been lost, and its GPU is not left out: {text}")
        record.add_entries(self._own, self._journal)  # the disk may not have taken them
        return policy.condemned(record.gpus)

    def _bad(self) -> list[str]:
        """Those of this node. Learning the GPUs' ids takes seconds, so a first start does not."""
        return sorted(self._left_out & self._gpus.names.keys()) if self._left_out else []

    def _choose(
        self, loops: Sequence[Training | Misfit], *, nodes: int = 1, may_wait: bool = False
    ) -> list[str] | None:
        """The most GPUs that fit each loop's global batch, as long as that must stay.

        Args:
            may_wait: If no number fits, another node may yet join.
        """
        bad = self._bad()
        healthy = self._gpus.count - len(bad)
        if bad and healthy <= 0:
            raise _NoGpusError("No healthy GPU is left here.")
        latest = {(getattr(loop, "folder", None), loop.call): loop for loop in loops}.values()
        sizes = [(loop.global_batch, loop.model_parallel) for loop in latest]
        number = policy.most_gpus(healthy, nodes, sizes) or (healthy if may_wait or not bad else 0)
        if bad and not number:
            raise _NoGpusError(f"The model cannot be split over {count(healthy, 'healthy GPU')}.")
        if number < healthy:
            say(f"using {number} of {healthy} healthy GPUs, to keep the global batch.")
        if number == self._gpus.count:
            return None
        return [device for device in self._gpus.names if device not in bad][:number]

    def _refusal(self, done: int, entries: Sequence[Entry], found: Sequence[Found]) -> str | None:
        if found and not (only(Training, entries) or self._settings.restart_anyway):
            return (
                "The job was not restarted, because corechecker cannot resume this script. If it "
                "should start over, or resumes by itself from before the steps in doubt, run the "
                "same command again, which leaves the GPU out. --restart-anyway does that for you."
            )
        if done >= self._max_restarts:
            return (
                f"The job was not restarted, because --max-restarts is {done}. Run the same "
                "command to go on."
            )
        return None

    def _ended(self, status: int, found: Sequence[Found], entries: Sequence[Entry]) -> End:
        if signal := self._runner.interrupted:
            status, outcome = status or int(bool(found)), f"The job was ended by {signal.name}."
        elif status and only(journal.Trained, entries) and not journal.interrupted(entries):
            outcome = (
                "The training finished, and then the command failed. The same command goes on "
                "from the last checkpoint, and does not start over."
            )
        elif status:
            outcome = "The job failed, and no finding was the cause, so it was not restarted."
        elif journal.interrupted(entries):  # a pipe or a shell script has hidden its status
            outcome = (
                "The command succeeded, but its training did not end. The same command resumes it."
            )
        else:
            return End(status=0, finished=True, outcome="The job finished.")
        return End(status=status, finished=False, outcome=outcome)

    def _note(self, entry: Entry) -> None:
        try:
            journal.append(self._journal, entry)
        except OSError as error:
            say(f"{self._journal} could not be written: {error.strerror}.")
        self._hear(entry)

    def _hear(self, entry: Entry) -> None:
        if (line := journal.encode(entry)) not in self._seen:
            self._seen.add(line)
            self._own.append(entry)
            self._notifier.hear(entry)

    def _tell(self, end: End) -> None:
        entries = [*self._earlier, *self._own]
        lines = restarts.story(entries)
        if only(journal.GaveUp, self._own):
            lines.append("A process STOPPED CHECKING after an error of corechecker's, shown above.")
        if only(Opened, entries):
            lines.append(f"What was checked: corechecker report {quoted(self._run_dir)}")
        if only(Attempt, self._own) and not any(isinstance(r, Checked | Found) for r in self._own):
            lines.append(
                f"NOTHING WAS CHECKED: no process of {shlex.quote(self._command[0])} did work "
                "that corechecker could check. That takes an nn.Module, and a Python that has "
                "corechecker and gets this environment."
            )
        for line in [*lines, f"{end.outcome} Exit status {end.status}."]:
            say(line)


def _binding(entries: Sequence[Entry]) -> list[Training]:
    """The loops whose batch limits the number of GPUs. One process may use any number."""
    return only(Training, entries) if any(each.ranks > 1 for each in only(Opened, entries)) else []
