"""Faults are found, repaired, and put on the right SM."""

import itertools
from collections import Counter

import pytest
import torch
import triton
import triton.language as tl

from corechecker.datatypes.limit import Grade
from corechecker.devices import open_device
from corechecker.diagnostics import selftest
from corechecker.faults import Fault
from corechecker.kernels.fingerprint import total_of, words_of
from corechecker.voting import Tally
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


def convict(device, gemm, faults, audit=None):
    """Steps of two GEMMs until the faulty SMs are convicted. Every result must be right."""
    healthy, tally, rulings = healthy_result(device, gemm), Tally(len(device.sms)), []
    for _ in range(8):
        for call in range(2):
            run(device, gemm, *faults, call=call, audit=audit)
            assert same_bits(gemm.out, healthy)
        rulings += tally.judge(device.drain().ballots)
        tally.restrict(device)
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
        stages.product(everywhere(device, bit=bit, seed=bit + 1), check=True)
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


def test_any_one_sm_is_named(torch_device, path):
    for sm in open_device(torch_device).sms:
        device = open_device(torch_device)
        gemm = spread_gemm(device, waves=2 if torch_device.type == "cuda" else 1)
        assert convict(device, gemm, [Fault(sm=sm, bit=30, seed=sm)]) == {sm}


@pytest.mark.parametrize("pair", [(0, 1), (1, 2), (3, 8), (0, -1)])
def test_two_sms_are_named(device, path, pair):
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


@pytest.mark.parametrize("bit", [0, 5])
def test_a_witness_is_convicted_of_an_error_that_rounding_hides(device, path, bit):
    gemm, sm = spread_gemm(device, waves=2), device.sms[3]
    healthy, tally = healthy_result(device, gemm), Tally(len(device.sms))
    for _ in range(6):  # one GEMM a step, so that it has to go on voting after its first loss
        run(device, gemm, Fault(sm=sm, bit=bit), audit=True)
        assert same_bits(gemm.out, healthy)
        rulings = tally.judge(device.drain().ballots)
        assert {(r.outcome, r.loser, r.faint) for r in rulings} <= {("outvoted", sm, True)}
        tally.restrict(device)
    assert tally.convicted == {sm}


def test_faint_errors_of_the_witnesses_do_not_stop_a_repair(device, path):
    gemm, sm = spread_gemm(device), device.sms[3]
    healthy = healthy_result(device, gemm)
    faint = [Fault(sm=other, bit=0, seed=other) for other in device.sms[::2] if other != sm]
    for call in range(3):
        run(device, gemm, Fault(sm=sm, bit=28), *faint, call=call, audit=True)
        assert same_bits(gemm.out, healthy)
    rulings = Tally(len(device.sms)).judge(device.drain().ballots)
    assert {ruling.outcome for ruling in rulings} == {"repaired", "outvoted"}
    assert {ruling.loser for ruling in rulings} <= {None, sm, *device.sms[::2]}


def test_a_faint_loser_is_barred_once_it_loses_with_a_wrong_result(device, path):
    gemm, sm = spread_gemm(device, waves=2), device.sms[3]
    device.restrict(watched=[sm], quarantined=(), voting=[sm])
    while not device.drain().ballots:
        run(device, gemm, Fault(sm=sm, bit=28), audit=True)
    run(device, gemm, Fault(sm=sm, bit=28), audit=True)
    assert sm not in {vote.sm for ballot in device.drain().ballots for vote in ballot.votes}


