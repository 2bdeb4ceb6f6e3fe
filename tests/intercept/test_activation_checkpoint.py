"""The hooks into gradient checkpointing leave the program and torch as they are."""

import pytest
import torch
from torch import nn

import corechecker
from tests.checks.checkpointed import Stack, both_kinds, one_step


def test_lazy_modules_and_transforms_work_inside_a_checkpoint():
    class Tangent(nn.LazyLinear):
        cls_to_become = None

        def forward(self, x):
            y = super().forward(x)
            return y + torch.func.jvp(lambda t: t * nn.SiLU()(y), (y,), (y,))[1]

    report = one_step(Stack(lambda: Tangent(32), blocks=1, use_reentrant=False))
    assert (report.findings, report.steps_checked) == ([], 1)


@pytest.mark.filterwarnings("ignore:Using `torch.compile")
def test_a_compiled_function_in_a_checkpoint_is_compiled_once():
    graphs, model = [], Stack(blocks=1, use_reentrant=False)
    block = model.blocks[0]
    block.forward = torch.compile(
        block.forward, backend=lambda graph, _: graphs.append(graph) or graph, fullgraph=True
    )
    with corechecker.protect(model, twins=0) as checker:
        for _ in range(3):
            with checker.step():
                model().backward()
    assert len(graphs) == 1


@both_kinds
def test_an_exception_in_a_checkpoint_leaves_torch_as_it_was(reentrant):
    module = torch.utils.checkpoint

    def state():
        hooks = dict(nn.modules.module._global_forward_pre_hooks)
        return hooks, module.CheckpointFunction.forward, dict(vars(module))

    before, model = state(), Stack(lambda: nn.Linear(3, 3), use_reentrant=reentrant)
    with pytest.raises(RuntimeError, match="cannot be multiplied"):
        one_step(model)
    assert state() == before


def test_a_backward_after_the_step_is_left_alone():
    model, losses = Stack(use_reentrant=False), []
    report = one_step(model, lambda model: losses.append(model()))
    losses[0].backward()
    assert not report.findings
    assert not nn.modules.module._global_forward_pre_hooks
