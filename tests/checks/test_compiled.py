"""Twins of the kernels that torch.compile generates, and of convolutions."""

import copy
import types

import pytest
import torch
import transformers
from torch import nn

import corechecker
from corechecker.faults import Fault, inject
from corechecker.intercept.inductor_source import kernels_in
from tests.checks.support import outcomes, randn, twinning
from tests.models import tiny, tokens


class Net(nn.Module):
    """It draws random numbers, changes a buffer, and has a gradient that is added up by atomics."""

    def __init__(self):
        super().__init__()
        self.embed, self.up, self.down = nn.Embedding(8, 64), nn.Linear(64, 64), nn.Linear(64, 64)
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, ids):
        self.calls += 1
        hidden = nn.functional.dropout(self.up(self.embed(ids)).sin(), 0.1)
        return self.down(hidden).square().mean()


def step(model, *faults, **options):
    model.zero_grad()
    ids = torch.arange(1056, device=model.calls.device) % 8
    options = {"twins": 1.0, "on_fault": "continue", **options}
    with corechecker.protect(model, **options) as checker, inject(*faults), checker.step():
        torch.manual_seed(0)
        model(ids).backward()
    return checker, torch.cat([model.up.weight.grad, model.down.weight.grad])


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_compiled_model(torch_device):
    """All in one, since compiling takes the time."""
    model, counters = torch.compile(Net().to(torch_device)), torch._dynamo.utils.counters
    first, healthy = step(model)  # it compiles inside the step
    graphs = counters["stats"]["unique_graphs"]
    assert (first.report().findings, first.report().unknown_flops) == ([], [])
    assert first.report().coverage["sites"]["twin"] > 0
    assert 0 < first.report().unchecked["inductor"] <= 2  # the embedding's gradient

    plain, gradients = step(model, twins=0)
    assert (torch.equal(gradients, healthy), model.calls) == (True, 2)
    for phase in "forward", "backward":
        checker, gradients = step(model, Fault(op="inductor", phase=phase, strikes=1))
        assert outcomes(checker) == [("inductor", "repaired")]
        assert torch.equal(gradients, healthy)
    assert not torch.equal(step(model, Fault(op="inductor"), twins=0)[1], healthy)

    findings = step(model, Fault(sm=17, bit=28))[0].report().findings
    places = {(f.phase, f.layer) for f in findings if f.check != "scan"}
    assert places == {(phase, name) for phase in ("forward", "backward") for name in ("up", "down")}

    eager, compiled = (step(m, twins=0.01)[0].report().coverage for m in (model._orig_mod, model))
    assert compiled["sites"]["checksum"] <= eager["sites"]["checksum"]
    assert compiled["flops"]["checksum"] <= eager["flops"]["checksum"]
    assert counters["stats"]["unique_graphs"] == graphs
    assert plain.report().gemms_checked == 6


SOURCE = """
{name} = async_compile.triton('{name}', '''
@triton_heuristics.{kind}(inductor_meta={{'atomic_add_found': False}})
@triton.jit
def {name}(in_out_ptr0, in_ptr0, out_ptr0, xnumel, XBLOCK : tl.constexpr):
    {line}
''', device_str='cuda')

def call(args):
        {name}.run(buf0, arg0_1, buf1, 64, stream=stream0)
"""


@pytest.mark.parametrize(
    ("kind", "line", "repeats"),
    [
        ("pointwise", "tl.store(out_ptr0 + (x0), tmp2, xmask)", True),
        ("pointwise", "tl.store(out_ptr0 + (x0 + 16*tmp4), tmp5, xmask)", False),
        ("pointwise", "tl.atomic_add(out_ptr0 + (x0), tmp5, xmask, sem='relaxed')", False),
        ("split_scan", "tmp3 = triton_helpers.exclusive_scan_decoupled_lookback(ws, tmp2)", False),
        ("user_autotune", "tl.store(out_ptr0 + (x0), tmp2, xmask)", False),
    ],
)
def test_which_of_its_triton_kernels_may_repeat(kind, line, repeats):
    kernels, calls = kernels_in(SOURCE.format(name="fused_0", kind=kind, line=line))
    op, read_only = ("triton::fused", set()) if kind == "user_autotune" else ("inductor", {1})
    assert (kernels["fused_0"][:4], len(kernels), calls) == ((op, read_only, repeats, 0), 1, 1)


