"""The ways in which a bare majority would blame a healthy SM or write wrong data."""

import pytest
import torch

from corechecker.datatypes.limit import Grade
from corechecker.faults import Fault
from tests.contract.support import (
    healthy_result,
    judge,
    outcomes,
    random_gemm,
    run,
    same_bits,
    spread_gemm,
)


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
@pytest.mark.parametrize("operand", ["a", "b"])
def test_a_non_finite_operand_is_replayed_and_cleared(device, path, operand, value):
    gemm = random_gemm(device, "bf16", (1, 70, 72, 64))  # the padding sees inf * 0
    getattr(gemm, operand)[0, 3, 5] = value
    run(device, gemm)
    ledger = device.drain()
    assert ledger.replayed > 0
    assert (ledger.ballots, ledger.unwitnessed) == ((), 0)
    assert torch.equal(gemm.out.isfinite(), (gemm.a @ gemm.b).isfinite())
    assert (ledger.non_finite, device.drain().non_finite) == ((0,), ())


def test_fp16_overflow_is_no_finding(device, path):
    gemm = random_gemm(device, "fp16", (1, 128, 128, 64))
    gemm.a, gemm.b = gemm.a * 200, gemm.b * 200
    run(device, gemm, audit=True)
    assert gemm.out.isinf().any()
    assert judge(device)[0] == []


def test_a_fault_beside_nan_data_is_still_repaired(device, path):
    gemm, sm = spread_gemm(device, waves=2), device.sms[4]
    gemm.a[0, ::16, 0] = torch.nan
    healthy = healthy_result(device, gemm)
    for call in range(2):  # in the fused product, the first only has the SM watched
        run(device, gemm, Fault(sm=sm, bit=30), call=call)
        assert torch.equal(gemm.out.nan_to_num(), healthy.nan_to_num())
    assert judge(device)[1].losers == [sm]


@pytest.mark.parametrize("value", [100.0, torch.nan])
def test_an_operand_changed_after_the_product_is_unresolved_and_not_written(device, path, value):
    gemm = random_gemm(device, "bf16", (1, 128, 128, 64))
    healthy = healthy_result(device, gemm)
    run(device, gemm, audit=True, before_replay=lambda: gemm.a[0, 3, 5].fill_(value))
    assert same_bits(gemm.out, healthy)
    assert outcomes(judge(device)[0]) == {("unresolved", None)}


def test_an_addend_changed_after_the_product_is_unresolved_and_not_written(device, path):
    addend = "broadcast" if path == "fused" else "rows"
    gemm = random_gemm(device, "bf16", (1, 128, 128, 64), addend=addend)
    healthy = healthy_result(device, gemm)
    run(device, gemm, audit=True, before_replay=lambda: gemm.addend[0, 3, 5].add_(100))
    assert same_bits(gemm.out, healthy)
    assert outcomes(judge(device)[0]) == {("unresolved", None)}


def test_an_operand_changed_before_the_product_is_unexplained(device):
    gemm = random_gemm(device, "bf16", (1, 128, 128, 64))
    run(device, gemm, before_product=lambda: gemm.a[0, 3, 5].fill_(100))
    assert outcomes(judge(device)[0]) == {("unexplained", None)}


def test_an_output_changed_in_memory_is_repaired_and_blames_nobody(device, path):
    gemm = random_gemm(device, "bf16", (1, 128, 128, 64))
    healthy = healthy_result(device, gemm)
    for call in range(3):
        run(device, gemm, call=call, audit=True, before_replay=lambda: gemm.out[0, 3, 5].neg_())
        assert same_bits(gemm.out, healthy)
    rulings, tally = judge(device)
    assert [(ruling.outcome, ruling.loser) for ruling in rulings] == [("repaired", None)] * 3
    assert tally.losers == []


def test_a_change_too_small_for_the_checksum_names_no_sm(device):
    gemm = random_gemm(device, "fp32", (1, 32, 64, 64))
    run(device, gemm, audit=True, before_replay=lambda: gemm.a[0, 3, 5].add_(1e-5))
    rulings, tally = judge(device)
    assert rulings
    assert tally.named == set()


def test_a_faulty_witness_is_outvoted(device):
    gemm, rulings = random_gemm(device, "fp32", (1, 32, 64, 64)), []
    healthy = healthy_result(device, gemm)
    for attempt in range(1000):
        sm = device.sms[attempt % len(device.sms)]
        run(device, gemm, Fault(sm=sm, bit=30), audit=True)
        assert same_bits(gemm.out, healthy)
        rulings, tally = judge(device)
        assert set(tally.losers) <= {sm}
        if ("outvoted", sm) in outcomes(rulings):
            return
        device.restrict(watched=(), quarantined=())
    pytest.fail("the faulty SM never witnessed")


