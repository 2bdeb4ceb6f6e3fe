"""Has all ranks agree on a step: by one small all-reduce, and more only if there is news."""

import dataclasses
import json
import secrets
import zlib
from collections.abc import Callable, Sequence
from typing import NamedTuple

from corechecker.checks.replica_check import (
    MOST_TIED,
    Comparison,
    Mismatch,
    ReplicaCheck,
    ReplicaSet,
)
from corechecker.datatypes.fault import SAVED
from corechecker.distributed import NoAnswerError, Peers, is_distributed, this_rank
from corechecker.formats import validated
from corechecker.options import Options
from corechecker.runtime.observations import LONGEST_PROBLEM, Incident, News, Observations, merge

MOST_SPEAKERS = 128
"""The most ranks that are heard in one step. Of the others only the count of findings is known."""

_TOPICS = ("problem", "unresolved", "unexplained", "repaired", "outvoted")


class Signals(NamedTuple):
    """What the ranks send after every checked step. All learn the largest of each."""

    eventful: int = 0
    busy: int = 0  # it had something to check
    alerted: int = 0  # an earlier step had a finding
    non_finite: int = 0
    partly_checked: int = 0
    interval: int = 0  # until the next checked step
    has_replicas: int = 0
    replica_sets: int = 0  # how many it is ready to compare
    run: int = 0
    step: int = 0
    minus_step: int = 0
    policy: int = 0
    minus_policy: int = 0


class Agreement(NamedTuple):
    """What holds for all ranks together, beside what this one saw."""

    own: Observations
    news: News
    signals: Signals = Signals()  # all 0 if the ranks are out of step
    replicas: Comparison = Comparison()
    idle: bool = False

    @property
    def unresolved(self) -> bool:
        return any("unresolved" in outcomes for outcomes in self.news.totals.values())


class Consensus:
    def __init__(self, options: Options, replicas: ReplicaCheck) -> None:
        self._replicas = replicas
        budget = options.budget and float(options.budget)
        self._policy = (
            f"every={options.every}, budget={budget}, on_fault={options.on_fault!r}, "
            f"replicas_every={options.replicas_every}, rerun={options.rerun}"
        )
        self._token = secrets.randbits(62)
        self.run: str | None = None

    def reach(
        self,
        own: Observations,
        peers: Peers,
        error: BaseException | None,
        replicas: Sequence[ReplicaSet] = (),
        attribute: Callable[[Sequence[Mismatch]], None] = lambda mismatches: None,
        interval: int = 1,
        alerted: bool = False,
    ) -> Agreement:
        """Compares the replicas if that is due, and merges all ranks' news. It never raises.

        Args:
            error: What this rank's step raised.
            replicas: What it is ready to compare.
            attribute: Adds to ``own`` what the replica check found on this rank.
        """
        failure, step = describe(error), own.step
        own.problems = [*filter(None, [failure]), *map(_here, own.problems)]
        if isinstance(error, GeneratorExit):
            return Agreement(own, own.news())  # it was abandoned, at a moment that no rank shares
        policy = zlib.crc32(self._policy.encode())
        signals = Signals(
            eventful=int(bool(own.news())),
            busy=int(own.idle is None),
            alerted=int(alerted),
            non_finite=int(bool(own.first_non_finite)),
            partly_checked=int(own.partly_checked),
            interval=interval,
            has_replicas=int(self._replicas.has_replicas),
            replica_sets=len(replicas),
            run=self._token,
            step=step,
            minus_step=-step,
            policy=policy,
            minus_policy=-policy,
        )
        try:
            patient = isinstance(error, Exception)  # Ctrl-C and exit() should not wait
            signals = Signals(*peers.all_reduce_max(signals, failure=failure, patient=patient))
            self.run = f"{signals.run:016x}"
            discord, comparison = self._discord(step, signals), Comparison()
            if signals.replica_sets and not discord:
                comparison = self._replicas.compare(step, replicas, peers, signals.replica_sets)
                attribute(comparison.own)
            eventful = signals.eventful or comparison.mismatch
            news = exchange(own.news(), peers) if eventful else News()
        except NoAnswerError as cause:
            lost = f"{cause}. The ranks have no common verdict: restart the job from a checkpoint."
            own.problems.insert(0, lost)
            return Agreement(own, own.news())
        ranks = (f.rank for f, _ in news.incidents if f.check == "recompute")
        if len(differing := list(dict.fromkeys(ranks))) > 1:
            for incidents in own.incidents, news.incidents:
                incidents[:] = [_tied(incident, differing) for incident in incidents]
        if discord:
            news.problems.insert(0, discord)
            return Agreement(own, news)
        is_idle = bool(own.idle and not signals.busy)
        if own.idle and is_idle:
            news.problems.append(f"on all ranks, {own.idle}" if peers.size > 1 else own.idle)
        return Agreement(own, news, signals, comparison, idle=is_idle and len(news.problems) == 1)

    def _discord(self, step: int, signals: Signals) -> str | None:
        if signals.policy != -signals.minus_policy:
            return (
                f"the ranks were given different options. Rank {this_rank()} has {self._policy}. "
                "Give all ranks the same, or each its own process_group."
            )
        if signals.step != -signals.minus_step:
            return (
                f"the ranks are at different steps, from {-signals.minus_step} to {signals.step}, "
                f"and rank {this_rank()} at {step}. All must enter checker.step() equally often."
            )
        return None


