"""flash-attn's real Python layer. Without its extension and a GPU, this tests the wiring only.

`make test-matrix` runs this file once for each version, with that version on PYTHONPATH.
"""

import importlib.util
import sys

import pytest
import torch

from corechecker.faults import Fault
from tests.checks.support import outcomes, twinning
from tests.flash import stand_in

pytestmark = [
    pytest.mark.on("cuda", "flash"),
    pytest.mark.skipif(not importlib.util.find_spec("flash_attn"), reason="no flash-attn"),
]
WHERE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


@pytest.fixture(scope="module")
def flash():
    if WHERE.type == "cpu":
        sys.modules["flash_attn_2_cuda"] = stand_in
    from flash_attn import flash_attn_interface as interface

    if WHERE.type == "cpu":
        for form in ("forward", "backward", "varlen_forward", "varlen_backward"):
            op = getattr(interface, f"_flash_attn_{form}")
            op.register_kernel("cpu", op._init_fn)
    return interface


def attend(flash, form, options):
    torch.manual_seed(0)
    q, k, v, grad = (
        torch.randn(3, 16, heads, 32).to(WHERE, torch.bfloat16) for heads in (8, 4, 4, 8)
    )
    inputs = [x.requires_grad_() for x in (q, k, v)]
    used = 48
    if form == "fixed":
        out = flash.flash_attn_func(*inputs, **options)
    elif form == "packed kv":
        out = flash.flash_attn_kvpacked_func(q, torch.stack([k, v], 2), **options)
    else:
        used = 48 if form == "variable" else 41
        ends = torch.tensor([0, 5, 30, used], dtype=torch.int32, device=WHERE)
        rows = [x.flatten(0, 1) for x in inputs]
        out = flash.flash_attn_varlen_func(*rows, ends, ends, 25, 25, **options).view_as(q)
    return [x.flatten(0, 1)[:used] for x in (out, *torch.autograd.grad(out, inputs, grad))]


@pytest.mark.parametrize("form", ["fixed", "packed kv", "variable", "variable and padded"])
@pytest.mark.parametrize(
    "options",
    [
        {"causal": True, "window_size": (7, 0), "softcap": 30.0},
        {"dropout_p": 0.2},
        {"alibi_slopes": torch.arange(8.0, device=WHERE) / 8},
    ],
    ids=["window and soft cap", "dropout", "alibi"],
)
def test_both_passes_get_a_twin(flash, form, options):
    healthy = attend(flash, form, options)
    with twinning(WHERE) as quiet:
        checked = attend(flash, form, options)
    faults = [
        Fault(op=op, kind="offset", size=1.0, strikes=1)
        for op in ("attention", "attention_backward")
    ]
    with twinning(WHERE, *faults) as checker:
        repaired = attend(flash, form, options)
    assert (quiet.report().findings, quiet.report().unchecked) == ([], {})
    name = "_flash_attn_varlen" if "variable" in form else "_flash_attn"
    assert outcomes(checker) == [(f"{name}_{p}", "repaired") for p in ("forward", "backward")]
    for results in (checked, repaired):
        assert torch.equal(results[0], healthy[0])
        torch.testing.assert_close(results[1:], healthy[1:], rtol=0.01, atol=0.002)


@pytest.mark.parametrize("form", ["fixed", "variable"])
def test_rotation_shows_a_fault_that_repeats_exactly(flash, form):
    with twinning(WHERE, Fault(op="attention", kind="offset", size=1.0, repeats=True)) as checker:
        out = attend(flash, form, {"causal": True})[0]
    assert [outcome for _, outcome in outcomes(checker)] == ["repaired"]
    assert torch.equal(out, attend(flash, form, {"causal": True})[0])
