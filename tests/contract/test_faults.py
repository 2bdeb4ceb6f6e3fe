"""Every fault model does what it says, in the kernels and in the simulator alike."""

import pytest
import torch
from torch import nn

import corechecker
from corechecker.devices import open_device
from corechecker.faults import Fault, inject
from tests.contract.support import everywhere, healthy_result, judge, random_gemm, run, spread_gemm


def struck(device, precision="fp32", **options):
    """One 32 x 48 tile, healthy and with the fault."""
    gemm, results = random_gemm(device, precision, (1, 32, 48, 64)), []
    for faults in (everywhere(device, rate=0), everywhere(device, **options)):
        with device.stages(gemm, device.tilings(precision)["small"]) as stages:
            stages.product(faults, check=False)
        results.append(gemm.out[0].clone())
    return results


def flipped(x, mask):
    return (x.view(torch.int32) ^ mask).view(torch.float32)


KINDS = {
    "two bits": ({"bit": 20, "bits": 2}, lambda x, tile: flipped(x, 3 << 20)),
    "relative": ({"kind": "relative", "size": 1e-3}, lambda x, tile: x * 1.001),
    "offset": (
        {"kind": "offset", "size": 0.5},
        lambda x, tile: x + tile.square().mean().sqrt() / 2,
    ),
    "zero": ({"kind": "zero"}, lambda x, tile: x * 0),
    "sign": ({"kind": "sign"}, lambda x, tile: -x),
    "inf": ({"kind": "inf"}, lambda x, tile: x + torch.inf),
    "nan": ({"kind": "nan"}, lambda x, tile: x + torch.nan),
}


@pytest.mark.parametrize("kind", KINDS)
def test_kind(device, kind):
    options, effect = KINDS[kind]
    healthy, faulty = struck(device, **options)
    hit = healthy != faulty
    assert hit.sum() == 1
    torch.testing.assert_close(faulty[hit], effect(healthy[hit], healthy), equal_nan=True)


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_stuck_at_1_on_the_output(device, precision):
    options = {"kind": "stuck_at_1", "site": "output", "bit": 14, "rows": 32, "columns": 48}
    healthy, faulty = struck(device, precision, **options)
    assert torch.equal(faulty.view(torch.int16), healthy.view(torch.int16) | 1 << 14)


def test_periodic_runs_of_four(device):
    healthy, faulty = struck(device, kind="sign", rows=2, columns=3, run=4)
    rows, columns = (healthy != faulty).nonzero().T.tolist()
    assert [row - rows[0] for row in rows] == [0] * 12 + [16] * 12
    assert [column - columns[0] for column in columns] == [
        0,
        1,
        2,
        3,
        16,
        17,
        18,
        19,
        32,
        33,
        34,
        35,
    ] * 2


def test_a_period_sets_the_distance_and_leaves_the_start_to_chance(device):
    starts = set()
    for seed in range(6):
        healthy, faulty = struck(device, kind="sign", columns=4, period=8, seed=seed)
        columns = (healthy != faulty).nonzero()[:, 1]
        assert (columns - columns[0]).tolist() == [0, 8, 16, 24]
        starts.add(int(columns[0]))
    assert max(starts) >= 8


@pytest.mark.parametrize("gemm", ["checksum", "vendor"])
def test_onset_spares_the_first_gemms(torch_device, gemm):
    x = torch.randn(32, 64, device=torch_device)
    faults = [Fault(sm=sm, onset=2, kind="nan") for sm in open_device(torch_device).sms]
    with corechecker.protect(nn.Identity(), gemm=gemm), inject(*faults):
        assert [bool((x @ x.T).isnan().any()) for _ in range(4)] == [False, False, True, True]


def test_only_one_range_of_values(device):
    healthy, faulty = struck(device, kind="sign", rows=32, columns=48, magnitudes=(2, 4))
    assert torch.equal(healthy != faulty, (healthy.abs() >= 2) & (healthy.abs() <= 4))


def test_strikes_limit_the_tiles_hit(torch_device):
    device = open_device(torch_device)
    gemm = spread_gemm(device, "fp32")
    a, b = gemm.a[0], gemm.b[0]
    with inject(Fault(sm=0, rate=0)):
        healthy = a @ b
    with inject(*(Fault(sm=sm, strikes=2) for sm in device.sms[:2])):
        assert sum(int((a @ b != healthy).sum()) for _ in range(5)) == 4


@pytest.mark.parametrize(
    ("options", "hit"),
    [
        ({"phase": "forward"}, (True, False)),
        ({"phase": "backward"}, (False, True)),
        ({"dtype": torch.float32}, (True, True)),
        ({"dtype": torch.bfloat16}, (False, False)),
    ],
)
def test_only_one_phase_or_dtype(torch_device, options, hit):
    x = torch.randn(32, 64, device=torch_device)
    weight = torch.randn(64, 64, device=torch_device, requires_grad=True)

    def passes(**more):
        with inject(*(Fault(sm=sm, **options, **more) for sm in open_device(torch_device).sms)):
            y = x @ weight
            return y, *torch.autograd.grad(y, weight, x)

    assert (
        tuple(not torch.equal(*pair) for pair in zip(passes(), passes(rate=0), strict=True)) == hit
    )


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("options", [{"bit": 2}, {"kind": "nan"}], ids=["low bit", "nan"])
def test_a_fault_after_the_accumulator_is_repaired_without_an_audit(
    device, path, precision, options
):
    gemm, sm = spread_gemm(device, precision, waves=2), device.sms[3]
    healthy = healthy_result(device, gemm)
    for call in range(4):  # a block that stalls may get no tile of a GEMM
        run(device, gemm, Fault(sm=sm, site="output", **options), call=call)
        assert torch.equal(gemm.out, healthy)
    assert judge(device)[1].convicted == {sm}


@pytest.mark.parametrize(("terms", "seen"), [((1, 0), True), ((1.984375, 0.003), False)])
def test_a_flip_of_the_last_bit_is_seen_unless_it_stays_near_the_exact_value(device, terms, seen):
    gemm = spread_gemm(device, waves=2)
    gemm.a.zero_()[..., :2] = torch.tensor(terms)
    gemm.b.fill_(1)
    healthy = healthy_result(device, gemm)
    run(device, gemm, Fault(sm=device.sms[3], site="output", bit=0))
    assert torch.equal(gemm.out, healthy) == bool(device.drain().ballots) == seen


def test_an_attention_mask_is_not_taken_for_bad_rounding(torch_device, monkeypatch):
    monkeypatch.setattr("corechecker.devices.base.AUDIT_CHANCE", 0)
    x = torch.randn(1, 32, 32, device=torch_device, dtype=torch.bfloat16)
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        torch.baddbmm(torch.full_like(x, -torch.inf).triu(1), x, x)
    assert checker.report().tiles_replayed == 0