def test_a_faulty_owner_with_a_faulty_witness_is_still_repaired(device):
    """Two witnesses would leave three different results."""
    gemm = spread_gemm(device, "fp32", waves=2)
    healthy = healthy_result(device, gemm)
    for attempt in range(400):
        pair = [device.sms[attempt % 6], device.sms[6 + attempt % 5]]
        device.restrict(watched=(), quarantined=())
        run(device, gemm, *(Fault(sm=sm, bit=30, seed=attempt) for sm in pair))
        assert same_bits(gemm.out, healthy)
        rulings, tally = judge(device)
        assert set(tally.losers) <= set(pair)
        if any(r.outcome == "outvoted" and r.ballot.rewritten for r in rulings):
            return
    if gemm.out.is_cuda:
        pytest.skip("the GPU never seated one faulty SM on the other's tile")
    pytest.fail("one faulty SM never witnessed the other")


def test_a_checksum_spoiled_by_the_faulty_sm_neither_blocks_the_repair_nor_is_a_finding(device):
    gemm = spread_gemm(device, "fp32", waves=2)
    healthy = healthy_result(device, gemm)
    for sm in device.sms * 8:
        device.restrict(watched=(), quarantined=())
        run(device, gemm, Fault(sm=sm, bit=27), audit=True)
        rulings, _ = judge(device)
        assert same_bits(gemm.out, healthy)
        assert outcomes(rulings) <= {("repaired", sm), ("outvoted", sm)}
        spoiled = (min(v.grade for v in r.ballot.votes) >= Grade.FAIL for r in rulings)
        if any(spoiled):
            return
    pytest.fail("no SM spoiled the checksum of its own tile")


@pytest.mark.parametrize(
    "change",
    [
        lambda bits: bits[0, :2].copy_(bits[0, :2].flip(0)),
        lambda bits: bits[:2, :2].add_(bits.new_tensor([[1, -1], [-1, 1]])),
        lambda bits: bits[:2, :2].bitwise_xor_(bits.new_tensor(-(2**15))),
    ],
    ids=["swap", "cancelling", "four signs"],
)
def test_the_fingerprint_is_not_linear(device, change):
    gemm = random_gemm(device, "bf16", (1, 32, 64, 64))
    healthy = healthy_result(device, gemm)
    run(device, gemm, audit=True, before_replay=lambda: change(gemm.out[0].view(torch.int16)))
    assert same_bits(gemm.out, healthy)


def test_the_fingerprint_makes_nans_alike(device):
    gemm = random_gemm(device, "bf16", (1, 32, 64, 64))
    gemm.a[0, 0, 0] = torch.nan
    run(device, gemm, before_replay=lambda: gemm.out.view(torch.int16)[0, 0].fill_(-2))
    assert judge(device)[0] == []


def test_without_witnesses_an_audit_is_skipped_but_a_suspect_or_a_doubt_is_not(device):
    gemm = random_gemm(device, "bf16", (1, 32, 64, 64))

    def unwitnessed(witnesses, meddle=lambda: None):
        def shut_out():
            meddle()
            device.restrict(watched=(), quarantined=set(device.sms) - set(witnesses))

        device.restrict(watched=(), quarantined=())
        run(device, gemm, audit=True, before_replay=shut_out)
        ledger = device.drain()
        assert (ledger.ballots, ledger.replayed) == ((), 0)
        return ledger.unwitnessed

    assert unwitnessed([]) == unwitnessed(device.sms[-2:]) == 0
    # A lone witness sees a wrong tile. At most one of these two TPCs is the owner's.
    lone = (device.sms[-2:], device.sms[-4:-2])
    assert max(unwitnessed(tpc, gemm.out.neg_) for tpc in lone * 2) == 1
    gemm.a[0, 0, 0] = torch.nan
    assert unwitnessed([]) == 1


def test_with_two_tpcs_one_witness_clears_a_tile_that_it_confirms_and_no_other(device, path):
    gemm = spread_gemm(device)
    gemm.a[0, :, 0] = torch.nan
    device.restrict(watched=(), quarantined=device.sms[4:])
    run(device, gemm)
    assert device.drain().unwitnessed == 0
    tiles = run(device, gemm, before_replay=gemm.out.zero_)
    assert device.drain().unwitnessed == tiles
