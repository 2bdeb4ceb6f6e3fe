"""Twins: the ops outside our GEMMs run again, and a third run votes."""

import contextlib
import functools
import itertools
import threading
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F  # noqa: N812

import corechecker
from corechecker import news
from corechecker.checks.twin import twin
from corechecker.faults import Fault, inject
from corechecker.records.ops import OPS, Kind, short_name
from corechecker.records.work import Work
from tests.models import backward, same_weights, tiny, train


def randn(where, *shape, dtype=torch.float32):
    return torch.randn(*shape, generator=torch.Generator().manual_seed(1)).to(where, dtype)


def gradient(function):
    def run(x):
        x = x.clone().requires_grad_()
        return torch.autograd.grad(function(x), x, function(x).detach())[0]

    return run


def picks(x):
    return torch.arange(len(x), device=x.device).flip(0)


def each(names, call):
    return {name: functools.partial(call, name) for name in names.split()}


CALLS = {
    "native_layer_norm": lambda x: F.layer_norm(x, x.shape[1:]),
    "native_group_norm": lambda x: F.group_norm(x, 4),
    "mse_loss": lambda x: F.mse_loss(x, x.detach().flip(0)),
    "_softmax": lambda x: x.softmax(1),
    "_log_softmax": lambda x: x.log_softmax(1),
    "nll_loss_forward": lambda x: F.nll_loss(x, picks(x), reduction="none"),
    **each("silu gelu softplus leaky_relu elu mish glu", lambda name, x: getattr(F, name)(x)),
    **each("relu tanh sigmoid neg abs exp expm1 sin cos erf", lambda name, x: getattr(x, name)()),
    **each("log log1p sqrt rsqrt reciprocal", lambda name, x: getattr(x.abs(), name)()),
    **each("sum mean amax logsumexp", lambda name, x: getattr(x, name)(1)),
    **each("add add_ sub sub_ mul mul_ div div_ pow", lambda name, x: getattr(x.abs(), name)(2.5)),
    **each("addcmul addcmul_ addcdiv addcdiv_", lambda name, x: getattr(x.clone(), name)(x, x)),
    "silu_": lambda x: F.silu(x.clone(), inplace=True),
    "relu_": lambda x: x.clone().relu_(),
    "linalg_vector_norm": lambda x: torch.linalg.vector_norm(x, dim=1),
    "var_mean": lambda x: torch.stack(torch.var_mean(x, 1)),
    "clamp": lambda x: x.clamp(-1, 1),
    "where": lambda x: torch.where(x > 0, x, 0.5),
    "masked_fill": lambda x: x.masked_fill(x > 0, 3),
    "native_dropout": lambda x: torch.native_dropout(x, 0.5, True)[0],
    "bernoulli_": lambda x: torch.empty_like(x).bernoulli_(0.5),
    "_to_copy": lambda x: x.bfloat16(),
    "cat": lambda x: torch.cat([x, x]),
    "embedding": lambda x: F.embedding(picks(x), x),
    "index_select": lambda x: x.index_select(0, picks(x)),
    "gather": lambda x: x.gather(1, picks(x)[:, None]),
    "index": lambda x: x[picks(x)],
    "_fused_rms_norm": lambda x: F.rms_norm(x, x.shape[1:]),
}
CALLS |= {
    backward_op: gradient(CALLS[op])
    for op, backward_op in {
        **{op: f"{op}_backward" for op in ["silu", "gelu", "softplus", "tanh", "sigmoid"]},
        **{
            op: f"{op}_backward"
            for op in ("native_layer_norm", "native_dropout", "_fused_rms_norm")
        },
        **{op: f"{op}_backward_data" for op in ("_softmax", "_log_softmax")},
        "nll_loss_forward": "nll_loss_backward",
        **{op: f"{op}_backward" for op in ("leaky_relu", "elu", "mish", "glu")},
        **{op: f"{op}_backward" for op in ("native_group_norm", "mse_loss")},
        "relu": "threshold_backward",
    }.items()
}


