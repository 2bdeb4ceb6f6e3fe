"""The measuring code, on a clock that the tests move. Nothing here is timed."""

import contextlib
import functools
import json
import math
import types

import pytest
import torch

from corechecker.runtime.router import ROUTER
from eval import overhead, provenance, split, tables, timing
from eval.errors import UsageError
from eval.models import random_model
from eval.timing import MODES, Guard, Mode, Workload, compare
from tests.eval.events import event_on

CPU = torch.device("cpu")


class Bench:
    """A workload and its meter. An unprotected step takes one second, plus ``drift`` a step."""

    model, about = None, dict

    def __init__(self, drift=0.0):
        self.time, self.pace, self.drift, self.bytes = 0.0, 1.0, drift, 0

    def step(self, protection):
        self.bytes = max(self.bytes, 100)
        with protection:
            self.time += self.pace
        self.pace += self.drift

    def now(self):
        return self.time

    clock = now

    def peak(self):
        peak, self.bytes = self.bytes, 0
        return peak

    def mode(self, every, cost, **options):
        @contextlib.contextmanager
        def open_(model):
            counts = {"steps": 0, "checks": 0}

            def step():
                if counts["steps"] % every == 0:
                    self.time += cost * self.pace + (0 if counts["checks"] else 50)  # compiling
                    counts["checks"] += 1
                    self.bytes = 130
                counts["steps"] += 1
                return contextlib.nullcontext()

            yield Guard(step, lambda: counts["checks"])

        return Mode(open_, **options)


@pytest.mark.parametrize("drift", [0, 1e-4])
def test_overhead_is_over_whole_intervals_whatever_the_drift(drift):
    bench = Bench(drift)
    modes = {"all": bench.mode(1, 0.2), "some": bench.mode(7, 0.14, settling=20)}
    measured = compare(bench, modes, bench, math.inf, rounds=3)["modes"]
    assert measured["all"]["overhead"]["median"] == pytest.approx(0.2, abs=2e-3)
    assert measured["some"]["overhead"]["median"] == pytest.approx(0.02, abs=2e-3)
    assert (measured["some"]["steps"], measured["some"]["overhead"]["blocks"]) == (21, 3)
    assert measured["all"]["extra_peak_bytes"] == 30


@pytest.mark.parametrize("every", [1, 4])
def test_the_profiling_step_counts_at_its_share(every):
    bench, costs = Bench(), []

    @contextlib.contextmanager
    def open_(model):
        with bench.mode(every, 0.2).open(model) as guard:

            def step():
                before, protection = guard.checks(), guard.step()
                bench.time += costs.pop() if costs and guard.checks() != before else 0
                return protection

            yield Guard(step, guard.checks, lambda: costs.append(5) or 100)

    measured = compare(bench, {"mode": Mode(open_)}, bench, math.inf, rounds=2)["modes"]
    assert measured["mode"]["overhead"]["median"] == pytest.approx((0.2 + 5 / 100) / every)


def test_what_does_not_fit_is_skipped_and_said(monkeypatch):
    bench = Bench()
    monkeypatch.setattr(timing, "has_sdcguard", lambda: False)
    modes = {
        "long": bench.mode(1, 0, steps=500),
        "sdcguard": MODES["sdcguard"],
        "short": bench.mode(1, 0),
        "longer than it said": bench.mode(1000, 0),
    }
    measured = compare(bench, modes, bench, deadline=200)
    assert list(measured["modes"]) == ["short"]
    assert measured["skipped"] == {
        "long": "out of time",
        "sdcguard": "not installed",
        "longer than it said": "out of time",
    }
    assert bench.time <= 200


@pytest.fixture
def workload():
    return Workload(random_model("qwen3-1.7b", CPU, tiny=True), 2, 8)


@pytest.mark.parametrize(("name", "checked"), [("every=1", 2), ("every=10", 1), ("budget=0.01", 1)])
def test_modes_check_what_they_say(workload, name, checked):
    with MODES[name].open(workload.model) as guard:
        workload.step(guard.step())
        workload.step(guard.step())
        assert guard.checks() == checked


def test_a_mode_can_ask_for_a_profiling_step(workload):
    def intercepted():
        with guard.step():
            torch.ones(2, 2) @ torch.ones(2, 2)
            return torch._C._dispatch_dump("aten::erf") != before

    before = torch._C._dispatch_dump("aten::erf")
    with MODES["every=1"].open(workload.model) as guard:
        seen = [intercepted(), intercepted(), guard.profile_next(), intercepted(), intercepted()]
    assert seen == [True, False, 100, True, False]


