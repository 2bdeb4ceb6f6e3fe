"""Keeps a resumed Lightning job's global batch, and its place in the data."""

import collections
import itertools
from typing import Any

from torch.utils.data import DistributedSampler, SequentialSampler

from corechecker.record.manifest import Contents
from corechecker.recovery.errors import ResumeError
from corechecker.supervisor import follower
from corechecker.supervisor.succession import warn_of_batch, warn_of_samples


def global_batch(trainer: Any) -> int:
    return int(_micro_batch(trainer) * trainer.accumulate_grad_batches * trainer.world_size)


def can_accumulate(trainer: Any) -> bool:
    """Not if the module steps its optimizers by itself, or a callback sets the accumulation."""
    is_scheduled = any(hasattr(each, "get_accumulate_grad_batches") for each in trainer.callbacks)
    return bool(trainer.lightning_module.automatic_optimization) and not is_scheduled


def keep_batch(trainer: Any, wanted: int | None) -> None:
    """By the accumulation alone, which works with any loader."""
    if wanted is None or wanted == global_batch(trainer):
        return
    micro_batch, before = _micro_batch(trainer), trainer.accumulate_grad_batches
    accumulation, spare = divmod(wanted, micro_batch * trainer.world_size)
    if spare or not can_accumulate(trainer):
        if spare and wanted % micro_batch == 0:
            follower.misfit(wanted // micro_batch, model_parallel=1)
        raise ResumeError(
            f"This job was trained with a global batch of {wanted}. Accumulation cannot give that "
            f"with a batch of {micro_batch} on {trainer.world_size} ranks. Change the batch size."
        )
    trainer.accumulate_grad_batches = accumulation
    if isinstance(trainer.val_check_interval, int) and trainer.val_check_batch:
        trainer.val_check_batch = max(1, trainer.val_check_batch * accumulation // before)
    if isinstance(trainer.limit_train_batches, int):
        warn_of_samples("limit_train_batches counts the batches of one rank")
    warn_of_batch(wanted, f"an accumulation of {accumulation}")


def take_up(trainer: Any, saved: Contents) -> None:
    """Lightning has restored how many batches one rank had taken, of those that there were then."""
    epoch_loop = trainer.fit_loop.epoch_loop
    has_changed = saved.topology.get("world_size") != trainer.world_size
    if can_accumulate(trainer):
        batches = epoch_loop.batch_progress.current
        steps = epoch_loop.automatic_optimization.optim_progress.optimizer.step.current.completed
        done = min(steps * trainer.accumulate_grad_batches, trainer.num_training_batches)
        more = done - batches.processed
        for name in "ready", "started", "processed", "completed":
            setattr(batches, name, getattr(batches, name) + more)
    for loader in _loaders(trainer):
        sampler = getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        if not isinstance(sampler, DistributedSampler | SequentialSampler):
            if has_changed or not hasattr(loader, "load_state_dict"):
                warn_of_samples("Lightning does not save the order in which its loader draws")
        elif has_changed and not isinstance(sampler, DistributedSampler):
            warn_of_samples("Lightning shuffles for several ranks in another way than for one")
        elif has_changed and len(loader.dataset) % global_batch(trainer):
            warn_of_samples("an epoch's last step is short, and depends on the number of ranks")


def seek(epoch_loop: Any, fetcher: Any) -> None:
    """Lightning would begin the loader anew, and with workers, in the first epoch's order."""
    if any(hasattr(loader, "load_state_dict") for loader in _loaders(epoch_loop.trainer)):
        return
    iter(fetcher)
    done = epoch_loop.batch_progress.current.ready
    if fetcher.length is not None and done < fetcher.length:
        collections.deque(itertools.islice(fetcher.iterator, done), maxlen=0)


def _loaders(trainer: Any) -> list[Any]:
    return list(trainer.fit_loop._combined_loader.flattened)


def _micro_batch(trainer: Any) -> int:
    """A loader that does not say counts its batches as samples."""
    loader = _loaders(trainer)[0]
    return int(getattr(getattr(loader, "batch_sampler", None), "batch_size", None) or 1)
