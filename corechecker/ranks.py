"""What the ranks of a torch.distributed job tell each other when a checked step ends."""

from typing import Any, TypeVar

import torch
import torch.distributed as dist

News = TypeVar("News")


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def this_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def exchange(
    news: News | None, interval: int, group: "dist.ProcessGroup | None"
) -> tuple[list[News], int]:
    """The news of every rank that has some, and the longest of the ranks' intervals.

    When none has news, that costs one small all-reduce.
    """
    everyone: list[Any] = [news]
    if is_distributed() and (size := dist.get_world_size(group)) > 1:
        device = "cpu" if "cpu:" in dist.get_backend_config(group) else "cuda"
        summary = torch.tensor([news is not None, interval], dtype=torch.int64, device=device)
        dist.all_reduce(summary, dist.ReduceOp.MAX, group=group)
        anyone, interval = summary.tolist()
        if anyone:
            everyone = [None] * size
            dist.all_gather_object(everyone, news, group=group)
    return [item for item in everyone if item is not None], interval
