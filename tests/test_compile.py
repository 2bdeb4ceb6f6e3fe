"""The kernels compile for Ampere, Hopper and Blackwell, with no GPU."""

import itertools
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn

from corechecker.kernels.blocks import census_kernel
from corechecker.records.fault import Fault, arm
from corechecker.records.gemm import DTYPES, Gemm
from corechecker.records.tiling import Tiling, tilings_for
from scripts.added_work import added_work
from scripts.offline import OfflineDevice, checking_on, flaws

ROOT = Path(__file__).parent.parent
CAPABILITIES = [80, 90, 100]
FORMS = ["plain", "addend", "rows", "depth"]
KERNELS = ["encode_kernel", "expect_kernel", "product_kernel", "replay_kernel"]
MATRIX_INSTRUCTION = {80: "HMMA", 90: "HGMMA", 100: "UTCHMMA"}
TABLE = [
    (capability, precision, name)
    for capability in CAPABILITIES
    for precision in DTYPES
    for name in tilings_for(capability, precision)
]


def pytest_generate_tests(metafunc):
    """Every entry of the table is compiled, and every form and injection on each architecture."""
    if "form" not in metafunc.fixturenames:
        return
    if metafunc.config.option.all_variants:
        cases = [(*e, f, i) for e, f, i in itertools.product(TABLE, FORMS, [False, True])]
    else:
        cases = [(*entry, "plain", False) for entry in TABLE]
        for capability in CAPABILITIES:
            cases += [
                (capability, "bf16", "large", "rows", False),
                (capability, "tf32", "small", "depth", False),
                (capability, "bf16", "small", "addend", True),
            ]
    metafunc.parametrize(("capability", "precision", "name", "form", "injecting"), cases)


def sample(precision, form, size=512):
    groups = 1 if size == 1 or form in ("plain", "addend") else 2
    a = torch.empty(groups, size, size, dtype=DTYPES[precision])
    ragged = form in ("rows", "depth")
    return Gemm(
        a=a.mT if form == "depth" else a,
        b=a if form == "depth" else a.mT,
        out=a,
        precision=precision,
        addend=a[0, 0].expand_as(a) if form == "addend" else None,
        alpha=2 if form == "addend" else 1,
        ragged=form if ragged else "none",
        offsets=torch.zeros(groups, dtype=torch.int32) if ragged else None,
    )


def launch(capability, gemm, name="small", injecting=False):
    """Loading fails, as on a GPU, for a kernel that exceeds the shared memory."""
    device, faults = OfflineDevice(capability), arm(Fault(sm=0)) if injecting else ()
    with device.stages(gemm, device.tilings(gemm.precision)[name]) as stages:
        stages.checksum(faults)
        stages.product(faults, check=True)
        stages.replay(faults, 0)
        if injecting:
            stages.product(faults, check=False)
    assert [binary.name for binary in device.launched[:4]] == KERNELS
    return device.launched


def test_variant(capability, precision, name, form, injecting):
    product = launch(capability, sample(precision, form), name, injecting)[2]
    assert ("FFMA" if precision == "fp32" else MATRIX_INSTRUCTION[capability]) in product.sass
    reads_of_the_sm = product.sass.count("SR_VIRTUALSMID") + product.sass.count("SR_VIRTID")
    assert reads_of_the_sm >= 2  # before a tile and after it
    by_tma = capability >= 90 and precision in ("bf16", "fp16") and form in ("plain", "addend")
    assert ("UTMALDG" in product.sass) == by_tma


def test_sizes_and_strides_of_one_which_triton_turns_into_constants():
    assert "UTMALDG" not in launch(90, sample("bf16", "addend", size=1))[2].sass


def test_the_largest_tiling_for_other_gpus_fits_their_shared_memory():
    assert all(b.shared_memory <= 101376 for b in launch(86, sample("bf16", "plain"), "large"))


def test_injection_is_compiled_out_when_off():
    sound, faulty = (launch(90, sample("bf16", "addend"), injecting=on)[:4] for on in (False, True))
    assert all(len(s.sass) < len(f.sass) for s, f in zip(sound, faulty, strict=True))


def test_the_product_and_the_replay_fuse_no_multiply_with_an_add():
    """Fused in one and not in the other, a healthy tile would lose its vote."""
    gemm = sample("bf16", "addend")
    gemm.out = gemm.out.float()
    elements_of_a_thread = 32
    assert all(b.sass.count("FFMA") < elements_of_a_thread for b in launch(90, gemm)[2:])


@pytest.mark.parametrize("target", CAPABILITIES)
def test_census(target):
    device = OfflineDevice(target)
    with device.current():
        census_kernel[(4,)](torch.zeros(5, dtype=torch.int32), num_warps=8)
    assert [binary.name for binary in device.launched] == ["census_kernel"]


@pytest.mark.parametrize("target", CAPABILITIES)
def test_fifty_sequence_lengths_compile_nothing_that_the_first_did_not(target):
    """All three passes of a linear layer, which also compiles the kernels that share encodings."""
    device = OfflineDevice(target)
    weight = torch.empty(2048, 2048, dtype=torch.bfloat16, requires_grad=True)
    compiled = []
    with checking_on(device, nn.Identity()):
        for length in range(2048, 2048 + 50 * 123, 123):
            x = torch.empty(length, 2048, dtype=torch.bfloat16, requires_grad=True)
            torch.autograd.grad(nn.functional.linear(x, weight), (x, weight), torch.empty_like(x))
            compiled.append(len({id(binary) for binary in device.launched}))
    assert compiled == [10] * 50  # four kernels, then three for each GEMM that reuses an encoding


def test_sharing_keeps_the_added_bytes_and_memory_down():
    work = added_work("llama3.2-1b")
    assert (work.gemms, round(work.bytes_unshared / 1e9)) == (339, 32)
    assert work.bytes < 20e9
    assert work.memory < 256 * 2**20


def test_the_compile_report_finds_each_flaw():
    def flaws_of(tiling):
        device = OfflineDevice(90)
        with device.stages(sample("bf16", "plain"), tiling) as stages:
            stages.product((), check=True)
        return flaws(device.launched[0], tiling)

    small = tilings_for(90, "bf16")["small"]
    assert flaws_of(small) == []
    assert flaws_of(small._replace(stages=1)) == ["not pipelined"]
    assert flaws_of(small._replace(resident=16)) == ["exceeds shared memory"]
    assert "lacks HGMMA" in flaws_of(small._replace(rows=16))
    assert "spills" in flaws_of(Tiling(128, 256, 32, 4, 2, 1))


@pytest.mark.skipif(torch.cuda.is_available(), reason="the stub must not meet a real driver")
def test_tritons_real_launcher_gets_every_argument_to_its_place():
    subprocess.run([sys.executable, "-m", "tests.stub_launch"], cwd=ROOT, check=True)
