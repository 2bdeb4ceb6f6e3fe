"""What must hold with Transformer Engine, over its real kernels and over the stand-in alike.

Each case gets ``transformer_engine.pytorch`` and a device.
"""

import contextlib
import importlib
import sys

import pytest
import torch

import corechecker
from corechecker.devices import open_device
from corechecker.faults import Fault, inject

BF16 = torch.bfloat16


def extensions(name):
    return importlib.import_module(f"transformer_engine.pytorch.cpp_extensions.{name}")


def checked(function, *faults, **options):
    """The result and the report of one step with every twin."""
    options = {"on_fault": "continue", "twins": 1.0, **options}
    checker = corechecker.protect(torch.nn.Identity(), **options)
    with checker, inject(*faults) if faults else contextlib.nullcontext(), checker.step():
        result = function()
    return result, checker.report()


def passes(module, x, *args):
    """A function that gives the output and all gradients."""

    def run():
        module.zero_grad()
        given = x.clone().requires_grad_()
        for parameter in module.parameters():
            parameter.main_grad = torch.ones_like(parameter, dtype=torch.float32)
        (y := module(given, *args)).backward(y.detach())
        fused = module.fuse_wgrad_accumulation
        weights = (p.main_grad if fused and p.dim() == 2 else p.grad for p in module.parameters())
        return [y.detach(), given.grad, *weights]

    return run


def assert_close(seen, expected):
    for one, other in zip(seen, expected, strict=True):
        scale = 0 if other is None else other.abs().max().item()
        torch.testing.assert_close(one, other, rtol=0, atol=scale / 100)


def assert_same(seen, expected):
    torch.testing.assert_close(seen, expected, rtol=0, atol=0)


def linear_layers_go_through_our_kernels(te, torch_device):
    for dtype, bias, fused in [(BF16, True, False), (torch.half, False, False), (BF16, True, True)]:
        options = {"bias": bias, "params_dtype": dtype, "fuse_wgrad_accumulation": fused}
        layer = te.Linear(32, 48, device=torch_device, **options)
        if bias:
            torch.nn.init.normal_(layer.bias)
        run = passes(layer, x := torch.randn(4, 8, 32, dtype=dtype, device=torch_device))
        seen, report = checked(run)
        assert_close(seen, run())
        assert_close(
            seen[:1], [torch.nn.functional.linear(x, layer.weight, layer.bias if bias else None)]
        )
        assert (report.gemms_checked, report.findings) == (3, [])
        assert not any("gemm" in op for op in report.unchecked)


def a_faulty_sm_is_named_and_repaired(te, torch_device):
    layer = te.Linear(512, 512, params_dtype=BF16, device=torch_device)
    rows = 16384 if torch_device.type == "cuda" else 2048
    run = passes(layer, torch.randn(rows, 512, dtype=BF16, device=torch_device))
    device = open_device(torch_device)
    repaired, report = checked(run, Fault(sm=device.sms[17], bit=28))
    assert report.faulty_sms == {device.id: [device.sms[17]]}
    assert {finding.phase for finding in report.findings} == {"forward", "backward"}
    assert_same(repaired, checked(run)[0])


def every_form_of_gemm_agrees_with_the_native_one(te, torch_device):
    def random(*shape, dtype=BF16):
        return torch.randn(shape, device=torch_device).to(dtype)

    weight, x, dy, bias = random(48, 32), random(2, 8, 32), random(2, 8, 48), random(48)
    forward, dgrad, wgrad = (weight, x, "TN"), (weight, dy, "NN"), (x, dy, "NT")
    wide = random(48, 32, dtype=torch.float32)
    forms = [  # and whether our kernels take it
        (forward, {"alpha": 0.5}, True),
        (forward, {"alpha": 2, "bias": bias}, True),
        (forward, {"out_dtype": torch.float32}, True),
        (forward, {"out": random(2, 8, 48) * torch.nan}, True),
        (dgrad, {"grad": True, "out": random(2, 8, 32), "accumulate": True}, True),
        (wgrad, {"out": wide, "out_dtype": wide.dtype, "accumulate": True, "beta": 0.25}, True),
        (wgrad, {"grad": True, "bias": bias}, True),
        (forward, {"bias": bias, "gelu": True}, False),
        (forward, {"bias": bias, "out": random(2, 8, 48), "accumulate": True}, False),
        ((weight.float(), x.float(), "TN"), {}, False),
    ]
    for (a, b, layout), options, ours in forms:

        def run(a=a, b=b, layout=layout, options=options):
            given = {k: v.clone() if k == "out" else v for k, v in options.items()}
            results = extensions("gemm").general_gemm(a, b, layout=layout, **given)
            assert results[0] is given.get("out", results[0])
            return results

        seen, report = checked(run)
        (assert_close if ours else assert_same)(seen, run())
        assert (bool(report.tiles_replayed), report.findings) == (ours, []), options
        if not ours:
            assert_twinned(run, "te::generic_gemm")