def _tied(incident: Incident, differing: Sequence[int]) -> Incident:
    """A collective inside a checkpoint carries one rank's error into its partners' activations.

    Only a saved input that changed is surely a rank's own.
    """
    finding = incident.finding
    if finding.check != "recompute" or finding.op == SAVED:
        return incident
    others = tuple(rank for rank in differing if rank != finding.rank)[:MOST_TIED]
    return incident._replace(finding=dataclasses.replace(finding, tied_with=others))


def describe(error: BaseException | None) -> str | None:
    """What other ranks are told of an exception in this rank's step."""
    return None if error is None else _here(f"the step raised {error!r}")[:LONGEST_PROBLEM]


def _here(problem: str) -> str:
    return f"on rank {this_rank()}, {problem}" if is_distributed() else problem


def exchange(mine: News, peers: Peers) -> News:
    """That of all ranks, the same on each."""
    if peers.size == 1:
        return mine
    packed = _pack(mine) if mine else b""
    topics = {outcome for counts in mine.totals.values() for outcome in counts}
    topics.update(["problem"] * bool(mine.problems))
    mask = sum(1 << bit for bit, topic in enumerate(_TOPICS) if topic in topics)
    lengths, masks, counts = zip(*peers.gather([len(packed), mask, mine.total]), strict=True)
    heard = peers.all_gather_bytes(packed, {at: lengths[at] for at in speakers(lengths, masks)})
    return dataclasses.replace(merge([_unpack(data) for data in heard.values()]), total=sum(counts))


def speakers(lengths: Sequence[int], masks: Sequence[int]) -> list[int]:
    """The first rank on each topic, so that none is lost, and then the first of the rest."""
    waiting = [rank for rank, length in enumerate(lengths) if length]
    firsts = [
        next((rank for rank in waiting if masks[rank] >> bit & 1), waiting[0])
        for bit in range(len(_TOPICS))
    ]
    return sorted(list(dict.fromkeys(firsts + waiting))[:MOST_SPEAKERS])


def _pack(news: News) -> bytes:
    incidents = [(vars(finding), loser) for finding, loser in news.incidents]
    return zlib.compress(json.dumps(vars(news) | {"incidents": incidents}).encode())


def _unpack(data: bytes) -> News:
    # It has been through a GPU that may be faulty. zlib's checksum shows damage.
    try:
        return validated(json.loads(zlib.decompress(data)), News)
    except zlib.error as error:
        raise NoAnswerError(f"a rank's findings were damaged on their way here: {error}") from error
