"""corechecker.integrations.megatron, on the real Megatron-Core over gloo."""

import sys
import types

import pytest
import torch

import corechecker
from corechecker.faults import Fault
from corechecker.integrations import megatron

CONTINUE = {"on_fault": "continue"}
FUSED = "fused_weight_gradient_mlp_cuda"
REPLICATED = ("distributed optimizer", "experts")
SETUPS = (
    *REPLICATED,
    pytest.param("virtual stages", marks=pytest.mark.slow),
    "recompute",
    "tp2 pp2",
)


@pytest.mark.parametrize("setup", SETUPS)
def test_each_rank_checks_the_gemms_that_its_profiler_counts(on_four, setup):
    for run, gemms, losses in on_four("counted", setup):
        assert run.report.steps_checked == 2
        assert run.report.gemms_checked == 2 * gemms > 0
        assert (run.report.findings, run.report.unchecked, run.warned) == ([], {}, [])
        assert run.report.replica_checks == (setup in REPLICATED)
        assert run.losses == pytest.approx(losses, rel=1e-3)


@pytest.fixture(scope="module")
def healthy(on_four):
    return on_four("trained", "fused wgrad", 2)


@pytest.mark.parametrize("rank", range(4))
def test_a_fault_is_put_on_its_rank_and_sm_and_leaves_no_trace(on_four, healthy, rank):
    sm = 11 + 30 * rank
    runs = on_four("trained", "fused wgrad", 2, [Fault(sm=sm, bit=29, rank=rank)], CONTINUE)
    for run, reference in zip(runs, healthy, strict=True):
        assert run.report.faulty_sms == {f"simulated-{rank}": [sm]}
        assert {(f.rank, f.sm) for f in run.report.findings} == {(rank, sm)}
        assert run.report.findings == runs[0].report.findings
        assert (run.losses, run.bits) == (reference.losses, reference.bits)


def test_all_ranks_raise_before_the_update(on_four):
    runs = on_four("trained", "tp2 pp2", 2, [Fault(sm=40, bit=29, rank=2)])
    assert runs[0].raised
    for run, untrained in zip(runs, on_four("trained", "tp2 pp2", 0), strict=True):
        assert (run.raised, run.losses, run.bits) == (runs[0].raised, [], untrained.bits)


def test_pretrain_gets_one_verdict_for_each_iteration_before_its_update(on_four):
    for raised, report in on_four("pretrained", Fault(sm=5, bit=29, rank=1)):
        assert {(finding.step, finding.rank) for finding in raised} == {(8, 1)}
        assert (report.steps_checked, report.last_clean_step) == (2, 7)


def test_megatrons_own_rerun_is_checked_and_counted(on_four):
    def outcomes(*job):
        runs = on_four("under_the_rerun_machine", *job)
        assert not any(report.findings for report, _, _ in runs)
        (counts,) = {(r.steps_checked, r.steps_rerun, r.steps_recovered, *e) for r, e, _ in runs}
        return counts, [bits for _, _, bits in runs]

    nan = Fault(op="silu", kind="nan", strikes=1, rank=1)
    counts, healthy = outcomes([], 1, False)
    assert counts == (1, 0, 0)
    assert outcomes([nan], 1, False) == ((2, 1, 1), healthy)
    assert outcomes([], 100, False) == ((2, 1, 0), healthy)
    assert outcomes([nan], 1, True)[0] == (2, 1, 1, 17)  # Megatron's status for a transient error


def test_the_recompute_check_sees_megatrons_checkpoints(on_four):
    fault = Fault(op="saved", site="output", bit=3, rank=3, strikes=1)
    for run in on_four("trained", "recompute", 1, [fault], CONTINUE):
        seen = {(f.check, f.op, f.rank, f.layer) for f in run.raised}
        # The all-reduce hands the difference to the tensor-parallel partner.
        assert seen - {("recompute", "checkpoint", 2, "decoder.layers.1")} == {
            ("recompute", "saved", 3, "decoder.layers.1")
        }
        assert run.report.coverage["sites"]["recompute"] > 0


