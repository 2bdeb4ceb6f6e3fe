"""The kernels compile for Ampere, Hopper and Blackwell, with no GPU."""

import itertools

import pytest
import torch

from corechecker.kernels.blocks import census_kernel
from corechecker.records.fault import Fault, arm
from corechecker.records.gemm import DTYPES, Gemm
from corechecker.records.tiling import TILINGS
from scripts.offline import OfflineDevice

CAPABILITIES = [80, 90, 100]
FORMS = ["plain", "addend", "rows", "depth"]
TABLE = [(precision, tiling) for precision in TILINGS for tiling in TILINGS[precision]]
KERNELS = ["encode_kernel", "expect_kernel", "product_kernel", "replay_kernel"]
MATRIX_INSTRUCTION = {80: "HMMA", 90: "HGMMA", 100: "UTCHMMA"}


def pytest_generate_tests(metafunc):
    """Each tiling is compiled as it trains, and with injection in one more form, by turns."""
    if "form" not in metafunc.fixturenames:
        return
    if metafunc.config.option.all_variants:
        cases = list(itertools.product(CAPABILITIES, TABLE, FORMS, [False, True]))
    else:
        cases = [
            (capability, entry, *extras)
            for i, capability in enumerate(CAPABILITIES)
            for j, entry in enumerate(TABLE)
            for extras in (("plain", False), (FORMS[1 + (i + j) % 3], True))
        ]
    metafunc.parametrize(
        ("capability", "precision", "tiling", "form", "injecting"),
        [(capability, *entry, form, injecting) for capability, entry, form, injecting in cases],
        ids=lambda value: "x".join(map(str, value[:3])) if isinstance(value, tuple) else None,
    )


def sample(precision, form, size=512):
    a = torch.empty(2, size, size, dtype=DTYPES[precision])[: 1 if size == 1 else 2]
    ragged = form in ("rows", "depth")
    return Gemm(
        a=a.mT if form == "depth" else a,
        b=a if form == "depth" else a.mT,
        out=a,
        precision=precision,
        addend=a[0, 0].expand_as(a) if form == "addend" else None,
        ragged=form if ragged else "none",
        offsets=torch.zeros(len(a), dtype=torch.int32) if ragged else None,
    )


def launch(capability, gemm, tiling, faults):
    device, faults = OfflineDevice(capability), arm(*faults)
    with device.stages(gemm, tiling) as stages:
        stages.checksum(faults)
        stages.product(faults, check=True)
        stages.replay(faults, 0)
        if faults:
            stages.product(faults, check=False)
    assert [binary.name for binary in device.launched[:4]] == KERNELS
    return device.launched


def test_variant(capability, precision, tiling, form, injecting):
    faults = [Fault(sm=0)] if injecting else []
    _, _, product, replay, *_ = launch(capability, sample(precision, form), tiling, faults)
    instruction = "FFMA" if precision == "fp32" else MATRIX_INSTRUCTION[capability]
    for sass in (product.sass(), replay.sass()):
        assert instruction in sass
        assert sass.count("SR_VIRTUALSMID") + sass.count("SR_VIRTID") >= 2  # before and after


@pytest.mark.parametrize("kind", ["addend", "rows", "depth"])
def test_sizes_of_one_which_triton_turns_into_constants(kind):
    assert len(launch(90, sample("bf16", kind, size=1), None, [Fault(sm=0)])) == 5


def test_the_tilings_for_small_shared_memory_fit_it():
    tiling = OfflineDevice(86).tilings("bf16")[0]
    assert all(b.shared_memory <= 101376 for b in launch(86, sample("bf16", "plain"), tiling, []))


def test_injection_is_compiled_out_when_off():
    gemm = sample("bf16", "plain")
    sound, faulty = (launch(90, gemm, None, faults)[:4] for faults in ([], [Fault(sm=0)]))
    assert all(len(s.sass()) < len(f.sass()) for s, f in zip(sound, faulty, strict=True))


@pytest.mark.parametrize("target", CAPABILITIES)
def test_census(target):
    device = OfflineDevice(target)
    with device.current():
        census_kernel[(4,)](torch.zeros(5, dtype=torch.int32), num_warps=8)
    assert [binary.name for binary in device.launched] == ["census_kernel"]
