"""Gives a Lightning Trainer our callback, and has it go on where its job left off.

It serves both ``lightning.pytorch`` and ``pytorch_lightning``, whose classes are distinct.
"""

import dataclasses
import os
import weakref
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corechecker import policy
from corechecker.integrations.lightning import CoreCheckerCallback
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.manifest import Contents
from corechecker.recovery.collective import World
from corechecker.supervisor import callbacks, keeper, lightning_data, rollback, worker
from corechecker.supervisor.succession import Past, warn


@dataclasses.dataclass
class _Fit:
    """One call of ``fit`` that can be resumed. It holds no reference to its Trainer."""

    past: Past
    path: Any
    """What Lightning is to load."""

    kept: Checkpoint | None
    named: bool = False
    keeper: "keeper.Keeper | None" = None
    global_batch: int | None = None
    has_begun = must_seek = False


_fits: weakref.WeakKeyDictionary[Any, _Fit] = weakref.WeakKeyDictionary()
"""One that has raised stays, since a callback may save on the exception."""


def fit(original: Callable[..., Any], trainer: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Wraps what ``fit`` runs in each rank's process, however the strategy starts those."""
    _fits.pop(trainer, None)
    with callbacks.added(trainer, CoreCheckerCallback):
        output = original(trainer, *args, **kwargs)
    if run := _fits.pop(trainer, None):
        if run.keeper is not None:
            run.keeper.prune(final=True)
            run.keeper.stop()
        if run.has_begun:
            run.past.note_end()
    return output


def restore(
    original: Callable[..., None],
    connector: Any,
    /,
    checkpoint_path: Any = None,
    *args: Any,
    **kwargs: Any,
) -> None:
    """By now the ranks have met, and ``ModelCheckpoint`` knows its folder."""
    trainer, path = connector.trainer, checkpoint_path
    if trainer.state.fn == "fit" and trainer not in _fits:
        if (folder := _folder(trainer)) is not None:
            run = _fits[trainer] = World().on_rank0(lambda: _choose(folder, path))
            path = run.path
            if trainer.is_global_zero:
                run.keeper = keeper.Keeper(folder, [trainer.lightning_module], run.kept)
        elif path:
            World().on_rank0(lambda: keeper.vouch(Path(path)))
    original(connector, path, *args, **kwargs)


def set_up_data(original: Callable[..., None], fit_loop: Any, /) -> None:
    """The batch is known from here on, and a schedule's length may be worked out from it next."""
    original(fit_loop)
    trainer = fit_loop.trainer
    run = _fits.get(trainer)
    if run and not run.global_batch and fit_loop._combined_loader is not None:
        lightning_data.keep_batch(trainer, run.past.global_batch(run.kept))
        run.global_batch = lightning_data.global_batch(trainer)


def reset(original: Callable[..., None], fit_loop: Any, /) -> None:
    """The checkpoint is loaded, and the first epoch is about to begin."""
    trainer = fit_loop.trainer
    if (run := _fits.get(trainer)) and run.global_batch and not run.has_begun:
        run.has_begun = True
        begun = World().on_rank0(
            lambda: run.past.beginning(
                named=run.named,
                step=trainer.global_step,
                checkpoint=_name(run.path, run.kept),
                global_batch=run.global_batch,
                model_parallel=1,
            )
        )
        if lightning_data.can_accumulate(trainer) or trainer.world_size == 1:
            worker.note(begun)  # which shows that the script can be restarted
        if run.past.goes_on and run.kept:
            run.must_seek = True
            lightning_data.take_up(trainer, run.kept.contents)
    original(fit_loop)


def begin_epoch(original: Callable[..., None], epoch_loop: Any, fetcher: Any, /) -> None:
    if (run := _fits.get(epoch_loop.trainer)) and run.must_seek:
        run.must_seek = False
        lightning_data.seek(epoch_loop, fetcher)
    original(epoch_loop, fetcher)


def save(
    original: Callable[..., None], trainer: Any, /, filepath: Any, *args: Any, **kwargs: Any
) -> None:
    run = _fits.get(trainer)
    if run is None or run.keeper is None or "://" in str(filepath):
        return original(trainer, filepath, *args, **kwargs)
    path, folder = Path(filepath).absolute(), run.keeper.folder
    with run.keeper.making_way(path):
        original(trainer, filepath, *args, **kwargs)
    weights_only = kwargs.get("weights_only", args[0] if args else False)
    contents = Contents(
        step=trainer.global_step,
        global_batch=run.global_batch,
        topology={"world_size": trainer.world_size},
        lacks="it holds only weights" if weights_only else None,
    )
    run.keeper.keep(path, contents, [path])
    return run.keeper.prune(spare=lambda: _best(folder))


def _best(folder: Path) -> list[Path]:
    """The state that a rollback loads names this one, though Lightning may have deleted it."""
    settled = (each for each in rollback.kept_in(folder) if not policy.is_at_risk(each))
    return [each.path for each in settled if not rollback.origin(each).name.startswith("last")][:1]


def _folder(trainer: Any) -> Path | None:
    """Ours. None unless each checkpoint is one local file that has all, once it is saved."""
    kinds = {
        kind.__name__
        for each in (trainer.strategy, trainer.strategy.checkpoint_io, *trainer.callbacks)
        for kind in type(each).__mro__
    }
    sharded = {"FSDPStrategy", "DeepSpeedStrategy", "ModelParallelStrategy", "AsyncCheckpointIO"}
    trials = {"LearningRateFinder", "BatchSizeFinder"}
    if trainer.fast_dev_run or kinds & (sharded | trials) or "TorchCheckpointIO" not in kinds:
        return None
    for each in trainer.checkpoint_callbacks:
        folder = getattr(each, "dirpath", None)
        if folder and "://" not in str(folder) and not getattr(each, "save_weights_only", False):
            return rollback.beside(Path(folder))
    return None


def _choose(folder: Path, wanted: Any) -> _Fit:
    past = Past(folder)
    kept = keeper.vouch(Path(wanted), folder) if wanted else None
    if past.is_new(_name(wanted, kept)):
        return _Fit(past, wanted, kept, named=True)
    if chosen := past.take_up(World.alone(), is_named=bool(wanted)):
        warn(f"corechecker resumes at step {chosen.step} (trust: {policy.trust(chosen)}).")
        return _Fit(past, str(chosen.path / rollback.SAVED), chosen)
    return _Fit(past, wanted, kept)


def _name(path: Any, kept: Checkpoint | None) -> str | None:
    """For the journal."""
    return str(kept.path) if kept else (os.path.abspath(path) if path else None)
