"""The Trainer's checkpoints, through the callback."""

import contextlib
import json
import math
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers

from corechecker import CorruptionError, policy
from corechecker.faults import inject
from corechecker.hf_patches import CoreCheckerCallback
from corechecker.record import manifest, markers
from corechecker.record.manifest import Manifest
from corechecker.recovery import ResumeError
from tests.hf_patches.test_callback import After
from tests.models import same_weights, tiny, tokens
from tests.processes import on_ranks
from tests.recovery.support import FAULT, command, flip, trusts


def trainer_in(folder, *callbacks, **options):
    arguments = {
        "max_steps": 4,
        "save_steps": 1,
        "per_device_train_batch_size": 4,
        "use_cpu": True,
        "disable_tqdm": True,
    }
    return transformers.Trainer(
        model=tiny(layers=1),
        args=transformers.TrainingArguments(folder, **arguments | options),
        train_dataset=[{"input_ids": row, "labels": row} for row in tokens(shape=(10, 32))],
        callbacks=list(callbacks),
    )


def faulty_run(folder, after, on_fault, **options):
    with contextlib.ExitStack() as faults:
        turn_faulty = After(after, lambda: faults.enter_context(inject(FAULT)))
        trainer = trainer_in(folder, CoreCheckerCallback(on_fault=on_fault), turn_faulty, **options)
        with pytest.raises(CorruptionError) if on_fault == "raise" else contextlib.nullcontext():
            trainer.train()
    return trainer


@pytest.fixture(scope="module")
def stopped_once(tmp_path_factory):
    faulty_run(folder := tmp_path_factory.mktemp("stopped"), 3, "raise")
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """Checkpoints 1 to 3 of a run that a finding stopped in its fourth step."""
    return shutil.copytree(stopped_once, tmp_path / "out")


def test_a_resume_passes_over_the_suspect_and_the_damaged_and_ends_as_a_healthy_run(
    stopped, tmp_path, caplog
):
    assert trusts(stopped) == [(1, "checked"), (2, "checked"), (3, "suspect")]
    assert Manifest.read(stopped / "checkpoint-3").contents.samples == 10
    (stopped / "checkpoint-2" / "optimizer.pt").unlink()
    resumed = trainer_in(stopped, CoreCheckerCallback())
    resumed.train(resume_from_checkpoint=True)
    assert "checkpoint-3: it is suspect" in caplog.text
    assert "checkpoint-2/optimizer.pt is missing" in caplog.text
    assert "resumes at step 1" in caplog.text
    assert trusts(stopped) == [(step, "checked") for step in (1, 2, 3, 4)]

    healthy = trainer_in(tmp_path / "healthy", CoreCheckerCallback(), save_total_limit=1)
    healthy.train()
    assert same_weights(resumed.model, healthy.model)
    assert trusts(tmp_path / "healthy") == [(4, "checked")]
    assert healthy.args.save_total_limit == 1


@pytest.mark.parametrize(
    ("options", "wanted", "message"),
    [
        ({"per_device_train_batch_size": 2}, True, "micro-batch of 2 and an accumulation of 2"),
        ({}, "checkpoint-3", "it is suspect"),
        ({}, "checkpoint-1", "model.safetensors has changed"),
        ({}, "checkpoint-9", "does not exist"),
    ],
)
def test_a_refusal_comes_before_anything_is_loaded(stopped, options, wanted, message):
    flip(stopped / "checkpoint-1" / "model.safetensors")
    trainer = trainer_in(stopped, CoreCheckerCallback(), **options)
    with pytest.raises(ResumeError, match=message):
        trainer.train(resume_from_checkpoint=wanted is True or str(stopped / wanted))
    assert same_weights(trainer.model, tiny(layers=1))


def test_a_callback_that_was_added_later_can_still_refuse(stopped):
    trainer = trainer_in(stopped)
    trainer.add_callback(CoreCheckerCallback())
    with pytest.raises(ResumeError, match="checkpoint-3: it is suspect"):
        trainer.train(resume_from_checkpoint=True)


def test_rotation_spares_the_last_trustworthy_checkpoint(tmp_path):
    trainer = faulty_run(tmp_path, 2, "continue", save_total_limit=1)
    assert trusts(tmp_path) == [(1, "checked"), (4, "suspect")]
    assert trainer.args.save_total_limit == 1
    (tmp_path / "checkpoint-4" / manifest.NAME).unlink()  # as if killed just before it
    assert trusts(tmp_path) == [(1, "checked"), (4, "suspect")]


