"""The products that Inductor generates are counted and checked.

`make test-matrix` also runs this with the oldest and the newest libraries.
"""

import os
import subprocess
import sys
import warnings

import pytest
import torch
from torch import nn
from torch._inductor import codecache, config
from torch._inductor.output_code import CompiledFxGraph

import corechecker
from corechecker.faults import Fault, inject
from corechecker.intercept.inductor_source import kernels_in
from corechecker.reporting.summary import summarise
from tests.checks.support import outcomes

AUTOTUNE = "max-autotune-no-cudagraphs"
STRAY_FLOPS = 2 * 4**3


def step(function, *faults, **options):
    """With a small GEMM of ours in it. Gives the checker and the function's result."""
    checker = corechecker.protect(nn.Identity(), on_fault="continue", **options)
    with warnings.catch_warnings(action="ignore"), checker, inject(*faults), checker.step():
        torch.eye(4) @ torch.eye(4)
        result = function()
    return checker, result


def flops(checker, check):
    shares = checker.report().coverage["flops"]
    return round(STRAY_FLOPS * shares[check] / shares["checksum"])


def assert_counted_and_checked(function, expected_flops):
    healthy = function()
    checker, result = step(function, min_coverage=1)
    report = checker.report()
    assert (flops(checker, "twin"), report.gemms_checked) == (expected_flops, 2)
    assert (report.findings, report.unknown_flops, torch.equal(result, healthy)) == ([], [], True)
    for op in "inductor", "inductor::gemm":
        checker, result = step(function, Fault(op=op, strikes=1))
        assert outcomes(checker) == [("inductor::gemm", "repaired")]
        assert torch.equal(result, healthy)
    checker, _ = step(function, twins=0)
    assert (flops(checker, "unchecked"), checker.report().steps_partly_checked) == (
        expected_flops,
        1,
    )
    with pytest.raises(corechecker.CheckError, match=r"These had none: inductor::gemm \(1\)"):
        step(function, twins=0, min_coverage=0.5)


@config.patch(max_autotune_gemm_backends="CPP")
def test_a_gemm_in_cpp():
    a, b = torch.randn(2, 32, 64), torch.randn(2, 64, 48)
    product = torch.compile(lambda a, b: torch.bmm(a, b), mode=AUTOTUNE)
    assert_counted_and_checked(lambda: product(a, b), 2 * 2 * 32 * 64 * 48)


def in_triton():
    from tests.intercept import triton_backend

    triton_backend.install()
    a, b, bias = torch.randn(20, 32), torch.randn(32, 24), torch.randn(24)
    fused = torch.compile(lambda a, b: torch.addmm(bias, a, b).relu(), mode=AUTOTUNE, dynamic=True)
    torch.testing.assert_close(fused(a, b), torch.addmm(bias, a, b).relu())
    assert_counted_and_checked(lambda: fused(a, b), 2 * 20 * 32 * 24)
    deeper = torch.randn(17, 48), torch.randn(48, 24)
    assert flops(step(lambda: fused(*deeper))[0], "twin") == 2 * 17 * 48 * 24

    # As autotuning rewrites, on a GPU, a product with one row.
    row, thin = a[:1], torch.compile(lambda a, b: (a.unsqueeze(2) * b.unsqueeze(0)).sum(1))
    assert_counted_and_checked(lambda: thin(row, b), 2 * 32 * 24)

    pointwise = torch.compile(lambda a: a * a + 1)
    checker, result = step(lambda: pointwise(a), Fault(op="inductor", strikes=1), twins=1.0)
    assert (outcomes(checker), torch.equal(result, a * a + 1)) == ([("inductor", "repaired")], True)
    checker, _ = step(lambda: pointwise(a), twins=0, min_coverage=1)
    assert checker.report().unchecked == {"inductor": 1}


def test_gemms_and_other_kernels_in_triton(tmp_path):
    environment = {"TRITON_INTERPRET": "1", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path)}
    program = f"import {__name__} as tests; tests.in_triton()"
    subprocess.run([sys.executable, "-c", program], env=os.environ | environment, check=True)


@pytest.fixture
def region():
    """A compiled function that needs no compiler, and has not run yet."""
    torch.compiler.reset()
    codecache.PyCodeCache.cache_clear()
    compiled, x = torch.compile(lambda x: x @ x), torch.ones(4, 4)
    return lambda: compiled(x)


def test_a_region_that_passes_the_hook_by_is_reported_until_the_hook_fires(region, recwarn):
    call, checker = CompiledFxGraph.__call__, corechecker.protect(nn.Identity())
    for passes_by in True, True, False:
        with checker.step(), pytest.MonkeyPatch.context() as patches:
            if passes_by:
                patches.setattr(CompiledFxGraph, "__call__", call)
            region()
    assert checker.report().unchecked == {"torch.compile's kernels (no hook)": 2}
    assert sum("kernels: its hook did not fire" in str(each.message) for each in recwarn) == 1


def test_a_region_that_cannot_be_read_never_satisfies_min_coverage(region, monkeypatch, tmp_path):
    region()
    monkeypatch.setattr(CompiledFxGraph, "source_code", property(lambda self: self.renamed), False)
    report = step(region, run_dir=tmp_path / "run")[0].report()
    assert (report.unchecked, report.unknown_flops) == ({"inductor": 1}, ["inductor"])
    with pytest.raises(corechecker.CheckError, match="an unknown share of its matrix FLOPs"):
        step(region, min_coverage=0.01)
    assert step(region, min_coverage=0)[0].report().steps_checked == 1
    (tmp_path / "report.json").write_text(report.to_json())
    for source in tmp_path / "run", tmp_path / "report.json":
        verdicts = [summarise([source], min_coverage=share).verdict for share in (0, 0.01)]
        assert verdicts == ["clean", "partly checked"]


SOURCE = """
@triton_heuristics.template(num_warps=4)
@triton.jit
def attention(arg_Q, arg_K, out_ptr0):
    K = arg_K
    inner(arg_Q)

@triton.jit
def inner(q):
    tl.atomic_add(q, tl.dot(q, q))

@triton_heuristics.pointwise()
@triton.jit
def one(in_ptr0, out_ptr0):
    pass

@triton_heuristics.pointwise()
@triton.jit
def other(in_ptr0, out_ptr0):
    pass

either = async_compile.multi_kernel('either', [one, other], arg_index=arg_index)
cutlass = async_compile.cuda('...', 'so')
unheard_of = build_it()
assert_size_stride = torch._C._dynamo.guards.assert_size_stride

def call(args):
    assert_size_stride(x, (1,), (1,))
    attention.run(x, y, z)
    either.run(x, y)
    cutlass.cutlass(x)
    unheard_of(x)
"""


def test_helpers_choices_and_unknown_forms_of_kernels():
    kernels, calls = kernels_in(SOURCE)
    assert {name: (k.op, k.repeats, k.flops(())) for name, k in kernels.items()} == {
        "attention": ("inductor::template", False, None),
        "one": ("inductor", True, 0),
        "other": ("inductor", True, 0),
        "cutlass": ("inductor", False, None),
        "unheard_of": ("inductor", False, None),
    }
    assert calls == 4
