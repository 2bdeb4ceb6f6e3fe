"""CoreCheckerCallback, in the real Trainer."""

import contextlib

import pytest
import torch
import transformers

import corechecker
from corechecker import CheckError, CorruptionError
from corechecker.checker import open_checker
from corechecker.faults import Fault, inject
from corechecker.hf_patches import CoreCheckerCallback
from corechecker.options import Options
from corechecker.reporting.summary import summarise
from tests.models import same_weights, tiny, tokens
from tests.support import registrations

FAULT = Fault(sm=17, bit=28)


@pytest.fixture
def trainer_with(tmp_path):
    def build(*callbacks, **options):
        arguments = {
            "max_steps": 4,
            "per_device_train_batch_size": 2,
            "gradient_accumulation_steps": 2,
            "lr_scheduler_type": "constant",
            "save_strategy": "no",
            "use_cpu": True,
            "disable_tqdm": True,
        }
        return transformers.Trainer(
            model=tiny(),
            args=transformers.TrainingArguments(tmp_path, **arguments | options),
            # Ten samples leave the last step of each epoch one micro-batch short.
            train_dataset=[{"input_ids": row, "labels": row} for row in tokens(shape=(10, 32))],
            callbacks=list(callbacks),
        )

    return build


class After(transformers.TrainerCallback):
    def __init__(self, step, action):
        self.step, self.action = step, action

    def on_step_end(self, args, state, control, **kwargs):
        if state.global_step == self.step:
            self.action()


def fail(*args):
    raise ZeroDivisionError


def test_a_healthy_run_is_checked_and_closed(trainer_with):
    callback = CoreCheckerCallback(every=2)
    assert callback.checker is None
    trainer, plain = trainer_with(callback), trainer_with()
    trainer.train()
    plain.train()
    report = callback.checker.report()
    assert (report.steps, report.steps_checked, report.findings) == (4, 3, [])
    torch.testing.assert_close(trainer.model.state_dict(), plain.model.state_dict())
    assert not {"training_step", "log"} & vars(trainer).keys()
    corechecker.protect(trainer.model)


def test_a_fault_stops_the_run_before_its_update_and_closes_the_checker(trainer_with):
    callback, before = CoreCheckerCallback(), registrations()
    with contextlib.ExitStack() as faults:
        trainer = trainer_with(callback, After(2, lambda: faults.enter_context(inject(FAULT))))
        with pytest.raises(CorruptionError) as caught:
            trainer.train()
    assert {(finding.step, finding.sm) for finding in caught.value.findings} == {(2, 17)}
    assert registrations() == before
    with pytest.raises(CheckError, match="closed"), callback.checker.step():
        pass
    two_steps = trainer_with(CoreCheckerCallback(), max_steps=2)
    two_steps.train()
    assert same_weights(trainer.model, two_steps.model)


@pytest.mark.parametrize("length", [{"max_steps": 3}, {"max_steps": -1, "num_train_epochs": 1}])
def test_the_last_step_is_checked_whatever_the_schedule(trainer_with, length):
    with contextlib.ExitStack() as faults:
        strike = After(1, lambda: faults.enter_context(inject(FAULT)))
        with pytest.raises(CorruptionError, match="in step 2"):
            trainer_with(CoreCheckerCallback(every=100), strike, **length).train()


def test_continue_ends_with_the_healthy_weights(trainer_with):
    callback = CoreCheckerCallback(on_fault="continue")
    healthy = trainer_with(CoreCheckerCallback(), gradient_checkpointing=True, bf16=True)
    healthy.train()
    faulty = trainer_with(callback, gradient_checkpointing=True, bf16=True)
    with inject(FAULT):
        faulty.train()
    assert callback.checker.report().faulty_sms == {"simulated-0": [17]}
    assert same_weights(faulty.model, healthy.model)


def test_an_exception_in_a_step_leaves_torch_as_it_was(trainer_with):
    callback, before = CoreCheckerCallback(), registrations()
    trainer = trainer_with(callback)
    hook = trainer.model.lm_head.register_forward_hook(fail)
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    assert registrations() == before
    hook.remove()
    trainer.train()
    assert callback.checker.report().steps_checked == 4


def test_an_exception_between_steps_does_not_block_the_next_checker(trainer_with):
    with pytest.raises(ZeroDivisionError):
        trainer_with(CoreCheckerCallback(), After(1, fail)).train()
    callback = CoreCheckerCallback()
    trainer_with(callback).train()
    assert callback.checker.report().steps_checked == 4


def test_two_callbacks_in_one_trainer_are_refused(trainer_with):
    with pytest.raises(CheckError, match="Another checker"):
        trainer_with(CoreCheckerCallback(), CoreCheckerCallback()).train()


