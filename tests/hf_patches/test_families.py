"""Real transformers models, and the ways in which people train them."""

import copy
import io

import peft
import pytest
import torch
import transformers

import corechecker
from corechecker.faults import Fault, inject
from corechecker.intercept.operands import READERS
from corechecker.runtime.step import CheckedStep
from tests.models import FAMILIES, backward, same_weights, tiny, tokens, train


def with_lora(model):
    targets = ["q_proj", "v_proj", "o_proj"]
    config = peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
    return peft.get_peft_model(model, config)


def checkpointed(reentrant):
    def enable(model):
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
        return model

    return enable


def eager(model):
    model.set_attn_implementation("eager")
    return model


def accumulating(model):
    return backward(model, 0) + backward(model, 1)


def autocast(model):
    ids = tokens()
    with torch.autocast("cpu", torch.bfloat16):
        loss = model(input_ids=ids, labels=ids).loss
    loss.backward()
    return loss.detach()


SETUPS = {
    "plain": (lambda model: model, backward),
    "eager attention": (eager, backward),
    "lora": (with_lora, backward),
    "reentrant checkpointing": (checkpointed(True), backward),
    "checkpointing": (checkpointed(False), backward),
    "accumulation": (lambda model: model, accumulating),
    "autocast": (lambda model: model, autocast),
}


def profiled(function, model):
    """The result, and how many GEMMs reached a kernel. Autocast and fallbacks nest their calls."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        result = function(model)

    def is_gemm(event):
        return event.name.removeprefix("aten::") in READERS

    def outermost(event):
        parent = event.cpu_parent
        return parent is None or (not is_gemm(parent) and outermost(parent))

    return result, sum(is_gemm(e) and outermost(e) for e in profile.events())


def assert_same_gradients(model, reference, tolerance):
    for (name, mine), theirs in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert (mine.grad is None) == (theirs.grad is None), name
        if theirs.grad is not None:
            assert (mine.grad - theirs.grad).abs().max() <= tolerance * theirs.grad.abs().max(), (
                name
            )


@pytest.mark.parametrize("setup", SETUPS)
@pytest.mark.parametrize("family", FAMILIES)
def test_every_gemm_is_checked_and_the_gradients_match(family, setup):
    prepare, step = SETUPS[setup]
    reference, model = prepare(tiny(family)), prepare(tiny(family))
    # A recompute that stops early leaves the profiler an event for a GEMM that never ran.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        expected, gemms = profiled(step, reference)
        with corechecker.protect(model) as checker, checker.step():
            loss = step(model)
    assert checker.report().gemms_checked == gemms > 0
    assert all("attention" in op for op in checker.report().unchecked)
    tolerance = 2e-2 if setup == "autocast" else 1e-5
    torch.testing.assert_close(loss, expected, rtol=tolerance / 10, atol=0)
    assert_same_gradients(model, reference, tolerance)


@pytest.mark.usefixtures("deterministic")
@pytest.mark.parametrize("family", FAMILIES)
def test_a_fault_is_repaired_in_each_family(family):
    def trained(*faults):
        model = checkpointed(False)(tiny(family))
        with corechecker.protect(model, on_fault="continue") as checker, inject(*faults):
            return train(model, checker), checker.report()

    repaired, report = trained(Fault(sm=101, bit=29))
    assert report.faulty_sms == {"simulated-0": [101]}
    assert same_weights(repaired, trained()[0])


@pytest.mark.parametrize(
    "setup", ["plain", "lora", "reentrant checkpointing", "checkpointing", "autocast"]
)
def test_layers_are_named_in_both_phases(setup, monkeypatch):
    prepare, step = SETUPS[setup]
    model, calls, close = prepare(tiny("qwen3_moe")), [], CheckedStep.close
    monkeypatch.setattr(CheckedStep, "close", lambda self: calls.extend(self.calls) or close(self))
    with corechecker.protect(model) as checker, checker.step():
        step(model)
    assert all(call.module is not None for call in calls)
    for module in model.modules():
        if isinstance(module, torch.nn.Linear) and module.weight.requires_grad:
            own = [call for call in calls if call.module is module]
            assert [call.phase for call in own][:2] == ["forward", "backward"]
            assert all(sorted(c.shape) == sorted((1, 64, *module.weight.shape)) for c in own)


def test_findings_carry_the_layers_name():
    model = tiny()
    with corechecker.protect(model, on_fault="continue") as checker, inject(Fault(sm=3, bit=30)):
        train(model, checker, steps=1, shape=(8, 128))
    places = {(f.layer, f.phase, f.op) for f in checker.report().findings}
    assert {
        ("lm_head", "forward", "mm"),
        ("model.layers.0.mlp.up_proj", "backward", "mm"),
    } <= places


@pytest.mark.parametrize(
    "family", [pytest.param(f, marks=[pytest.mark.slow] * (f == "llama")) for f in FAMILIES]
)
def test_torch_compile(family):
    """Inductor, which calls the out= forms, for one family; the others skip its slow C++ build."""
    torch.compiler.reset()
    options = {"backend": "inductor" if family == "llama" else "aot_eager"}
    reference = tiny(family, layers=1)
    model = torch.compile(copy.deepcopy(reference), **options)
    expected = backward(reference)
    with corechecker.protect(model, on_fault="continue") as checker:
        with checker.step():  # compiles inside the step
            loss = backward(model)
        torch.testing.assert_close(loss, expected)
        assert_same_gradients(model, reference, 1e-4)
        with torch.compiler.set_stance("fail_on_recompile"):
            _, gemms = profiled(backward, model)
            before = checker.report().gemms_checked
            with inject(Fault(sm=5, bit=30)), checker.step():
                assert torch.equal(backward(model), loss)
    assert checker.report().gemms_checked - before >= gemms > 0
    assert {finding.sm for finding in checker.report().findings} == {5}


@pytest.mark.parametrize("family", FAMILIES)
def test_generate(family):
    model = tiny(family).eval()
    options = {"max_new_tokens": 6, "do_sample": False}
    expected = model.generate(tokens(), **options)
    with corechecker.protect(model, on_fault="continue") as checker:
        with inject(Fault(sm=9, bit=30)), checker.step():
            assert torch.equal(model.generate(tokens(), **options), expected)
        assert torch.equal(model.generate(tokens(), **options), expected)
    assert checker.report().findings


@pytest.mark.parametrize("family", FAMILIES)
def test_copies_and_saved_models_carry_nothing_of_the_checker(family, tmp_path):
    model, pickled = tiny(family), io.BytesIO()
    with corechecker.protect(model) as checker, checker.step():
        backward(model)
        duplicate = copy.deepcopy(model)
        model.save_pretrained(tmp_path)
        torch.save(model, pickled)
    assert b"corechecker" not in pickled.getvalue()
    assert same_weights(duplicate, model)
    assert same_weights(transformers.AutoModelForCausalLM.from_pretrained(tmp_path), model)