def test_the_recompute_check_sees_checkpoints_without_output(on_four):
    assert on_four("without_output") == [[]] * 4
    fault = Fault(op="silu", site="output", bit=0, call=1)
    assert on_four("without_output", fault) == [[("recompute", "checkpoint")] * 4] * 4


def test_layers_have_their_numbers_in_the_whole_model(on_four):
    """The second stage holds layers 1 and 3, each as layer 0 of a chunk."""
    faults = [Fault(sm=sm, bit=29, rank=2) for sm in range(0, 132, 6)]
    findings = on_four("trained", "virtual stages", 1, faults, CONTINUE)[0].report.findings
    for phase in ("forward", "backward"):
        layers = {f.layer for f in findings if f.phase == phase and f.check != "scan"}
        assert {name.split(".")[2] for name in layers - {"output_layer"}} == {"1", "3"}
        assert any(name.endswith(".mlp.linear_fc1") for name in layers)


@pytest.mark.parametrize(
    ("setup", "name", "state", "ranks"),
    [
        ("experts", "output_layer.weight", "exp_avg", {2}),
        # Two replicas cannot tell which of them is wrong.
        ("experts", "decoder.layers.0.mlp.experts.local_experts.1.linear_fc1.weight", None, {0, 2}),
        ("distributed optimizer", "decoder.final_layernorm.weight", None, {0, 2}),
    ],
)
def test_replicas_are_compared_within_megatrons_groups(on_four, setup, name, state, ranks):
    for run in on_four("with_a_flip", setup, 2, name, state):
        assert {(f.check, f.step, f.layer) for f in run.raised} == {
            ("replica", 1, f"{name}.{state}" if state else name)
        }
        assert {finding.rank for finding in run.raised} == ranks


@pytest.fixture
def apex(monkeypatch):
    """A stand-in that goes wrong in the calls that ``wrong`` lists."""

    def accumulate(x, dy, dw):
        extension.calls += 1
        dw += dy.flatten(0, -2).T.double() @ x.flatten(0, -2).double()
        dw[0, 0] += extension.calls in extension.wrong

    extension = types.SimpleNamespace(
        wgrad_gemm_accum_fp32=accumulate, wgrad_gemm_accum_fp16=accumulate, calls=0, wrong=()
    )
    monkeypatch.setitem(sys.modules, FUSED, extension)
    return extension


def operands(dtype, gradient_dtype, torch_device):
    x, dy = (torch.randn(4, 8, width).to(torch_device, dtype) for width in (48, 32))
    dw = torch.randn(32, 48).to(torch_device, gradient_dtype)
    x.requires_grad_()
    return x, dy, dw, (dw + torch.einsum("sbo,sbi->oi", dy.double(), x.double())).to(dw.dtype)


@pytest.mark.parametrize(
    ("name", "dtype", "gradient_dtype"),
    [
        ("wgrad_gemm_accum_fp32", torch.bfloat16, torch.float32),
        ("wgrad_gemm_accum_fp32", torch.float16, torch.float32),
        ("wgrad_gemm_accum_fp32", torch.float32, torch.float32),
        ("wgrad_gemm_accum_fp16", torch.bfloat16, torch.bfloat16),
    ],
)
def test_a_fused_weight_gradient_is_checked_and_added_in_place(
    apex, torch_device, name, dtype, gradient_dtype
):
    x, dy, dw, expected = operands(dtype, gradient_dtype, torch_device)
    with megatron.protect(torch.nn.Linear(1, 1).to(torch_device), **CONTINUE) as checker:
        with checker.step():
            getattr(apex, name)(x, dy, dw)
        assert apex.calls == 0
        getattr(apex, name)(x.detach(), dy, dw.clone())
        assert apex.calls == 1
    assert (checker.report().gemms_checked, checker.report().findings) == (1, [])
    torch.testing.assert_close(dw, expected, rtol=torch.finfo(dw.dtype).eps, atol=1e-4)


