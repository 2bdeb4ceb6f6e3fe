"""Where a run starts, and the samples that come next."""

import functools
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from corechecker.datatypes.fault import is_whole
from corechecker.distributed import this_rank
from corechecker.record.manifest import Trust


@dataclass(frozen=True, kw_only=True)
class Start:
    """What ``Checkpoints.resume`` and ``choose`` return. docs/recovery.md describes every field."""

    step: int
    samples: int
    path: Path | None
    trust: Trust
    data_parallel: int
    micro_batch: int
    accumulation: int
    config: Any = None
    passed_over: dict[Path, str] = field(default_factory=dict)

    def batches(
        self, size: int, *, rank: int | None = None, seed: int | None = 0
    ) -> Iterator[list[int]]:
        """This rank's micro-batches from here on, without end, as indices into ``size`` samples.

        A step's samples, over all ranks, depend only on ``seed`` and the step. Each epoch is
        shuffled anew, unless ``seed`` is None, and runs on into the next, so none is dropped.

        Args:
            rank: The data-parallel rank, by default the global one.
        """
        rank = this_rank() if rank is None else rank
        if not is_whole(size, 1):
            raise ValueError(f"size must be the number of samples, 1 or more, not {size!r}.")
        if not is_whole(rank, 0) or rank >= self.data_parallel:
            raise ValueError(
                f"rank must be this process's data-parallel rank, below {self.data_parallel}, not "
                f"{rank!r}."
            )

        @functools.lru_cache(maxsize=2)
        def order(epoch: int) -> Any:
            if seed is None:
                return range(size)
            # numpy promises that RandomState, unlike its newer generators, will never change.
            return np.random.RandomState([seed, epoch]).permutation(size)

        firsts = itertools.count(
            self.samples + rank * self.micro_batch, self.data_parallel * self.micro_batch
        )
        return (
            [int(order(at // size)[at % size]) for at in range(first, first + self.micro_batch)]
            for first in firsts
        )