@pytest.mark.parametrize(
    ("name", "checks"),
    [
        ("twins=0", {"checksum", "unchecked"}),
        ("gemm=vendor", {"twin", "unchecked"}),
        ("recompute=False", {"checksum", "unchecked"}),
        ("recompute=True", {"checksum", "recompute", "unchecked"}),
        ("twins=1.0", {"checksum", "twin"}),
    ],
)
def test_each_check_has_a_mode(workload, name, checks):
    with MODES[name].open(workload.model) as guard:
        workload.step(guard.step())
        shares = guard.step.__self__.report().coverage["flops"]
    assert {check for check, share in shares.items() if share} == checks
    assert not any(
        getattr(layer, "gradient_checkpointing", 0) for layer in workload.model.modules()
    )


def test_quarantine_is_measured_without_the_fault(workload, monkeypatch):
    monkeypatch.setattr(timing, "CONVICTION_ROWS", 512)
    with MODES["quarantined"].open(workload.model) as guard:
        checker = guard.step.__self__
        before = checker.report()
        workload.step(guard.step())
    assert before.faulty_sms == {"simulated-0": [66]}
    assert checker.report().findings == before.findings
    assert checker.report().steps_checked == before.steps_checked + 1


def test_sdcguard_checks_each_step_and_leaves_the_model(workload):
    pytest.importorskip("sdcguard")
    head = workload.model.lm_head
    with MODES["sdcguard"].open(workload.model) as guard:
        workload.step(guard.step())
        stats = head._sdcguard_guard.stats
        once = stats["checked"]
        workload.step(guard.step())
    assert stats["checked"] == 2 * once > 0
    assert not hasattr(head, "_sdcguard_guard")


def test_split_charges_both_passes_to_their_part(workload, monkeypatch):
    clock = [0]
    monkeypatch.setattr(torch.cuda, "Event", event_on(lambda: clock[0]))

    def spend(milliseconds):
        def hook(*_):
            clock[0] += milliseconds

        return hook

    layer = workload.model.model.layers[0]
    costs = {layer.self_attn.k_proj: 1, layer.mlp.up_proj: 10, layer.input_layernorm: 1000}
    for module, cost in costs.items():
        module.register_forward_hook(spend(cost))
        module.weight.register_hook(spend(2 * cost))
    workload.model.lm_head.register_forward_hook(spend(100))
    seconds = split.split(workload, timing.UNPROTECTED)
    assert seconds == pytest.approx({"attention": 0.003, "MLP": 0.03, "head": 0.1, "rest": 3})


def test_without_a_gpu_nothing_is_written(tmp_path, table_folder, capsys):
    assert overhead.main(["--out", str(tmp_path / "out")]) == 2
    assert "no GPU" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()
    assert not table_folder.exists()


@pytest.fixture
def stand_in_gpu(monkeypatch):
    """It has no room for Gemma 2, nor for a whole batch. Protection adds a quarter to a step."""
    bench, step = Bench(), Workload.step

    def cramped(self, protection):
        if self.micro_batches < 2 or self.model.config.model_type == "gemma2":
            raise torch.OutOfMemoryError
        step(self, protection)
        bench.time += 1 if isinstance(protection, contextlib.nullcontext) else 1.25

    monkeypatch.setattr(Workload, "step", cramped)
    monkeypatch.setattr(provenance, "best_device", lambda: torch.device("cuda", 0))
    monkeypatch.setattr(provenance, "hardware", lambda torch_device: "stand-in")
    monkeypatch.setattr(overhead, "time", types.SimpleNamespace(monotonic=bench.now))
    monkeypatch.setattr(
        overhead, "random_model", lambda name, _, tiny: random_model(name, CPU, tiny=True)
    )
    monkeypatch.setattr(overhead, "Meter", lambda torch_device: bench)
    monkeypatch.setattr(overhead, "TOKENS", 2)


@pytest.mark.usefixtures("stand_in_gpu")
def test_the_command_records_what_fits_in_memory(tmp_path, table_folder, capsys):
    models = ["--models", "gemma2-2b", "llama3.2-1b"]
    assert overhead.main(["--out", str(tmp_path), "--seconds", "17", *models]) == 0
    record = json.loads((tmp_path / "overhead.json").read_text())
    assert record["skipped"] == {"gemma2-2b": "out of memory"}
    assert record["models"]["llama3.2-1b"]["micro_batches"] == 2
    rows = (table_folder / "overhead.csv").read_text().splitlines()
    assert rows[1:] == [f"stand-in,{record['commit']},llama3.2-1b,every=1,0.2500"]
    assert "budget=0.01      skipped: out of time" in capsys.readouterr().out


@pytest.mark.usefixtures("stand_in_gpu")
def test_the_original_setup_holds_in_unprotected_blocks_too(tmp_path, table_folder, monkeypatch):
    seen, step = set(), Workload.step

    def watched(self, protection):
        checkpointed = self.model.model.layers[0].gradient_checkpointing
        seen.add((len(self.ids), self.micro_batches, checkpointed))
        step(self, protection)

    monkeypatch.setattr(Workload, "step", watched)
    chosen = ["--models=llama3.2-1b", "--modes=recompute=False", "--setup=original"]
    assert overhead.main(["--out", str(tmp_path), "--rounds=1", *chosen]) == 0
    assert seen == {(16, 2, True)}
    (row,) = tables.OVERHEAD.rows()
    assert (row["mode"], row["overhead"]) == ("recompute=False (original)", "0.2500")


