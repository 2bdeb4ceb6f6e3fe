"""Twins: the ops outside our GEMMs run again, and a third run votes."""

import functools
import itertools

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import corechecker
from corechecker.checks.twin import twin
from corechecker.datatypes.op_call import RerunSpec
from corechecker.datatypes.ops import OPS, OpKind, short_name
from corechecker.faults import Fault, inject
from tests.checks.support import outcomes, randn, twinning
from tests.models import same_weights, tiny, train


def gradient(function):
    def run(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, function(x).detach())[0]

    return run


def picks(x):
    return torch.arange(len(x), device=x.device).flip(0)


def each(names, call):
    return {name: functools.partial(call, name) for name in names.split()}


CALLS = {
    "native_layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "native_group_norm": lambda x: F.group_norm(x, 4),
    "mse_loss": lambda x: F.mse_loss(x, x.detach().flip(0)),
    "_softmax": lambda x: x.softmax(1),
    "_log_softmax": lambda x: x.log_softmax(1),
    "nll_loss_forward": lambda x: F.nll_loss(x, picks(x), reduction="none"),
    **each("silu gelu softplus leaky_relu elu mish glu", lambda name, x: getattr(F, name)(x)),
    **each("relu tanh sigmoid neg abs exp expm1 sin cos erf", lambda name, x: getattr(x, name)()),
    **each("log log1p sqrt rsqrt reciprocal", lambda name, x: getattr(x.abs(), name)()),
    **each("sum mean amax logsumexp", lambda name, x: getattr(x, name)(1)),
    **each("add add_ sub sub_ mul mul_ div div_ pow", lambda name, x: getattr(x.abs(), name)(2.5)),
    **each("addcmul addcmul_ addcdiv addcdiv_", lambda name, x: getattr(x.clone(), name)(x, x)),
    "silu_": lambda x: F.silu(x.clone(), inplace=True),
    "relu_": lambda x: x.clone().relu_(),
    "linalg_vector_norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "var_mean": lambda x: torch.stack(torch.var_mean(x, 1)),
    "clamp": lambda x: x.clamp(-1, 1),
    "where": lambda x: torch.where(x > 0, x, 0.5),
    "masked_fill": lambda x: x.masked_fill(x > 0, 3),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.5),
    "_to_copy": lambda x: x.bfloat16(),
    "cat": lambda x: torch.cat([x, x]),
    "embedding": lambda x: F.embedding(picks(x), x),
    "index_select": lambda x: x.index_select(0, picks(x)),
    "gather": lambda x: x.gather(1, picks(x)[:, None]),
    "index": lambda x: x[picks(x)],
    "_fused_rms_norm": lambda x: F.rms_norm(x, x.shape[1:]),
}


CALLS |= {
    backward_op: gradient(CALLS[op])
    for op, backward_op in {
        **{op: f"{op}_backward" for op in ["silu", "gelu", "softplus", "tanh", "sigmoid"]},
        **{
            op: f"{op}_backward"
            for op in ("native_layer_norm", "native_dropout", "_fused_rms_norm")
        },
        **{op: f"{op}_backward_data" for op in ("_softmax", "_log_softmax")},
        "nll_loss_forward": "nll_loss_backward",
        **{op: f"{op}_backward" for op in ("leaky_relu", "elu", "mish", "glu")},
        **{op: f"{op}_backward" for op in ("native_group_norm", "mse_loss")},
        "relu": "threshold_backward",
    }.items()
}


def test_every_repeatable_op_has_a_case():
    assert set(CALLS) == {short_name(op) for op, kind in OPS.items() if kind is OpKind.REPEATABLE}


def test_a_one_off_flip_in_any_op_is_repaired(torch_device):
    x = randn(torch_device, 24, 40)
    # On the CPU, RMS norm is made of other ops.
    calls = {
        op: call for op, call in CALLS.items() if torch_device.type == "cuda" or "rms" not in op
    }
    healthy = {}
    for op, call in calls.items():
        torch.manual_seed(0)
        healthy[op] = call(x), torch.rand(1, device=torch_device)
    with twinning(torch_device) as checker:
        for op, call in calls.items():
            torch.manual_seed(0)
            with inject(Fault(op=op, site="output", bit=0, strikes=1)):
                result = call(x)
            assert torch.equal(result, healthy[op][0]), op
            assert torch.equal(torch.rand(1, device=torch_device), healthy[op][1]), op
    assert outcomes(checker) == [(op, "repaired") for op in calls]