@contextlib.contextmanager
def twinning(where, *faults, **options):
    """A checked step with a GEMM in it. It gives the checker."""
    model = torch.nn.Linear(8, 8, device=where)
    options = {"twins": 1.0, "on_fault": "continue", **options}
    with corechecker.protect(model, **options) as checker, inject(*faults), checker.step():
        model(torch.ones(2, 8, device=where))
        torch.manual_seed(0)
        yield checker


def outcomes(checker):
    return [(f.op, f.outcome) for f in checker.report().findings if f.check == "twin"]


def test_every_repeatable_op_has_a_case():
    assert set(CALLS) == {short_name(op) for op, kind in OPS.items() if kind is Kind.REPEATABLE}


def test_a_one_off_flip_in_any_op_is_repaired(where):
    x = randn(where, 24, 40)
    # On the CPU, RMS norm is made of other ops.
    calls = {op: call for op, call in CALLS.items() if where.type == "cuda" or "rms" not in op}
    healthy = {}
    for op, call in calls.items():
        torch.manual_seed(0)
        healthy[op] = call(x), torch.rand(1, device=where)
    with twinning(where) as checker:
        for op, call in calls.items():
            torch.manual_seed(0)
            with inject(Fault(op=op, site="output", bit=0, strikes=1)):
                result = call(x)
            assert torch.equal(result, healthy[op][0]), op
            assert torch.equal(torch.rand(1, device=where), healthy[op][1]), op
    assert outcomes(checker) == [(op, "repaired") for op in calls]


def test_without_a_twin_the_same_fault_passes():
    x = randn("cpu", 24, 40)
    with inject(Fault(op="silu", site="output", bit=0)):
        wrong = F.silu(x)
    assert (wrong != F.silu(x)).sum() == 1


def test_a_wrong_twin_is_outvoted_and_every_mix_of_wrong_runs_ends_right(where):
    x = randn(where, 24, 40)
    with twinning(where) as checker:
        for seed in range(24):
            with inject(Fault(op="mul_", rate=0.5, seed=seed)):
                y = x.clone()
                assert y.mul_(y) is y
            assert torch.equal(y, x.square())
    seen = {outcome for _, outcome in outcomes(checker)}
    assert seen == {"repaired", "outvoted"}


def test_runs_that_all_differ_in_one_element_are_unresolved():
    noise = iter(range(100))
    library = torch.library.Library("aten", "IMPL")
    library.impl("erf", lambda x: torch.full_like(x, next(noise)), "CPU")
    try:
        with pytest.raises(corechecker.CorruptionError) as caught, twinning("cpu"):
            torch.ones(3).erf()
    finally:
        library._destroy()
    (finding,) = caught.value.findings
    assert (finding.check, finding.op, finding.outcome) == ("twin", "erf", "unresolved")
    assert (finding.sm, finding.shape, finding.tile) == (None, (3,), None)


def test_a_fault_that_repeats_exactly_fools_a_twin(where):
    x = randn(where, 24, 40)
    with twinning(where, Fault(op="silu", repeats=True)) as checker:
        wrong = F.silu(x)
    assert not torch.equal(wrong, F.silu(x))
    assert not checker.report().findings


def test_numbers_keep_their_place_in_type_promotion(where):
    half, whole = torch.tensor(1.7, dtype=torch.bfloat16, device=where), torch.arange(3).to(where)

    def results():
        return [
            *(half * 2.3, 2.3 / half, 1 - half, half.clone().add_(0.001), half + 1j),
            *(
                whole * 2.5,
                whole / 2,
                whole + True,
                whole.int() * 3,
                2 - whole,
                whole % 2,
                2**whole,
            ),
            *(torch.where(whole > 0, 1, 2.5), whole.clamp(max=1.5), torch.div(7, 2)),
        ]

    with twinning(where):
        checked = results()
    for mine, theirs in zip(checked, results(), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0)


