"""Faults are found, repaired, and put on the right SM."""

import itertools

import pytest

from corechecker.checks import selftest
from corechecker.devices import open_device
from corechecker.faults import Fault
from corechecker.records.limit import Grade
from corechecker.verdict import Tally
from tests.contract.support import (
    PRECISIONS,
    everywhere,
    healthy_result,
    judge,
    outcomes,
    random_gemm,
    run,
    same_bits,
    spread_gemm,
)


def convict(device, gemm, faults, audit=False):
    """Steps of two GEMMs until the faulty SMs are convicted. Every result must be right."""
    healthy, tally, rulings = healthy_result(device, gemm), Tally(len(device.sms)), []
    for _ in range(8):
        for call in range(2):
            run(device, gemm, *faults, call=call, audit=audit)
            assert same_bits(gemm.out, healthy)
        rulings += tally.judge(device.drain().ballots)
        device.restrict(watched=tally.losers, quarantined=tally.convicted)
        if len(tally.convicted) >= len(faults):
            break
    assert {ruling.outcome for ruling in rulings} <= {"repaired", "outvoted", "unexplained"}
    assert set(tally.losers) == tally.convicted
    return tally.convicted


@pytest.mark.parametrize("bit", range(32))
def test_flips_of_each_accumulator_bit(device, bit):
    """With an fp32 output every flip is stored, so the output shows which ones were missed."""
    gemm = spread_gemm(device, "bf16", waves=2 if len(device.sms) > 100 or bit >= 22 else 1)
    gemm.out = gemm.out.float()
    healthy = healthy_result(device, gemm)
    with device.stages(gemm, device.tilings("bf16")["small"]) as stages:
        stages.checksum(())
        # Only the product is hit, once in every tile, so that each tile is one trial.
        stages.product(everywhere(device, bit=bit, seed=bit), check=True)
        flips = int((gemm.out != healthy).sum())
        stages.replay((), 0)
    assert flips == stages.tiles
    missed = int((gemm.out != healthy).sum())
    assert missed == flips - sum(ballot.rewritten for ballot in device.drain().ballots)
    if bit >= 22:
        assert missed <= 0.01 * flips


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_faulty_sm_is_convicted_in_every_precision(device, precision):
    gemm = spread_gemm(device, precision, waves=2, addend="broadcast", alpha=0.5)
    assert convict(device, gemm, [Fault(sm=device.sms[5], bit=30)]) == {device.sms[5]}


def test_any_one_sm_is_named(where):
    for sm in open_device(where).sms:
        device = open_device(where)
        gemm = spread_gemm(device, waves=2 if where.type == "cuda" else 1)
        assert convict(device, gemm, [Fault(sm=sm, bit=30, seed=sm)]) == {sm}


@pytest.mark.parametrize("pair", [(0, 1), (1, 2), (3, 8), (0, -1)])
def test_two_sms_are_named(device, pair):
    sms = {device.sms[i] for i in pair}
    faults = [Fault(sm=sm, bit=30) for sm in sms]
    assert convict(device, spread_gemm(device, waves=3), faults) == sms


def test_an_audit_finds_what_is_below_the_limit(device):
    gemm, fault = spread_gemm(device, "fp32", waves=2), Fault(sm=device.sms[3], bit=0)
    healthy = healthy_result(device, gemm)
    run(device, gemm, fault)
    assert not same_bits(gemm.out, healthy)
    assert device.drain().ballots == ()
    assert convict(device, gemm, [fault], audit=True) == {fault.sm}


