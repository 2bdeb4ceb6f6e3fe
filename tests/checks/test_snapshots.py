"""After its first step, the recompute check leaves out the snapshots that feed a later one."""

import contextlib

import pytest
from torch import nn

import corechecker
from corechecker.checks import snapshots
from corechecker.faults import Fault, inject
from tests.checks.checkpointed import Counting, Stack, both_kinds
from tests.models import backward, tiny


@pytest.fixture
def steps(monkeypatch):
    """Runs a step for each list of faults. It gives the report, and each step's fingerprints."""
    taken, fingerprint = [], snapshots.fingerprint
    monkeypatch.setattr(snapshots, "fingerprint", lambda x: taken[-1].append(1) or fingerprint(x))

    def run(model, *plan, step=lambda model: model().backward()):
        taken.clear()
        with corechecker.protect(model, twins=0) as checker:
            for faults in plan:
                taken.append([])
                with contextlib.suppress(corechecker.CorruptionError), inject(*faults):  # noqa: SIM117
                    with checker.step():
                        step(model)
        return checker.report(), list(map(len, taken))

    return run


@both_kinds
def test_later_steps_fingerprint_only_a_layers_argument_and_its_last_tensor(reentrant, steps):
    model = tiny()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    report, taken = steps(model, [], [], [], step=backward)
    assert (report.findings, taken[1:]) == ([], [2 * 2 * 2] * 2)  # in two runs of two layers
    assert taken[0] >= 9 * 2 * 2
    assert report.coverage["flops"] == steps(model, [], step=backward)[0].coverage["flops"]


@both_kinds
@pytest.mark.parametrize("op", ["attention", "silu", "rsqrt", "saved"])
def test_later_steps_find_a_flip_in_either_run_and_then_look_closer(reentrant, op, steps):
    model = tiny()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    # The first layer's forward run, and its recomputation.
    for call in {"rsqrt": (0, 7), "saved": (1,)}.get(op, (0, 3)):
        fault = Fault(op=op, site="output", bit=12, call=call)
        report, taken = steps(model, [], [fault], [], step=backward)
        name = "saved" if op == "saved" else "checkpoint"
        assert [(f.step, f.check, f.op) for f in report.findings] == [(1, "recompute", name)]
        assert report.findings[0].layer.removesuffix(".input_layernorm") == "model.layers.0"
        assert taken[0] == taken[2] > taken[1]


class Forked(nn.Module):
    def __init__(self):
        super().__init__()
        self.left = nn.Sequential(nn.SiLU(), nn.Linear(32, 32))
        self.right = nn.Sequential(nn.Tanh(), nn.Linear(32, 32))

    def forward(self, x):
        return self.left(x) + self.right(x)


def test_a_branch_that_feeds_no_later_snapshot_keeps_its_fingerprint(steps):
    model = Stack(Forked, blocks=1, use_reentrant=False)
    del model.blocks[0][2]
    report, taken = steps(model, [], [], [Fault(op="silu", call=0)])
    assert [f.step for f in report.findings] == [2]
    assert taken[1] < taken[0]


@both_kinds
def test_a_module_that_is_left_out_and_starts_to_change_is_still_excused(reentrant, steps):
    class Late(Counting):
        def forward(self, x):
            return super().forward(x) if self.counts else x * 2

    model, plan = Stack(Late, blocks=1, use_reentrant=reentrant), iter([False, True, True])

    def step(model):
        model.blocks[0][1].counts = next(plan)
        model().backward()

    report, taken = steps(model, [], [], [], step=step)
    assert (report.findings, report.unchecked) == ([], {"recompute (a module has changed)": 2})
    assert taken[0] == taken[2] > taken[1]
