"""Twins of PyTorch's fused attention, and the bound on its backward pass."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch.nn.attention import SDPBackend, sdpa_kernel

import corechecker
from corechecker.checks.twin import twin
from corechecker.datatypes.op_call import RerunSpec
from corechecker.faults import Fault, inject
from corechecker.intercept import attention
from tests.checks.support import outcomes, twinning

BACKENDS = {
    "flash": SDPBackend.FLASH_ATTENTION,
    "efficient": SDPBackend.EFFICIENT_ATTENTION,
    "cudnn": SDPBackend.CUDNN_ATTENTION,
    "math": SDPBackend.MATH,
}


def operands(torch_device, batch=2, heads=4, shared=2, tokens=72, dtype=torch.bfloat16):
    """Queries, keys, values and the output's gradient, laid out as a model leaves them."""
    draw = torch.Generator().manual_seed(0)
    return [
        torch.randn(batch, tokens, count, 64, generator=draw)
        .to(torch_device, dtype)
        .transpose(1, 2)
        for count in (heads, shared, shared, heads)
    ]


def attend(q, k, v, grad, **options):
    torch.manual_seed(0)
    inputs = [x.detach().requires_grad_() for x in (q, k, v)]
    out = F.scaled_dot_product_attention(*inputs, enable_gqa=q.shape != k.shape, **options)
    return out, *torch.autograd.grad(out, inputs, grad)


def window(torch_device, tokens=72):
    return torch.ones(tokens, tokens, dtype=torch.bool, device=torch_device).tril().triu(-9)


CASES = {
    "causal GQA": lambda torch_device: ({}, {"is_causal": True}),
    "one sequence": lambda torch_device: ({"batch": 1, "shared": 4}, {}),
    "one head": lambda torch_device: ({"batch": 1, "heads": 1, "shared": 1}, {}),
    "window": lambda torch_device: ({"shared": 4}, {"attn_mask": window(torch_device)}),
    "padding": lambda torch_device: (
        {"shared": 4},
        {"attn_mask": torch.stack([window(torch_device), window(torch_device).T])[:, None]},
    ),
    "bias": lambda torch_device: (
        {"batch": 1, "shared": 4},
        {"attn_mask": torch.randn(1, 4, 72, 72, dtype=torch.bfloat16).to(torch_device)},
    ),
    "dropout": lambda torch_device: ({"shared": 4}, {"dropout_p": 0.2}),
    "fp16": lambda torch_device: ({"dtype": torch.float16, "shared": 4}, {"scale": 0.3}),
}


def needs_a_gpu(backend, case):
    return backend in ("efficient", "cudnn") or (backend, case) == ("flash", "dropout")


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize(
    ("backend", "case"),
    [
        pytest.param(backend, case, marks=[pytest.mark.gpu] * needs_a_gpu(backend, case))
        for backend in BACKENDS
        for case in CASES
    ],
)
def test_each_back_end_is_healthy_and_a_flip_is_repaired(backend, case, torch_device):
    sizes, options = CASES[case](torch_device)
    tensors = operands(torch_device, **sizes)
    with sdpa_kernel(BACKENDS[backend]):
        try:
            with inject():
                healthy = attend(*tensors, **options)
        except RuntimeError:
            pytest.skip("torch's back end does not take this case here")
        with twinning(torch_device) as quiet:
            checked = attend(*tensors, **options)
        ops = ("_softmax", "_softmax_backward_data") if backend == "math" else None
        faults = [
            Fault(op=op, kind="offset", size=1.0, strikes=1)
            for op in ops or ("attention", "attention_backward")
        ]
        with twinning(torch_device, *faults) as checker:
            repaired = attend(*tensors, **options)
    assert (quiet.report().findings, quiet.report().unchecked) == ([], {})
    assert [outcome for _, outcome in outcomes(checker)] == ["repaired"] * 2
    for results in (checked, repaired):
        assert torch.equal(results[0], healthy[0])
        torch.testing.assert_close(results[1:], healthy[1:], rtol=0.01, atol=0.002)


def test_rotation_shows_a_fault_that_repeats_exactly(torch_device):
    fault = Fault(op="attention", kind="offset", size=1.0, repeats=True)
    tensors = operands(torch_device)
    with twinning(torch_device, fault) as checker:
        out = attend(*tensors)[0]
    assert [outcome for _, outcome in outcomes(checker)] == ["repaired"]
    assert torch.equal(out, attend(*tensors)[0])

    # With two placements, nothing says which of them is right.
    with pytest.raises(corechecker.CorruptionError) as caught, twinning(torch_device, fault):
        attend(*operands(torch_device, batch=1))
    assert caught.value.findings[0].outcome == "unresolved"


