"""``checker.run``: a suspicious step is run again before its update."""

import contextlib
import functools
import gc
import math
import random
import warnings
import weakref

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.checkpoint import checkpoint

import corechecker
from corechecker import CorruptionError
from corechecker.faults import Fault, inject
from corechecker.recovery import Checkpoints
from corechecker.reporting.summary import summarise
from corechecker.runtime import inventory, judge, step_rerun
from corechecker.runtime.trigger import Anomaly, RecentRange, are_apart
from tests import parallel
from tests.models import same_weights
from tests.recovery.support import command

pytestmark = pytest.mark.filterwarnings("ignore:Step .* (had|met)", "ignore:Silent data")

NAN = Fault(op="silu", kind="nan", strikes=1)
HUGE = Fault(op="silu_backward", kind="offset", size=1e6, strikes=1)
EXACT = {"gemm": "vendor", "every": 100}  # checked steps then round as the others do


class Stateful(nn.Module):
    """It draws from every kind of generator, and changes every kind of state."""

    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Linear(8, 8), nn.SiLU(), nn.BatchNorm1d(8), nn.Dropout(0.2), nn.Linear(8, 1)
        )
        self.calls, self.seen, self.total = 0, {"losses": []}, torch.zeros(())
        self.own, self.pythons = torch.Generator().manual_seed(1), random.Random(1)
        self.numpys = np.random.default_rng(1)

    def forward(self, x):
        self.calls += 1
        noise = random.random() + np.random.rand() + self.pythons.random() + self.numpys.random()
        noise += torch.rand((), generator=self.own).item() + self.calls
        loss = (self.layers(x) - x[:, :1] - noise / 100).square().mean()
        self.seen["losses"].append(loss.item())
        self.total += loss.detach()
        return loss


