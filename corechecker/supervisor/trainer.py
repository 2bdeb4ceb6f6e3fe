"""Gives a Hugging Face Trainer our callback, and has it go on where its job left off."""

import functools
import os
import sys
import weakref
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from corechecker.checker import open_checker
from corechecker.hf_patches import CoreCheckerCallback, evaluation
from corechecker.options import Options
from corechecker.records import journal
from corechecker.records.journal import Found, Training, only
from corechecker.recovery import discovery, fit, selection
from corechecker.recovery.collective import World
from corechecker.recovery.discovery import Checkpoint
from corechecker.recovery.errors import ResumeError
from corechecker.recovery.manifest import Contents
from corechecker.reporting.announcer import LOG
from corechecker.supervisor import loop, settings, worker
from corechecker.text import printable

_SCRIPT = f"{zlib.crc32(os.fsencode(' '.join(sys.argv))):08x}"

_calls: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
"""The Trainers that are training and can be resumed, and the number of each one's loop."""


def make(original: Callable[..., None], trainer: Any, /, *args: Any, **kwargs: Any) -> None:
    """If the script has our callback, that has wrapped ``train``. We must choose before it does."""
    original(trainer, *args, **kwargs)
    if (steered := vars(trainer).get("train")) is not None:
        trainer.train = functools.wraps(steered)(functools.partial(_resuming, steered, trainer))


