"""Which op sites get a twin in which checked step."""

import itertools

import torch
import torch.nn.functional as F  # noqa: N812
from hypothesis import given
from hypothesis import strategies as st

import corechecker
from corechecker.checks import op_checks
from corechecker.checks.twin import twin
from corechecker.checks.twin_schedule import TwinSchedule
from corechecker.faults import Fault, inject
from tests.checks.support import outcomes, randn, twinning


@given(
    st.dictionaries(
        st.sampled_from(["mul", "add", "silu", "attention"]),
        st.lists(st.floats(1e-5, 1e-3), min_size=1, max_size=60),
        min_size=1,
    ),
    st.sampled_from([0.01, 0.1, 0.4, 1.0]),
)
def test_every_site_has_one_turn_in_each_cycle(costs, share):
    twin_schedule, turns = TwinSchedule(share), {}
    assert 1 / twin_schedule.cycle <= share
    for step in range(2 * twin_schedule.cycle):
        twin_schedule.advance()
        spent = 0
        for op in costs if twin_schedule.is_profiling else twin_schedule.ops_due():
            for ordinal, cost in enumerate(costs[op]):
                if twin_schedule.is_due(op, ordinal):
                    turns.setdefault((op, ordinal), []).append(step)
                    spent += cost
        if twin_schedule.is_profiling:
            twin_schedule.learn(costs)
        else:
            assert spent <= sum(map(sum, costs.values())) / (twin_schedule.cycle - 1) + 1e-3
    assert len(turns) == sum(map(len, costs.values()))
    assert all(second - first == twin_schedule.cycle for first, second in turns.values())


def test_twins_that_would_cost_too_much_take_more_cycles_but_each_op_keeps_its_turn():
    costs, twin_schedule, turns = {"mul": [1.0] * 250, "silu": [2.0]}, TwinSchedule(0.1), []
    twin_schedule.learn(costs, step=100.0)
    for step in range(30):
        twin_schedule.advance()
        for op in costs if twin_schedule.is_profiling else twin_schedule.ops_due():
            turns += [(step, op, i) for i in range(len(costs[op])) if twin_schedule.is_due(op, i)]
    assert len({turn[1:] for turn in turns}) == 251
    assert sum(costs[op][i] for _, op, i in turns) <= 0.1 * 30 * 100
    assert [step // 10 for step, op, _ in turns if op == "silu"] == [0, 1, 2]


def test_at_the_default_a_recurring_fault_at_any_one_site_is_found_within_100_steps():
    model = torch.nn.Linear(8, 8)
    ops = {"silu": F.silu, "tanh": torch.tanh, "mul": lambda x: x * x}
    with corechecker.protect(model, on_fault="continue") as checker:
        for _ in range(100):
            with inject(*(Fault(op=op) for op in ops)), checker.step():
                x = model(torch.ones(4, 8)).repeat(16, 16)
                for call in list(ops.values()) * 5:
                    call(x)
    assert sorted(op for op, _ in outcomes(checker)) == sorted(list(ops) * 5)


def test_an_op_is_intercepted_only_around_its_due_sites_and_each_site_has_one_turn(monkeypatch):
    model, native = torch.nn.Linear(8, 8), torch._C._dispatch_dump("aten::tanh")
    twinned, intercepted, sites = [], [], list(itertools.product(range(30), range(2)))
    monkeypatch.setattr(op_checks, "twin", lambda spec: twinned.append(site) or twin(spec))
    with corechecker.protect(model, twins=0.1) as checker:
        for _ in range(10):
            with checker.step():
                for site in sites:
                    x = model(torch.ones(4, 8)) if site[1] == 0 else x  # noqa: F821
                    intercepted.append(torch._C._dispatch_dump("aten::tanh") != native)
                    x.tanh()
    assert sorted(twinned) == sites
    # The first step profiles, and the second shows that steps are alike.
    assert all(intercepted[: 2 * len(sites)])
    assert sum(intercepted[2 * len(sites) :]) <= len(sites) + 2 * 8


def test_steps_unlike_the_profiling_step_still_give_each_site_its_turn():
    model, x = torch.nn.Linear(8, 8), randn("cpu", 24, 40)
    with corechecker.protect(model, twins=0.1, on_fault="continue") as checker:
        for step in range(20):
            with inject(*[Fault(op="tanh")] * (step >= 10)), checker.step():
                for _ in range(1 if step % 10 else 5):
                    model(torch.ones(4, 8))
                for _ in range(18):
                    x.tanh()
    assert outcomes(checker) == [("tanh", "repaired")] * 18


def test_a_site_keeps_its_number_whichever_ops_are_intercepted():
    model = torch.nn.Linear(8, 8)
    with corechecker.protect(model, twins=0.05, on_fault="continue") as checker:
        for _ in range(20):
            with inject(Fault(op="_to_copy", dtype=torch.float32)), checker.step():
                x = model(torch.ones(4, 8)).repeat(16, 16)
                for _ in range(6):
                    (x * 2.5 + 1).bfloat16()  # the CPU casts each number inside mul and add
    assert outcomes(checker) == [("_to_copy", "repaired")] * 6


def test_twins_0_intercepts_no_small_op():
    before = torch._C._dispatch_dump("aten::silu")
    with twinning("cpu"):
        assert torch._C._dispatch_dump("aten::silu") != before
    with twinning("cpu", twins=0) as checker:
        assert torch._C._dispatch_dump("aten::silu") == before
    assert checker.report().coverage["sites"] == {}
