"""What the contract tests share. They run on the simulated device, the emulator and CUDA."""

import pytest
import torch

from corechecker.datatypes.fault import Fault, arm
from corechecker.datatypes.gemm import DTYPES, Gemm
from corechecker.datatypes.limit import ERROR_PER_TERM
from corechecker.devices.simulated.arithmetic import operand
from corechecker.devices.simulated.device import SimulatedDevice
from corechecker.voting import Tally

PRECISIONS = list(DTYPES)
LAYOUTS = ["rows", "columns", "strided", "offset"]


def emulated_in_ci(values, *chosen):
    """Parameters, of which the others are ``slow_to_emulate``."""
    return [
        pytest.param(each, marks=[] if each in chosen else pytest.mark.slow_to_emulate)
        for each in values
    ]


def matrix(device, dtype, shape, layout="rows", scale=1.0):
    """Random values of a (groups, rows, columns) shape, laid out in the named way."""
    groups, rows, columns = shape

    def draw(*sizes):
        return (torch.randn(sizes) * scale).to(device.torch_device, dtype)

    if layout == "columns":
        return draw(groups, columns, rows).mT
    if layout == "strided":
        return draw(groups, 2 * rows, 3 * columns)[:, ::2, ::3]
    if layout == "offset":
        return draw(groups, rows + 1, columns + 3)[:, 1:, 3:]
    if layout == "broadcast":
        return draw(columns).expand(shape)
    return draw(*shape)


def random_gemm(device, precision, shape, layouts=("rows",) * 3, addend=None, **options):
    groups, m, n, k = shape
    dtype = DTYPES[precision]
    return Gemm(
        a=matrix(device, dtype, (groups, m, k), layouts[0]),
        b=matrix(device, dtype, (groups, k, n), layouts[1]),
        out=matrix(device, dtype, (groups, m, n), layouts[2]).fill_(torch.nan),
        addend=addend and matrix(device, dtype, (groups, m, n), addend),
        precision=precision,
        **options,
    )


def small_tiling(device, precision):
    return device.tilings(precision)["small"]


def small_fused_tiling(device, precision):
    return (device.fused_tilings(precision) or device.tilings(precision))["small"]


def spread_gemm(device, precision="bf16", waves=1, **options):
    """A product with ``waves`` tiles of the smallest tiling for each SM."""
    tiling = small_tiling(device, precision)
    m = waves * len(device.sms) // 2 * tiling.block_m
    return random_gemm(device, precision, (1, m, 2 * tiling.block_n, 64), **options)


def run(
    device, gemm, *faults, call=0, audit=None, tiling=None, before_product=None, before_replay=None
):
    """One checked GEMM, by default in the smallest tiling, with room to meddle.

    ``audit`` is True for all tiles, or else a range of them.
    """
    faults = arm(*faults)
    with device.stages(gemm, tiling or small_tiling(device, gemm.precision)) as stages:
        stages.checksum(faults)
        if before_product:
            before_product()
        stages.product(faults, check=True, audit=range(stages.tiles) if audit is True else audit)
        if before_replay:
            before_replay()
        stages.replay(faults, call)
        return stages.tiles


def everywhere(device, **options):
    """The same fault on every SM."""
    return arm(*(Fault(sm=sm, **options) for sm in device.sms))


def healthy_result(device, gemm):
    run(device, gemm)
    assert device.drain().ballots == ()
    return gemm.out.clone()


def judge(device):
    """The rulings on the ledger, and the tally that they leave."""
    ledger, tally = device.drain(), Tally(len(device.sms))
    assert ledger.unwitnessed == ledger.overflowed == 0
    return tally.judge(ledger.ballots), tally


def outcomes(rulings):
    return {(ruling.outcome, ruling.loser) for ruling in rulings}


def same_bits(one, other):
    return torch.equal(one.contiguous().view(torch.uint8), other.contiguous().view(torch.uint8))


def assert_accurate(device, gemm, *, strict=True):
    """The largest error against float64 is at most twice torch's, plus one ulp.

    A GPU's accumulator truncates, so it is also allowed the bound in docs/how-it-works.md. So is
    a case that is not ``strict``: among very few elements, torch's largest error can be a lucky 0.
    """
    a, b, out = gemm.a, gemm.b, gemm.out
    addend = torch.zeros_like(out) if gemm.addend is None else gemm.addend
    exact = gemm.alpha * a.double() @ b.double() + gemm.beta * addend.double()
    if gemm.precision == "tf32":  # torch's TF32, on any machine
        a, b = operand(a, "tf32"), operand(b, "tf32")
    if out.dtype != a.dtype:
        a, b = a.float(), b.float()
    torchs = torch.baddbmm(addend.to(a.dtype), a, b, alpha=gemm.alpha, beta=gemm.beta)
    ulp = torch.finfo(out.dtype).eps * 2 ** exact.abs().max().log2().floor()
    allowed = 2 * (torchs.double() - exact).abs().max() + ulp
    if not strict or not isinstance(device, SimulatedDevice):
        unit = 2.0**-23 + 2 * a.shape[2] * ERROR_PER_TERM[gemm.precision]
        allowed += unit * abs(gemm.alpha) * (a.double().abs() @ b.double().abs()).max()
    assert (out.double() - exact).abs().max() <= allowed