def train(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    ours = CoreCheckerCallback(
        check_evaluation=settings.given().check_evaluation, **worker.keywords()
    )

    def make_way() -> None:
        if trainer.pop_callback(ours) and ours.checker is not None:
            ours.checker.close()
            ours.on_train_end()

    def noted(resume_from_checkpoint: Any, *args: Any, **kwargs: Any) -> Any:
        if trainer in _calls:
            worker.note(World().on_rank0(lambda: _describe(trainer, resume_from_checkpoint)))
        return original(trainer, resume_from_checkpoint, *args, **kwargs)

    with loop.standing_aside(make_way):
        if not (open_checker() or _has_callback(trainer)):
            trainer.add_callback(ours)
        try:
            return _resuming(noted, trainer, *args, **kwargs)
        finally:
            trainer.pop_callback(ours)
            if ours.checker is not None:
                ours.checker.close()  # after an exception, no callback is called


def evaluate(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Our callback is there only while ``train`` runs."""
    if open_checker() or _has_callback(trainer) or not settings.given().check_evaluation:
        return original(trainer, *args, **kwargs)
    with evaluation.outside_training(trainer, Options.of(worker.keywords())):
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
    if trainer in _calls or is_trial or not _can_resume(trainer):
        return train(resume_from_checkpoint, *args, **kwargs)
    _calls[trainer] = next(worker.calls)
    try:
        return train(_choose(trainer, resume_from_checkpoint), *args, **kwargs)
    finally:
        del _calls[trainer]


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
    share = args.per_device_train_batch_size * args.gradient_accumulation_steps
    return max(1, int(trainer.get_total_train_batch_size(args) // share))


def _describe(trainer: Any, path: Any) -> Training:
    folder = _folder(trainer)
    start = discovery.examine(Path(path).absolute()) if path and path is not True else None
    saved = [each.manifest.saved_at for each in selection.candidates(folder, None) if each.manifest]
    return Training(
        call=_calls[trainer],
        step=(start and start.contents.step) or 0,
        checkpoint=str(start.path) if start else None,
        global_batch=trainer.get_total_train_batch_size(trainer.args),
        model_parallel=max(1, trainer.args.world_size // _replicas(trainer)),
        folder=str(folder),
        after=max(saved, default=0.0),
        script=_SCRIPT,
    )


def _choose(trainer: Any, wanted: Any) -> Any:
    """What to resume from, in place of the script's own ``resume_from_checkpoint``."""
    given, folder, world = settings.given(), _folder(trainer), World()
    job = world.on_rank0(lambda: journal.current_job(journal.read_folder(Path(given.run_dir))))
    loops = only(Training, job)
    mine = [
        each
        for each in loops
        if each.call == _calls[trainer] and (each.folder == str(folder) or each.script == _SCRIPT)
    ]
    goes_on = bool(mine) or given.resume
    if not goes_on and (wanted is not True or "train" in vars(trainer)):
        return wanted
    found = world.on_rank0(
        lambda: _saved_by(mine, loops) if mine else selection.candidates(folder, None)
    )
    choice = selection.choose(found, world)
    for path, why in choice.reasons().items():
        _warn(world, f"corechecker passed over {path}: {why}.")
    if (chosen := choice.chosen) is not None:
        if goes_on:
            _keep_batch(trainer, chosen.contents.global_batch, world)
            _warn(
                world,
                f"corechecker run goes on with the job in {given.run_dir}. To start a new one, "
                "give another --run-dir.",
            )
        return str(chosen.path)
    if not goes_on:
        return wanted
    if unreadable := [each for each in choice.passed_over if each.integrity == "unreadable"]:
        raise ResumeError(f"Starting afresh could lose a good checkpoint: {unreadable[0].flaw}.")
    if mine and any(isinstance(each, Found) for each in job):
        # With no finding, the user may have mended a batch that did not fit.
        _keep_batch(trainer, mine[-1].global_batch, world)
    if not mine and wanted and wanted is not True and Path(wanted).absolute().parent != folder:
        return wanted
    _warn(world, f"corechecker run starts from scratch: no checkpoint in {folder} can be trusted.")
    return None


def _saved_by(mine: Sequence[Training], loops: Sequence[Training]) -> list[Checkpoint]:
    """This loop's checkpoints and what it began from, newest first. A folder may hold others."""

    def is_mine(each: Checkpoint, folder: str) -> bool:
        saved_at = each.manifest.saved_at if each.manifest else 0.0
        begun = [loop for loop in loops if loop.folder == folder and loop.after < saved_at]
        return bool(begun) and begun[-1] in mine

    folders = dict.fromkeys(each.folder for each in reversed(mine) if each.folder)
    found = [c for f in folders for c in selection.candidates(Path(f), None) if is_mine(c, f)]
    if (first := mine[0]).checkpoint is not None:
        origin = Path(first.checkpoint)
        beside = str(origin.parent) == first.folder
        older = selection.candidates(origin.parent, None if beside else origin)
        found += [c for c in older if (c.contents.step or 0) <= first.step and c not in found]
    return found


def _keep_batch(trainer: Any, global_batch: int | None, world: World) -> None:
    """The script's own micro-batch is taken to be the most that fits in memory."""
    args, replicas = trainer.args, _replicas(trainer)
    if global_batch in (None, trainer.get_total_train_batch_size(args)):
        return
    if global_batch % replicas:
        model_parallel = max(1, args.world_size // replicas)
        batch = {"global_batch": global_batch, "model_parallel": model_parallel}
        worker.note(journal.Misfit(call=_calls[trainer], **batch))
        misfit = fit.batch_misfit(global_batch, replicas * model_parallel, model_parallel)
        raise ResumeError(f"This job cannot go on with these ranks: {misfit}.")
    contents = Contents(kind="trainer", global_batch=global_batch)
    micro_batch, accumulation = fit.split(contents, replicas, args.per_device_train_batch_size)
    args.per_device_train_batch_size, args.gradient_accumulation_steps = micro_batch, accumulation
    trainer._train_batch_size = args.train_batch_size
    _warn(
        world,
        f"corechecker run keeps the global batch at {global_batch}, with a micro-batch of "
        f"{micro_batch} and an accumulation of {accumulation}.",
    )


def _warn(world: World, text: str) -> None:
    if world.rank == 0:
        LOG.warning("%s", printable(text))
