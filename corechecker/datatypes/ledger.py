"""What a device reports when a step ends: raw votes, not yet judged."""

import enum
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from corechecker.datatypes.limit import Grade

VOTE_SLOTS = 3
"""Witnesses per suspect. Two that agree close the vote; the third breaks a tie between them."""

OPENING_AUDITS = 2
"""In each step and precision, an SM's first tile is audited in the first GEMMs that give it one.

That finds a faint but persistent fault before it has spoiled much, in each precision's own units.
It takes two GEMMs because a conviction does.
"""

ISOLATED = 8
"""So few wrong elements in a tile are not due to an operand, which reaches a row or a column."""

LATEST_BALLOTS = 64
"""How far back a look at the ledger goes before the step has ended."""


class SmStatus(enum.IntFlag):
    """What an SM may still do."""

    SOUND = 0
    WATCHED = 1  # every tile it owns is replayed
    BARRED = 2  # it neither witnesses nor computes checksums
    QUARANTINED = 4  # it takes no tiles
    OUTVOTED = 8  # it has lost with a wrong result, and was barred then if there was room


def most_barred(sms: int) -> int:
    """How many unconvicted SMs may be barred, so that scattered losses leave witnesses."""
    return sms // 4


@dataclass(frozen=True, slots=True)
class Vote:
    """One witness's word on one tile."""

    sm: int | None  # None if the block moved to another SM while it worked
    result: int  # fingerprint of the tile it computed
    stored: int  # fingerprint of the tile it found in memory
    grade: Grade
    # Where the two tiles differ, the error of each if the other is right. See Ballot.error.
    stored_error: float = 0.0
    own_error: float = 0.0
    sums: int = 0  # fingerprint of its fp32 accumulator, which only witnesses can compare
    late: bool = False  # the other two had decided, and an operand may have changed since


def agreeing_pair(votes: Sequence[Vote]) -> Vote | None:
    """The joint vote of two witnesses that agree on their result and on the stored tile."""
    for one, other in itertools.combinations(votes, 2):
        if (one.result, one.stored) == (other.result, other.stored):
            return Vote(None, one.result, one.stored, min(one.grade, other.grade))
    return None


@dataclass(frozen=True, slots=True, kw_only=True)
class Ballot:
    """The votes on one tile that was not simply cleared."""

    call: int
    tile: tuple[int, int, int]  # group, first row, first column
    owner: int | None
    owner_result: int  # fingerprint of the tile, read back by its owner just after the store; or,
    # if it was not, of the stored tile or the right one, as the owner's own sums suggest
    owner_grade: Grade
    votes: tuple[Vote, ...]
    rewritten: bool  # a witness stored its own result over the tile
    checksum_sms: frozenset[int]
    contested: bool = False
    """A tile that shares its encodings failed, so its owner may have spoiled its checksum."""
    operand_in_doubt: bool = False
    """The stored tile looks as it would if an operand had changed while the fused product ran."""
    extent: tuple[int, int] = (0, 0)  # the tiling's rows and columns, which may overhang the output
    transposed: bool = False  # the SMs computed the tile's transpose

    @property
    def error(self) -> float | None:
        """The largest error in the tile that lost, as a share of the winner's largest finite value.

        It is infinite for a NaN, and None if every witness computed what it found in memory.
        """
        dissent = [vote for vote in self.votes if vote.result != vote.stored]
        pair = agreeing_pair(self.votes)
        repairing = [vote for vote in dissent if pair and vote.result == pair.result]
        errors = [v.stored_error for v in repairing] or [v.own_error for v in dissent]
        return max(errors, default=None)


def merge_late_votes(ballots: Iterable[Ballot]) -> list[Ballot]:
    """One ballot for each vote on a tile.

    A late dissenter logs all three votes. The two before it may have logged theirs too, earlier or
    later, and only they know whether they repaired the tile, and whose fault that was.
    """
    merged: dict[object, Ballot] = {}
    for ballot in ballots:
        key = ballot.call, ballot.tile, tuple(vote for vote in ballot.votes if not vote.late)
        if other := merged.get(key):
            deciding, late = sorted((ballot, other), key=lambda each: len(each.votes))
            ballot = replace(deciding, votes=late.votes)
        merged[key] = ballot
    return list(merged.values())


@dataclass(frozen=True, slots=True, kw_only=True)
class Ledger:
    """Everything that a device recorded since it was last drained."""

    ballots: tuple[Ballot, ...]
    replayed: int
    unwitnessed: int  # suspects for which too few eligible SMs turned up
    overflowed: int  # ballots that did not fit
    miscounted: int = 0  # tiles queued, less tiles computed
    non_finite: tuple[int, ...] = ()  # the calls in which a replay met NaN or infinity