def test_an_in_place_twin_counts_as_one_change(where):
    with twinning(where):
        x = torch.ones(4, device=where, requires_grad=True)
        y = (x * 1).relu_()
        y.sum().backward()
        with torch.inference_mode():
            z = torch.ones(4, device=where).mul_(3)
    assert (y._version, x.grad.tolist(), z.tolist()) == (1, [1] * 4, [3] * 4)


@pytest.mark.filterwarnings("ignore:An output with one or more elements was resized")
def test_an_out_argument_may_be_resized(where):
    a = randn(where, 4, 4)
    with twinning(where, gemm="vendor"):
        product = torch.mm(a, a, out=a.new_empty(3))
    assert torch.equal(product, a @ a)


def test_ops_with_hidden_effects_or_any_order_are_left_and_counted(where):
    x, norm = randn(where, 24, 40), torch.nn.BatchNorm1d(40, device=where)
    with twinning(where) as checker:
        norm(x).topk(2)
        x.cfloat().index_add(0, picks(x), x.cfloat())
        picks(x).cumsum(0)
    assert torch.allclose(norm.running_mean, x.mean(0) / 10)
    left = {op.removeprefix("cudnn_") for op in checker.report().coverage["left"]}
    assert {op.removeprefix("native_") for op in left} == {"batch_norm", "topk", "index_add"}


@pytest.mark.parametrize(("failing", "outcome"), [(1, "unjudged"), (2, "unresolved")])
def test_a_twin_that_runs_out_of_memory_leaves_one_runs_result(failing, outcome):
    x, runs = torch.ones(3), itertools.count()

    def run(placement):
        if (number := next(runs)) == failing:
            raise torch.OutOfMemoryError
        return x.add_(1 + (number == 0))

    result, verdict = twin(Work(run=run, written=[x]))
    assert (result.tolist(), verdict) == ([2] * 3, outcome)


def test_torchs_own_errors_pass_through(where):
    x = torch.ones(4, device=where)
    with twinning(where), pytest.raises(RuntimeError, match="must match the size"):
        x + x[:3]


def test_other_threads_may_compute_while_ops_come_and_go():
    stop, failures = threading.Event(), []

    def compute():
        while not stop.is_set():
            failures.append((torch.ones(3) * 2 + 1).tolist() != [3] * 3)

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        train(model := tiny(layers=1), checker := corechecker.protect(model, twins=0.5), steps=2)
    finally:
        stop.set()
        thread.join()
    assert failures
    assert not any(failures)
    assert not checker.report().findings


def test_a_finding_names_its_layer_and_the_run_ends_healthy():
    def trained(*faults):
        model = tiny()
        with corechecker.protect(model, twins=1.0, on_fault="continue") as checker, inject(*faults):
            return train(model, checker, steps=1), checker.report()

    repaired, report = trained(Fault(op="silu", call=1), Fault(op="silu_backward", call=0))
    assert [(f.op, f.layer, f.phase, f.sm) for f in report.findings] == [
        ("silu", "model.layers.1.mlp.act_fn", "forward", None),
        ("silu_backward", None, "backward", None),
    ]
    assert report.faulty_sms == {}
    assert same_weights(repaired, trained()[0])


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


def test_vendor_gemms_keep_their_bits_and_are_repaired_by_twins(where):
    def trained(*faults, **options):
        model = tiny("qwen3_moe", dtype=torch.bfloat16).to(where)
        if not options:
            return train(model, steps=2), None
        with corechecker.protect(model, on_fault="continue", **options) as checker, inject(*faults):
            return train(model, checker, steps=2), checker.report()

    torch.use_deterministic_algorithms(True)
    try:
        plain, _ = trained()
        kept, healthy = trained(gemm="vendor", every=2)
        repaired, faulty = trained(Fault(op="mm", bit=28, rate=0.2), gemm="vendor")
    finally:
        torch.use_deterministic_algorithms(False)
    assert same_weights(plain, kept)
    assert (healthy.findings, healthy.steps_checked, healthy.tiles_replayed) == ([], 1, 0)
    assert healthy.gemms_checked > 40
    assert "mm" not in healthy.unchecked
    assert same_weights(plain, repaired)
    assert {(f.check, f.op) for f in faulty.findings} == {("twin", "mm")}
    assert all(f.layer for f in faulty.findings)


