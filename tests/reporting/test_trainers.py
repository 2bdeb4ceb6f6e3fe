"""TRL's SFTTrainer and a plain Accelerate loop, with the real libraries."""

import contextlib

import datasets
import huggingface_hub.constants
import pytest
import torch
import transformers
import trl
from accelerate import Accelerator
from accelerate.state import AcceleratorState, GradientState

import corechecker
from corechecker import CorruptionError
from corechecker.faults import inject
from corechecker.hf_patches import CoreCheckerCallback
from tests.models import same_weights, tiny, tokens
from tests.reporting.support import FAULT


@pytest.fixture(autouse=True)
def _fresh_accelerate(monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_DISABLE_TELEMETRY", True)  # TRL's
    AcceleratorState._reset_state(reset_partial_state=True)
    GradientState._reset_state()
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def sft(model, folder, **options):
    callback = CoreCheckerCallback(**options)
    config = trl.SFTConfig(
        str(folder),
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        save_strategy="no",
        use_cpu=True,
        disable_tqdm=True,
    )
    texts = datasets.Dataset.from_dict(
        {"text": [f"{n} squared is {n * n}. " * 2 for n in range(8)]}
    )
    trl.SFTTrainer(
        model,
        config,
        train_dataset=texts,
        processing_class=transformers.ByT5Tokenizer(),
        callbacks=[callback],
    ).train()
    return callback.checker.report()


def accelerate_loop(model, folder, **options):
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=2)
    loader = torch.utils.data.DataLoader(tokens(shape=(6, 32)), batch_size=2)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer, loader = accelerator.prepare(model, optimizer, loader)
    with corechecker.protect(model, **options) as checker, contextlib.ExitStack() as step:
        for batch in loader:
            if accelerator.sync_gradients:  # the last micro-batch ended a step
                step.enter_context(checker.step())
            with accelerator.accumulate(model):
                accelerator.backward(model(input_ids=batch, labels=batch).loss)
                if accelerator.sync_gradients:
                    step.close()  # the verdict
                optimizer.step()
                optimizer.zero_grad()
    return checker.report()


@pytest.mark.filterwarnings("ignore:This sequence already has")
@pytest.mark.parametrize("train", [sft, accelerate_loop])
def test_a_fault_is_repaired_or_raised_before_the_update(train, tmp_path):
    healthy, repaired, stopped, untrained = (tiny(layers=1) for _ in range(4))
    report = train(healthy, tmp_path)
    assert (report.steps, report.steps_checked, report.findings) == (2, 2, [])
    with inject(FAULT):
        assert train(repaired, tmp_path, on_fault="continue").faulty_sms == {"simulated-0": [17]}
        with pytest.raises(CorruptionError, match="step 0"):
            train(stopped, tmp_path)
    assert same_weights(repaired, healthy)
    assert same_weights(stopped, untrained)
    assert not same_weights(healthy, untrained)