def test_without_a_twin_the_same_fault_passes():
    x = randn("cpu", 24, 40)
    with inject(Fault(op="silu", site="output", bit=0)):
        wrong = F.silu(x)
    assert (wrong != F.silu(x)).sum() == 1


def test_a_wrong_twin_is_outvoted_and_every_mix_of_wrong_runs_ends_right(torch_device):
    x = randn(torch_device, 24, 40)
    with twinning(torch_device) as checker:
        for seed in range(24):
            with inject(Fault(op="mul_", rate=0.5, seed=seed)):
                y = x.clone()
                assert y.mul_(y) is y
            assert torch.equal(y, x.square())
    seen = {outcome for _, outcome in outcomes(checker)}
    assert seen == {"repaired", "outvoted"}


def test_runs_that_all_differ_in_one_element_are_unresolved():
    noise = iter(range(100))
    library = torch.library.Library("aten", "IMPL")
    library.impl("erf", lambda x: torch.full_like(x, next(noise)), "CPU")
    try:
        with pytest.raises(corechecker.CorruptionError) as caught, twinning("cpu"):
            torch.ones(3).erf()
    finally:
        library._destroy()
    (finding,) = caught.value.findings
    assert (finding.check, finding.op, finding.outcome) == ("twin", "erf", "unresolved")
    assert (finding.sm, finding.shape, finding.tile) == (None, (3,), None)


def test_a_fault_that_repeats_exactly_fools_a_twin(torch_device):
    x = randn(torch_device, 24, 40)
    with twinning(torch_device, Fault(op="silu", repeats=True)) as checker:
        wrong = F.silu(x)
    assert not torch.equal(wrong, F.silu(x))
    assert not checker.report().findings


def test_an_in_place_twin_counts_as_one_change(torch_device):
    with twinning(torch_device):
        x = torch.ones(4, device=torch_device, requires_grad=True)
        y = (x * 1).relu_()
        y.sum().backward()
        with torch.inference_mode():
            z = torch.ones(4, device=torch_device).mul_(3)
    assert (y._version, x.grad.tolist(), z.tolist()) == (1, [1] * 4, [3] * 4)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_argument_may_be_resized(torch_device):
    a = randn(torch_device, 4, 4)
    with twinning(torch_device, gemm="vendor"):
        product = torch.mm(a, a, out=a.new_empty(3))
    assert torch.equal(product, a @ a)


def test_ops_with_hidden_effects_or_any_order_are_left_and_counted(torch_device):
    x, norm = randn(torch_device, 24, 40), torch.nn.BatchNorm1d(40, device=torch_device)
    with twinning(torch_device) as checker:
        norm(x).topk(2)
        x.cfloat().index_add(0, picks(x), x.cfloat())
        picks(x).cumsum(0)
    assert torch.allclose(norm.running_mean, x.mean(0) / 10)
    left = {op.removeprefix("cudnn_") for op in checker.report().coverage["left"]}
    assert {op.removeprefix("native_") for op in left} == {"batch_norm", "topk", "index_add"}


@pytest.mark.parametrize(("failing", "outcome"), [(1, "unjudged"), (2, "unresolved")])
def test_a_twin_that_runs_out_of_memory_leaves_one_runs_result(failing, outcome):
    x, runs = torch.ones(3), itertools.count()

    def run(placement):
        if (number := next(runs)) == failing:
            raise torch.OutOfMemoryError
        return x.add_(1 + (number == 0))

    result, verdict = twin(RerunSpec(run=run, written=[x]))
    assert (result.tolist(), verdict) == ([2] * 3, outcome)


def test_a_finding_names_its_layer_and_the_run_ends_healthy():
    def trained(*faults):
        model = tiny()
        with corechecker.protect(model, twins=1.0, on_fault="continue") as checker, inject(*faults):
            return train(model, checker, steps=1), checker.report()

    repaired, report = trained(Fault(op="silu", call=1), Fault(op="silu_backward", call=0))
    assert [(f.op, f.layer, f.phase, f.sm) for f in report.findings] == [
        ("silu", "model.layers.1.mlp.act_fn", "forward", None),
        ("silu_backward", None, "backward", None),
    ]
    assert report.faulty_sms == {}
    assert same_weights(repaired, trained()[0])
