"""Manifests for the Hugging Face Trainer's checkpoints, and the choice of one to resume from."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from corechecker.distributed import this_rank
from corechecker.hf_patches import best_model
from corechecker.record.checkpoint import Checkpoint
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError, SaveError
from corechecker.recovery.inspection import external
from corechecker.recovery.selection import Choice
from corechecker.recovery.store import Store


class TrainerCheckpoints:
    """What the callback does about checkpoints. The Trainer writes and loads them itself."""

    def __init__(self, *, start_afresh: bool, allow_suspect: bool) -> None:
        self._start_afresh, self._allow_suspect = start_afresh, allow_suspect
        self._chosen: tuple[Store, Choice] | None = None
        self._run: tuple[Any, Store, int | None] | None = None
        """The Trainer, its folder and its save_total_limit, while it trains."""

    def steer(self, trainer: Any, callback: object) -> None:
        """Has ``train`` choose its checkpoint, since no callback runs before one is loaded."""
        train = trainer.train

        @functools.wraps(train)
        def steered(resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
            in_use = callback in trainer.callback_handler.callbacks
            if resume_from_checkpoint and in_use and _has_one_folder(trainer.args):
                self._chosen = _, taken = self._choose(trainer, resume_from_checkpoint)
                resume_from_checkpoint = taken.chosen and str(taken.chosen.path)
            try:
                return train(resume_from_checkpoint, *args, **kwargs)
            finally:
                self._chosen = None
                self.stop()

        trainer.train = steered

    def begin(self, trainer: Any, resumed_from: Any) -> None:
        """A checkpoint that ``steer`` had no say in can only be refused."""
        args, chosen, self._chosen = trainer.args, self._chosen, None
        if not _has_one_folder(args) or trainer.state.is_hyper_param_search:
            return
        if chosen is None and resumed_from:
            chosen = self._choose(trainer, resumed_from)
        store, taken = chosen or (Store(Path(args.output_dir).absolute()), Choice(None, [], []))
        if taken.chosen:
            store.trust.loaded(taken, [trainer.model])
        else:
            store.trust.afresh(taken, [trainer.model], has_state=True)
        self._run = trainer, store, args.save_total_limit
        args.save_total_limit = None  # the Trainer's own rotation may delete the last good one

    def saved(self) -> None:
        self._adopt(World())
        self.prune(final=False)

    def saved_unannounced(self) -> None:
        """After each save, for those that no ``on_save`` follows, as on SIGTERM."""
        # Each rank hears of the signal in its own time, so none can wait for another here.
        if self._run is not None and not self._run[0].control.should_save and this_rank() == 0:
            self._adopt(World.alone())

    def load_best(self, load: Callable[[], None]) -> None:
        """Around the Trainer's own method for ``load_best_model_at_end``."""
        if self._run is not None:
            trainer, store, _ = self._run
            best_model.choose(trainer, store.directory, allow_suspect=self._allow_suspect)
        load()

    def prune(self, *, final: bool) -> None:
        """As the Trainer would, but for the last trustworthy checkpoint."""
        if self._run is not None and (self._run[2] or 0) > 0:
            trainer, store, limit = self._run
            store.prune(
                World(),
                keep=limit or 0,
                ours=lambda each: external.TRAINER_NAME.fullmatch(each.path.name) is not None,
                spare=World().on_rank0(
                    lambda: best_model.needed(trainer, store.directory, final=final)
                ),
                final=final,
            )

    def stop(self) -> None:
        run, self._run = self._run, None
        if run is not None:
            trainer, store, limit = run
            trainer.args.save_total_limit = limit
            store.trust.stop()

    def _adopt(self, world: World) -> None:
        if self._run is None:
            return
        trainer, store, _ = self._run
        step, batch = trainer.state.global_step, trainer.get_total_train_batch_size(trainer.args)
        folder = store.directory / f"checkpoint-{step}"
        try:
            store.adopt(folder, world, step, batch, _samples(trainer), [trainer.model])
        except SaveError as error:
            warnings.warn(f"{folder} has no manifest. {error}", RuntimeWarning, stacklevel=1)

    def _choose(self, trainer: Any, wanted: Any) -> tuple[Store, Choice]:
        args, world = trainer.args, World()
        store = Store(Path(args.output_dir).absolute())
        taken = store.choose(
            world,
            only=None if wanted is True else Path(wanted).absolute(),
            allow_suspect=self._allow_suspect,
            start_afresh=self._start_afresh,
            options_go_to="CoreCheckerCallback",
        )
        batch = trainer.get_total_train_batch_size(args)
        replicas = max(1, batch // (args.train_batch_size * args.gradient_accumulation_steps))
        if taken.chosen is not None:
            _require_same_size(trainer.model, taken.chosen)
            if args.auto_find_batch_size:  # the Trainer then goes back to the size it had found
                batch = taken.chosen.contents.global_batch or batch
        store.begin(taken.start(world, batch, args.train_batch_size, replicas), world)
        return store, taken


def _has_one_folder(args: Any) -> bool:
    return not args.save_on_each_node or args.world_size == 1


def _require_same_size(model: Any, chosen: Checkpoint) -> None:
    ours = external.dimensions(getattr(getattr(model, "config", None), "__dict__", {}))
    for name, size in chosen.contents.model.items():
        if ours.get(name, size) != size:
            raise ResumeError(
                f"{chosen.path} does not fit: its model has {size} {name.replace('_', ' ')}, and "
                f"this one {ours[name]}."
            )


def _samples(trainer: Any) -> int | None:
    """An epoch's last step may be short."""
    args, step = trainer.args, trainer.state.global_step
    batch = trainer.get_total_train_batch_size(args)
    with contextlib.suppress(TypeError, ZeroDivisionError):
        size = len(trainer.train_dataset)
        if args.dataloader_drop_last:
            size -= size % (batch // args.gradient_accumulation_steps)
        epochs, steps = divmod(step, math.ceil(size / batch))
        return int(epochs * size + steps * batch)
    return None
