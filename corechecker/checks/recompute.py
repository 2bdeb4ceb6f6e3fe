"""The recompute check: a checkpointed call runs twice anyway, so the two runs are compared.

A difference is only a suspicion. The function runs again under the conditions of each of the two
runs: a program's own difference repeats, and a fault's does not.
"""

import contextlib
import itertools
import threading
from collections import Counter, deque
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from corechecker.checks.coverage import Sites
from corechecker.checks.rerun import at_stake, preserved, sealed_off
from corechecker.checks.snapshots import (
    ARGUMENT,
    CheckpointRun,
    Key,
    Recomputation,
    Recorder,
    RunSnapshot,
    SnapshotPlan,
    unseen,
)
from corechecker.devices.fingerprints import values_of
from corechecker.distributed import is_distributed

ALWAYS = "it differs in every call"
CHANGED = "a module has changed"
OTHER_NUMBERS = "other random numbers"

RERUNS = 4
"""Under each condition in turn. A kernel that adds in any order may agree with itself once."""


@dataclass(frozen=True)
class Difference:
    """Where two runs first parted."""

    device: torch.device
    before: list[nn.Module]  # those entered before the first snapshot that may differ
    since: list[nn.Module]  # from there to the one whose input does differ
    in_argument: bool
    after_change: bool  # a module's values had changed, with no new version to show it
    site: Hashable
    call: int


Strictly = Callable[[], AbstractContextManager[Recorder]]


@dataclass
class Memory:
    """What earlier steps have shown."""

    used: bool = False
    matched: set[Hashable] = field(default_factory=set)
    stood_down: set[Hashable] = field(default_factory=set)
    differing: set[Hashable] = field(default_factory=set)
    """The sites where the last step had the program's own differences. They need no rerun."""

    plan: SnapshotPlan | None = None