def test_audits_come_now_and_then_with_a_wave_of_tiles(torch_device):
    device = open_device(torch_device)
    audits = [audit for _ in range(3200) if (audit := device.choose_audit(1000))]
    assert 70 < len(audits) < 130
    assert all(len(device.sms) // 4 <= len(audit) <= len(device.sms) // 3 for audit in audits)
    assert len({audit.start for audit in audits}) > 10


def test_each_step_opens_with_two_audits_of_every_sm_in_each_precision(device, path):
    """However the blocks race for tiles. An SM that gets none in one GEMM is audited in a later."""
    for precisions in ["bf16", "fp32"], ["bf16"]:
        gemms = [spread_gemm(device, precision, waves=2) for precision in precisions] * 4
        for call, gemm in enumerate(gemms):
            # Changing the output puts each audited tile on a ballot.
            run(device, gemm, call=call, audit=range(0), before_replay=gemm.out.neg_)
        audits = [(b.owner, b.call) for b in device.drain().ballots]
        assert len(set(audits)) == len(audits)
        counts = Counter((sm, gemms[call].precision) for sm, call in audits)
        assert counts == dict.fromkeys(itertools.product(device.sms, precisions), 2)


@pytest.mark.on("simulated", "emulator")  # elsewhere, blocks need not race
def test_the_first_tiles_of_a_gemm_do_not_reach_every_sm(device):
    """So a device that dealt tiles in turn would hide audits that go by the tile's index."""
    gemm = spread_gemm(device, waves=2)
    for call in range(2 + 4):  # the first two have opening audits as well
        run(device, gemm, call=call, audit=range(len(device.sms)), before_replay=gemm.out.neg_)
    ballots = device.drain().ballots
    reached = [{b.owner for b in ballots if b.call == call} for call in range(2, 6)]
    assert min(map(len, reached)) < 0.9 * len(device.sms)


def test_small_gemms_do_not_use_up_the_opening_audits_of_other_sms(device):
    device.audit_chance = 1e-9
    small, large = random_gemm(device, "bf16", (1, 8, 64, 64)), spread_gemm(device, waves=2)
    for call, gemm in enumerate([small] * 10 + [large] * 5):
        device.checked_gemm(gemm, call)
    assert device.drain().replayed == 2 * len(device.sms)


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


def test_a_quarantined_sm_does_no_work_of_any_kind(device, path):
    gemm, bad = spread_gemm(device, waves=2), device.sms[::3]
    healthy = healthy_result(device, gemm)
    device.restrict(watched=bad, quarantined=bad)
    tiles = run(device, gemm, *(Fault(sm=sm, bit=30) for sm in bad), audit=True)
    ledger = device.drain()
    assert (ledger.ballots, ledger.replayed) == ((), tiles)
    assert same_bits(gemm.out, healthy)


def test_with_every_sm_quarantined_tiles_are_computed_but_not_called_clean(device, path):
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
    small = type(device)(0, capacity=2)
    gemm = spread_gemm(small)
    run(small, gemm, before_product=gemm.a.neg_)
    ledger = small.drain()
    assert (len(ledger.ballots), ledger.overflowed) == (2, len(small.sms) - 2)
    assert small.drain().overflowed == 0


@pytest.mark.slow_to_emulate
@pytest.mark.parametrize("precision", PRECISIONS)
def test_selftest_passes(torch_device, precision):
    for variants in selftest.suites(open_device(torch_device), precision):
        assert [result.failure for result in selftest.run(torch_device, variants)] == [None] * 3


@pytest.mark.slow_to_emulate
@pytest.mark.other_tritons
def test_selftest_passes_on_the_first_and_last_variants(torch_device):
    for variants in selftest.suites(open_device(torch_device), "bf16"):
        results = selftest.run(torch_device, [variants[0], variants[-1]])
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


@pytest.mark.on("emulator")  # it calls a kernel's function on CPU tensors
@pytest.mark.parametrize("bit", [0, 3, 31])
def test_periodic_flips_do_not_cancel_in_the_fingerprint_of_an_accumulator(bit):
    @triton.jit
    def kernel(tiles, out):
        places = tl.reshape(tl.arange(0, 64), (2, 32))
        tile = tl.load(tiles + 64 * tl.program_id(0) + places)
        tl.store(out + tl.program_id(0), total_of(words_of(tile, places)))

    tiles, out = torch.randn(64, 64).repeat(2, 1), torch.zeros(128, dtype=torch.int64)
    tiles.view(torch.int32)[64:, :32:8] ^= torch.tensor(1 << bit).int()
    kernel[(128,)](tiles, out)
    assert (out[:64] != out[64:]).all()
