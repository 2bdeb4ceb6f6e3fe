"""Gives a Hugging Face Trainer our callback, and has it go on where its job left off."""

import functools
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corechecker import policy
from corechecker.checker import open_checker
from corechecker.hf_patches import CoreCheckerCallback, evaluation
from corechecker.options import Options
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.journal import Training
from corechecker.recovery import fit, selection
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError
from corechecker.recovery.inspection import discovery
from corechecker.supervisor import callbacks, calls, inference, settings, trainer_data, worker
from corechecker.supervisor.succession import Past, warn_of_batch

_loops: weakref.WeakKeyDictionary[Any, tuple[Past, bool]] = weakref.WeakKeyDictionary()
"""The Trainers that are training and can be resumed: their past, and the journal's ``named``."""


def make(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """If the script has our callback, that has wrapped ``train``. We must choose before it does."""
    original(trainer, *args, **kwargs)
    if (steered := vars(trainer).get("train")) is not None:
        trainer.train = functools.wraps(steered)(functools.partial(_resuming, steered, trainer))


def train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    def noted(path: Any, /, *args: Any, **kwargs: Any) -> Any:
        if trainer not in _loops:
            return original(trainer, path, *args, **kwargs)
        worker.note(World().on_rank0(lambda: _describe(trainer, path)))
        output = original(trainer, path, *args, **kwargs)
        _loops[trainer][0].note_end()
        return output

    with callbacks.added(trainer.callback_handler, CoreCheckerCallback, ResumeError):
        return _resuming(noted, trainer, *args, **kwargs)


def evaluate(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Our callback is there only while ``train`` runs."""
    inference.WATCH.close()
    if open_checker() or _has_callback(trainer) or not settings.given().check_evaluation:
        return original(trainer, *args, **kwargs)
    with calls.unheard(), evaluation.outside_training(trainer, Options.of(worker.keywords())):
        return original(trainer, *args, **kwargs)


def _resuming(
    train: Callable[..., Any],
    trainer: Any,
    /,
    resume_from_checkpoint: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    is_trial = kwargs.get("trial", args[0] if args else None) is not None
    if trainer in _loops or is_trial or not _can_resume(trainer):
        return train(resume_from_checkpoint, *args, **kwargs)
    try:
        return train(_choose(trainer, resume_from_checkpoint), *args, **kwargs)
    finally:
        _loops.pop(trainer, None)


def _has_callback(trainer: Any) -> bool:
    return any(isinstance(c, CoreCheckerCallback) for c in trainer.callback_handler.callbacks)


def _can_resume(trainer: Any) -> bool:
    """DeepSpeed and TRL's online trainers have worked other settings out from the batch's split."""
    args = trainer.args
    return _has_callback(trainer) and not (
        (args.save_on_each_node and args.world_size > 1)
        or args.auto_find_batch_size
        or args.deepspeed
        or hasattr(args, "steps_per_generation")
    )


def _folder(trainer: Any) -> Path:
    return Path(trainer.args.output_dir).absolute()


def _replicas(trainer: Any) -> int:
    args = trainer.args
    samples = args.per_device_train_batch_size * args.gradient_accumulation_steps
    return max(1, int(trainer.get_total_train_batch_size(args) // samples))


def _describe(trainer: Any, path: Any) -> Training:
    start = discovery.examine(Path(path).absolute()) if path and path is not True else None
    past, named = _loops[trainer]
    return past.beginning(
        named=named,
        step=start.step if start else 0,
        checkpoint=str(start.path) if start else None,
        global_batch=trainer.get_total_train_batch_size(trainer.args),
        model_parallel=max(1, trainer.args.world_size // _replicas(trainer)),
    )


def _choose(trainer: Any, wanted: Any) -> Any:
    """What to resume from, in place of the script's own ``resume_from_checkpoint``."""
    folder, world = _folder(trainer), World()
    past = world.on_rank0(lambda: Past(folder))
    start, name = None, None if not wanted or wanted is True else str(Path(wanted).absolute())
    if past.is_new(name):
        start, is_latest = world.on_rank0(lambda: _look_at(Path(wanted).absolute(), folder))
        # Many scripts name whichever is the newest, and a finding has just put that in doubt.
        if past.goes_on and past.had_finding and is_latest and start and policy.objection(start):
            name = None
    is_chosen = past.is_new(name)
    _loops[trainer] = past, is_chosen
    if wanted is True and not past.goes_on:
        # The script's own callback chooses by its options. Ours is added too late for that.
        start = None if "train" in vars(trainer) else past.newest(world)
        return str(start.path) if start else wanted
    if not is_chosen:
        start = past.take_up(world, is_named=bool(name))
        wanted = str(start.path) if start else name
    _keep_batch(trainer, past.global_batch(start))
    return wanted


def _look_at(named: Path, folder: Path) -> tuple[Checkpoint | None, bool]:
    """That checkpoint, and whether it has the highest step in the folder."""
    latest = max(selection.candidates(folder, None), key=lambda each: each.step, default=None)
    return discovery.examine(named), latest is not None and latest.path == named


def _keep_batch(trainer: Any, global_batch: int | None) -> None:
    """The script's own micro-batch is taken to be the most that fits in memory."""
    args, replicas = trainer.args, _replicas(trainer)
    if global_batch is None or global_batch == trainer.get_total_train_batch_size(args):
        return
    if misfit := fit.job_misfit(global_batch, args.world_size, replicas):
        raise ResumeError(f"This job cannot go on with these ranks: {misfit}.")
    micro_batch, accumulation = policy.split(
        global_batch, replicas, args.per_device_train_batch_size
    )
    trainer_data.keep_samples(trainer, global_batch, micro_batch * replicas)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = micro_batch, accumulation
    trainer._train_batch_size = args.train_batch_size
    how = f"a micro-batch of {micro_batch} and an accumulation of {accumulation}"
    warn_of_batch(global_batch, how)