def test_windows_that_share_memory_are_not_rotated(torch_device):
    x = operands(torch_device)[0][0].contiguous()
    windows = x.unfold(1, 32, 8).mT[:1]
    with twinning(torch_device) as checker:
        out = F.scaled_dot_product_attention(windows, windows, windows)
    assert not checker.report().findings
    assert torch.equal(out, F.scaled_dot_product_attention(windows, windows, windows))


def test_a_back_end_whose_rounding_depends_on_the_placement_is_no_finding():
    def run(placement):
        return torch.tensor([1.0, 2.0 + placement * 2**-22])

    assert twin(RerunSpec(run=run, placements=4))[1] == "immovable"


def test_a_backward_with_infinite_operands_is_listed_as_unchecked(torch_device):
    q, k, v, grad = operands(torch_device)
    grad[0, 0, 0, 0] = torch.inf
    with twinning(torch_device) as checker:
        attend(q, k, v, grad)
    assert not checker.report().findings
    assert [op.endswith("_backward") for op in checker.report().unchecked] == [True]


def shuffled_backward(q, k, v, grad, seed, heads_in_order=False):
    """As a GPU does it: blocks of keys and query heads are added up in fp32, in any order."""
    draw, group = torch.Generator().manual_seed(seed), q.shape[1] // k.shape[1]
    scale = q.shape[-1] ** -0.5
    k, v = (x.repeat_interleave(group, 1) for x in (k, v))
    p = (q @ k.mT * scale).softmax(-1)
    dp = grad @ v.mT
    ds = p * (dp - (p * dp).sum(-1, keepdim=True)) * scale

    def total(parts):
        return sum(parts[i] for i in torch.randperm(len(parts), generator=draw))

    blocks = zip(ds.split(32, -1), k.split(32, -2), strict=True)
    by_head = (x.unflatten(1, (-1, group)).unbind(2) for x in (ds.mT @ q, p.mT @ grad))
    return [
        total([scores @ keys for scores, keys in blocks]),
        *map(sum if heads_in_order else total, by_head),
    ]


@pytest.mark.parametrize(
    "shape",
    [
        lambda q, k, v, grad: (q, k, v, grad),
        lambda q, k, v, grad: (q * 8, k, v, grad * 1e-30),
        lambda q, k, v, grad: (q / 8, k + 100, v, grad),  # dQ's terms all but cancel
        lambda q, k, v, grad: (q * 0 + 1, k * 0 + 1, v.sign(), grad.abs()),
    ],
    ids=["plain", "peaked and tiny", "cancelling", "aligned"],
)
def test_the_bound_holds_for_any_order_of_the_sums(shape):
    q, k, v, grad = shape(*operands("cpu", batch=1, heads=8, tokens=256, dtype=torch.float32))
    slack = attention.gradient_slack(grad, q, k, v, attention.SDPA, scale=None, dropout=0)
    first, *others = (shuffled_backward(q, k, v, grad, seed) for seed in range(4))
    for other in others:
        for one, two, room in zip(first, other, slack, strict=True):
            assert ((one.double() - two).abs() <= room).all()
    assert not torch.equal(first[0], others[0][0])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("which", range(3), ids=["dq", "dk", "dv"])
@pytest.mark.parametrize("error", [0, 0.03, math.inf, math.nan])
def test_reordered_sums_pass_and_3_percent_of_the_rms_does_not(dtype, which, error):
    q, k, v, grad = operands("cpu", batch=1, heads=4, shared=1, tokens=256, dtype=torch.float32)
    seeds = iter(range(3))

    def run(placement):
        seed = next(seeds)
        gradients = shuffled_backward(q, k, v, grad, seed, heads_in_order=True)
        if seed == 0:
            gradients[which][0, 0, 7, 7] += error * gradients[which].square().mean().sqrt()
        return [x.to(dtype) for x in gradients]

    def slack():
        options = {"scale": None, "dropout": 0, "heads_in_order": True}
        return attention.gradient_slack(grad, q, k, v, attention.SDPA, **options)

    assert twin(RerunSpec(run=run, slack=slack))[1] == ("repaired" if error else "cleared")


def test_grouped_heads_may_come_in_any_order_once_torchs_flash_op_is_replaced():
    q, k, v, grad = operands("cpu", batch=1, heads=8, shared=1, tokens=64, dtype=torch.float32)
    named = {"dout": grad, "q": q, "k": k, "v": v, "dropout_p": 0.0}

    def outcome():
        seeds = iter(range(3))
        plain = RerunSpec(run=lambda placement: shuffled_backward(q, k, v, grad, next(seeds)))
        op = "_scaled_dot_product_flash_attention_backward"
        return twin(attention.rerun_spec(op, named, plain))[1]

    assert outcome() != "cleared"
    torch.nn.attention.register_flash_attention_impl("later", register_fn=mock.Mock)
    torch.nn.attention.activate_flash_attention_impl("later")
    try:
        assert outcome() == "cleared"
    finally:
        torch.nn.attention.restore_flash_attention_impl()
