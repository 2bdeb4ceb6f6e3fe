"""``protect(budget=...)``, on a clock that the test winds."""

import contextlib
import itertools
import types

import pytest
import torch
from torch import nn

import corechecker
from corechecker.faults import Fault, inject
from corechecker.runtime import schedule
from corechecker.runtime.router import ROUTER


@pytest.fixture
def simulate(monkeypatch):
    """Steps take 1 s and their optimizer 0.25 s. Returns the checked steps and the overhead."""
    clock = [0.0]
    monkeypatch.setattr(schedule, "time", types.SimpleNamespace(perf_counter=lambda: clock[0]))

    def run(steps, budget, extra, faulty_step=None):
        checked, x = [], torch.ones(1056 if faulty_step else 1, 16)
        with corechecker.protect(nn.Identity(), budget=budget, on_fault="continue") as checker:
            for step in range(steps):
                fault = inject(Fault(sm=3, bit=30)) if step == faulty_step else None
                with fault or contextlib.nullcontext(), checker.step():
                    x @ x[:1].T
                    clock[0] += 1
                    if ROUTER._step:
                        checked.append(step)
                        clock[0] += extra(step)
                clock[0] += 0.25
        return checked, clock[0] / (1.25 * steps) - 1

    return run


def gaps(steps):
    return [later - earlier for earlier, later in itertools.pairwise(steps)]


@pytest.mark.parametrize("extra", [0.05, 0.15, 1.0])
def test_the_budget_is_kept_and_mostly_used(simulate, extra):
    checked, overhead = simulate(int(600 + 2400 * extra), 0.01, lambda step: extra)
    assert checked[0] == 0
    assert 0.006 < overhead <= 0.01


def test_compiling_and_one_slow_step_do_not_stop_the_checks(simulate):
    checked, _ = simulate(400, 0.01, lambda step: 60 if step in (0, 4) else 0.095)
    assert max(gaps(checked)) <= 16
    assert gaps(checked)[-1] == 10


def test_the_interval_follows_the_cost(simulate):
    checked, _ = simulate(1000, 0.01, lambda step: 0.045 if step < 300 else 0.295)
    assert (gaps(checked)[20], gaps(checked)[-1]) == (5, 30)


def test_an_ample_budget_checks_all_but_a_rare_baseline(simulate):
    checked, _ = simulate(400, 0.1, lambda step: 0.02)
    assert sorted(set(range(400)) - set(checked)) == [1, 2, 3, 103, 203, 303]


def test_a_finding_ends_the_budget(simulate):
    checked, _ = simulate(12, 0.01, lambda step: 1, faulty_step=4)
    assert checked == [0, *range(4, 12)]