def test_checkpoints_from_before_the_callback_are_listed_and_resumed(tmp_path):
    trainer_in(tmp_path, max_steps=5).train()
    (tmp_path / "checkpoint-5" / "trainer_state.json").unlink()
    (tmp_path / "checkpoint-4" / "optimizer.pt").unlink()
    flip(tmp_path / "checkpoint-3" / "optimizer.pt")
    (weights := tmp_path / "checkpoint-2" / "model.safetensors").write_bytes(
        weights.read_bytes()[:-9]
    )
    status, out, _ = command("checkpoints", tmp_path, "--world-size", 2, "--json")
    rows = json.loads(out)["checkpoints"]
    named = ["trainer_state.json", "optimizer.pt is missing", "optimizer.pt is dam", "safetensors"]
    assert all(name in row["problem"] for name, row in zip(named, rows[:4], strict=True))
    assert (status, rows[4]["trust"], rows[4]["integrity"]) == (1, "unknown", "unverified")
    assert (rows[4]["global_batch"], rows[4]["fit"]["micro_batch"]) == (4, 2)

    options = {"per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "max_steps": 2}
    trainer_in(tmp_path, CoreCheckerCallback(), **options).train(resume_from_checkpoint=True)
    assert policy.trust_at_save(Manifest.read(tmp_path / "checkpoint-2").record) == "sampled"


def on_two(folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
    options = {"per_device_train_batch_size": 1, "save_total_limit": 3, "ddp_backend": "gloo"}
    faulty_run(folder, 3, "raise", **options)


@pytest.mark.slow
def test_two_ranks_save_and_one_resumes(tmp_path):
    on_ranks(2, on_two, tmp_path / "out")
    assert trusts(tmp_path / "out") == [(1, "checked"), (2, "checked"), (3, "suspect")]
    assert "rng_state_1.pth" in Manifest.read(tmp_path / "out" / "checkpoint-2").files
    resumed = trainer_in(tmp_path / "out", CoreCheckerCallback(), per_device_train_batch_size=2)
    resumed.train(resume_from_checkpoint=True)
    healthy = trainer_in(tmp_path / "healthy", per_device_train_batch_size=2)
    healthy.train()
    torch.testing.assert_close(resumed.model.state_dict(), healthy.model.state_dict())


def test_a_model_of_another_size_is_refused_before_anything_is_loaded(stopped):
    trainer = trainer_in(stopped, CoreCheckerCallback())
    trainer.model = tiny(layers=2)
    with pytest.raises(ResumeError, match="has 1 layers, and this one 2"):
        trainer.train(resume_from_checkpoint=True)


def keeping_the_best(folder, scores, *callbacks, **options):
    """Its evaluations give these scores in turn."""
    trainer = trainer_in(folder, *callbacks, max_steps=len(scores), **options)
    vars(trainer.args).update(load_best_model_at_end=True, eval_strategy="steps", eval_steps=1)
    vars(trainer.args).update(metric_for_best_model="score", greater_is_better=True)
    trainer.eval_dataset = trainer.train_dataset[:1]
    trainer.compute_metrics = lambda _: {"score": scores[trainer.state.global_step - 1]}
    return trainer


def has_weights_of(trainer, path):
    return same_weights(trainer.model, type(trainer.model).from_pretrained(path))


@pytest.mark.filterwarnings("ignore:Silent data corruption")
@pytest.mark.parametrize(("limit", "allow_suspect", "step"), [(None, 0, 2), (1, 0, 2), (1, 1, 5)])
def test_the_best_model_is_the_best_that_is_not_in_doubt(tmp_path, limit, allow_suspect, step):
    """Checkpoint 4 is the best for a while, until the next step puts it in doubt."""
    callback = CoreCheckerCallback(on_fault="continue", allow_suspect=bool(allow_suspect))
    scores = [1, 3, 2, 4, 5]
    with contextlib.ExitStack() as faults:
        later = After(4, lambda: faults.enter_context(inject(FAULT)))
        trainer = keeping_the_best(tmp_path, scores, callback, later, save_total_limit=limit)
        with pytest.warns(RuntimeWarning, match=rf"at_end loads \S+checkpoint-{step} "):
            trainer.train()
    state, best = trainer.state, tmp_path / f"checkpoint-{step}"
    assert (state.best_model_checkpoint, state.best_global_step) == (str(best), step)
    assert state.best_metric == scores[step - 1]
    assert has_weights_of(trainer, best)


@pytest.mark.filterwarnings("error:load_best_model_at_end")
def test_a_healthy_run_loads_the_trainers_own_best_and_keeps_no_more(tmp_path):
    trainer = keeping_the_best(tmp_path, [1, 3, 2], CoreCheckerCallback(), save_total_limit=2)
    trainer.train()
    assert has_weights_of(trainer, tmp_path / "checkpoint-2")
    assert trusts(tmp_path) == [(2, "checked"), (3, "checked")]


@pytest.mark.parametrize("harm", ["flip", "suspect"])
def test_with_no_good_best_model_nothing_is_loaded_not_even_another_runs(stopped, harm):
    class Harming(transformers.TrainerCallback):
        def on_save(self, args, state, control, **kwargs):
            best = Path(state.best_model_checkpoint)
            if harm == "flip":
                flip(best / "model.safetensors")
            else:
                markers.mark_suspect(best, "a finding")

    trainer = keeping_the_best(stopped, [1, 2], CoreCheckerCallback(), Harming(), save_steps=2)
    with pytest.raises(ResumeError, match=r"(?s)at_end finds no.*checkpoint-2: .*Nothing was lo"):
        trainer.train()


def test_naming_a_suspect_checkpoint_leads_to_the_good_one_or_to_the_option(stopped):
    last = transformers.trainer_utils.get_last_checkpoint(stopped)
    leads = r"(?s)Resume from \S+checkpoint-2:.*allow_suspect=True to CoreCheckerCallback"
    with pytest.raises(ResumeError, match=leads):
        trainer_in(stopped, CoreCheckerCallback()).train(last)
    trainer_in(stopped, CoreCheckerCallback(allow_suspect=True)).train(last)
    record = Manifest.read(stopped / "checkpoint-4").record
    assert (policy.trust_at_save(record), record.from_suspect) == ("sampled", True)


def test_start_afresh_serves_the_first_run_and_the_later_ones(tmp_path):
    with pytest.raises(ResumeError, match="start_afresh=True to CoreCheckerCallback"):
        trainer_in(tmp_path, CoreCheckerCallback()).train(resume_from_checkpoint=True)
    for steps in (1, 2):
        callback = CoreCheckerCallback(start_afresh=True)
        trainer_in(tmp_path, callback, max_steps=steps).train(resume_from_checkpoint=True)
        assert callback.checker.report().steps == 1
    assert trusts(tmp_path) == [(1, "checked"), (2, "checked")]


def test_training_again_clears_a_doubt_only_by_a_resume(tmp_path):
    trainer = faulty_run(tmp_path, 2, "raise", max_steps=3)
    trainer.pop_callback(After)
    trainer.args.output_dir, trainer.args.max_steps = tmp_path / "again", 1
    trainer.train()
    assert trusts(tmp_path / "again") == [(1, "suspect")]
    trainer.args.max_steps = 2
    trainer.train(str(tmp_path / "checkpoint-1"))
    assert trusts(tmp_path / "again") == [(1, "suspect"), (2, "checked")]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_rotation_spares_the_last_finite_checkpoint(tmp_path):
    spoil = After(2, lambda: trainer.model.model.norm.weight.data.fill_(math.nan))
    trainer = trainer_in(tmp_path, CoreCheckerCallback(), spoil, save_total_limit=1, max_steps=3)
    trainer.train()
    assert trusts(tmp_path) == [(1, "checked"), (3, "suspect")]
    (tmp_path / "checkpoint-3" / manifest.NAME).unlink()
    assert json.loads(command("checkpoints", tmp_path, "--json")[1])["resume_from"].endswith("-1")


def test_the_end_of_training_keeps_what_the_next_runs_finding_falls_back_on(tmp_path):
    stop = After(4, lambda: setattr(first.control, "should_training_stop", True))
    options = {"save_total_limit": 1, "max_steps": 9}
    first = trainer_in(tmp_path, CoreCheckerCallback(every=2), stop, **options)
    first.train()
    with inject(FAULT), pytest.raises(CorruptionError):
        trainer_in(tmp_path, CoreCheckerCallback(), **options).train(resume_from_checkpoint=True)
    assert trusts(tmp_path) == [(2, "sampled"), (4, "suspect")]


def preempted(folder, event, **options):
    """The signal's grace period ends just before this event of the third step."""

    def request(args, state, control, **kwargs):
        if state.global_step == 2 + (event == "on_step_end"):
            jit.jit_manager.is_checkpoint_requested = True

    before, early = signal.getsignal(signal.SIGTERM), transformers.TrainerCallback()
    setattr(early, event, request)
    options |= {"save_steps": 2, "max_steps": 5, "enable_jit_checkpoint": True}
    try:
        trainer = trainer_in(folder, CoreCheckerCallback(), **options)
        (jit,) = [each for each in trainer.callback_handler.callbacks if "JIT" in repr(each)]
        trainer.callback_handler.callbacks.insert(0, early)
        trainer.train()
    finally:
        signal.signal(signal.SIGTERM, before)


@pytest.mark.parametrize(("event", "step"), [("on_pre_optimizer_step", 2), ("on_step_end", 3)])
def test_a_save_on_sigterm_gets_a_true_manifest(tmp_path, event, step):
    preempted(tmp_path, event)
    status, out, _ = command("checkpoints", tmp_path, "--json")
    row = json.loads(out)["checkpoints"][0]
    assert (status, row["step"], row["trust"], row["integrity"]) == (0, step, "checked", "whole")
    (Path(row["path"]) / manifest.NAME).unlink()  # as if killed before the Trainer had finished
    (Path(row["path"]) / markers.TRAINER_UNFINISHED).touch()
    assert "SIGTERM did not finish" in command("checkpoints", tmp_path)[1]


def preempted_at_different_moments(folder):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
    event = "on_pre_optimizer_step" if torch.distributed.get_rank() else "on_step_end"
    preempted(folder, event, per_device_train_batch_size=1, ddp_backend="gloo")


@pytest.mark.slow
def test_ranks_need_not_hear_of_sigterm_together(tmp_path):
    on_ranks(2, preempted_at_different_moments, tmp_path / "out", group_seconds=60)
    row = json.loads(command("checkpoints", tmp_path / "out", "--json")[1])["checkpoints"][0]
    assert (row["step"], row["trust"], row["integrity"]) == (3, "checked", "whole")
