"""What is particular to the fused product. Tests with the fixture ``path`` cover it too."""

import dataclasses

import pytest
import torch

from corechecker.datatypes.fault import arm
from corechecker.datatypes.limit import Grade
from corechecker.faults import Fault
from tests.contract.support import (
    assert_accurate,
    everywhere,
    judge,
    outcomes,
    random_gemm,
    run,
    same_bits,
)

PASSES = {
    "forward": ("rows", "columns", "rows"),
    "dgrad": ("rows", "rows", "rows"),
    "wgrad": ("columns", "rows", "rows"),
}
# Each of these compiles two kernels, so CI has every tiling and every pass, but not all pairs.
IN_CI = {("large", "forward"), ("square", "wgrad"), ("medium", "dgrad"), ("small", "forward")}
VARIANTS = [
    pytest.param(name, direction, marks=[] if (name, direction) in IN_CI else [pytest.mark.slow])
    for name in ("large", "square", "medium", "small")
    for direction in PASSES
]


def fused_gemm(device, name, tiles=(2, 2), k=208, direction="forward", precision="bf16", **options):
    """With partial tiles on both edges."""
    tiling = device.fused_tilings(precision)[name]
    shape = 1, tiles[0] * tiling.block_m - 16, tiles[1] * tiling.block_n - 16, k
    return random_gemm(device, precision, shape, PASSES[direction], **options), tiling


def strike_once(device, gemm, tiling, **fault):
    """One strike on one tile, with no audit. Gives its SM, and the output before the replay."""
    for sm in device.sms * 8:
        device.restrict(watched=(), quarantined=())
        device.drain()
        (armed,) = arm(Fault(sm=sm, strikes=1, **fault))
        with device.stages(gemm, tiling) as stages:
            stages.checksum(())
            stages.product([armed], check=True)
            stored = gemm.out.clone()
            stages.replay((), 0)
        if armed.strikes_left(gemm.out.device) < 1:
            return sm, stored
    pytest.fail("no SM had a tile")


@pytest.mark.parametrize(("name", "direction"), VARIANTS)
def test_it_is_accurate_passes_and_has_the_bits_of_its_witnesses(device, name, direction):
    gemm, tiling = fused_gemm(device, name, (3, 2), 592, direction)
    run(device, gemm, tiling=tiling)
    assert_accurate(device, gemm)
    assert device.drain().replayed == 0
    run(device, gemm, tiling=tiling, audit=True)
    ledger = device.drain()
    assert (ledger.ballots, ledger.replayed, ledger.miscounted) == ((), 6, 0)


@pytest.mark.parametrize("shape", [(65, 72, 8), (77, 648, 72), (1160, 72, 64), (72, 80, 1001)])
def test_odd_shapes_write_nothing_outside_the_output(device, shape):
    """Fewer steps than tiles, two bands of tile-rows, and a K that ends within a step."""
    m, n, k = shape
    gemm = random_gemm(device, "bf16", (1, m, n, k + -k % 16), PASSES["forward"])
    frame = gemm.out.new_full((1, m + 2, n + 16 + -n % 16), 7)
    a, b, out = gemm.a[..., :k], gemm.b[:, :k], frame[:, 1:-1, :n]
    gemm = dataclasses.replace(gemm, a=a, b=b, out=out)
    assert gemm.is_fusable
    run(device, gemm, tiling=device.fused_tilings("bf16")["small"], audit=range(1, 99, 3))
    assert_accurate(device, gemm)
    assert device.drain().ballots == ()
    assert (out.fill_(7) == 7).all() and (frame == 7).all()  # noqa: PT018


@pytest.mark.parametrize(
    ("shape", "options", "tile"),
    [
        ((1, 8192, 8192, 64), {}, (128, 256)),
        ((1, 8192, 256, 64), {}, (128, 128)),  # Gemma 3's k and v: two tile-columns
        ((1, 8192, 2048, 64), {"addend": "broadcast"}, (128, 256)),
        ((1, 128, 128, 64), {}, (64, 64)),
        ((1, 64, 8192, 64), {}, None),  # no other tile would see a corrupt copy of B
        ((1, 8192, 64, 64), {}, None),
        ((2, 256, 256, 64), {}, None),
        ((1, 256, 260, 64), {}, None),
        ((1, 256, 256, 64), {"layouts": ("offset", "rows", "rows")}, None),
        ((1, 256, 256, 64), {"addend": "rows"}, None),
        ((1, 256, 256, 64), {"addend": "broadcast", "beta": 2}, None),
        ((1, 256, 256, 64), {"alpha": 2}, None),
    ],
)
def test_which_products_are_fused(device, shape, options, tile):
    tiling = device.tiling_for(random_gemm(device, "bf16", shape, **options))
    assert (tiling[:2] if tiling.fused else None) == tile


