"""Blocks on unlucky SMs, which only the emulator lets a test choose."""

import pytest
import torch

import corechecker
from corechecker.datatypes.fault import Fault, arm
from corechecker.kernels import layout
from tests.contract.support import healthy_result, judge, outcomes, random_gemm, run, same_bits


@pytest.fixture
def place(emulator):
    """Takes the SMs of each stage's blocks. A pair is a block that moves."""
    return lambda checksum, product, *replays: emulator.place(checksum, checksum, product, *replays)


@pytest.fixture
def gemm(device):
    return random_gemm(device, "bf16", (1, 64, 64, 64))


def test_blocks_that_all_land_on_a_quarantined_sm_compute_and_are_replayed(device, place, gemm):
    healthy = healthy_result(device, gemm)
    device.restrict(watched=[3], quarantined=[3])
    place([0], [3, 3, 3], [3, 4, 6])
    run(device, gemm, Fault(sm=3, bit=30))
    assert same_bits(gemm.out, healthy)
    assert outcomes(judge(device)[0]) == {("repaired", 3)}


def test_an_owner_that_moved_is_not_blamed(emulator, device, gemm, path):
    healthy = healthy_result(device, gemm)
    if path == "general":
        emulator.place([0], [0], [(3, 9)], [4, 6])
        run(device, gemm, Fault(sm=3, bit=30))
    else:  # where a fault in the accumulator would spoil the tile's checksum too
        emulator.place([(3, 9)], [4, 6])
        run(device, gemm, Fault(sm=3, bit=14, site="output"))
    assert same_bits(gemm.out, healthy)
    assert outcomes(judge(device)[0]) == {("repaired", None)}


def test_a_witness_that_moved_is_not_blamed(device, place, gemm):
    place([0], [3], [(4, 9), 6, 10])
    run(device, gemm, Fault(sm=4, bit=30), audit=True)
    assert outcomes(judge(device)[0]) == {("outvoted", None)}


def test_two_blocks_on_one_tpc_are_one_witness(device, place, gemm):
    place([0], [3], [2, 3, 4, 4, 5])
    run(device, gemm, Fault(sm=3, bit=30))
    ledger = device.drain()
    assert (ledger.ballots, ledger.unwitnessed) == ((), 1)


@pytest.mark.parametrize("witnesses", [[4, 6, 8], [6, 4, 8]])
def test_a_faulty_witness_in_either_seat_does_not_stop_the_repair(device, place, gemm, witnesses):
    healthy = healthy_result(device, gemm)
    place([0], [3], witnesses)
    run(device, gemm, Fault(sm=3, bit=30), Fault(sm=4, bit=30))
    assert same_bits(gemm.out, healthy)
    assert outcomes(judge(device)[0]) == {("repaired", 3), ("outvoted", 4)}


def test_two_faulty_witnesses_do_not_beat_a_sound_owner(device, place, gemm):
    healthy = healthy_result(device, gemm)
    place([0], [3], [4, 6, 8])
    run(device, gemm, Fault(sm=4, bit=30), Fault(sm=8, bit=30), audit=True)
    assert same_bits(gemm.out, healthy)
    assert outcomes(judge(device)[0]) == {("outvoted", 4), ("outvoted", 8)}


def test_tiles_that_nobody_took_are_could_not_check(place, gemm):
    place([0], [], [0])
    checker = corechecker.protect(torch.nn.Identity())
    with pytest.raises(corechecker.CheckError, match="off by 1"), checker.step():
        gemm.a[0] @ gemm.b[0]


def test_witnesses_that_saw_different_stored_tiles_do_not_repair(device, place, gemm):
    """One launch for each witness, so that memory can change in between."""
    place([0], [3], [4], [6], [8])
    with device.stages(gemm) as stages:
        stages.checksum(())
        stages.product((), check=True, audit=range(1))
        for value in range(3):
            gemm.out[0, 0, 0] = 100 + value
            stages.replay((), 0)
    assert gemm.out[0, 0, 0] == 102
    assert outcomes(judge(device)[0]) == {("unresolved", None)}


def test_a_faulty_witness_that_finishes_last_is_outvoted_too(device, place, gemm):
    """On a GPU all three sit down before any has voted."""
    place([0], [3], [4], [6], [8])
    with device.stages(gemm) as stages:
        stages.checksum(())
        stages.product((), check=True, audit=range(1))
        for _ in range(3):
            stages.scratch.suspects[layout.STATE.value] &= ~layout.DECIDED.value
            stages.replay(arm(Fault(sm=8, bit=30)), 0)
    rulings, tally = judge(device)
    assert (outcomes(rulings), tally.named) == ({("outvoted", 8)}, set())
