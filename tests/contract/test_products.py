"""Healthy products are right, and raise no alarm."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.ledger import Ledger
from corechecker.faults import Fault
from tests.contract.support import (
    LAYOUTS,
    PRECISIONS,
    assert_accurate,
    emulated_in_ci,
    everywhere,
    judge,
    matrix,
    random_gemm,
    run,
    same_bits,
)

CASES = {
    "forward": {"shape": (1, 96, 128, 192), "layouts": ("rows", "columns", "rows")},
    "wgrad": {"shape": (1, 64, 80, 1200), "layouts": ("columns", "rows", "rows")},
    "odd": {"shape": (3, 37, 67, 71), "layouts": ("offset", "strided", "columns")},
    "bias": {"shape": (1, 96, 128, 192), "addend": "broadcast", "alpha": -0.5, "beta": 3.0},
}


def assert_quiet(device):
    ledger = device.drain()
    assert ledger == Ledger(ballots=(), replayed=0, unwitnessed=0, overflowed=0, miscounted=0)


@pytest.mark.parametrize(
    ("case", "precision"),
    [
        pytest.param(c, p, marks=[] if c == "bias" or p == "bf16" else pytest.mark.slow_to_emulate)
        for c, p in itertools.product(CASES, PRECISIONS)
    ],
)
def test_product_is_accurate_and_passes_its_checksum(device, case, precision):
    gemm = random_gemm(device, precision, **CASES[case])
    device.checked_gemm(gemm, 0)
    assert_accurate(device, gemm)
    assert_quiet(device)


THIN = [(1, 1, 1, 1), (1, 1, 70, 9), (2, 40, 1, 3), (1, 3, 1100, 1)]


@pytest.mark.parametrize("shape", emulated_in_ci(THIN, THIN[0]))
def test_thin_shapes(device, shape):
    gemm = random_gemm(device, "bf16", shape)
    device.checked_gemm(gemm, 0)
    assert_accurate(device, gemm)
    assert_quiet(device)


@pytest.mark.slow_to_emulate
@given(
    precision=st.sampled_from(PRECISIONS),
    shape=st.tuples(
        st.integers(1, 3), st.integers(1, 70), st.integers(1, 140), st.integers(1, 150)
    ),
    layouts=st.tuples(*[st.sampled_from([*LAYOUTS, "broadcast"])] * 2, st.sampled_from(LAYOUTS)),
    addend=st.sampled_from([None, "broadcast", *LAYOUTS]),
    alpha=st.sampled_from([1.0, -2.5]),
    beta=st.sampled_from([1.0, 0.25]),
)
def test_any_shape_stride_and_dtype(device, precision, shape, layouts, addend, alpha, beta):
    torch.manual_seed(0)
    gemm = random_gemm(device, precision, shape, layouts, addend, alpha=alpha, beta=beta)
    tiles = run(device, gemm, audit=True)
    assert_accurate(device, gemm, strict=gemm.out.element_size() == 2)
    ledger = device.drain()
    assert (ledger.ballots, ledger.replayed) == ((), tiles)


def test_nothing_is_written_outside_the_output(device):
    gemm = random_gemm(device, "bf16", (2, 37, 67, 20))
    frame = gemm.out.new_full((4, 39, 69), 7)
    run(device, dataclasses.replace(gemm, out=frame[1:-1, 1:-1, 1:-1]), audit=True)
    frame[1:-1, 1:-1, 1:-1] = 7
    assert (frame == 7).all()


def test_fp32_output_of_bf16_operands(device):
    gemm = random_gemm(device, "bf16", (1, 48, 80, 96))
    gemm.out = gemm.out.float()
    run(device, gemm, audit=True)
    assert_accurate(device, gemm)
    assert device.drain().ballots == ()


@pytest.mark.parametrize("precision", ["bf16", "fp32"])
def test_checks_and_a_dormant_fault_leave_the_bits_alone(device, precision):
    gemm = random_gemm(device, precision, (1, 96, 128, 192))
    device.checked_gemm(gemm, 0)
    checked = gemm.out.clone()
    device.unchecked_gemm(gemm, everywhere(device, rate=0))
    assert same_bits(gemm.out, checked)


@pytest.mark.parametrize("huge", ["a", "b", "out"])
def test_offsets_past_two_to_the_31(device, huge):
    gemm = random_gemm(device, "bf16", (1, 3, 3, 3))
    far = gemm.a.new_empty(2**31 + 16).as_strided((1, 3, 3), (0, 2**30, 1))  # pages stay untouched
    setattr(gemm, huge, far.copy_(getattr(gemm, huge)))
    run(device, gemm, audit=True)
    assert_accurate(device, gemm)
    assert device.drain().ballots == ()


@pytest.mark.parametrize(
    ("precision", "a_scale", "b_scale"),
    [("fp16", 1e-3, 1e4), ("fp16", 100, 1e-6), ("bf16", 1e-12, 1e-3), ("bf16", 1e10, 1e3)],
)
def test_ordinary_magnitudes_need_no_replay(device, precision, a_scale, b_scale):
    gemm = random_gemm(device, precision, (1, 96, 128, 192))
    gemm.a, gemm.b = gemm.a * a_scale, gemm.b * b_scale
    device.checked_gemm(gemm, 0)
    assert_accurate(device, gemm)
    assert_quiet(device)


@pytest.mark.parametrize(
    "scales", [(1e-30, 1), (1e-30, 1e20), (1e-20, 1e-20), (1e18, 1e18), (0, 1)]
)
def test_extreme_magnitudes_are_no_finding(device, scales):
    gemm = random_gemm(device, "bf16", (1, 96, 128, 192))
    gemm.a, gemm.b = gemm.a * scales[0], gemm.b * scales[1]
    device.checked_gemm(gemm, 0)
    assert judge(device)[0] == []


def test_cancelling_terms_are_no_finding(device):
    gemm = random_gemm(device, "bf16", (1, 32, 64, 4096))
    gemm.a.abs_()[:, :, 2048:] *= -1
    gemm.b.abs_()
    device.checked_gemm(gemm, 0)
    assert judge(device)[0] == []


def ragged_gemm(device, ragged, ends):
    """The Gemm, and for each group the dense product that it stands for."""
    groups, size = len(ends), 112
    m, n, k = (size, 80, 48) if ragged == "rows" else (48, 80, size)
    a = matrix(device, torch.bfloat16, (1, m, k), "rows" if ragged == "rows" else "columns")
    b = matrix(device, torch.bfloat16, (groups if ragged == "rows" else 1, k, n))
    out = a.new_full((1 if ragged == "rows" else groups, m, n), 7)
    a, b, out = (x.expand(groups, -1, -1) for x in (a, b, out))
    offsets = torch.tensor(ends, dtype=torch.int32, device=a.device)
    dense = []
    for group, span in enumerate(map(slice, [0, *ends], ends)):
        rows, depth = (span, slice(None)) if ragged == "rows" else (slice(None), span)
        one = slice(group, group + 1)
        dense.append(
            Gemm(a=a[one, rows, depth], b=b[one, depth], out=out[one, rows], precision="bf16")
        )
    return Gemm(a=a, b=b, out=out, precision="bf16", ragged=ragged, offsets=offsets), dense


@pytest.mark.parametrize("ragged", ["rows", "depth"])
@given(ends=st.lists(st.integers(0, 112), min_size=2, max_size=5).map(sorted))
def test_ragged_groups(device, ragged, ends):
    gemm, dense = ragged_gemm(device, ragged, ends)
    device.checked_gemm(gemm, 0)
    assert_quiet(device)
    for part in dense:
        if part.out.numel():
            assert_accurate(device, part)
    if ragged == "rows":
        assert (gemm.out[0, ends[-1] :] == 7).all()


@pytest.mark.parametrize("ragged", ["rows", "depth"])
def test_ragged_tiles_are_repaired(device, ragged):
    gemm, _ = ragged_gemm(device, ragged, [5, 5, 70, 112])
    run(device, gemm)
    healthy = gemm.out.clone()
    for sm in device.sms:
        run(device, gemm, Fault(sm=sm, bit=30))
        assert same_bits(gemm.out, healthy)
        if any(ruling.outcome == "repaired" for ruling in judge(device)[0]):
            return
    pytest.fail("no fault struck")


@pytest.mark.parametrize("ragged", ["rows", "depth"])
def test_offsets_beyond_the_tensor_stop_at_its_end(device, ragged):
    gemm, dense = ragged_gemm(device, ragged, [40, 112, 112])
    gemm.offsets[1:] = 10**6
    device.checked_gemm(gemm, 0)
    assert_accurate(device, dense[1])


def test_few_rows_are_repaired_and_reported_in_their_own_terms(device):
    """The kernels compute such a product transposed."""
    gemm = random_gemm(device, "bf16", (1, 8, 400, 64), addend="broadcast")
    with device.stages(gemm) as stages:
        stages.checksum(())
        stages.product(everywhere(device, bit=30), check=True)
        stages.replay((), 0)
    assert_accurate(device, gemm)
    tiles = [ballot.tile for ballot in device.drain().ballots]
    assert len(tiles) == stages.tiles > 1
    assert {tile[:2] for tile in tiles} == {(0, 0)}


def test_scratch_is_clean_whatever_ran_before(device):
    large, small = (random_gemm(device, "bf16", (1, m, 64, 64)) for m in (200, 40))
    for gemm in (small, large, small, small, large):
        device.checked_gemm(gemm, 0)
        with device.stages(large) as abandoned:
            abandoned.checksum(())
        device.checked_gemm(gemm, 0)
        device.unchecked_gemm(small)
    assert_quiet(device)