class RecomputeCheck:
    """For one step."""

    def __init__(self, model: nn.Module, memory: Memory, on_gpu: bool, is_on: bool) -> None:
        self._model, self._memory, self.is_on = model, memory, is_on
        self.may_rerun = not is_distributed()
        """Whether this rank can run a layer by itself. A sharded one needs its partners."""

        self.recorder = Recorder(model, memory.plan, on_gpu)
        self.recorder.on_recomputation = self._await
        self._awaited: deque[tuple[Recomputation, Tensor, torch.cuda.Event | None]] = deque()
        """Each with its fingerprints, on their way to the host."""

        self._held: dict[Hashable, tuple[Recomputation, Key]] = {}  # each site's first to differ
        self._lock = threading.RLock()
        self._feeding: set[Key] = set()  # a snapshot that was compared comes from each of these
        self._ends: set[Key] = set()  # and none from these
        self._must_learn = False
        self.reasons: Counter[str] = Counter()
        """Why it stood down, and how often."""

    def conclude(self, sites: Sites, strictly: Strictly | None) -> tuple[list[Difference], bool]:
        """The differences that are findings, and whether it stood down at a new site.

        ``strictly`` gives a recorder under which to run functions again, if they may be.
        """
        if not self.recorder.calls:
            self._memory.differing = set()
            return [], False
        pairs = [(runs[0], again) for runs in self.recorder.calls for again in runs[1:]]
        equal = _compare(pairs)
        firsts = (self._first_difference(*p, same) for p, same in zip(pairs, equal, strict=True))
        found = [difference for difference in firsts if difference is not None]
        for run in itertools.chain(*self.recorder.calls):
            for call, count in Counter(run.calls).items():
                sites["recompute", *call] += run.covered[call]
                sites["unchecked", *call] += count - run.covered[call]
        self._take_arrivals()  # all of them, since the comparison has waited for the devices
        memory, by_site = self._memory, dict[Hashable, list[Difference]]()
        for difference in found:
            if not difference.in_argument:
                by_site.setdefault(difference.site, []).append(difference)
        own = {site for site, alike in by_site.items() if self._is_own(alike, strictly)}
        self._held.clear()  # the step may outlive its end, in a traceback
        excused = [difference for site in own for difference in by_site[site]]
        self.reasons.update(CHANGED if d.after_change else ALWAYS for d in excused)
        new = {d.site for d in excused if not d.after_change} - memory.stood_down
        memory.stood_down |= new
        memory.differing = own
        unexplained = [d for d in found if d.in_argument or d.site not in own]
        if unexplained or self._must_learn:
            memory.plan = None  # all fingerprints locate a fault more closely, too
        elif memory.plan is None and pairs:
            taken = {key for pair in pairs for run in pair for key in run.snapshots}
            spare = self._feeding - self._ends, self.recorder.absent - taken
            memory.plan = SnapshotPlan(*(set(filter(_may_be_left_out, keys)) for keys in spare))
        memory.used = True
        return unexplained, bool(new)

    def _is_own(self, alike: Sequence[Difference], strictly: Strictly | None) -> bool:
        """Whether the differences at one site are the program's doing."""
        memory, site = self._memory, alike[0].site
        changed = all(difference.after_change for difference in alike)
        if site in memory.differing:
            return True
        if strictly is not None and site in self._held:
            held, key = self._held[site]
            # Out of memory, a collective, or a function that works only in its time.
            with contextlib.suppress(Exception), strictly() as recorder:
                bits = self._rerun(recorder, held, key)
                if bits is None:
                    return True
                # A module's earlier values are gone, so the forward run may have been right too.
                return changed and bits != _bits(held.forward, key)
        # With no rerun, only other calls can show that it repeats.
        always = len({difference.call for difference in alike}) > 1 and site not in memory.matched
        return changed or always or site in memory.stood_down

    def _rerun(self, recorder: Recorder, held: Recomputation, key: Key) -> int | None:
        """The snapshot's fingerprint if it is the same in all reruns, and otherwise None."""
        forward, again, function, arguments = held
        modules = at_stake(self._model, forward.entered)
        starts = forward.starts()
        recorder.plan = SnapshotPlan(forward.snapshots.keys() - {key}, self.recorder.plan.absent)
        seen = set()
        with preserved(modules, starts):
            for turn in range(RERUNS):
                for generator, state in starts.items():
                    generator.set_state(state)
                runs: list[CheckpointRun] = []
                with (
                    (again if turn % 2 else forward).conditions.again(arguments) as copies,
                    sealed_off(filling=(-2.0) ** turn),
                    recorder.run(runs, copies, None) as finished,
                ):
                    finished(function(*copies))
                seen.add(_bits(runs[0], key))
                # If it ends elsewhere, the forward run drew in turns with another thread.
                drew_alike = torch.equal(runs[0].draws_after[-1], forward.draws_after[-1])
                if len(seen) > 1 or (forward.has_drawn and not drew_alike):
                    return None
        return seen.pop()

    def _await(self, held: Recomputation) -> None:
        """Keeps a recomputation until the host learns, without waiting, whether it differed."""
        prints = [x for pair in _comparable(held.forward, held.again).values() for x in pair]
        if not self.may_rerun or len({x.device for x in prints}) != 1:
            return
        with unseen():
            both, arrival = torch.stack(prints), None
            if both.is_cuda:
                stream = torch.cuda.current_stream(both.device)
                both, arrival = both.to("cpu", non_blocking=True), stream.record_event()
            self._awaited.append((held, both, arrival))
            self._take_arrivals()

    def _take_arrivals(self) -> None:
        with self._lock:
            while self._awaited:
                held, both, arrival = self._awaited[0]
                if arrival is not None and not arrival.query():
                    return
                self._awaited.popleft()
                if (bits := both.tolist())[::2] != bits[1::2]:
                    self._hold(held, iter(bits))

    def _hold(self, held: Recomputation, bits: Iterator[int]) -> None:
        for key, original, snapshot, excuse in _aligned(held.forward, held.again):
            if original.taken and snapshot.taken and next(bits) != next(bits):
                site = original.taken.site
                if not (excuse or key[0] == ARGUMENT or site in self._memory.differing):
                    self._held.setdefault(site, (held, key))
                return

    def _first_difference(
        self, forward: CheckpointRun, again: CheckpointRun, equal: Mapping[Key, bool]
    ) -> Difference | None:
        """Also notes the calls whose errors would have been findings, and what feeds what."""
        if not equal:
            self.reasons["nothing to compare"] += 1
        last, difference = None, None
        unproven = None  # the first of those left out that no compared snapshot has followed
        feeding: set[Key] = set()
        aligned = _aligned(forward, again)
        for index, (key, original, snapshot, excuse) in enumerate(aligned):
            in_argument, first, second = key[0] == ARGUMENT, original.taken, snapshot.taken
            if first is None or second is None:
                unproven = unproven or snapshot
            elif equal[key]:
                self._memory.matched.add(first.site)
                if not excuse:
                    last, unproven = (original.calls, snapshot.calls), None
                    feeding.update(second.sources)
            else:
                if in_argument:
                    excuse = "it changes its arguments" if forward.changed_arguments else None
                    if not excuse and _is_rounded(first.sample, second.sample):
                        excuse = "its arguments were saved rounded"
                if excuse:
                    self.reasons[excuse] += 1
                else:
                    start = (unproven or snapshot).entered
                    end = snapshot.entered + (snapshot.state is not None)
                    changed = any(_has_changed(*each[1:3]) for each in aligned[:index])
                    modules = again.entered[:end] or [self._model]
                    synced = map(self.recorder.weights.may_have_changed, modules)
                    difference = Difference(
                        device=second.metadata[2],
                        before=again.entered[: max(start, 1)],
                        since=again.entered[start:end],
                        in_argument=in_argument,
                        after_change=changed or any(synced),
                        site=first.site,
                        call=id(forward),
                    )
                break
        self._must_learn |= unproven is not None
        self._feeding |= feeding
        self._ends |= equal.keys() - feeding
        if last is not None:
            again.covered = Counter(forward.calls[: last[0]]) & Counter(again.calls[: last[1]])
            forward.covered |= again.covered
        return difference