def assert_twinned(run, op, **options):
    """One wrong result of ``op`` is found, and the right one takes its place."""

    def with_a_gemm():
        torch.ones(8, 8) @ torch.ones(8, 8)  # a step needs one
        return run()

    torch.manual_seed(0)
    expected = run()
    torch.manual_seed(0)
    seen, report = checked(with_a_gemm, Fault(op=op, kind="sign", strikes=1), **options)
    assert [(f.op, f.check, f.sm) for f in report.findings] == [(op, "twin", None)]
    assert_same(seen, expected)


def vendor_gemms_keep_their_bits(te, torch_device):
    layer = te.Linear(32, 48, params_dtype=BF16, fuse_wgrad_accumulation=True, device=torch_device)
    run = passes(layer, torch.randn(16, 32, dtype=BF16, device=torch_device))
    assert_twinned(run, "te::generic_gemm", gemm="vendor")


def grouped_gemms_get_twins(te, torch_device):
    layer = te.GroupedLinear(
        2, 32, 48, params_dtype=BF16, fuse_wgrad_accumulation=True, device=torch_device
    )
    run = passes(layer, torch.randn(48, 32, dtype=BF16, device=torch_device), [16, 32])
    assert_twinned(run, "te::te_general_grouped_gemm")


def a_checkpoint_gets_the_recompute_check(te, torch_device):
    layer = te.Linear(32, 32, params_dtype=BF16, device=torch_device)
    x = torch.randn(16, 32, dtype=BF16, device=torch_device, requires_grad=True)

    for reentrant in (True, False):

        def run(reentrant=reentrant):
            te.checkpoint(layer, x * 1, use_reentrant=reentrant).sum().backward()

        assert checked(run)[1].findings == []
        with pytest.raises(corechecker.CorruptionError) as caught:
            checked(run, Fault(op="saved", kind="sign"))
        assert [(f.check, f.op) for f in caught.value.findings] == [("recompute", "saved")]


def the_hooks_leave_with_the_checker(te, torch_device):
    native, norm = sys.modules["transformer_engine_torch"], sys.modules[te.ops.RMSNorm.__module__]
    before = native.generic_gemm, norm.rmsnorm_fwd
    x = torch.randn(16, 32, device=torch_device)
    during, _ = checked(lambda: (native.generic_gemm, norm.rmsnorm_fwd, x @ x.T))
    assert not set(before) & set(during[:2])
    assert (native.generic_gemm, norm.rmsnorm_fwd) == before


def a_version_that_does_not_fit_is_refused_once_it_is_called(te, torch_device):
    def generic_gemm():
        """generic_gemm(B: object, transB: bool, A: object, transA: bool) -> list"""

    x = torch.ones(16, 32, dtype=BF16, device=torch_device)
    mm = torch.library.get_kernel(torch.ops.aten.mm.default, "CPU")
    for target, value, complaint in [
        ("transformer_engine.__version__", "2.9.0+cu13", "2.9.0.cu13, .*2.12 or later"),
        ("transformer_engine_torch.generic_gemm", generic_gemm, r"takes \(B, transB, A, transA\)"),
    ]:
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(target, value)
            assert checked(lambda: x @ x.T)[1].steps_checked == 1
            with pytest.raises(corechecker.CheckError, match=complaint):
                checked(lambda: extensions("gemm").general_gemm(x, x))
    assert repr(torch.library.get_kernel(torch.ops.aten.mm.default, "CPU")) == repr(mm)


ON_ANY_DEVICE = (
    linear_layers_go_through_our_kernels,
    a_faulty_sm_is_named_and_repaired,
    every_form_of_gemm_agrees_with_the_native_one,
    vendor_gemms_keep_their_bits,
    grouped_gemms_get_twins,
    a_checkpoint_gets_the_recompute_check,
    the_hooks_leave_with_the_checker,
    a_version_that_does_not_fit_is_refused_once_it_is_called,
)