def train(faults=None, data=None, steps=5, protected=True, set_to_none=True, **options):
    """``faults`` and ``data`` are by step. The model, its losses, and the report."""
    torch.manual_seed(0)
    random.seed(0)
    np.random.seed(0)
    model, losses = Stateful(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def work(x):
        (loss := model(x)).backward()
        return loss

    with corechecker.protect(model, **options) as checker:
        for step in range(steps):
            passes = functools.partial(work, torch.randn(16, 8) * (data or {}).get(step, 1))
            fault = (faults or {}).get(step)
            with inject(fault) if fault else contextlib.nullcontext():
                losses.append((checker.run(passes) if protected else passes()).item())
            optimizer.step()
            optimizer.zero_grad(set_to_none)
    return model, losses, checker.report()


def state_of(model):
    return {**model.state_dict(), "total": model.total}, model.calls, model.seen["losses"]


def assert_same(one, other):
    exactly = {"rtol": 0, "atol": 0, "equal_nan": True}
    torch.testing.assert_close(
        (state_of(one[0]), one[1]), (state_of(other[0]), other[1]), **exactly
    )


def counts(report):
    return report.steps_rerun, report.steps_recovered, report.findings


@pytest.mark.parametrize(
    ("fault", "options"),
    [(NAN, EXACT), (HUGE, EXACT | {"set_to_none": False}), (NAN, {"gemm": "vendor"})],
    ids=["nan", "huge, with zeroed gradients", "in a checked step"],
)
def test_a_one_off_error_leaves_no_trace_in_any_state(fault, options):
    healthy, run = train(protected=False), train({2: fault}, **options)
    assert_same(run, healthy)
    assert (counts(run[2]), run[2].steps, run[2].steps_non_finite) == ((1, 1, []), 5, 0)
    unguarded = train({2: fault}, rerun=False, **options)
    assert not same_weights(unguarded[0], healthy[0])
    assert counts(unguarded[2]) == (0, 0, [])


def test_a_recovery_is_told_accuses_nobody_and_is_not_clean(tmp_path, monkeypatch):
    monkeypatch.setattr(judge, "WATCHED_STEPS", 3)
    with pytest.warns(RuntimeWarning, match="Step 2 had a loss of nan.* no GPU is accused"):
        report = train({2: NAN}, steps=8, every=100, run_dir=tmp_path / "run")[2]
    assert (report.steps_checked, report.last_clean_step, report.faulty_sms) == (5, 5, {})
    (tmp_path / "report.json").write_text(report.to_json())
    for source in tmp_path / "run", tmp_path / "report.json":
        status, out, _ = command("report", source)
        assert (status, "A rerun recovered 1 step" in " ".join(out.split())) == (2, True)
    assert not summarise([tmp_path]).suspects


def test_after_a_recovery_a_scan_convicts_the_sm():
    faults = NAN, Fault(sm=17, unit="special", bit=28)
    model = nn.Sequential(nn.Linear(8, 8), nn.SiLU())

    def work():
        (loss := model(torch.ones(4, 8)).sum()).backward()
        return loss

    with corechecker.protect(model, every=100) as checker:
        checker.run(work)
        model.zero_grad()
        with inject(*faults), pytest.raises(CorruptionError) as caught:
            checker.run(work)
    assert {(f.check, f.sm) for f in caught.value.findings} == {("scan", 17)}


def test_a_fault_that_lasts_is_found_by_the_reruns_twins():
    with pytest.raises(CorruptionError) as caught:
        train({2: Fault(op="silu", kind="nan")}, every=100)
    assert {(f.step, f.check, f.op, f.sm) for f in caught.value.findings} == {
        (2, "twin", "silu", None)
    }


@pytest.mark.parametrize("bad", [1e3, math.nan])
def test_bad_data_gives_the_unprotected_run(bad):
    run = train(data={2: bad}, **EXACT)
    assert_same(run, train(data={2: bad}, protected=False))
    assert counts(run[2]) == (1, 0, [])
    assert bool(run[2].steps_non_finite) == math.isnan(bad)


def test_a_diverging_run_is_not_run_twice():
    assert counts(train(data={1: math.nan}, steps=60, **EXACT)[2]) == (3, 0, [])


def test_a_spike_of_the_jobs_own_does_not_hide_a_nan():
    assert counts(train({3: NAN}, data={2: 8}, **EXACT)[2]) == (2, 1, [])


def test_a_nan_in_a_step_that_is_a_spike_anyway_is_still_a_recovery():
    run = train({2: NAN}, data={2: 8}, steps=3, **EXACT)
    assert_same(run, train(data={2: 8}, steps=3, protected=False))
    assert counts(run[2]) == (1, 1, [])


@pytest.mark.parametrize("rerun", [True, False])
def test_the_loops_own_clipping_gives_the_norm(rerun):
    model, norms = nn.Linear(2, 2), [1.0, 1.0, 100.0, 1.0]

    def work():
        model.zero_grad()
        model(torch.ones(2, 2)).sum().backward()

    with corechecker.protect(model, every=100, rerun=rerun) as checker:
        for _ in range(3):
            checker.run(work, clip=lambda: norms.pop(0))
        with pytest.raises(TypeError, match="clip must return the gradients' norm"):
            checker.run(work, clip=list)
    assert (checker.report().steps_recovered, len(norms)) == (rerun, not rerun)


def test_the_range_follows_the_run_and_rounding_is_no_recovery():
    recent = RecentRange(4)
    assert (recent.judge(1e30), recent.judge(math.inf)) == (Anomaly.NONE, Anomaly.NON_FINITE)
    for value in (*[1.0] * 15, 1000.0, math.nan):
        recent.add(value)
    assert [bool(recent.judge(x)) for x in (0, 0.001, 3.9, 4.1)] == [True, False, False, True]
    for _ in range(16):
        recent.add(1000.0)
    assert not recent.judge(1000.0)
    for _ in range(64):
        recent.add(5.0)
    assert [bool(recent.judge(x)) for x in (2e-6, 6e-6, 19.0, 21.0)] == [True, False, False, True]
    pairs = (4.1, 3.9), (math.nan, math.inf), (math.nan, 1.0), (4.1, 1.0)
    assert [are_apart(*pair) for pair in pairs] == [False, False, True, True]


def test_a_spike_that_rounding_takes_into_the_range_is_the_jobs_own():
    model, sizes = nn.Linear(2, 2), iter([1.0, 4.01, 3.99])

    def work():
        model.zero_grad()
        (loss := model(torch.ones(2, 2)).sum() * next(sizes)).backward()
        return loss

    with corechecker.protect(model) as checker:
        checker.run(work)
        checker.run(work)
    assert counts(checker.report()) == (1, 0, [])


def test_a_loss_scalers_overflow_and_its_scale_are_no_trigger():
    model, x = nn.Sequential(nn.Linear(8, 8), nn.SiLU()), torch.randn(4, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    scaler = torch.amp.GradScaler("cpu", 2.0**127, 2.0**8, 2.0**-120, growth_interval=1)
    scale = torch.amp.GradScaler.scale

    def work():
        scaler.scale(loss := model(x).sum() * 8).backward()
        return loss

    with corechecker.protect(model, **EXACT) as checker:
        for faults in [], [], [], [HUGE]:
            with inject(*faults):
                checker.run(work)
            assert checker.report().steps_rerun == len(faults)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    assert (checker.report().steps_recovered, checker.report().steps_non_finite) == (1, 0)
    assert torch.amp.GradScaler.scale is scale


@pytest.mark.parametrize("strikes", [1, None])
def test_an_unresolved_step_is_run_again_and_keeps_its_finding(strikes):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)), torch.randn(4, 8)

    def work():
        model.zero_grad()
        (loss := checkpoint(model, x.clone(), use_reentrant=False).sum()).backward()
        return loss

    with corechecker.protect(model, on_fault="continue") as checker:
        checker.run(work)
        healthy = model[0].weight.grad
        stops = contextlib.nullcontext() if strikes else pytest.raises(CorruptionError)
        with inject(Fault(op="saved", site="output", bit=20, strikes=strikes)), stops:
            checker.run(work)
    report = checker.report()
    assert (report.steps_rerun, report.steps_recovered) == (1, bool(strikes))
    assert {f.outcome for f in report.findings} == {"repaired" if strikes else "unresolved"}
    assert torch.equal(model[0].weight.grad, healthy) == bool(strikes)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("accumulates", "gradients from an earlier step"),
        ("updates", "change a weight"),
        ("fills a table", "a large buffer"),
        ("uses step()", "takes checker.run(work)"),
    ],
)
def test_what_cannot_be_run_again_is_said_once_and_not_trusted(
    habit, reason, caplog, tmp_path, monkeypatch
):
    monkeypatch.setattr(inventory, "MOST_BYTES", 1000)
    model, calls = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Linear(8, 8)), []
    model.register_buffer("table", torch.zeros(100_000))
    optimizer, checkpoints = torch.optim.SGD(model.parameters(), lr=0), Checkpoints(tmp_path)

    def work():
        calls.append(loss := model(torch.ones(4, 8)).sum())
        loss.backward()
        if habit in ("updates", "fills a table"):
            (model[0].bias if habit == "updates" else model.table).detach().add_(1)
        return loss

    with corechecker.protect(model, twins=0) as checker:
        for faults in [], [NAN], [NAN]:
            if habit != "accumulates":
                optimizer.zero_grad()
            with inject(*faults), checker.step() if "step" in habit else contextlib.nullcontext():
                work() if "step" in habit else checker.run(work)
        checkpoints.save(model, optimizer, step=3, global_batch=4)
    assert (len(calls), checker.report().steps_rerun, checker.report().last_clean_step) == (3, 0, 0)
    assert (caplog.text.count("cannot be run again"), reason in caplog.text) == (1, True)
    assert "sampled" in command("checkpoints", tmp_path)[1]


