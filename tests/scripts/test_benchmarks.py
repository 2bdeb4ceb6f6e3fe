"""The benchmark's and the tuner's logic, with the simulated device and made-up times."""

import csv
import json
import math
import runpy
import types
from pathlib import Path

import pytest
import torch

from corechecker.datatypes.tiling import TABLE, TABLE_FILE, choose_tiling, shape_class, tilings_for
from corechecker.devices import open_device
from eval.models import config_of
from scripts import shapes, timing
from scripts.shapes import Case, Use


def script(name):
    path = Path(__file__).parents[2] / "kernels" / f"{name}.py"
    return types.SimpleNamespace(**runpy.run_path(str(path)))


@pytest.fixture
def simulated():
    device = open_device(torch.device("cpu"))
    device.audit_chance = 0
    return device


@pytest.mark.parametrize("model", shapes.MODEL_NAMES)
def test_the_catalogue_has_the_real_models_matrices(model):
    import transformers

    with torch.device("meta"):
        real = transformers.AutoModelForCausalLM.from_config(config_of(model))
    layer = [p.shape for p in real.model.layers[0].parameters() if p.dim() > 1]
    listed = [(x.experts, x.outputs, x.inputs) for x in shapes.layer_linears(model)]
    assert sorted(layer) == sorted(sizes if sizes[0] else sizes[1:] for sizes in listed)
    assert len(shapes.uses([model])) == 3 * (len(listed) + 3)


@pytest.mark.parametrize(
    ("shape", "name"),
    [
        ((1, 8192, 2048), "large"),
        ((1, 512, 2048), "medium"),  # the weight gradient of k and v
        ((256, 1024, 64), "small"),
        ((1, 8192, 16), "narrow"),
    ],
)
def test_shape_classes(shape, name):
    assert shape_class(*shape, 132) == name
    tilings = tilings_for(90, "bf16")
    assert choose_tiling(tilings, (*shape, 64), "none", 132) == tilings[name]


def test_bench_writes_its_table_and_plot(simulated, tmp_path, capsys):
    bench, times = script("bench"), iter([10, 20, 40, 80, 10, 10, 10, 10] + [1] * 8)
    cases = [
        Case(1, 64, 64, 96, b_transposed=True),
        Case(2, 64, 64, 16),
        Case(2, 64, 64, 32, b_transposed=True, ragged="rows"),
        Case(2, 64, 64, 32, a_transposed=True, ragged="depth"),
    ]
    uses = [
        Use("ab"[i // 2], "q", "forward", 1, case)
        for i, case in enumerate([*cases[:2], *cases[2:]])
    ]
    rows = list(bench.measure(simulated, uses, lambda run: (run(), next(times))[1], math.inf))
    bench.report(rows, "a GPU", tmp_path)
    assert "product 0.625  full check 0.438  general path 0.344" in capsys.readouterr().out
    with (tmp_path / "bench.csv").open() as file:
        table = list(csv.DictReader(file))
    assert [row["right"] for row in table] == ["True"] * 4
    assert (table[0]["k"], table[0]["checked_us"]) == ("96", "40.0")
    assert (tmp_path / "bench.png").read_bytes().startswith(b"\x89PNG")


def test_bench_tells_running_out_of_time_from_a_failure(tmp_path, monkeypatch, capsys):
    bench, command = script("bench"), ["bench", "--rehearse", "--out", str(tmp_path)]
    monkeypatch.setattr("sys.argv", [*command, "--seconds=0"])
    assert bench.main() == timing.PARTIAL
    monkeypatch.setattr("sys.argv", [*command, "--models", "qwen3-30b-a3b"])
    monkeypatch.setattr(torch.nn.functional, "grouped_mm", None)
    assert bench.main() == 1
    with (tmp_path / "bench.csv").open() as file:
        wrong = {row["layer"] for row in csv.DictReader(file) if row["right"] == "False"}
    assert wrong == {"gate_up", "down"}
    assert "TypeError" in capsys.readouterr().err


def test_a_wrong_product_is_not_timed_as_right(simulated):
    gemm = Case(1, 64, 64, 64).gemm(simulated.torch_device)
    timing.checked_product(simulated, gemm)
    gemm.out[0, 5, 5] += 4
    assert not timing.is_right(simulated, gemm)


def test_tune_keeps_the_cheapest_right_tiling_and_the_rest_of_the_table(simulated, tmp_path):
    tune = script("tune")
    loads = tune.workloads(shapes.uses(shapes.MODEL_NAMES[:4]) + shapes.skinny_uses(), 132)
    assert loads.keys() == tune.CANDIDATES.keys()
    slow, fast, wrong = tune.CANDIDATES["small"]
    assert tune.cost(simulated, slow, [(Case(1, 64, 64, 64), 3)], lambda run: run() or 2) == 6
    costs = {slow: 9, fast: 5, wrong: None}
    best = tune.sweep({"small": list(costs), "narrow": [wrong]}, lambda _, t: costs[t], math.inf)
    assert best == {"small": fast}
    tune.write_table(tmp_path / "table.json", 80, "a GPU", best)
    table = json.loads((tmp_path / "table.json").read_text())
    assert table.pop("sm_80")["half"] == TABLE["other"]["half"] | {"small": list(fast[:6])}
    assert table == json.loads(TABLE_FILE.read_text())


@pytest.mark.parametrize("name", ["bench", "tune"])
def test_nothing_is_timed_without_a_gpu(name, tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(
        "sys.argv", [name, "--out" if name == "bench" else "--table", str(tmp_path / "x")]
    )
    with pytest.raises(SystemExit, match="2"):
        script(name).main()
    assert not list(tmp_path.iterdir())
