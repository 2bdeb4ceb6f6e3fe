"""Keeps a resumed Hugging Face Trainer's samples, where they would depend on the micro-batch."""

import itertools
from collections.abc import Iterator, Sized
from typing import Any

from torch.utils.data import RandomSampler, Sampler
from transformers import Trainer
from transformers.trainer_pt_utils import LengthGroupedSampler

from corechecker.supervisor.succession import warn_of_samples


class _Prefix(Sampler[int]):
    def __init__(self, sampler: Any, length: int) -> None:
        self._sampler, self._length = sampler, length

    def __iter__(self) -> Iterator[int]:
        return itertools.islice(self._sampler, self._length)

    def __len__(self) -> int:
        return self._length


def keep_samples(trainer: Any, global_batch: int, together: int) -> None:
    """Call this while the arguments are still the script's, and so those of the job's start.

    Args:
        together: The samples in one micro-batch of every rank, from now on.
    """
    args, sampler_of = trainer.args, trainer._get_train_sampler
    before = max(1, global_batch // args.gradient_accumulation_steps)
    group = args.train_batch_size * args.gradient_accumulation_steps
    own_parts = "get_train_dataloader", "_get_train_sampler"
    if any(getattr(type(trainer), name) is not getattr(Trainer, name) for name in own_parts):
        return warn_of_samples("its Trainer has a loader of its own, which may go by the batch")
    if getattr(args, "train_sampling_strategy", None) == "batch_rebalance":
        return warn_of_samples("batch_rebalance deals them out by the number of ranks")
    if not isinstance(trainer.train_dataset, Sized):
        return warn_of_samples("a stream is dealt out by the number of ranks")
    size = len(trainer.train_dataset)
    used = size - size % before if args.dataloader_drop_last else size
    if used % before or used % together:
        warn_of_samples("an epoch's last step is short, and depends on the micro-batch")

    def as_before(*args: Any, **kwargs: Any) -> Any:
        sampler = sampler_of(*args, **kwargs)
        if isinstance(sampler, LengthGroupedSampler):
            sampler.batch_size = group
        if isinstance(sampler, RandomSampler):  # Accelerate seeds one of that class alone
            return RandomSampler(sampler.data_source, num_samples=used)
        return _Prefix(sampler, used)

    trainer._get_train_sampler = as_before
    return None