def test_a_healthy_step_copies_no_weight_or_gradient_and_the_model_is_let_go():
    model = nn.Linear(64, 64)

    def work():
        (loss := model(torch.ones(1, 64)).sum()).backward()
        return loss

    def allocated(step):
        model.zero_grad()
        with torch.profiler.profile(profile_memory=True) as profile:
            step(work)
        return sum(max(0, event.self_cpu_memory_usage) for event in profile.events())

    with corechecker.protect(model, every=100) as checker:
        checker.run(work)
        assert allocated(checker.run) - allocated(lambda work: work()) < model.weight.nbytes / 2
    weight, model = weakref.ref(model.weight), None
    gc.collect()
    assert weight() is None


def test_the_hook_on_the_last_norm_is_gone_after_a_step_and_compiles_nothing_anew():
    model, graphs = nn.Sequential(nn.Linear(8, 8), nn.LayerNorm(8)), []
    compiled = torch.compile(model, backend=lambda graph, _: graphs.append(graph) or graph)

    def work():
        model.zero_grad()
        compiled(torch.ones(4, 8))[:, 0].sum().backward()

    with corechecker.protect(model, every=100) as checker:
        for _ in range(3):
            checker.run(work)
            assert not model[1]._forward_pre_hooks
    assert len(graphs) == 1


def test_misuse_is_explained_and_an_error_in_the_rerun_passes():
    model, batches = nn.Linear(2, 2), iter([torch.full((2, 2), math.nan)])

    def fetching():
        (loss := model(next(batches)).sum()).backward()
        return loss

    with pytest.raises(ValueError, match="rerun must be True or False"):
        corechecker.protect(model, rerun="no")
    with corechecker.protect(model) as checker:
        with pytest.raises(TypeError, match="no brackets"):
            checker.run(torch.ones(()))
        with pytest.raises(TypeError, match="must return its loss"):
            checker.run(lambda: {"loss": 1})
        with pytest.raises(RuntimeError, match="no batch"):
            checker.run(lambda: fetching() if batches.__length_hint__() else _fail("no batch"))
        model.zero_grad()
        assert checker.run(lambda: model(torch.ones(2, 2)).sum().backward()) is None
    assert (checker.report().steps_failed, checker.report().steps_recovered) == (2, 0)


