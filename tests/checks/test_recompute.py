"""The recompute check pairs a checkpoint's runs, and finds a fault in either."""

import functools

import pytest
import torch
import torch.nn.functional as F  # noqa: N812
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from corechecker.faults import Fault
from tests.checks.checkpointed import Counting, Stack, both_kinds, one_step, places
from tests.models import backward, tiny


@both_kinds
@pytest.mark.parametrize("call", range(4), ids=["forward 0", "forward 1", "again 1", "again 0"])
def test_a_flip_in_either_run_is_found(reentrant, call, torch_device):
    fault = Fault(op="silu", site="output", bit=0, call=call)
    report = one_step(
        Stack(use_reentrant=reentrant).to(torch_device), lambda m: m().backward(), fault
    )
    layer = f"blocks.{min(call, 3 - call)}"
    assert places(report) == [("recompute", "checkpoint", layer, "unresolved", None)]
    assert report.faulty_sms == {}


@both_kinds
def test_flips_in_saved_activations_are_found_even_in_every_layer(reentrant, torch_device):
    model = Stack(use_reentrant=reentrant).to(torch_device)
    report = one_step(model, lambda m: m().backward(), Fault(op="saved", site="output", bit=0))
    assert places(report) == [
        ("recompute", "saved", f"blocks.{block}", "unresolved", None) for block in range(2)
    ]


def accumulating(model):
    for _ in range(2):
        model().backward()


def twice_back(model):
    loss = model()
    loss.backward(retain_graph=True)
    loss.backward()


def in_order(model):
    for loss in [model(), model()]:
        loss.backward()


def with_a_spare_forward(model):
    model()
    with torch.no_grad():
        model()
    model().backward()


@both_kinds
@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize(
    ("step", "calls"),
    [
        (accumulating, 8),
        (lambda model: (model() + model()).backward(), 8),
        (in_order, 8),
        (twice_back, 6),
        (with_a_spare_forward, 8),
    ],
)
def test_runs_are_paired_in_any_order(reentrant, step, calls):
    model = Stack(use_reentrant=reentrant)
    healthy = one_step(model, step)
    assert (healthy.findings, healthy.unchecked) == ([], {})
    assert len(one_step(model, step, Fault(op="silu", call=calls - 1)).findings) == 1


@both_kinds
def test_nested_checkpoints_and_plain_functions(reentrant):
    model = nn.Linear(16, 16)
    again = functools.partial(checkpoint, use_reentrant=reentrant)

    def inner(x):
        return (F.silu(x @ model.weight) @ model.weight).tanh()

    def step(_):
        x = torch.randn(8, 16, requires_grad=True)
        again(lambda x: again(inner, x).sin(), x).sum().backward()

    assert not one_step(model, step).findings
    assert one_step(model, step, Fault(op="silu", call=1)).findings


def test_a_selective_checkpoint_is_healthy():
    keep_products = functools.partial(
        create_selective_checkpoint_contexts, [torch.ops.aten.addmm.default]
    )
    model = Stack(use_reentrant=False, context_fn=keep_products)
    healthy = one_step(model)
    assert (healthy.findings, healthy.unchecked) == ([], {})
    assert one_step(model, lambda m: m().backward(), Fault(op="silu", call=2)).findings


def test_it_can_be_turned_off():
    model, fault = Stack(use_reentrant=False), Fault(op="silu", call=0)
    assert not one_step(model, lambda m: m().backward(), fault, recompute=False).findings


@both_kinds
def test_a_decoder_layers_attention_and_mlp_are_covered(reentrant):
    model = tiny()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for op, layer in [("attention", "1.self_attn"), ("silu", "1.mlp"), ("rsqrt", "0")]:
        (finding,) = one_step(model, backward, Fault(op=op, call=1)).findings
        assert finding.layer == f"model.layers.{layer}"
    coverage = one_step(model, backward, twins=0.01).coverage
    assert coverage["sites"]["recompute"] > 0.25
    assert coverage["flops"]["recompute"] > 0


class Slope(nn.Module):
    """Its own gradient makes torch recompute the checkpoint before the forward run has ended."""

    def __init__(self, *middle):
        super().__init__()
        self.inner = nn.Sequential(nn.SiLU(), *middle, nn.Linear(32, 32), nn.Tanh())

    def forward(self, x):
        return torch.autograd.grad(self.inner(x).sum(), x, create_graph=True)[0]


@pytest.mark.parametrize("call", [None, 0, 1, 2], ids=["healthy", "forward", "inside", "again"])
def test_a_function_that_takes_gradients_itself_is_compared(call):
    model = Stack(lambda: Slope(nn.Dropout()), blocks=1, use_reentrant=False)
    faults = [] if call is None else [Fault(op="silu", bit=28, call=call)]
    report = one_step(model, lambda m: m().backward(), *faults)
    assert {f.check for f in report.findings} == ({"recompute"} if faults else set())
    assert report.unchecked == {}


def test_such_a_function_may_change_its_modules():
    report = one_step(Stack(lambda: Slope(Counting()), blocks=1, use_reentrant=False))
    assert (report.findings, list(report.unchecked)) == ([], ["recompute (a module has changed)"])