def test_a_checked_step_runs_without_inductors_graphs_and_lists_the_programs_own(monkeypatch):
    """Only the wiring: the graphs are stand-ins."""
    from torch._inductor.cudagraph_trees import CUDAGraphTreeManager as Manager

    monkeypatch.setattr(Manager, "_run", lambda *given: "graph")
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: "replayed")
    manager = object.__new__(Manager)
    manager.graph, manager.id_to_mode, manager.id_to_compile_id = object(), {0: None}, {0: None}
    manager.ids_to_funcs = {0: types.SimpleNamespace(model=lambda inputs: "kernels")}
    ways = []
    with corechecker.protect(nn.Identity(), every=2) as checker:
        for _ in range(3):
            with checker.step():
                torch.eye(2) @ torch.eye(2)
                ways.append((manager.run([], 0), torch.cuda.CUDAGraph.replay(None)))
    assert ways == [(way, "replayed") for way in ("kernels", "graph", "kernels")]
    assert checker.report().unchecked == {"cuda_graph": 2}


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("op", ["convolution", "convolution_backward"])
def test_a_flip_in_a_convolution_is_repaired(torch_device, op):
    x, weight = randn(torch_device, 2, 3, 8, 8), randn(torch_device, 4, 3, 3, 3).requires_grad_()

    def gradient():
        return torch.autograd.grad(nn.functional.conv2d(x, weight).square().sum(), weight)[0]

    with twinning(torch_device, Fault(op=op, strikes=1)) as checker:
        protected = gradient()
    assert (outcomes(checker), torch.equal(protected, gradient())) == ([(op, "repaired")], True)


@pytest.mark.usefixtures("deterministic")
def test_the_advice_for_a_conv_net_works(torch_device):
    model = nn.Conv2d(3, 4, 3, device=torch_device)

    def train(**options):
        with corechecker.protect(model, **options) as checker, checker.step():
            model(randn(torch_device, 2, 3, 8, 8)).sum().backward()
        return checker.report()

    with pytest.raises(corechecker.CheckError, match=r'convolution.*Pass gemm="vendor"[^.]*\.$'):
        train()
    assert train(gemm="vendor").coverage["flops"]["twin"] == 1


def build(name, torch_device):
    """A model, and the batch of each step."""
    if name == "llama":
        return tiny(layers=1), lambda n: dict.fromkeys(["input_ids", "labels"], tokens(n, (2, 16)))
    if name == "vit":
        widths = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
        config = transformers.ViTConfig(num_hidden_layers=1, image_size=16, patch_size=4, **widths)
    else:
        config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])
    model = transformers.AutoModelForImageClassification.from_config(config)
    return model, lambda n: {
        "pixel_values": torch.randn(4, 3, 16, 16),
        "labels": torch.arange(4) % 2,
    }


@pytest.mark.slow
@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("name", ["llama", "vit", "resnet"])
def test_no_finding_in_200_compiled_steps_and_the_gradients_are_the_unprotected_ones(
    name, torch_device
):
    model, batch_of = build(name, torch_device)
    model = model.to(torch_device).train()
    reference = copy.deepcopy(model)
    compiled, optimizer = torch.compile(model), torch.optim.SGD(model.parameters(), 0.01)
    with corechecker.protect(model, twins=1.0) as checker:
        for index in range(200):
            batch = {key: x.to(torch_device) for key, x in batch_of(index).items()}
            model.zero_grad()
            with checker.step():
                compiled(**batch).loss.backward()
            if index % 50 == 0:
                reference.load_state_dict(model.state_dict())
                reference.zero_grad()
                reference(**batch).loss.backward()
                for ours, theirs in zip(model.parameters(), reference.parameters(), strict=True):
                    torch.testing.assert_close(ours.grad, theirs.grad, rtol=1e-2, atol=1e-3)
            optimizer.step()
    report = checker.report()
    assert (report.findings, report.steps_checked) == ([], 200)
    assert report.coverage["sites"]["twin"] > 0.5
