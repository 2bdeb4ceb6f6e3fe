"""A hook that is gone, or that no longer fires, is warned of and listed.

`make test-matrix` also runs this with the oldest and the newest libraries.
"""

import ast
import contextlib
import importlib
import importlib.machinery
import inspect
import json
import re
import sys
import types
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.utils.checkpoint
from torch import nn
from torch.distributed import _composable
from torch.utils.flop_counter import FlopCounterMode
from triton.runtime.jit import KernelInterface

import corechecker
from corechecker import cli
from corechecker.faults import Fault, inject
from corechecker.intercept import hooks, table
from corechecker.reporting.summary import summarise

HOOKS = [*table.CHECKPOINTS, *table.OTHERS]
NON_REENTRANT = "recompute of non-reentrant checkpoints"


def each_of(chosen):
    return pytest.mark.parametrize("hook", chosen, ids=lambda hook: f"{hook.module}.{hook.target}")


def two_steps(**options):
    """Gives the report and the warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        warnings.filterwarnings("ignore", module="torch.jit")  # if this step imports Inductor
        with corechecker.protect(nn.Identity(), **options) as checker:
            for _ in range(2):
                with checker.step():
                    torch.eye(2) @ torch.eye(2)
    return checker.report(), [str(each.message) for each in caught]


def assert_not_checked(check, why):
    report, warned = two_steps()
    assert report.unchecked == {f"{check.name} (no hook)": 2}
    assert report.unknown_flops == list(report.unchecked) * check.counts_flops
    assert len(warned) == 1
    assert f"cannot check {check.name}: " in warned[0]
    assert why in warned[0]


def load(name, monkeypatch):
    """The real module, or a stand-in for one that is not installed or needs CUDA."""
    if name.startswith(("torch", "triton", "transformers")):
        return importlib.import_module(name)
    with contextlib.suppress(ImportError), warnings.catch_warnings(action="ignore"):
        return importlib.import_module(name)
    module = types.ModuleType(name)
    for hook in (hook for hook in HOOKS if hook.module == name):
        owner, _, function = hook.target.rpartition(".")
        if owner and owner not in vars(module):
            setattr(module, owner, type(owner, (), {}))
        setattr(getattr(module, owner, module), function, lambda *args: None)
    monkeypatch.setitem(sys.modules, name, module)
    return module


@each_of(HOOKS)
def test_a_target_that_is_renamed_is_reported(hook, monkeypatch):
    load(hook.module, monkeypatch)
    assert two_steps()[1] == []
    _, _, owner, name = hooks.try_hook(hook)
    if owner is torch.ops.aten:  # it would look the name up again
        monkeypatch.setattr(owner, name, None)
    for holder in getattr(owner, "__mro__", [owner, None])[:-1] if owner != torch.ops.aten else ():
        for each in hook.target.rpartition(".")[2].split("|"):
            if each in vars(holder):
                monkeypatch.setattr(holder, f"{each}_2", vars(holder)[each], raising=False)
                monkeypatch.delattr(holder, each)
    assert_not_checked(hook.check, f"{hook.module}.{hook.target.partition('|')[0]} is missing")


@each_of([hook for hook in HOOKS if hook.caller])
def test_a_target_that_its_caller_no_longer_names_is_reported(hook, monkeypatch, tmp_path):
    load(hook.module, monkeypatch)
    caller = load(hook.caller, monkeypatch)
    *path, name = hooks.try_hook(hook).target.removeprefix(f"{hook.module}.").split(".")
    old = path[-1] if name in ("forward", "run", "__call__") else name
    names = [x.rpartition(".")[2] for each in HOOKS for x in each.target.split("|")]
    names += [each.target.partition(".")[0] for each in HOOKS]
    source = f"def use(): return {', '.join(names)}"
    with contextlib.suppress(TypeError):
        source = inspect.getsource(caller)
    (file := tmp_path / "caller.py").write_text(
        re.sub(rf"\b{old}\b", f"{old}_2", source) + f"\n{old} = {old}_2"
    )
    loader = importlib.machinery.SourceFileLoader(caller.__name__, str(file))
    monkeypatch.setattr(caller, "__loader__", loader)
    assert_not_checked(hook.check, f".{name} is no longer called")


def stop_calling_the_checkpoint_hooks(monkeypatch):
    """As torch 2.14 did: the old names are still there, and ``checkpoint`` uses others."""
    module = torch.utils.checkpoint
    source = re.sub(r"_without_reentrant_generator", "_renamed", inspect.getsource(module))
    exec(source, scope := {"__name__": module.__name__})
    monkeypatch.setattr(module, "checkpoint", scope["checkpoint"])
    importlib.import_module("torch._dynamo")


def test_checkpoint_hooks_that_are_there_but_never_fire_are_reported(monkeypatch, tmp_path):
    stop_calling_the_checkpoint_hooks(monkeypatch)
    listed = {f"recompute of {x}reentrant checkpoints (no hook)": 2 for x in ("", "non-")}
    report, warned = two_steps(run_dir=tmp_path, min_coverage=1)
    assert (report.unchecked, ["did not fire" in each for each in warned]) == (listed, [True] * 2)
    assert [run.unchecked for run in summarise([tmp_path]).runs] == [listed]
    assert two_steps(recompute=False)[1] == []


def test_a_triton_hook_that_never_fires_is_reported_and_fails_min_coverage(monkeypatch):
    monkeypatch.setattr(KernelInterface, "__getitem__", lambda self, grid: lambda *args: None)
    assert_not_checked(hooks.Check("Triton kernels", True), "JITFunction.run did not fire")
    with pytest.raises(corechecker.CheckError, match="an unknown share"):
        two_steps(min_coverage=0.01)


def test_a_product_that_passes_its_op_by_is_reported(monkeypatch):
    monkeypatch.setattr(nn.functional, "linear", lambda x, weight, bias: x * weight + bias)
    assert_not_checked(hooks.Check("addmm", True), "torch.ops.aten.addmm did not fire")


def test_a_module_that_has_moved_is_reported(monkeypatch):
    moved = hooks.Hook(hooks.Check("something"), "torch.utils.moved", "function")
    monkeypatch.setattr(table, "OTHERS", [moved, moved._replace(module="not_installed.module")])
    assert_not_checked(moved.check, "torch.utils.moved.function is missing")


def test_a_wrapper_that_no_longer_fits_is_left_out_and_the_program_runs(monkeypatch):
    hook = next(hook for hook in HOOKS if hook.check.name == NON_REENTRANT)
    misfit = hook._replace(wrapper=lambda router, generator: lambda: None)
    monkeypatch.setattr(table, "CHECKPOINTS", [misfit])
    importlib.import_module("torch._dynamo")
    model, x = nn.Linear(4, 4), torch.ones(4, 4)
    with pytest.warns(RuntimeWarning, match=NON_REENTRANT):  # noqa: SIM117
        with corechecker.protect(model) as checker, checker.step():
            torch.utils.checkpoint.checkpoint(model, x, use_reentrant=False).sum().backward()
    assert checker.report().coverage["sites"]["recompute"] == 0
    assert model.bias.grad.tolist() == [4] * 4


@pytest.mark.parametrize(
    "context",
    [
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.device("meta"),
        lambda: FlopCounterMode(display=False),
    ],
    ids=["inference", "autocast", "default device", "dispatch mode"],
)
def test_probes_fire_in_any_mode_and_go_unnoticed(context):
    importlib.import_module("torch._dynamo")
    x, draws = torch.eye(2), torch.get_rng_state()
    with corechecker.protect(nn.Identity()) as checker, context() as mode, checker.step():
        x @ x
    assert (checker.report().unchecked, checker.report().gemms_checked) == ({}, 1)
    assert torch.equal(torch.get_rng_state(), draws)
    assert not isinstance(mode, FlopCounterMode) or mode.get_total_flops() == 16


def test_a_composable_checkpoint_is_compared():
    model = nn.Sequential(nn.Linear(32, 32), nn.SiLU(), nn.Linear(32, 32))
    _composable.checkpoint(model)
    with corechecker.protect(model, twins=0, on_fault="continue") as checker:
        for faults in [], [Fault(op="silu", bit=28, call=0)]:
            with contextlib.suppress(corechecker.CorruptionError), inject(*faults), checker.step():
                model(torch.randn(64, 32, requires_grad=True)).square().sum().backward()
    assert [(f.step, f.check) for f in checker.report().findings] == [(1, "recompute")]


def selftest(capsys, *flags):
    command = ["corechecker", "selftest", "--device=simulated", *flags]
    with (
        mock.patch.object(sys, "argv", command),
        mock.patch("corechecker.cli.selftest.run", return_value=[]),  # the kernels' part
        pytest.raises(SystemExit) as stopped,
    ):
        cli.main()
    return stopped.value.code, capsys.readouterr().out


def test_the_selftest_fires_every_probe(capsys):
    status, out = selftest(capsys, "--json")
    result = json.loads(out)
    stored = json.loads((Path(__file__).parents[1] / "fixtures/selftest-v2.json").read_text())
    assert (result.keys(), result["hooks"][0].keys()) == (stored.keys(), stored["hooks"][0].keys())
    assert (status, result["version"], len(result["hooks"])) == (0, 2, len(HOOKS))
    fired = [row for row in result["hooks"] if row["state"] == "fires"]
    assert len(fired) == sum(bool(hook.probe or hook.slow_probe) for hook in HOOKS)
    assert {row["version"] for row in fired if row["library"] == "torch"} == {torch.__version__}


def test_the_selftest_fails_with_a_hook(capsys, monkeypatch):
    stop_calling_the_checkpoint_hooks(monkeypatch)
    monkeypatch.setattr(table, "OTHERS", [])
    status, out = selftest(capsys)
    assert (status, f"FAILED, did not fire: {NON_REENTRANT}" in out) == (2, True)


def test_a_custom_ops_argument_may_have_any_name():
    library = torch.library.Library("named", "DEF")
    library.define("add(Tensor x, *, int keyset, int handler) -> Tensor")
    library.impl("add", lambda x, *, keyset, handler: x + keyset + handler, "CPU")
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        y = torch.ops.named.add(torch.eye(1) @ torch.eye(1), keyset=2, handler=3)
    assert (y.item(), checker.report().unchecked) == (6, {"named::add": 1})


def test_no_wrapper_takes_a_name_from_the_function_that_it_wraps():
    """What it names besides ``*args`` and ``**kwargs`` is positional, or that function's own."""
    own = {"a", "grid", "warmup", "run_function", "tensors", "logs", "resume_from_checkpoint"}
    own |= {"data_loader", "input_dir", "output_dir", "obj", "f", "checkpoint_path", "filepath"}
    taken = [
        (path.name, node.name, argument.arg)
        for path in Path(corechecker.__file__).parent.rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef) and node.args.vararg and node.args.kwarg
        if not node.name.startswith(("on_", "find_spec", "__init__"))  # these wrap nothing
        if path.parent.name != "launch"  # nor does anything there
        for argument in (*node.args.args, *node.args.kwonlyargs)
        if argument.arg not in own
    ]
    assert taken == []
