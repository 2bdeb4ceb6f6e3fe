"""The kernels compile for Ampere, Hopper and Blackwell, with no GPU."""

import itertools
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

from corechecker.datatypes.fault import UNITS, Fault, arm
from corechecker.datatypes.gemm import DTYPES, Gemm
from corechecker.datatypes.probes import OPERATIONS, TileProbe
from corechecker.datatypes.tiling import Tiling, fused_tilings_for, shared_memory, tilings_for
from corechecker.diagnostics.probe_values import draw
from corechecker.diagnostics.probers import prober_for
from corechecker.kernels import probes
from corechecker.kernels.blocks import sm_ids_kernel
from corechecker.launch import plan
from corechecker.launch.fingerprint import Fingerprinter
from scripts.added_work import added_work
from tools import machine_code
from tools.machine_code import Binary, expect_flaws, flaws
from tools.offline import OfflineDevice, checking_on

pytestmark = pytest.mark.kernels

ROOT = Path(__file__).parents[2]
CAPABILITIES = [80, 90, 100]
KINDS = ["plain", "addend", "rows", "depth"]
KERNELS = ["encode_kernel", "expect_kernel", "product_kernel", "replay_kernel"]
MATRIX_INSTRUCTION = {80: "HMMA", 90: "HGMMA", 100: "UTCHMMA"}
TABLE = [
    (capability, precision, name)
    for capability in CAPABILITIES
    for precision in DTYPES
    for name in tilings_for(capability, precision)
]


def on_hopper(target):
    """Under the oldest Triton, CI compiles for sm_90 alone."""
    return [pytest.mark.oldest_triton] * (target == 90)


TARGETS = [pytest.param(target, marks=on_hopper(target)) for target in CAPABILITIES]


def marks_of(capability, precision, name, kind, injecting):
    """Each takes seconds. fp16 has the tilings of bf16, and the compile report has all of both."""
    if capability == 90:
        in_ci = precision != "fp16" or name == "large"
    else:
        in_ci = kind == "plain" and (precision, name) in {("bf16", "large"), ("tf32", "small")}
    if not in_ci:
        return [pytest.mark.slow]
    return [] if precision == "fp16" or name == "medium" else on_hopper(capability)


def pytest_generate_tests(metafunc):
    """Every entry of the table is compiled, and every kind and injection on each architecture."""
    if "kind" not in metafunc.fixturenames:
        return
    if metafunc.config.option.all_variants:
        cases = [(*e, f, i) for e, f, i in itertools.product(TABLE, KINDS, [False, True])]
    else:
        cases = [(*entry, "plain", False) for entry in TABLE]
        for capability in CAPABILITIES:
            cases += [
                (capability, "bf16", "large", "rows", False),
                (capability, "tf32", "small", "depth", False),
                (capability, "bf16", "small", "addend", True),
            ]
        cases = [pytest.param(*case, marks=marks_of(*case)) for case in cases]
    metafunc.parametrize(("capability", "precision", "name", "kind", "injecting"), cases)