def test_the_vendors_fused_weight_gradient_gets_a_twin(apex):
    x, dy, dw, expected = operands(torch.bfloat16, torch.float32, "cpu")
    apex.wrong = (1,)
    checker = megatron.protect(torch.nn.Identity(), gemm="vendor", **CONTINUE)
    with checker, checker.step():
        apex.wgrad_gemm_accum_fp32(x, dy, dw)
    (finding,) = checker.report().findings
    assert (finding.check, finding.op) == ("twin", f"{FUSED}::wgrad_gemm_accum_fp32")
    torch.testing.assert_close(dw, expected)


def test_legacy_grouped_gemms_are_listed_as_unchecked(monkeypatch):
    backend = types.SimpleNamespace(gmm=lambda a, b, batch_sizes: a.new_zeros(len(a), b.shape[2]))
    monkeypatch.setitem(sys.modules, "grouped_gemm.backend", backend)
    x = torch.randn(8, 8)
    with megatron.protect(torch.nn.Identity()) as checker, checker.step():
        backend.gmm(x @ x, x[None], [8])
    assert checker.report().unchecked == {"grouped_gemm::gmm": 1}


def test_what_cannot_be_protected_is_refused(apex):
    model, native = torch.nn.Linear(2, 2), apex.wgrad_gemm_accum_fp32
    with pytest.raises(TypeError, match="not an empty list"):
        megatron.protect([])
    with pytest.raises(TypeError, match="get_megatron_optimizer"):
        megatron.protect(model, optimizer=torch.optim.SGD(model.parameters()))
    with pytest.raises(TypeError, match="Did you mean every"):
        megatron.ProtectedPretrain(evry=2)
    with corechecker.protect(model), pytest.raises(corechecker.CheckError, match="Another"):
        megatron.protect(model)
    model.config = types.SimpleNamespace(cuda_graph_impl="local")
    with pytest.raises(corechecker.CheckError, match="--cuda-graph-impl none"):
        megatron.protect([model])
    assert apex.wgrad_gemm_accum_fp32 is native


def test_a_pretrain_that_cannot_be_protected_does_not_pass_in_silence(monkeypatch):
    protection = megatron.ProtectedPretrain()
    with pytest.raises(corechecker.CheckError, match="Install megatron-core"), protection:
        pass
    loop = types.SimpleNamespace(__file__="training.py", train=print, train_step=lambda state: 0)
    monkeypatch.setitem(sys.modules, "megatron.training.training", loop)
    with pytest.raises(corechecker.CheckError, match=r"training\.py does not have"), protection:
        pass
    loop.train_step = lambda model, optimizer: 0
    with pytest.warns(RuntimeWarning, match="checked nothing"), protection:
        pass


def test_a_loop_that_passes_no_iteration_is_counted_by_its_arguments(monkeypatch):
    def train_step(model, optimizer):
        model(torch.ones(4, 4))

    args = types.SimpleNamespace(curr_iteration=7)
    loop = types.SimpleNamespace(train=print, train_step=train_step, get_args=lambda: args)
    monkeypatch.setitem(sys.modules, "megatron.training.training", loop)
    optimizer = types.SimpleNamespace(step=None, reload_model_params=None)
    with megatron.ProtectedPretrain() as protection:
        loop.train_step(torch.nn.Linear(4, 4), optimizer)
    assert protection.checker.report().last_clean_step == 7


@pytest.mark.parametrize("end", [{"train_iters": 3}, {"exit_interval": 3}])
def test_the_last_iteration_is_checked_whatever_the_schedule(monkeypatch, end):
    def train_step(model, optimizer, iteration):
        model(torch.ones(4, 4))

    args = types.SimpleNamespace(**end)
    loop = types.SimpleNamespace(train=print, train_step=train_step, get_args=lambda: args)
    monkeypatch.setitem(sys.modules, "megatron.training.training", loop)
    model = torch.nn.Linear(4, 4)
    optimizer = types.SimpleNamespace(step=None, reload_model_params=None)
    with megatron.ProtectedPretrain(every=100) as protection:
        for iteration in range(3):
            loop.train_step(model, optimizer, iteration)
    report = protection.checker.report()
    assert (report.steps_checked, report.last_clean_step) == (2, 2)
