"""The emulated hardware itself goes wrong, under the kernels that ship. No fault is injected."""

import logging

import pytest
import torch
from torch import nn

import corechecker
from corechecker.devices import base, open_device
from corechecker.diagnostics import selftest
from corechecker.launch import arguments
from tests.contract.support import (
    healthy_result,
    judge,
    outcomes,
    random_gemm,
    run,
    same_bits,
    spread_gemm,
)
from tools.emulator.device import EmulatedDevice
from tools.emulator.problems import function_at

FORWARD = "rows", "columns", "rows"


@pytest.fixture
def device(emulator):
    return open_device(torch.device("cpu"))


@pytest.mark.parametrize(
    ("path", "unit"),
    [(path, unit) for path in ("general", "fused") for unit in ("wgmma", "load")]
    + [("fused", "store")],
)
def test_an_sm_with_a_defect_is_convicted_and_its_tiles_are_repaired(emulator, device, path, unit):
    tiling = (device.fused_tilings if path == "fused" else device.tilings)("bf16")["small"]
    gemm = spread_gemm(device, waves=2, layouts=FORWARD)
    healthy = healthy_result(device, gemm)
    emulator.set_defect(unit, [5])
    for call in range(3):
        run(device, gemm, tiling=tiling, call=call)
        assert same_bits(gemm.out, healthy)
    rulings, tally = judge(device)
    assert (tally.losers, tally.convicted) == ([5], {5})
    assert outcomes(rulings) <= {("repaired", 5), ("outvoted", 5)}


@pytest.mark.parametrize("load", range(8))
def test_one_corrupt_copy_of_an_operand_is_repaired(emulator, device, load):
    """Of A and of B, in steps that the tile encodes itself and in those that another does."""
    gemm = random_gemm(device, "bf16", (1, 128, 128, 256), FORWARD)
    healthy, passed = healthy_result(device, gemm), set()
    tiling = device.fused_tilings("bf16")["small"]
    for sm in device.sms:
        emulator.set_defect("load", [sm], after=load, times=1)
        device.restrict(watched=(), quarantined=())
        run(device, gemm, tiling=tiling, before_replay=lambda: emulator.set_defect(None, ()))
        assert same_bits(gemm.out, healthy)
        rulings, tally = judge(device)
        assert outcomes(rulings) <= {("repaired", sm)}
        assert tally.named == set()
        passed.update(ruling.ballot.owner_grade.name for ruling in rulings)
    assert passed and passed <= {"DOUBT", "FAIL"}  # noqa: PT018


def test_a_tile_that_encodes_its_own_corrupt_copy_is_found_through_its_neighbours(emulator, device):
    gemm = random_gemm(device, "bf16", (1, 128, 192, 64), FORWARD)
    healthy, tiling = healthy_result(device, gemm), device.fused_tilings("bf16")["small"]
    device.restrict(watched=(), quarantined=device.sms[1:])  # so SM 0 begins with the first tile
    emulator.set_sms(12, free=[0])
    emulator.set_defect("load", [0], times=1)

    def free_the_others():
        emulator.set_sms(12)
        device.restrict(watched=(), quarantined=())

    run(device, gemm, tiling=tiling, before_replay=free_the_others)
    assert same_bits(gemm.out, healthy)
    (ruling,) = judge(device)[0]
    assert (ruling.outcome, ruling.loser, ruling.ballot.tile) == ("repaired", 0, (0, 0, 0))
    assert (ruling.ballot.owner_grade.name, ruling.ballot.contested) == ("DOUBT", True)


def test_an_operand_that_changes_while_the_product_runs_names_no_sm(emulator, device):
    gemm, seen = random_gemm(device, "bf16", (1, 256, 384, 192), FORWARD), set()
    for after in range(0, 144, 5):
        device.restrict(watched=(), quarantined=())
        emulator.set_defect("memory", device.sms, after=after, times=1)
        run(device, gemm, tiling=device.fused_tilings("bf16")["small"])
        rulings, tally = judge(device)
        assert tally.named == set()
        seen.update(ruling.outcome for ruling in rulings)
    assert {"repaired", "unresolved"} <= seen


@pytest.fixture
def as_a_gpu(emulator, monkeypatch):
    """A step of one fused product, on a device that must pass the self-test."""
    monkeypatch.setattr(EmulatedDevice, "needs_selftest", True)
    monkeypatch.setattr(base, "_said", set())
    selftest._failures.cache_clear()
    a, b = torch.randn(2, 128, 208).bfloat16()

    def step():
        with corechecker.protect(nn.Identity()) as checker, checker.step():
            out = a @ b.T
        torch.testing.assert_close(out.float(), a.float() @ b.float().T, rtol=2**-7, atol=1e-2)
        return checker.report()

    yield step
    selftest._failures.cache_clear()


@pytest.mark.parametrize("sms", [[5], [0, 1, 2, 3, 4, 5]], ids=["one SM", "half of them"])
def test_a_gpu_that_is_bad_from_the_start_is_convicted(emulator, as_a_gpu, sms):
    emulator.set_defect("wgmma", sms)
    with pytest.raises(corechecker.CorruptionError) as caught:
        as_a_gpu()
    assert sorted(f.sm for f in caught.value.findings if f.check == "selftest") == sms
    assert f"SM {sms[0]} is convicted" in str(caught.value)


def test_a_gpu_that_is_wrong_on_every_sm_is_not_accused(emulator, as_a_gpu):
    emulator.set_defect("wgmma", emulator.sms)
    with pytest.raises(corechecker.CheckError, match="No SM is to blame"):
        as_a_gpu()


def wrong_everywhere(emulator, monkeypatch):
    def edit(instruction):
        if function_at(*instruction.source) == "sum_half":
            instruction.name = instruction.name.replace("mul.f32", "add.f32")

    emulator.edit = edit


def not_importable(emulator, monkeypatch):
    monkeypatch.setattr(arguments, "_fused", lambda: __import__("triton.no_gluon"))


@pytest.mark.parametrize("flaw", [wrong_everywhere, not_importable])
def test_a_broken_fused_kernel_is_given_up(emulator, as_a_gpu, monkeypatch, caplog, flaw):
    flaw(emulator, monkeypatch)
    with caplog.at_level(logging.WARNING, "corechecker"):
        reports = as_a_gpu(), as_a_gpu()
    assert [(report.findings, report.gemms_checked) for report in reports] == [([], 1)] * 2
    assert caplog.text.count("fused kernel cannot be used") == 1