@pytest.mark.usefixtures("stand_in_gpu")
def test_the_compiled_setup_runs_its_graphs_in_both_kinds_of_block(tmp_path, monkeypatch):
    checked = set()

    def backend(graph, inputs):
        return lambda *arguments: checked.add(ROUTER.active) or graph(*arguments)

    monkeypatch.setattr(torch, "compile", functools.partial(torch.compile, backend=backend))
    chosen = ["--models=llama3.2-1b", "--modes=every=1", "--setup=compiled"]
    assert overhead.main(["--out", str(tmp_path), "--rounds=1", *chosen]) == 0
    assert checked == {False, True}
    assert [row["mode"] for row in tables.OVERHEAD.rows()] == ["every=1 (compiled)"]


def raising(error):
    @contextlib.contextmanager
    def open_(model):
        def step():
            raise error

        yield Guard(step)

    return Mode(open_)


@pytest.mark.usefixtures("stand_in_gpu")
def test_a_failure_costs_only_its_own_mode_or_model(tmp_path, monkeypatch, capsys):
    build, known = overhead.random_model, {"llama3.2-1b": "llama3.2-1b"}
    monkeypatch.setattr(overhead, "random_model", lambda name, *a, **k: build(known[name], *a, **k))
    monkeypatch.setitem(MODES, "every=1", raising(RuntimeError("no such kernel")))
    chosen = ["--models", "qwen3-1.7b", "llama3.2-1b", "--modes", "every=1", "twins=0"]
    assert overhead.main(["--out", str(tmp_path), "--rounds=1", *chosen]) == 1
    record = json.loads((tmp_path / "overhead.json").read_text())
    assert record["skipped"] == {"qwen3-1.7b": "failed: KeyError('qwen3-1.7b')"}
    llama = record["models"]["llama3.2-1b"]
    assert llama["skipped"] == {"every=1": "failed: RuntimeError('no such kernel')"}
    assert llama["modes"]["twins=0"]["overhead"]["median"] == 0.25
    assert "Traceback" in capsys.readouterr().err


@pytest.mark.usefixtures("stand_in_gpu")
def test_a_stop_in_one_mode_keeps_the_modes_before(tmp_path, monkeypatch):
    monkeypatch.setitem(MODES, "twins=0", raising(KeyboardInterrupt))
    modes = ["--modes", "every=1", "twins=0"]
    assert overhead.main(["--out", str(tmp_path), "--seconds=999", *modes]) == 130
    record = json.loads((tmp_path / "overhead.json").read_text())
    assert overhead.reasons(record) == ["not reached"] * 4
    assert (tmp_path / "overhead.csv").read_text().endswith("llama3.2-1b,every=1,0.2500\n")


def test_a_mode_that_fails_in_a_later_round_keeps_its_figure_and_says_so():
    bench = Bench()
    turns = iter([bench.mode(1, 0.2), raising(OSError())])
    modes = {"flaky": timing.tolerant(Mode(lambda model: next(turns).open(model)))}
    measured = compare(bench, modes, bench, math.inf)
    assert measured["modes"]["flaky"]["overhead"]["blocks"] == 1
    assert measured["skipped"] == {"flaky": "failed: OSError()"}


def row(mode, value, gpu="A, B"):
    return gpu, "c", "m", mode, value


def test_a_table_keeps_the_latest_row_of_each_key(tmp_path, table_folder):
    tables.OVERHEAD.merge([row("x", 1), row("y", 2)], tmp_path)
    tables.OVERHEAD.merge([row("x", 3), row("x", 4, gpu="C")], tmp_path)
    expected = 'gpu,commit,model,mode,overhead\n"A, B",c,m,x,3\n"A, B",c,m,y,2\nC,c,m,x,4\n'
    assert (table_folder / "overhead.csv").read_text() == expected
    assert (tmp_path / "overhead.csv").read_text() == expected


def test_a_damaged_table_is_left_alone(tmp_path, table_folder):
    table_folder.mkdir()
    (table_folder / "overhead.csv").write_text(text := "gpu,commit,model,mode,overhead\n<<<<<<<\n")
    with pytest.raises(UsageError, match="line 2"):
        tables.OVERHEAD.merge([row("x", 1)], tmp_path)
    assert (table_folder / "overhead.csv").read_text() == text


def test_outside_a_clone_the_commit_is_a_digest_of_the_source(tmp_path):
    (tmp_path / "corechecker").mkdir()
    (tmp_path / "corechecker" / "a.py").write_text("one")
    first = provenance.commit(tmp_path)
    (tmp_path / "corechecker" / "a.py").write_text("two")
    assert first.startswith("source-")
    assert provenance.commit(tmp_path) != first