def _may_be_left_out(key: Key) -> bool:
    """Only a module's snapshots: the others' keys recur in checkpoints that have nothing in common.

    An argument's fingerprint also tells a saved input that changed from an error in a run.
    """
    name = key[0]
    return isinstance(name[0] if isinstance(name, tuple) else name, int)


def _comparable(forward: CheckpointRun, again: CheckpointRun) -> dict[Key, tuple[Tensor, Tensor]]:
    """The fingerprints of the snapshots that both runs took, of like tensors."""
    prints = {}
    for key, snapshot in again.snapshots.items():
        if (second := snapshot.taken) and (original := forward.snapshots.get(key)):  # noqa: SIM102
            if (first := original.taken) and first.metadata == second.metadata:
                prints[key] = first.fingerprint, second.fingerprint
    return prints


def _aligned(
    forward: CheckpointRun, again: CheckpointRun
) -> list[tuple[Key, RunSnapshot, RunSnapshot, str | None]]:
    """The snapshots that both runs have, each with the reason why it may differ, if any."""
    aligned, excuse, has_drawn = [], None, forward.has_drawn
    if not any(all(map(torch.equal, forward.draws, x)) for x in (again.draws, forward.draws_after)):
        excuse = OTHER_NUMBERS
    for key, snapshot in again.snapshots.items():
        if (original := forward.snapshots.get(key)) is None:
            continue
        if original.taken and snapshot.taken and original.taken.metadata != snapshot.taken.metadata:
            continue
        first, second = original.taken, snapshot.taken
        if has_drawn and first and second and not torch.equal(first.draws, second.draws):
            excuse = excuse or OTHER_NUMBERS
        if unrepeatable := snapshot.unrepeatable or original.unrepeatable:
            excuse = excuse or f"{unrepeatable} does not repeat"
        if snapshot.products != original.products:
            excuse = excuse or "other kernels ran"
        aligned.append((key, original, snapshot, excuse))
        if snapshot.state != original.state:
            excuse = excuse or CHANGED
    return aligned


def _bits(run: CheckpointRun, key: Key) -> int:
    taken = run.snapshots[key].taken
    assert taken is not None
    return int(taken.fingerprint)


def _has_changed(one: RunSnapshot, other: RunSnapshot) -> bool:
    first, second = ([int(x) for _, x in each.buffers if x is not None] for each in (one, other))
    return one.scalars != other.scalars or first != second


def _is_rounded(before: Tensor | None, after: Tensor | None) -> bool:
    """Saved-tensor hooks that compress move most values a little. Damage moves few, or far."""
    assert before is not None
    assert after is not None
    before, after = before.double(), after.double()
    most = 2 * (before != after).sum() > before.count_nonzero().clamp(min=8)
    return bool(most and 2 * (before - after).norm() < before.norm())


def _compare(pairs: Sequence[tuple[CheckpointRun, CheckpointRun]]) -> list[dict[Key, bool]]:
    """Whether each snapshot that both runs of a pair took is equal, with one transfer a device."""
    prints = [_comparable(*pair) for pair in pairs]
    flat = [x for each in prints for both in each.values() for x in both]
    for gpu in {x.device for x in flat if x.is_cuda}:
        torch.cuda.synchronize(gpu)  # they may come from any stream
    bits = iter(values_of(flat))
    return [{key: next(bits) == next(bits) for key in each} for each in prints]