def _fail(text):
    raise RuntimeError(text)


def on_two_ranks(layout, faults, bad=1.0, protected=True):
    model = parallel.mlp()
    model = parallel.sharded(model, parallel.mesh(2)) if layout == "fsdp2" else model
    model = parallel.LAYOUTS["ddp"](model) if layout == "ddp" else model
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    def work(step):
        x = torch.randn(8, 16) * (bad if (step, dist.get_rank()) == (2, 1) else 1)
        (loss := (model(x) - x).square().mean()).backward()
        return loss

    with corechecker.protect(model, **EXACT) as checker:
        for step in range(4):
            with inject(*faults * (step == 2)), parallel.traffic() as sent:
                passes = functools.partial(work, step)
                checker.run(passes) if protected else passes()
            assert step != 1 or sent == [8] * protected
            optimizer.step()
            optimizer.zero_grad()
    return [parallel.local(x) for x in model.parameters()], counts(checker.report())


@parallel.on_each_of(2)
def test_all_ranks_run_the_step_again_together():
    warnings.filterwarnings("ignore", "Step 2 had")
    fault = Fault(op="tanh", kind="nan", strikes=1, rank=1)
    for layout in "ddp", "fsdp2", "apart":  # apart, one rank alone sees anything
        for faults, bad, expected in ([fault], 1.0, (1, 1, [])), ([], 100.0, (1, 0, [])):
            weights, counted = on_two_ranks(layout, faults, bad)
            assert counted == expected, layout
            assert all(map(torch.equal, weights, on_two_ranks(layout, [], bad, False)[0])), layout


def test_a_step_that_changes_what_no_earlier_one_did_is_not_run_on_the_changed_state(caplog):
    class Late(nn.Sequential):
        def forward(self, x):
            self.scale *= self.growth
            return super().forward(x).sum() * self.scale

    model = Late(nn.Linear(8, 8), nn.SiLU())
    model.scale, model.growth = 1, 1

    def work():
        (loss := model(torch.ones(4, 8))).backward()
        return loss

    with corechecker.protect(model, every=100) as checker:
        for faults in [], [], [], [NAN]:
            model.zero_grad()
            model.growth += len(faults)
            with inject(*faults):
                checker.run(work)
    assert (model.scale, checker.report().steps_rerun) == (2, 0)
    assert "that seldom changes" in caplog.text


@pytest.mark.parametrize("rarely", ["appends", "random", "numpy"])
def test_what_seldom_changes_is_saved_from_the_next_inventory_on(rarely, monkeypatch):
    monkeypatch.setattr(step_rerun, "INVENTORY_EVERY", 4)

    class Noting(nn.Sequential):
        pass

    model, drawn = Noting(nn.Linear(8, 8), nn.SiLU()), []
    model.notes = {"steps": []}
    change = {
        "appends": lambda: model.notes["steps"].append(0) or len(model.notes["steps"]),
        "random": random.random,
        "numpy": np.random.rand,
    }[rarely]

    def work(changes):
        drawn.extend([change()] if changes else [])
        (loss := model(torch.ones(4, 8)).sum()).backward()
        return loss

    with corechecker.protect(model, every=100) as checker:
        for step in range(12):
            model.zero_grad()
            with inject(*[NAN] * (changes := step in (3, 11))):
                checker.run(functools.partial(work, changes))
            assert checker.report().steps_recovered == checker.report().steps_rerun == (step == 11)
    assert drawn[0] != drawn[1] == drawn[2]


def test_a_rerun_repeats_the_devices_dropout(torch_device):
    model = nn.Sequential(nn.Linear(128, 128), nn.SiLU(), nn.Dropout(0.5)).to(torch_device)
    x, gradients = torch.randn(128, 128, device=torch_device), []

    def work():
        (loss := model(x).sum()).backward()
        return loss

    with corechecker.protect(model) as checker:
        for faults in [], [NAN]:
            torch.manual_seed(0)
            model.zero_grad()
            with inject(*faults):
                checker.run(work)
            gradients.append(model[0].weight.grad)
    assert (checker.report().steps_recovered, torch.equal(*gradients)) == (1, True)