def test_a_stop_between_micro_batches_still_gives_the_verdict(trainer_with):
    class Stop(transformers.TrainerCallback):
        def on_substep_end(self, args, state, control, **kwargs):
            control.should_training_stop = True

    with inject(FAULT), pytest.raises(CorruptionError):
        trainer_with(CoreCheckerCallback(), Stop()).train()


def test_a_resumed_run_keeps_the_callback_and_the_step_numbers(trainer_with):
    trainer_with(CoreCheckerCallback(), max_steps=2, save_strategy="steps", save_steps=2).train()
    callback = CoreCheckerCallback()
    trainer = trainer_with(callback, restore_callback_states_from_checkpoint=True)
    with inject(FAULT), pytest.raises(CorruptionError):
        trainer.train(resume_from_checkpoint=True)
    assert {finding.step for finding in callback.checker.report().findings} == {2}


def test_counters_reach_the_history_and_the_callbacks_that_run_earlier(trainer_with):
    class DeviceBuffers(transformers.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            shown.append(logs | {"step": state.global_step})

    shown, callback = [], CoreCheckerCallback(on_fault="continue")
    with contextlib.ExitStack() as faults:
        strike = After(2, lambda: faults.enter_context(inject(FAULT)))
        trainer = trainer_with(DeviceBuffers(), strike, callback, max_steps=3, logging_steps=1)
        trainer.train()
    assert shown == trainer.state.log_history
    assert [logs["corechecker/steps_checked"] for logs in shown] == [1, 2, 3, 3]
    assert [logs["corechecker/faulty_sms"] for logs in shown] == [0, 0, 1, 1]
    assert shown[-1]["corechecker/findings"] == len(callback.checker.report().findings)


def test_counters_reach_tensorboard(trainer_with, tmp_path):
    events = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    trainer_with(CoreCheckerCallback(), report_to="tensorboard", logging_steps=2).train()
    (file,) = tmp_path.rglob("events.out.*")
    scalars = events.EventAccumulator(str(file)).Reload().Scalars
    assert [s.value for s in scalars("train/corechecker/steps_checked")] == [2, 4, 4]


def test_it_takes_every_option_of_protect():
    CoreCheckerCallback(**vars(Options()))
    with pytest.raises(TypeError, match="Did you mean twins"):
        CoreCheckerCallback(twin=0)


def test_a_bad_option_is_refused_before_training():
    with pytest.raises(ValueError, match="every"):
        CoreCheckerCallback(every=0)
    with pytest.raises(ValueError, match="allow_suspect must be True or False"):
        CoreCheckerCallback(allow_suspect="no")


ROWS = [{"input_ids": row, "labels": row} for row in tokens(shape=(16, 128))]


@pytest.mark.parametrize("method", ["evaluate", "predict"])
def test_every_batch_of_an_evaluation_after_training_is_checked(trainer_with, tmp_path, method):
    callback, before = CoreCheckerCallback(every=5, run_dir=tmp_path / "run"), registrations()
    trainer = trainer_with(max_steps=1)
    trainer.add_callback(callback)
    trainer.train()
    getattr(trainer, method)(ROWS)
    assert callback.evaluation_checker.report().inferences_checked == 2
    assert callback.checker.report().steps_checked == 1
    assert summarise([tmp_path / "run"]).verdict == "clean"
    with inject(FAULT), pytest.raises(CorruptionError, match="after step 0 was checked and clean"):
        getattr(trainer, method)(ROWS)
    assert summarise([tmp_path / "run"]).verdict == "corruption"
    assert (registrations(), open_checker()) == (before, None)


def test_an_evaluation_needs_no_training_and_may_be_in_a_block_of_the_users(trainer_with):
    trainer = trainer_with(callback := CoreCheckerCallback())
    loss = trainer.evaluate(ROWS[:1])["eval_loss"]
    gemms = callback.evaluation_checker.report().gemms_checked
    with corechecker.protect(trainer.model) as checker, checker.inference():
        assert trainer.evaluate(ROWS[:1])["eval_loss"] == loss
    assert checker.report().gemms_checked == gemms > 0


def test_an_evaluation_is_checked_after_training_has_died(trainer_with):
    trainer = trainer_with(CoreCheckerCallback(every=5), After(1, fail))
    with pytest.raises(ZeroDivisionError):
        trainer.train()
    with inject(FAULT), pytest.raises(CorruptionError):
        trainer.evaluate(ROWS)


@pytest.mark.parametrize("removed", [False, True])
def test_an_evaluation_is_left_alone_if_the_user_says_so(trainer_with, removed):
    trainer = trainer_with(callback := CoreCheckerCallback(check_evaluation=removed))
    if removed:
        trainer.remove_callback(callback)
    trainer.evaluate(ROWS[:1])
    assert callback.evaluation_checker is None