@pytest.mark.parametrize("form", ["fp64", "fp8", "in place", "out"])
def test_vendor_mode_takes_what_our_kernels_cannot(form, where):
    a, one = randn(where, 32, 32), torch.ones((), device=where)
    if form == "fp8" and where.type == "cuda" and torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    low = a.to(torch.float8_e4m3fn)
    op, call = {
        "fp64": ("mm", lambda: a.double() @ a.double()),
        "fp8": ("_scaled_mm", lambda: torch._scaled_mm(low, low.T, one, one, out_dtype=a.dtype)),
        "in place": ("addmm_", lambda: a.clone().addmm_(a, a)),
        "out": ("mm", lambda: torch.mm(a, a, out=a.new_empty(0))),
    }[form]
    model = torch.nn.Linear(1, 1, device=where)
    checker = corechecker.protect(model, gemm="vendor", on_fault="continue")
    with checker, inject(Fault(op=op, strikes=1)), checker.step():
        result = call()
    assert torch.equal(result, call())
    assert outcomes(checker) == [(op, "repaired")]


def test_coverage_adds_up_and_says_what_is_left():
    def coverage(**options):
        model = tiny()
        with corechecker.protect(model, **options) as checker, checker.step():
            backward(model)
        return checker.report().coverage, checker.report().unchecked

    default, unchecked = coverage()
    linear = 6 * 64 * (2 * (2 * 64 * 64 + 2 * 64 * 32 + 3 * 64 * 128) + 64 * 128)
    attention = 2 * 3.5 * (4 * 2 * 2 * 32 * 32 * 32) / 2
    assert default["flops"]["checksum"] == pytest.approx(linear / (linear + attention), abs=1e-3)
    assert 0 < default["sites"]["twin"] < 0.03
    assert sum(default["sites"].values()) == pytest.approx(1)
    assert sum(default["left"].values()) == pytest.approx(default["sites"]["unchecked"])
    assert next(iter(default["left"])) == "mul"
    assert sum(unchecked.values()) == 4
    everything, unchecked = coverage(twins=1.0)
    assert (everything["flops"]["unchecked"], unchecked) == (0, {})
    assert list(everything["left"]) == ["embedding_dense_backward"]


def test_after_a_finding_with_no_sm_a_scan_names_it(where):
    fault = Fault(sm=7, unit="special", op="silu")
    with twinning(where, fault) as checker:
        F.silu(randn(where, 24, 40))
    report = checker.report()
    assert [(f.check, f.op, f.sm) for f in report.findings] == [
        ("twin", "silu", None),
        ("scan", "special", 7),
    ]
    assert list(report.faulty_sms.values()) == [[7]]


def test_scans_that_find_nothing_become_rarer(monkeypatch):
    steps, clean = [], SimpleNamespace(symptoms=[], faulty={}, problems=[])
    model = torch.nn.Linear(8, 8)
    with corechecker.protect(model, twins=1.0, on_fault="continue") as checker:
        monkeypatch.setattr(news, "short_scan", lambda *_: steps.append(step) or clean)
        for step in range(9):
            with inject(Fault(op="silu")), checker.step():
                F.silu(model(torch.ones(16, 8) * step))
    assert steps == [0, 1, 3, 7]
    assert checker.report().faulty_sms == {}


def test_a_faulty_sm_is_named_behind_the_vendors_gemms(where):
    a = randn(where, 64, 64, dtype=torch.bfloat16)
    with twinning(where, Fault(sm=7, bit=25), gemm="vendor") as checker:
        product = a @ a
    assert torch.equal(product, a @ a)
    assert list(checker.report().faulty_sms.values()) == [[7]]
