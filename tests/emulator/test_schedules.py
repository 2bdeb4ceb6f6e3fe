"""What the kernels do when their blocks run side by side, in many orders and on few SMs."""

import pytest
import torch

from corechecker.datatypes.fault import Fault, arm
from corechecker.datatypes.ledger import SmStatus
from corechecker.devices import open_device
from tests.contract.support import healthy_result, judge, outcomes, random_gemm, run, same_bits
from tools.emulator.device import SMS
from tools.emulator.problems import ALLOWED_RACES

pytestmark = pytest.mark.other_tritons


@pytest.fixture
def device(emulator):
    return open_device(torch.device("cpu"))


def test_a_seed_decides_the_schedule(emulator, device):
    gemm = random_gemm(device, "bf16", (1, 256, 64, 64))

    def parties(seed):
        emulator.schedule(seed)
        run(device, gemm, before_product=gemm.a.neg_)  # puts every tile on a ballot
        return [(b.owner, *(vote.sm for vote in b.votes)) for b in device.drain().ballots]

    parties(0)  # the first GEMM has less scratch to wipe
    assert parties(1) == parties(1) != parties(2)


def test_every_faulty_party_is_on_the_ballot_whenever_it_votes(emulator):
    """Four TPCs, so that both faulty SMs have a part in most votes."""
    emulator.set_sms(8)
    device, faulty, late_after_a_repair = open_device(torch.device("cpu")), {1, 6}, 0
    gemm = random_gemm(device, "bf16", (1, 256, 64, 64))
    healthy = healthy_result(device, gemm)
    for seed in range(50):
        emulator.schedule(seed)
        device.restrict(watched=(), quarantined=())
        faults = arm(*(Fault(sm=sm, bit=30, seed=seed) for sm in faulty))
        with device.stages(gemm) as stages:
            stages.checksum(())
            stages.product(faults, check=True, audit=range(stages.tiles))
            stages.replay(faults, 0)
        rulings, tally = judge(device)
        sm_status = device.launcher.buffers.sm_status.tolist()
        watched = {sm for sm, standing in enumerate(sm_status) if standing & SmStatus.WATCHED}
        assert same_bits(gemm.out, healthy)
        assert set(tally.losers) == watched <= faulty
        assert {ruling.outcome for ruling in rulings} <= {"repaired", "outvoted"}
        ballots = {ruling.ballot for ruling in rulings}
        assert len({ballot.tile for ballot in ballots}) == len(ballots)
        late_after_a_repair += any(b.rewritten and v.late for b in ballots for v in b.votes)
    assert late_after_a_repair
    assert emulator.allowed_races == ALLOWED_RACES  # none is allowed that does not happen


@pytest.mark.parametrize(("tpcs", "unwitnessed"), [(1, 1), (2, 0), (3, 0)])
def test_a_nan_tile_needs_two_free_tpcs(emulator, device, tpcs, unwitnessed):
    gemm = random_gemm(device, "bf16", (1, 64, 64, 64))
    gemm.a[0, 0, 0] = torch.nan
    emulator.set_sms(SMS, free=range(2 * tpcs))
    run(device, gemm)
    ledger = device.drain()
    assert (ledger.ballots, ledger.unwitnessed) == ((), unwitnessed)


def test_a_quarantined_sm_that_is_alone_free_computes_but_is_not_trusted(emulator, device):
    gemm = random_gemm(device, "bf16", (1, 256, 64, 64))
    healthy = healthy_result(device, gemm)
    device.restrict(watched=[5], quarantined=[5])
    gemm.out.zero_()
    emulator.set_sms(SMS, free=[5])
    tiles = run(device, gemm)
    assert same_bits(gemm.out, healthy)
    assert device.drain().unwitnessed == tiles


def test_the_opening_audits_reach_all_132_sms_of_an_h100(emulator):
    emulator.set_sms(132)
    device = open_device(torch.device("cpu"))
    gemm, owners = random_gemm(device, "bf16", (1, 132 * 64, 128, 64)), set()
    for call in range(2):
        run(device, gemm, call=call, audit=range(0), before_replay=gemm.out.neg_)
        rulings, _ = judge(device)
        assert outcomes(rulings) == {("repaired", None)}
        owners.update(ruling.ballot.owner for ruling in rulings)
    assert owners == set(range(132))