HARD = {
    "zeros": lambda a, b: (0 * a, b),
    "constant": lambda a, b: (0 * a + 0.7, 0 * b + 0.3),
    "one sign": lambda a, b: (a.abs(), -b.abs()),
    "one sign and heavy tails": lambda a, b: ((2 * a).exp(), (2 * b).exp()),
    "heavy tails": lambda a, b: (a * (3 * a.flip(0)).exp(), b * (3 * b.flip(1)).exp()),
    "rank one": lambda a, b: (a[:, :1] * a[:1], a[:1].T * b[:1]),
    "tiny": lambda a, b: (a * 1e-12, b * 1e-3),
    "halves cancel": lambda a, b: (a[:, : len(b) // 2].repeat(1, 2), torch.cat([b[::2], -b[::2]])),
}


@pytest.mark.parametrize("k", [64, 4096, pytest.param(131072, marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", HARD)
def test_no_healthy_tile_fails(device, kind, k):
    gemm = random_gemm(device, "bf16", (1, 128, 128, k), PASSES["forward"])
    a, b = HARD[kind](gemm.a[0].float(), gemm.b[0].float())
    gemm.a.copy_(a), gemm.b.copy_(b)
    run(device, gemm, tiling=device.fused_tilings("bf16")["small"])
    ledger = device.drain()
    assert (ledger.replayed, ledger.unwitnessed) == (0, 0)


def test_errors_of_half_a_percent_fail_the_largest_tiles_checksum(device):
    """One in each tile, at K = 2,048."""
    gemm, tiling = fused_gemm(device, "large", (3, 4), 2048)
    failed = tiles = 0
    while tiles < 36:
        device.restrict(watched=(), quarantined=())
        with device.stages(gemm, tiling) as stages:
            stages.checksum(())
            faults = everywhere(device, kind="offset", size=0.005, seed=tiles)
            stages.product(faults, check=True)
            gemm.out.neg_()  # so that each suspect gets a ballot
            stages.replay((), 0)
        failed += sum(ballot.owner_grade == Grade.FAIL for ballot in device.drain().ballots)
        tiles += stages.tiles
    assert failed >= 0.95 * tiles


ORIGINAL = {"kind": "stuck_at_1", "site": "output", "bit": 14, "rows": 2, "columns": 32, "run": 2}
STRIKES = {  # the fault, how many elements it may change, and whether one strike names its SM
    "a flip": ({"bit": 24}, 1, True),
    "NaN": ({"kind": "nan"}, 1, True),
    "periodic zeros": ({"kind": "zero", "columns": 4, "period": 8}, 4, True),
    "a whole row, as an operand would": ({"kind": "sign", "columns": 256}, 256, False),
    "a stored low bit": ({"site": "output", "bit": 1}, 1, False),
    "a stored NaN": ({"site": "output", "kind": "nan"}, 1, False),
    "the original's": (ORIGINAL, 128, False),
}


@pytest.mark.parametrize(
    ("name", "precision", "addend"), [("large", "bf16", None), ("small", "fp16", "broadcast")]
)
@pytest.mark.parametrize("kind", STRIKES)
def test_a_single_strike_is_repaired(device, kind, name, precision, addend):
    fault, most, named = STRIKES[kind]
    gemm, tiling = fused_gemm(device, name, k=64, precision=precision, addend=addend)
    run(device, gemm, tiling=tiling)
    assert_accurate(device, gemm)
    healthy = gemm.out.clone()
    sm, stored = strike_once(device, gemm, tiling, **fault)
    assert 0 < (stored != healthy).sum() <= most
    assert same_bits(gemm.out, healthy)
    rulings, tally = judge(device)
    assert (outcomes(rulings), tally.named) == ({("repaired", sm)}, {sm} if named else set())


def test_a_failure_has_the_tiles_that_encoded_for_it_replayed(device):
    gemm, tiling = fused_gemm(device, "small", (3, 4))
    strike_once(device, gemm, tiling, bit=30)
    assert device.drain().replayed == 3 + 4 - 1


def test_a_fault_in_the_encodings_alone_is_found_and_names_no_sm(device):
    gemm, tiling = fused_gemm(device, "small")
    with device.stages(gemm, tiling) as stages:
        stages.checksum(everywhere(device, kind="offset", size=100))
        stages.product((), check=True)
        stages.replay((), 0)
    assert_accurate(device, gemm)
    assert outcomes(judge(device)[0]) == {("unexplained", None)}


def test_a_watched_sms_encodings_fill_no_ledger(device):
    gemm, tiling = fused_gemm(device, "small")
    device.restrict(watched=device.sms, quarantined=(), voting=device.sms)
    with device.stages(gemm, tiling) as stages:
        stages.checksum(everywhere(device, kind="offset", size=100))
        stages.product((), check=True)
        stages.replay((), 0)
    ledger = device.drain()
    assert (ledger.ballots, ledger.replayed) == ((), 4)


def test_a_suspect_that_changed_in_memory_blames_no_owner_that_did_not_read_it_back(device):
    gemm, tiling = fused_gemm(device, "small")
    gemm.a[0, 0, 0] = torch.nan
    run(device, gemm, tiling=tiling)
    healthy = gemm.out.clone()
    for call in range(3):
        run(device, gemm, tiling=tiling, call=call, before_replay=gemm.out[0, 3, 5].neg_)
        assert torch.equal(gemm.out.nan_to_num(), healthy.nan_to_num())
    rulings, tally = judge(device)
    assert (len(rulings), outcomes(rulings), tally.losers) == (3, {("repaired", None)}, [])