def test_audits_come_now_and_then_with_a_wave_of_tiles(where):
    device = open_device(where)
    chosen = [device.choose_audit(1000, "bf16") for _ in range(3200)]
    audits = [audit for audit in chosen[2:] if audit is not None]
    assert 70 < len(audits) < 130
    assert all(len(device.sms) // 4 <= len(audit) <= len(device.sms) // 3 for audit in audits)
    assert len({audit.start for audit in audits}) > 10


def test_each_step_opens_with_audits_of_every_sm_in_each_precision(device):
    def opening(tiles, precision="bf16"):
        return list(iter(lambda: device.choose_audit(tiles, precision), None))

    assert opening(1000) == []
    device.audit_chance = 1e-9
    assert opening(1000) == opening(1000, "fp32") == [range(len(device.sms))] * 2
    assert opening(1000) == []
    device.drain()
    assert opening(0) == []
    assert len(opening(1)) in (6, 7)
    device.drain()
    device.checked_gemm(spread_gemm(device, waves=2), 0)
    assert device.drain().replayed == len(device.sms)


def test_after_one_lost_vote_every_tile_of_that_sm_is_replayed(device):
    """The ledger is not read in between, so the host has no part in it."""
    gemm, sm = spread_gemm(device, "fp32", waves=2), device.sms[3]
    healthy = healthy_result(device, gemm)
    run(device, gemm, Fault(sm=sm, bit=30))
    run(device, gemm, Fault(sm=sm, bit=0), call=1)
    assert same_bits(gemm.out, healthy)
    rulings, tally = judge(device)
    assert {r.ballot.owner_grade for r in rulings if r.ballot.call == 1} == {Grade.PASS}
    assert tally.convicted == {sm}


def test_a_quarantined_sm_does_no_work_of_any_kind(device):
    gemm, bad = spread_gemm(device, waves=2), device.sms[::3]
    healthy = healthy_result(device, gemm)
    device.restrict(watched=bad, quarantined=bad)
    tiles = run(device, gemm, *(Fault(sm=sm, bit=30) for sm in bad), audit=True)
    ledger = device.drain()
    assert (ledger.ballots, ledger.replayed) == ((), tiles)
    assert same_bits(gemm.out, healthy)


def test_with_every_sm_quarantined_tiles_are_computed_but_not_called_clean(device):
    gemm = spread_gemm(device)
    healthy = healthy_result(device, gemm)
    device.restrict(watched=device.sms, quarantined=device.sms)
    gemm.out.zero_()
    tiles = run(device, gemm)
    assert same_bits(gemm.out, healthy)
    assert device.drain().unwitnessed == tiles


def test_a_fault_hits_the_checksum_and_the_witnesses_too(device):
    gemm = random_gemm(device, "fp32", (1, 64, 128, 64))
    run(device, gemm, *(Fault(sm=sm, bit=30) for sm in device.sms))
    ballots = device.drain().ballots
    assert ballots
    for ballot in ballots:
        assert len({ballot.owner_result, *(vote.result for vote in ballot.votes)}) == 4

    device.restrict(watched=(), quarantined=())
    with device.stages(gemm) as stages:
        stages.checksum(everywhere(device, bit=31))
        stages.product((), check=True)
        stages.replay((), 0)
    assert outcomes(judge(device)[0]) == {("unexplained", None)}


def test_rate_is_the_chance_for_each_tile(device):
    gemm = random_gemm(device, "fp32", (1, 256, 256, 16))
    with device.stages(gemm) as stages:
        stages.product((), check=False)
    healthy, tiles, flips = gemm.out.clone(), 0, 0
    while tiles < 250:
        device.unchecked_gemm(gemm, everywhere(device, rate=0.25))
        tiles, flips = tiles + stages.tiles, flips + int((gemm.out != healthy).sum())
    assert 0.15 < flips / tiles < 0.35


def test_a_full_ledger_counts_what_it_drops(device):
    small = type(device)(0, capacity=1)
    gemm = spread_gemm(small)
    run(small, gemm, before_product=gemm.a.neg_)
    ledger = small.drain()
    assert (len(ledger.ballots), ledger.overflowed) == (1, len(small.sms) - 1)
    assert small.drain().overflowed == 0


@pytest.mark.parametrize("precision", PRECISIONS)
def test_selftest_passes(where, precision):
    results = selftest.run(where, precision)
    assert [result.failure for result in results] == [None] * 3


def test_owner_and_witnesses_sit_in_different_tpcs(device):
    gemm = spread_gemm(device, waves=2)
    tiles = run(device, gemm, before_product=gemm.a.neg_)  # puts every tile on a ballot
    ballots = device.drain().ballots
    assert len(ballots) == tiles
    for ballot in ballots:
        parties = [ballot.owner, *(vote.sm for vote in ballot.votes)]
        assert len(parties) >= 3
        assert all(one // 2 != other // 2 for one, other in itertools.combinations(parties, 2))
