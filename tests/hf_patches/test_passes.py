"""Reruns in the real Trainer and in TRL's, with dropout and accumulation."""

import contextlib
import json
import math
import os
import types
import warnings

import datasets
import pytest
import torch
import transformers
import trl
from transformers.distributed import DistributedConfig

from corechecker import CorruptionError
from corechecker.faults import Fault, inject
from corechecker.hf_patches import CoreCheckerCallback
from tests import parallel
from tests.models import tiny, tokens
from tests.reporting.test_trainers import _fresh_accelerate  # noqa: F401
from tests.supervisor.support import JOBS, PYTHON, Launch
from tests.support import FAULT

pytestmark = pytest.mark.filterwarnings("ignore:Step 2 had", "ignore:This sequence already has")

NAN = Fault(op="silu", kind="nan", strikes=1)
FLIP = Fault(op="silu", bit=30, strikes=1)  # it moves neither the loss nor the gradient norm
HUGE = Fault(op="silu_backward", kind="offset", size=1e6, strikes=1)
ARGUMENTS = {
    "max_steps": 4,
    "per_device_train_batch_size": 1,
    "gradient_accumulation_steps": 2,
    "learning_rate": 0.1,
    "optim": "sgd",
    "logging_steps": 1,
    "include_num_input_tokens_seen": "all",
    "save_strategy": "no",
    "use_cpu": True,
    "disable_tqdm": True,
}


class Striking(transformers.TrainerCallback):
    """The faults are there in step 2. It notes the events, and draws between the micro-batches."""

    def __init__(self, *faults):
        self.faults, self.stack, self.events = faults, contextlib.ExitStack(), []

    def on_step_begin(self, args, state, control, **kwargs):
        self.events.append("begin")
        if state.global_step == 2 and self.faults:
            self.stack.enter_context(inject(*self.faults))

    def on_substep_end(self, *args, **kwargs):
        self.events.append(torch.rand(()).item())

    def on_pre_optimizer_step(self, *args, **kwargs):
        self.events.append("update")
        self.stack.close()


class Weighted(transformers.Trainer):
    """Takes the weight out of its batch, as subclasses do with their labels."""

    def training_step(self, model, inputs, *args):
        self.weight = inputs.pop("weight").item()
        return super().training_step(model, inputs, *args)

    def compute_loss(self, *args, **kwargs):
        self.log({"weight": self.weight})
        return super().compute_loss(*args, **kwargs) * self.weight


def with_dropout():
    model = tiny(layers=1)
    model.model.layers[0].self_attn.attention_dropout = 0.1
    return model


def build(folder, callback, *faults, bad=1.0, model=None, **arguments):
    rows = [
        {"input_ids": row, "labels": row, "weight": bad if number == 4 else 1.0}
        for number, row in enumerate(tokens(shape=(16, 16)))
    ]
    fixed = {"train_sampling_strategy": "sequential", "remove_unused_columns": False}
    return Weighted(
        model or with_dropout(),
        transformers.TrainingArguments(folder, **ARGUMENTS | fixed | arguments),
        train_dataset=rows,
        callbacks=[Striking(*faults), *filter(None, [callback])],
    )


def outcome(trainer):
    """All that the job can tell of its run."""
    trainer.train()
    (striking,) = (c for c in trainer.callback_handler.callbacks if isinstance(c, Striking))
    skipped = "corechecker/", "train_runtime", "_per_second"
    logs = [
        {name: value for name, value in row.items() if not any(word in name for word in skipped)}
        for row in trainer.state.log_history
    ]
    weights = [parallel.local(x) for x in trainer.model.parameters()]
    return types.SimpleNamespace(weights=weights, logs=logs, events=striking.events)


def assert_alike(run, healthy):
    torch.testing.assert_close(run.weights, healthy.weights, equal_nan=True)
    torch.testing.assert_close(run.logs, healthy.logs, rtol=1e-4, atol=1e-5, equal_nan=True)
    assert run.events == healthy.events


def counts(callback):
    report = callback.checker.report()
    return report.steps_rerun, report.steps_recovered, report.findings


@pytest.mark.parametrize(
    "fault", [NAN, FLIP, pytest.param(HUGE, marks=pytest.mark.slow)], ids=["nan", "flip", "huge"]
)
def test_a_one_off_error_in_an_unchecked_step_ends_in_the_healthy_run(tmp_path, fault):
    healthy, callback = outcome(build(tmp_path, None)), CoreCheckerCallback(every=4)
    assert_alike(outcome(trainer := build(tmp_path, callback, fault)), healthy)
    assert counts(callback) == (1, 1, [])
    assert trainer.state.log_history[-1]["corechecker/steps_recovered"] == 1
    assert not {"_clip_grad_norm", "_get_grad_norm", "log"} & vars(trainer).keys()
    with warnings.catch_warnings(action="ignore"):
        off = outcome(build(tmp_path, CoreCheckerCallback(every=4, rerun=False, twins=0), fault))
    assert not torch.allclose(off.weights[0], healthy.weights[0], atol=1e-4)


