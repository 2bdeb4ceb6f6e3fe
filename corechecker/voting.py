"""From raw votes to outcomes and convictions. Nothing else in corechecker blames an SM."""

import math
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from corechecker.datatypes.ledger import Ballot, Vote, agreeing_pair
from corechecker.datatypes.limit import Grade
from corechecker.devices import Device

CALLS_TO_CONVICT = 2

FEW = 2
"""Losses on at most this many SMs, and on no other, are concentrated: a pair of SMs is one TPC."""

COINCIDENCE = 1e-4
"""Among more losers, an SM is convicted once chance alone would match its losses this rarely."""


@dataclass(frozen=True)
class Ruling:
    """One outcome of one ballot."""

    ballot: Ballot
    outcome: str
    loser: int | None = None
    failed_checksum: bool = False  # the loser's own accumulator did, so memory is no excuse
    faint: bool = False  # only the loser's accumulator was wrong, and rounding hid that


def rule_on(ballot: Ballot, losers: Collection[int] = ()) -> list[Ruling]:
    """What a ballot shows; nothing if the tile is cleared. ``losers`` have lost other votes."""
    unresolved = [Ruling(ballot, "unresolved")]
    winner = agreeing_pair(ballot.votes) or _owner_seconded(ballot)
    if winner is None:
        return unresolved
    repairing = winner.result != winner.stored
    if repairing and not ballot.rewritten:
        return unresolved

    dissent = [vote for vote in ballot.votes if vote.result != winner.result]
    rulings = [_outvoted(ballot, vote) for vote in dissent]
    if repairing:
        # An owner that stored the right tile is not to blame for what memory made of it.
        loser = ballot.owner if ballot.owner_result != winner.result else None
        red_handed = ballot.owner_grade >= Grade.FAIL and not ballot.operand_in_doubt
        rulings.append(Ruling(ballot, "repaired", loser, red_handed))
    elif not dissent and any(vote.stored != winner.stored for vote in ballot.votes):
        rulings.append(Ruling(ballot, "unexplained"))
    if winner.grade < Grade.FAIL:
        return rulings + _faint_errors(ballot, winner.result)

    # The winners fail the checksum: either it is wrong, or they are, or an operand changed.
    owner_met_it = ballot.owner_grade < Grade.FAIL and not ballot.contested
    if owner_met_it or min(vote.grade for vote in ballot.votes) < Grade.FAIL:
        # Someone met it, so it is sound.
        return unresolved if rulings or winner.grade == Grade.GROSS else []
    distrusted = {*losers, *(ruling.loser for ruling in rulings)}
    if not distrusted.isdisjoint(ballot.checksum_sms):
        return rulings  # void: a losing SM had a hand in it
    if rulings:
        return unresolved
    return [Ruling(ballot, "unexplained")] if winner.grade == Grade.GROSS else []


def _faint_errors(ballot: Ballot, result: int) -> list[Ruling]:
    """Among the witnesses with the right ``result``. It takes two alike to show whose they are."""
    alike = [vote for vote in ballot.votes if vote.result == result]
    true_sums, majority = Counter(vote.sums for vote in alike).most_common(1)[0]
    if majority == 1 < len(alike):
        return [Ruling(ballot, "outvoted", faint=True)]
    return [_outvoted(ballot, vote, faint=True) for vote in alike if vote.sums != true_sums]


def _outvoted(ballot: Ballot, vote: Vote, *, faint: bool = False) -> Ruling:
    return Ruling(ballot, "outvoted", vote.sm, vote.grade >= Grade.FAIL and not vote.late, faint)


def _owner_seconded(ballot: Ballot) -> Vote | None:
    """With all witnesses at odds, the one that confirms the stored tile."""
    confirming = (v for v in ballot.votes if v.result == v.stored == ballot.owner_result)
    return next(confirming, None)


def _excuse_crowds(rulings: list[Ruling]) -> list[Ruling]:
    """If many SMs of one fused product seem to have had another operand, it changed under them."""

    def in_doubt(ruling: Ruling) -> bool:
        return ruling.outcome == "repaired" and ruling.ballot.operand_in_doubt

    losses = {(r.ballot.call, r.loser) for r in rulings if in_doubt(r)}
    crowds = Counter(call for call, _ in losses)
    return [
        Ruling(r.ballot, "unresolved") if in_doubt(r) and crowds[r.ballot.call] > FEW else r
        for r in rulings
    ]


class Tally:
    """The votes that the SMs of one device have lost, over a whole run."""

    def __init__(self, sms: int) -> None:
        self._sms = sms
        self._calls_lost: Counter[int] = Counter()
        self._failed_checksum: set[int] = set()
        self._lost_results: set[int | None] = set()
        self._lost_sums: set[int] = set()
        self.convicted: set[int] = set()

    @property
    def losers(self) -> list[int]:
        """Most losses first."""
        return [sm for sm, _ in self._calls_lost.most_common()]

    @property
    def named(self) -> set[int]:
        """The SMs that findings may name: the convicted, and one or two caught red-handed."""
        rest = self._calls_lost.keys() - self.convicted
        return self.convicted | (rest & self._failed_checksum if len(rest) <= FEW else set())

    def judge(self, ballots: Iterable[Ballot]) -> list[Ruling]:
        """Rules on one step's ballots, and convicts."""
        ballots = sorted(ballots, key=lambda ballot: (ballot.call, ballot.tile))
        # A loss late in the step voids the checksums that the same SM computed earlier.
        losers = set(self._calls_lost)
        losers.update(r.loser for b in ballots for r in rule_on(b) if r.loser is not None)
        rulings = _excuse_crowds([r for ballot in ballots for r in rule_on(ballot, losers)])
        self._failed_checksum.update(
            r.loser for r in rulings if r.loser is not None and r.failed_checksum
        )
        self._lost_results.update(r.loser for r in rulings if not r.faint)
        self._lost_sums.update(r.loser for r in rulings if r.faint and r.loser is not None)
        self.count((r.loser, r.ballot.call) for r in rulings if r.loser is not None)
        return rulings

    def restrict(self, device: Device) -> None:
        """A loser whose results have all been right goes on voting, so that it may lose again."""
        faint = self._lost_sums - self._lost_results
        device.restrict(watched=self.losers, quarantined=self.convicted, voting=faint)

    def count(self, losses: Iterable[tuple[int, int]]) -> None:
        """Counts lost votes, each an SM and the call in which it lost, and convicts."""
        self._calls_lost.update(sm for sm, _ in sorted(set(losses)))
        self._convict()

    def _convict(self) -> None:
        rest = [(sm, n) for sm, n in self._calls_lost.most_common() if sm not in self.convicted]
        while rest and self._stands_out(rest[0][1], sum(n for _, n in rest)):
            self.convicted.add(rest.pop(0)[0])
        if len(rest) <= FEW and all(calls >= CALLS_TO_CONVICT for _, calls in rest):
            self.convicted.update(sm for sm, _ in rest)

    def _stands_out(self, calls: int, total: int) -> bool:
        """Whether ``calls`` of ``total`` losses are too many if all SMs are equally likely."""
        mean = total / (self._sms - len(self.convicted))
        if calls < CALLS_TO_CONVICT or calls <= mean:
            return False
        # Chernoff's bound on the binomial tail, for the unluckiest of all SMs.
        log_chance = calls - mean - calls * math.log(calls / mean) + math.log(self._sms)
        return log_chance < math.log(COINCIDENCE)
