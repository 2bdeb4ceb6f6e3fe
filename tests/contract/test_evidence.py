"""The size of an error, the capture of a failing tile, and its replay on every SM."""

import dataclasses
import math

import pytest
import torch

from corechecker.datatypes.fault import Fault, arm
from corechecker.datatypes.probes import TileProbe
from corechecker.devices.simulated.arithmetic import error_of
from corechecker.diagnostics import evidence
from corechecker.diagnostics.scan import Scanner
from tests.contract.support import (
    PRECISIONS,
    emulated_in_ci,
    everywhere,
    healthy_result,
    random_gemm,
    run,
    same_bits,
    spread_gemm,
)


@pytest.mark.parametrize(
    ("value", "error", "other_way"), [(16.0, 1.75, 0.875), (math.nan, math.inf, math.inf)]
)
def test_a_ballot_has_the_size_of_the_error(device, value, error, other_way):
    gemm = random_gemm(device, "bf16", (1, 8, 8, 8))
    gemm.a[0], gemm.b[0] = torch.eye(8), torch.eye(8) * torch.arange(1, 9)
    run(device, gemm, audit=True, before_replay=lambda: gemm.out[0, 1, 1].fill_(value))
    (ballot,) = device.drain().ballots
    assert ballot.error == error
    # Had the others confirmed the stored tile, this witness would be measured against that.
    lone = ballot.votes[0]
    confirming = dataclasses.replace(lone, result=lone.stored)
    assert dataclasses.replace(ballot, votes=(lone, confirming, confirming)).error == other_way
    assert dataclasses.replace(ballot, votes=(confirming, confirming)).error is None


@pytest.mark.parametrize("kind", emulated_in_ci(["batched", "short", "rows", "depth"], "short"))
def test_the_operands_that_are_cut_give_the_tile(device, kind):
    gemm = random_gemm(device, "fp32", (1, 5, 70, 9) if kind == "short" else (2, 40, 9, 40))
    out = gemm.out
    if kind in ("rows", "depth"):
        gemm.ragged, gemm.offsets = kind, torch.tensor([15, 38], device=out.device).int()
        for shared in "a", "out" if kind == "rows" else "b":
            setattr(gemm, shared, getattr(gemm, shared)[:1].expand(2, -1, -1))
    with device.stages(gemm) as stages:
        stages.checksum(())
        stages.product((), check=True, audit=range(stages.tiles))
        out.mul_(2)
        stages.replay((), 0)
    elements = 0
    for ballot in device.drain().ballots:
        tile, (group, top, left) = evidence.cut(gemm, ballot), ballot.tile
        product = (tile.a @ tile.b).T if ballot.transposed else tile.a @ tile.b
        stored = gemm.out[group, top : top + len(product), left : left + product.shape[1]]
        assert error_of(product, stored.cpu()) < 1e-5
        elements += product.numel()
    assert elements == (38 * 9 if kind == "rows" else gemm.out.numel())


def test_a_healthy_device_is_never_looked_at_and_a_faulty_one_gives_one_file(device, tmp_path):
    gemm, collector, sm = spread_gemm(device), evidence.Collector(tmp_path), device.sms[2]
    healthy = healthy_result(device, gemm)
    assert not collector.wants(device)
    for call in range(2):
        run(device, gemm, Fault(sm=sm, bit=30), call=call)
        device.synchronize()
        if collector.wants(device):
            collector.capture(device, gemm, call, step=3)
    (path,) = tmp_path.iterdir()
    tile, metadata = evidence.read(path)
    assert [metadata[key] for key in ("device", "sm", "step")] == [device.id, str(sm), "3"]
    _, top, left = map(int, metadata["tile"].strip("[]").split(","))
    assert same_bits(tile.a, gemm.a[0, top : top + len(tile.a)].cpu())
    assert same_bits(tile.b, gemm.b[0, :, left : left + tile.b.shape[1]].cpu())
    assert same_bits(gemm.out, healthy)
    assert device.drain().ballots  # the look took nothing from the ledger


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_replay_names_the_sm_and_holds_the_rest_to_float64(device, precision):
    gemm = random_gemm(device, precision, (1, 40, 9, 70))
    gemm.a[0, 3, 3] = math.nan
    tile, sm = TileProbe(unit=precision, a=gemm.a[0].cpu(), b=gemm.b[0].cpu()), device.sms[1]
    site = "output" if precision == "fp16" else "accumulator"
    scanner = Scanner(device, arm(Fault(sm=sm, bit=0, site=site, rows=4)))
    scanner.examine(tile)
    assert (scanner.faulty, scanner.problems, len(scanner.symptoms)) == ({sm: [precision]}, [], 1)
    assert scanner.majority_error < 1e-5


def test_a_replay_shows_an_error_that_all_sms_share(device):
    scanner = Scanner(device, everywhere(device, kind="relative", rows=256, run=256))
    scanner.examine(TileProbe(unit="fp32", a=torch.ones(1, 1), b=torch.ones(1, 1)))
    assert [symptom.kind for symptom in scanner.symptoms] == ["common"]