@pytest.mark.filterwarnings("ignore:Step . met")
@pytest.mark.parametrize(
    ("bad", "clip"),
    [
        (100.0, 1.0),
        *(pytest.param(*x, marks=pytest.mark.slow) for x in [(100.0, 0), (math.nan, 1)]),
    ],
)
def test_bad_data_gives_no_finding_and_the_unprotected_run(tmp_path, bad, clip):
    job, callback = {"bad": bad, "max_grad_norm": clip}, CoreCheckerCallback(every=4)
    assert_alike(outcome(build(tmp_path, callback, **job)), outcome(build(tmp_path, None, **job)))
    assert counts(callback) == (1, 0, [])


@pytest.mark.slow
def test_the_norm_is_the_trainers_and_a_scaler_unscales_the_reruns_gradients(tmp_path):
    def scaled(callback, *faults):
        trainer = build(tmp_path, callback, *faults)
        accelerator = trainer.accelerator  # which gives a CPU no scaler
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**10)
        clip = accelerator.clip_grad_norm_

        def clipping(*args):
            clips.append(accelerator.scaler.unscale_(trainer.optimizer.optimizer))
            return clip(*args)

        accelerator.clip_grad_norm_ = clipping
        return outcome(trainer)

    clips, callback = [], CoreCheckerCallback(every=4)
    assert_alike(scaled(callback, HUGE), scaled(None))
    assert (counts(callback), len(clips)) == ((1, 1, []), 5 + 4)
    scaled(callback, NAN)
    assert counts(callback) == (0, 0, [])


@pytest.mark.filterwarnings("ignore:Step . met")
def test_a_trainer_that_generates_is_not_run_again(tmp_path, caplog):
    trainer = build(tmp_path, callback := CoreCheckerCallback(every=4, twins=0), NAN)
    trainer.args.steps_per_generation = 2  # as in TRL's GRPOConfig
    trainer.train()
    assert hasattr(trl.GRPOConfig, "steps_per_generation")
    assert (counts(callback), callback.checker.report().steps_non_finite) == ((0, 0, []), 1)
    assert caplog.text.count("cannot be run again: this Trainer generates") == 1


def test_trls_metrics_and_token_counts_see_the_step_once(tmp_path):
    def sft(*callbacks):
        texts = {"text": [f"{n} squared is {n * n}. " for n in range(8)]}
        return trl.SFTTrainer(
            with_dropout(),
            trl.SFTConfig(str(tmp_path), **ARGUMENTS, bf16=False),
            train_dataset=datasets.Dataset.from_dict(texts),
            processing_class=transformers.ByT5Tokenizer(),
            callbacks=list(callbacks),
        )

    callback, healthy = CoreCheckerCallback(every=4), outcome(sft(Striking()))
    assert_alike(outcome(sft(Striking(NAN), callback)), healthy)
    assert counts(callback) == (1, 1, [])
    assert {"num_tokens", "entropy"} <= healthy.logs[2].keys()


def test_the_logs_show_a_finding_that_raises_and_keep_it_after_a_restart(tmp_path):
    def last_log(*faults):
        callback = CoreCheckerCallback(run_dir=tmp_path / "run", every=2)
        trainer = build(tmp_path, callback, *faults, max_steps=3)
        with inject(*faults), contextlib.suppress(CorruptionError):
            trainer.train()
        logged = trainer.state.log_history[-1]
        return [logged[f"corechecker/{name}"] for name in ("findings", "repaired", "faulty_sms")]

    assert min(found := last_log(FAULT)) > 0
    assert last_log() == found


@pytest.mark.slow
@parallel.on_each_of(2)
def test_under_ddp_and_fsdp2_all_ranks_run_the_step_again(tmp_path):
    def job(layout, *arguments):
        model = None
        if layout == "fsdp2":  # accelerate shards no model on a CPU, but transformers does
            with_dropout().save_pretrained(tmp_path / "model")
            torch.distributed.barrier()
            model = transformers.AutoModelForCausalLM.from_pretrained(
                tmp_path / "model",
                attention_dropout=0.1,
                distributed_config=DistributedConfig(fsdp_size=2),
            )
        run = outcome(trainer := build(tmp_path, *arguments, model=model))
        assert layout[:4].upper() in type(trainer.model_wrapped).__name__.replace(
            "DistributedDataParallel", "DDP"
        )
        return run

    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
    fault = Fault(op="silu", kind="nan", strikes=1, rank=1)
    for layout in "ddp", "fsdp2":
        assert_alike(
            job(layout, callback := CoreCheckerCallback(every=4), fault), job(layout, None)
        )
        assert counts(callback) == (1, 1, [])


@pytest.mark.slow
def test_under_the_launcher_an_unedited_job_recovers(tmp_path):
    job = "--", PYTHON, JOBS / "trainer.py"
    Launch(tmp_path, *job[2:], "healthy", 12, prefix=[PYTHON]).ends(0)
    fault = "--inject", "sm=17,kind=nan,strikes=1,from_step=2"
    Launch(tmp_path, "--run-dir", "run", "--every", 4, *fault, *job, "struck", 12).ends(0)
    healthy, struck = (torch.load(tmp_path / name / "weights.pt") for name in ("healthy", "struck"))
    torch.testing.assert_close(struck, healthy)
    (log,) = (tmp_path / "run").glob("events-*")
    lines = map(json.loads, log.read_text().splitlines())
    assert [line["step"] for line in lines if line.get("recovered")] == [2]