def sample(precision, kind, size=512):
    groups = 1 if size == 1 or kind in ("plain", "addend") else 2
    a = torch.empty(groups, size, size, dtype=DTYPES[precision])
    ragged = kind in ("rows", "depth")
    return Gemm(
        a=a.mT if kind == "depth" else a,
        b=a if kind == "depth" else a.mT,
        out=a,
        precision=precision,
        addend=a[0, 0].expand_as(a) if kind == "addend" else None,
        alpha=2 if kind == "addend" else 1,
        ragged=kind if ragged else "none",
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


def test_variant(capability, precision, name, kind, injecting):
    launched = launch(capability, sample(precision, kind), name, injecting)
    assert not any(binary.leaves_register_operand_in_flight() for binary in launched)
    for binary in launched if capability >= 90 else ():  # it may start before the last has ended
        assert re.search(r"ACQBULK|LDG|STG|ATOM(?!S)|UTMA", binary.sass)[0] == "ACQBULK"
    product = launched[2]
    assert ("FFMA" if precision == "fp32" else MATRIX_INSTRUCTION[capability]) in product.sass
    reads_of_the_sm = product.sass.count("SR_VIRTUALSMID") + product.sass.count("SR_VIRTID")
    assert reads_of_the_sm >= 2  # before a tile and after it
    by_tma = capability >= 90 and precision in ("bf16", "fp16") and kind in ("plain", "addend")
    assert ("UTMALDG" in product.sass) == by_tma


def test_sizes_and_strides_of_one_which_triton_turns_into_constants():
    assert "UTMALDG" not in launch(90, sample("bf16", "addend", size=1))[2].sass


def test_the_largest_tiling_for_other_gpus_fits_their_shared_memory():
    assert all(b.shared_memory <= 101376 for b in launch(86, sample("bf16", "plain"), "large"))


@pytest.mark.parametrize("fused", [False, True])
def test_an_injected_fault_meets_the_very_same_binaries(fused):
    device, gemm = OfflineDevice(90), sample("bf16", "plain")
    if not fused:
        device.stop_fusing("this test")
    device.checked_gemm(gemm, 0)
    sound = list(device.launched)
    device.checked_gemm(gemm, 1, arm(Fault(sm=0), Fault(sm=1, site="output")))
    assert len(sound) == (2 if fused else 4)
    assert list(map(id, device.launched)) == list(map(id, sound * 2))


def test_the_product_and_the_replay_fuse_no_multiply_with_an_add():
    """Fused in one and not in the other, a healthy tile would lose its vote."""
    gemm = sample("bf16", "addend")
    gemm.out = gemm.out.float()
    elements_of_a_thread = 32
    assert all(b.sass.count("FFMA") < elements_of_a_thread for b in launch(90, gemm)[2:])


@pytest.mark.parametrize("target", TARGETS)
def test_sm_ids(target):
    device = OfflineDevice(target)
    with device.current():
        sm_ids_kernel[(4,)](torch.zeros(5, dtype=torch.int32), num_warps=8)
    assert [binary.name for binary in device.launched] == ["sm_ids_kernel"]


@pytest.mark.parametrize(
    "target", [c if c == 90 else pytest.param(c, marks=pytest.mark.slow) for c in CAPABILITIES]
)
def test_fifty_sequence_lengths_need_only_the_kernels_of_two_tilings(target):
    """All three passes of a linear layer."""
    device = OfflineDevice(target)
    weight = torch.empty(2048, 2048, dtype=torch.bfloat16, requires_grad=True)
    compiled = []
    with checking_on(device, nn.Identity()):
        for length in range(2048, 2048 + 50 * 123, 123):
            x = torch.empty(length, 2048, dtype=torch.bfloat16, requires_grad=True)
            torch.autograd.grad(nn.functional.linear(x, weight), (x, weight), torch.empty_like(x))
            compiled.append(len({id(binary) for binary in device.launched}))
    # A pass has four kernels on the general path. On Hopper it has one, and all share a replay.
    assert compiled[0] == (4 if target == 90 else 12)
    assert compiled[-1] <= 2 * compiled[0]


def test_a_linear_layers_gemm_adds_one_launch_and_few_bytes():
    work = added_work("llama3.2-1b")
    assert (work.gemms, work.launches) == (339, 339)
    assert work.bytes < 6e9
    assert work.memory < 256 * 2**20


def product_of(tiling):
    device, gemm = OfflineDevice(90), sample("bf16", "plain")
    with device.current():
        variants = device.launcher.variants(gemm, tiling)
        (kernel,) = device.launcher.runner.compile(variants[-2:-1])
    return Binary(kernel.name, kernel.metadata.shared, kernel.asm["cubin"])


def test_the_compile_report_finds_each_flaw():
    def flaws_of(tiling):
        return flaws(product_of(tiling), tiling)

    small = tilings_for(90, "bf16")["small"]
    assert flaws_of(small) == []
    assert "not pipelined" in flaws_of(small._replace(stages=1))
    assert flaws_of(small._replace(resident=16)) == ["exceeds shared memory"]
    assert "lacks HGMMA" in flaws_of(small._replace(block_m=16))
    assert "spills" in flaws_of(Tiling(128, 256, 32, 4, 2, 1))


@pytest.mark.oldest_triton
def test_the_fused_product_keeps_its_bounds(monkeypatch):
    product = product_of(large := fused_tilings_for(90, "bf16")["large"])
    assert flaws(product, large) == []
    assert product.between_tiles()[0] > 128 + 64 + 64  # its sums, conversions and their checks
    monkeypatch.setattr(machine_code, "MOST_BETWEEN_TILES", (300, 2))
    assert flaws(product, large) == [
        "over 300 instructions between tiles",
        "over 2 barriers between tiles",
    ]


def test_the_large_general_product_and_its_expected_sums_keep_their_bounds(monkeypatch):
    _, expect, product, _ = launch(90, sample("bf16", "plain"), "large")
    assert flaws(product, tilings_for(90, "bf16")["large"]) == expect_flaws(expect) == []
    monkeypatch.setattr(plan, "MOST_STAGES", 2)
    assert expect_flaws(launch(90, sample("bf16", "plain"), "large")[1]) == ["not pipelined"]


@triton.jit
def scaled_dot_kernel(a, b, out, depth):
    """A is changed on its way, so the dot takes it from registers."""
    rows, acc = tl.arange(0, 64), tl.zeros((64, 64), tl.float32)
    square = rows[:, None] * 64 + rows[None, :]
    for k in range(0, depth, 4096):
        acc = tl.dot(-tl.load(a + k + square), tl.load(b + k + square), acc)
    tl.store(out + square, acc)


@pytest.mark.parametrize("precision", ["bf16", "fp16", "tf32"])
def test_the_compile_report_fails_on_a_register_operand_in_flight(precision, monkeypatch):
    device, x = OfflineDevice(90), torch.empty(1, dtype=DTYPES[precision])
    with device.current():
        scaled_dot_kernel[(1,)](x, x, x, 8192, num_stages=1)
    (binary,) = device.launched
    assert not binary.leaves_register_operand_in_flight()

    # The compiler waits for such a dot here, so the flaw is planted: one group stays in flight.
    examine = runpy.run_path(str(ROOT / "kernels/compile_report.py"))["examine"]
    monkeypatch.setattr(Binary, "sass", binary.sass.replace("gsb0, 0x0", "gsb0, 0x1"))
    rows = examine(precision, "small", tilings_for(90, precision)["small"], "forward")
    assert all("in flight" in row["flaws"][-1] for row in rows)


def probe_ptx(device, probe, *faults):
    prober_for(device).poll(probe, arm(*faults))
    kernel = probes.tile_kernel if isinstance(probe, TileProbe) else probes.unit_kernel
    with device.current():
        (compiled,) = kernel.device_caches[triton.runtime.driver.active.get_current_device()][
            0
        ].values()
    return compiled.asm["ptx"]


def instructions_of(unit, target):
    """Patterns of PTX that only this unit's probe has: the digest and the report need none."""
    operands = {"bf16": "bf16", "fp16": "f16", "tf32": "tf32", "fp8": "e4m3"}.get(unit)
    if operands and target == 100:
        kind = {"tf32": "tf32", "fp8": "f8f6f4"}.get(unit, "f16")
        cast = [] if unit == "tf32" else [rf"cvt\.rn\S*\.{operands}"]
        return [rf"tcgen05\.mma\S*kind::{kind}", *cast]
    if operands:
        return [rf"{'wgmma.mma_async' if target == 90 else 'mma'}\.sync\S*\.{operands}\.{operands}"]
    specials = "ex2", "lg2", "rsqrt", "sqrt", "rcp", "sin", "cos", "tanh"
    return {
        "fp32": [rf"{name}\.rn\.f32" for name in ("mul", "add", "fma")],
        "fp64": [rf"{name}\.rn\.f64" for name in ("mul", "add", "fma", "div")],
        "integer": [r"mul\.hi\.u32", r"min\.u32"],
        "special": [rf"\b{name}\.approx\.f32" for name in specials],
        "shuffle": [r"shfl\.sync\.up"],
        "shared": [r"cp\.async\.\w+\.shared\.global", r"ld\.shared\.v4"],
    }[unit]


ALIKE_EVERYWHERE = ("fp32", "fp64", "integer", "special", "shuffle")


@pytest.mark.parametrize(
    ("target", "unit"),
    [
        pytest.param(t, u, marks=on_hopper(t) or [pytest.mark.slow] * (u in ALIKE_EVERYWHERE))
        for t, u in itertools.product(CAPABILITIES, UNITS)
    ],
)
def test_each_probe_uses_its_unit(target, unit):
    device = OfflineDevice(target)
    if (target, unit) == (80, "fp8"):
        assert set(UNITS) - set(prober_for(device).units) == {"fp8"}
        return
    ptx = probe_ptx(device, draw(unit, OPERATIONS[unit][0], "near one", 0))
    assert [name for name in instructions_of(unit, target) if not re.search(name, ptx)] == []
    assert ptx.count("%smid") == 3  # before, after, and for an injected fault
    if unit == "shared":
        assert device.launched[0].shared_memory > 0.85 * shared_memory(target)


@pytest.mark.parametrize(
    ("target", "unit", "rows"),
    [
        (80, "tf32", 1),
        pytest.param(90, "bf16", 9, marks=on_hopper(90)),
        (100, "fp16", 9),
        *(
            pytest.param(*case, 128, marks=pytest.mark.slow)
            for case in itertools.product([*CAPABILITIES, 86], DTYPES)
        ),
    ],
)
def test_a_captured_tile_is_replayed_on_the_units_of_the_product(target, unit, rows):
    a = torch.ones(rows, 1, dtype=DTYPES[unit])
    tile = TileProbe(unit=unit, a=a, b=a.new_ones(1, 2 * rows))
    ptx = probe_ptx(OfflineDevice(target), tile, Fault(sm=0))
    assert re.search(r"fma\.rn\.f32" if unit == "fp32" else instructions_of(unit, target)[0], ptx)


@pytest.mark.parametrize("target", TARGETS)
def test_fingerprints_of_any_size_need_few_variants_and_contiguous_ones_load_wide(target):
    device = OfflineDevice(target)
    with device.current():
        fingerprint = Fingerprinter(device.launcher.runner, device.torch_device, 132)
        for length, dtype in itertools.product(range(2, 40), [torch.bfloat16, torch.float32]):
            x = torch.empty(2, length, 4, 64, dtype=dtype)
            fingerprint(x), fingerprint(x.transpose(1, 2))
    flat, _ = {id(binary): binary for binary in device.launched}.values()
    assert "LDG.E.128" in flat.sass


@pytest.mark.other_tritons
@pytest.mark.skipif(torch.cuda.is_available(), reason="the stub must not meet a real driver")
def test_the_driver_gets_the_same_bytes_as_from_tritons_launcher():
    subprocess.run([sys.executable, "-m", "tests.kernels.stub_launch"], cwd=ROOT, check=True)
