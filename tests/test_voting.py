"""The voting rules and convictions, on ballots written out in full."""

import dataclasses
import random

import pytest

from corechecker.datatypes.ledger import Ballot, Vote, merge_late_votes
from corechecker.datatypes.limit import Grade
from corechecker.voting import Tally, rule_on

RIGHT, WRONG, OTHER, FOURTH = 1, 2, 3, 4
PASS, DOUBT, FAIL, GROSS = Grade


def ballot(owner_result, owner_grade, *votes, owner=17, call=0, rewritten=False, checksum=(99,)):
    return Ballot(
        call=call,
        tile=(0, 0, 0),
        owner=owner,
        owner_result=owner_result,
        owner_grade=owner_grade,
        votes=tuple(Vote(sm, *vote) for sm, vote in zip((40, 50, 60), votes, strict=False)),
        rewritten=rewritten,
        checksum_sms=frozenset(checksum),
    )


def loss(sm, call, grade=GROSS):
    return ballot(WRONG, grade, *[(RIGHT, WRONG, PASS)] * 2, owner=sm, call=call, rewritten=True)


UNRESOLVED = [("unresolved", None)]
CASES = {
    "the owner loses": (loss(17, 0), [("repaired", 17)]),
    "a witness loses": (
        ballot(RIGHT, PASS, (RIGHT, RIGHT, PASS), (WRONG, RIGHT, GROSS), (RIGHT, RIGHT, PASS)),
        [("outvoted", 50)],
    ),
    "a false alarm": (ballot(RIGHT, FAIL, *[(RIGHT, RIGHT, FAIL)] * 2), []),
    "NaN data": (ballot(RIGHT, DOUBT, *[(RIGHT, RIGHT, DOUBT)] * 2), []),
    "equal votes, far off the checksum": (
        ballot(RIGHT, GROSS, *[(RIGHT, RIGHT, GROSS)] * 2),
        [("unexplained", None)],
    ),
    "the witnesses fail a checksum that the owner met": (
        ballot(RIGHT, PASS, *[(OTHER, RIGHT, GROSS)] * 2, checksum=[17]),
        UNRESOLVED,
    ),
    "everyone fails a checksum from sound SMs": (
        ballot(WRONG, GROSS, *[(OTHER, WRONG, GROSS)] * 2, rewritten=True),
        UNRESOLVED,
    ),
    "everyone fails a checksum that the loser touched": (
        ballot(WRONG, GROSS, *[(RIGHT, WRONG, GROSS)] * 2, rewritten=True, checksum=[17, 99]),
        [("repaired", 17)],
    ),
    "the witnesses differ about the stored tile": (
        ballot(RIGHT, PASS, (RIGHT, WRONG, PASS), (RIGHT, OTHER, PASS), (RIGHT, FOURTH, PASS)),
        UNRESOLVED,
    ),
    "one witness saw another stored tile": (
        ballot(RIGHT, PASS, (RIGHT, RIGHT, PASS), (RIGHT, WRONG, PASS), (RIGHT, RIGHT, PASS)),
        [("unexplained", None)],
    ),
    "four different results": (
        ballot(WRONG, GROSS, (RIGHT, WRONG, PASS), (OTHER, WRONG, FAIL), (FOURTH, WRONG, FAIL)),
        UNRESOLVED,
    ),
    "only the dissenter meets the checksum": (
        ballot(WRONG, FAIL, (WRONG, WRONG, FAIL), (RIGHT, WRONG, PASS), (WRONG, WRONG, FAIL)),
        UNRESOLVED,
    ),
    "the tile changed after its owner stored it": (
        ballot(RIGHT, PASS, *[(RIGHT, WRONG, PASS)] * 2, rewritten=True),
        [("repaired", None)],
    ),
    "a repair that was due but not made": (
        ballot(WRONG, GROSS, *[(RIGHT, WRONG, PASS)] * 2),
        UNRESOLVED,
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_ruling(case):
    given, expected = CASES[case]
    assert [(ruling.outcome, ruling.loser) for ruling in rule_on(given)] == expected


def test_an_owner_that_met_a_contested_checksum_may_have_spoiled_it():
    spoiler = ballot(WRONG, DOUBT, *[(RIGHT, WRONG, FAIL)] * 2, rewritten=True, checksum=[17])
    assert [ruling.outcome for ruling in rule_on(spoiler)] == ["unresolved"]
    (ruling,) = rule_on(dataclasses.replace(spoiler, contested=True))
    assert (ruling.outcome, ruling.loser, ruling.failed_checksum) == ("repaired", 17, False)


@pytest.mark.parametrize(
    ("sms", "calls", "outcome", "named"),
    [(1, 1, "repaired", 0), (2, 2, "repaired", 2), (3, 9, "unresolved", 0)],
)
def test_losses_that_an_operand_would_explain(sms, calls, outcome, named):
    losses = (loss(sm, call) for sm in range(sms) for call in range(calls))
    tally = Tally(132)
    rulings = tally.judge(dataclasses.replace(each, operand_in_doubt=True) for each in losses)
    assert ({ruling.outcome for ruling in rulings}, len(tally.named)) == ({outcome}, named)


@pytest.mark.parametrize("order", [1, -1])
def test_a_late_dissent_joins_the_ballot_of_the_repair_and_names_nobody(order):
    repair, other_tile = loss(17, 0), dataclasses.replace(loss(17, 0), tile=(0, 64, 0))
    late_vote = Vote(60, OTHER, RIGHT, GROSS, late=True)
    late = dataclasses.replace(repair, votes=(*repair.votes, late_vote), rewritten=False)
    ballots, tally = merge_late_votes([repair, other_tile, late][::order]), Tally(132)
    rulings = [(ruling.outcome, ruling.loser) for ruling in tally.judge(ballots)]
    assert rulings == [("outvoted", 60), ("repaired", 17), ("repaired", 17)]
    assert tally.named == {17}


@pytest.mark.parametrize(
    ("sums", "losers"), [((1, 2, 1), [50]), ((1, 2, 3), [None]), ((1, 2), [None]), ((1, 1), [])]
)
def test_an_accumulator_is_outvoted_only_by_two_that_agree(sums, losers):
    given = ballot(RIGHT, PASS, *[(RIGHT, RIGHT, PASS, 0, 0, each) for each in sums])
    tally = Tally(132)
    assert [(r.outcome, r.loser) for r in tally.judge([given])] == [("outvoted", x) for x in losers]
    assert tally.named == set()


def test_a_later_loss_voids_an_earlier_checksum():
    spoiled = ballot(RIGHT, GROSS, *[(RIGHT, RIGHT, GROSS)] * 2, owner=3, checksum=[17])
    assert [r.outcome for r in Tally(132).judge([spoiled, loss(17, 5)])] == ["repaired"]


def test_conviction_takes_two_separate_calls():
    tally = Tally(132)
    tally.judge([loss(17, 0)] * 50)
    assert (tally.named, tally.convicted) == ({17}, set())
    tally.judge([loss(17, 0)])  # the same ordinal, in another step
    assert tally.convicted == {17}


def test_a_loss_that_met_the_checksum_names_nobody_until_it_repeats():
    tally = Tally(132)
    tally.judge([loss(17, 0, PASS)])
    assert tally.named == set()
    tally.judge([loss(17, 1, PASS)])
    assert tally.named == {17}


@pytest.mark.parametrize("losses", [10, 40, 300, 2000])
def test_scattered_losses_name_no_sm(losses):
    for seed in range(20):
        draw, tally = random.Random(seed), Tally(132)
        tally.judge(loss(draw.randrange(132), call) for call in range(losses))
        assert tally.named == set()


def test_a_faulty_sm_stands_out_from_scattered_losses():
    tally = Tally(132)
    tally.judge(loss(sm, call) for call, sm in enumerate([*range(30, 50), 31, *[17] * 12]))
    assert tally.named == tally.convicted == {17}


def test_many_faulty_sms_are_all_convicted():
    tally = Tally(132)
    tally.judge(loss(sm, call) for sm in range(16) for call in range(40))
    assert tally.convicted == set(range(16))
