"""Tells whether a step of a plain loop is one that all ranks take.

A verdict for all ranks is a collective, and a rank that came to it alone would hang. So it is only
added to a step in which the script has communicated, and never inside DDP's ``join``.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist

from corechecker.distributed import is_distributed
from corechecker.intercept.patches import Patches

_joins: set[int] = set()
_messages = 0


def enter_join(enter: Callable[..., Any], join: Any, /) -> Any:
    if join._enable:
        _joins.add(id(join))
    return enter(join)


def leave_join(leave: Callable[..., Any], join: Any, /, *exception: Any) -> Any:
    _joins.discard(id(join))
    return leave(join, *exception)


def count_messages(patches: Patches) -> None:
    """NCCL counts only collectives, and a pipeline's stage may have none."""

    def counted(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        global _messages
        _messages += 1
        return original(*args, **kwargs)

    for name in ("send", "recv") if dist.is_available() else ():
        patches.around(dist.ProcessGroup, name, counted)


def traffic() -> int | None:
    """It grows whenever this rank communicates. None if that cannot be told, or it has no peers."""
    if not is_distributed() or dist.get_world_size() == 1:
        return None
    groups: list[Any] = list(dist.distributed_c10d._world.pg_map)
    try:
        return _messages + sum(int(group._get_sequence_number_for_group()) for group in groups)
    except RuntimeError:  # a backend that does not count, such as MPI
        return None


def is_alone(traffic_before: int | None) -> bool:
    return bool(_joins) or (traffic_before is not None and traffic_before == traffic())
