"""Work that all ranks do together, so that a failure on one is raised on all and none hangs."""

import contextlib
import datetime
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar

import torch.distributed as dist

from corechecker.distributed import Peers, has_cpu_backend, this_rank, world_size
from corechecker.recovery.errors import ResumeError, SaveError
from corechecker.reporting.messages import LOG

PATIENCE = datetime.timedelta(hours=2)
"""For which ranks wait while another reads or writes. A rank that died is noticed at once."""

_TO_CONNECT = datetime.timedelta(minutes=2)

_gloo_groups: "weakref.WeakKeyDictionary[dist.ProcessGroup, dist.ProcessGroup | None]"
_gloo_groups = weakref.WeakKeyDictionary()
"""By default group."""

Part = TypeVar("Part")
Whole = TypeVar("Whole")

# An arbitrary exception may not survive pickling, so other ranks get the first of these that fits.
_KINDS = (ResumeError, SaveError, OSError, ValueError, TypeError)


class _Failure(NamedTuple):
    rank: int
    kind: type[Exception]
    message: str


class World:
    """All ranks, or this process alone. Rank 0 leads, and only it hears from every rank."""

    def __init__(self, group: "dist.ProcessGroup | None" = None) -> None:
        self._group = group
        self.rank = this_rank()
        self.size = world_size()
        self._error: Exception | None = None

    @classmethod
    def alone(cls) -> "World":
        """This rank by itself, for work that the others may never come to."""
        world = cls()
        world.rank, world.size = 0, 1
        return world

    @functools.cached_property
    def group(self) -> "dist.ProcessGroup | None":
        """The group to talk over, or None for the default one. All ranks must ask together.

        NCCL would pass every object through rank 0's GPU, and end the job during a long read.
        """
        if self._group is not None or self.size == 1 or has_cpu_backend(None):
            return self._group
        world = dist.group.WORLD
        assert world is not None
        if world not in _gloo_groups:
            _gloo_groups[world] = _connect()
        return _gloo_groups[world]

    @contextlib.contextmanager
    def together(self) -> Iterator[None]:
        """All ranks leave the block together, and what it raises on one is raised on all."""
        failure = None
        try:
            yield
        except Exception as error:
            if self.size == 1:
                raise
            failure = self._failure(error)
        self.combine(lambda: failure, lambda _: None)

    def on_rank0(self, work: Callable[[], Whole]) -> Whole:
        """The leader's result. It starts when all ranks have come this far."""
        return self.combine(lambda: None, lambda _: work())

    def combine(self, work: Callable[[], Part], merge: Callable[[list[Part]], Whole]) -> Whole:
        """What the leader merged from every rank's result."""
        if self.size == 1:
            return merge([work()])
        parts: list[Any] = [None] * self.size
        leading = self.rank == 0
        dist.gather_object(self._attempt(work), parts if leading else None, 0, self.group)
        box: list[Any] = [next((part for part in parts if isinstance(part, _Failure)), None)]
        if leading and box[0] is None:
            box[0] = self._attempt(lambda: merge(parts))
        dist.broadcast_object_list(box, 0, self.group)
        whole: Whole = self._unless_failed(box[0])
        return whole

    def scatter(self, make: Callable[[], Sequence[Part]]) -> Part:
        """This rank's item of the list that the leader made."""
        if self.size == 1:
            return make()[0]
        parts = self._attempt(make) if self.rank == 0 else None
        if isinstance(parts, _Failure):
            parts = [parts] * self.size
        box: list[Any] = [None]
        dist.scatter_object_list(box, parts, 0, self.group)
        part: Part = self._unless_failed(box[0])
        return part

    def _attempt(self, work: Callable[[], Any]) -> Any:
        try:
            return work()
        except Exception as error:
            return self._failure(error)

    def _failure(self, error: Exception) -> _Failure:
        self._error = error
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), None)
        return _Failure(self.rank, kind or RuntimeError, str(error) if kind else repr(error))

    def _unless_failed(self, result: Any) -> Any:
        cause, self._error = self._error, None
        if isinstance(result, _Failure):
            where = f" (on rank {result.rank})" if result.rank else ""
            raise result.kind(result.message + where) from cause
        return result


def _connect() -> "dist.ProcessGroup | None":
    """A gloo group of all ranks. A job that NCCL alone can connect goes on without one."""
    peers, group = Peers(None), None
    peers.gather([0])  # so that a late rank is not taken for an unreachable one
    with contextlib.suppress(RuntimeError):
        group = dist.new_group(backend="gloo", timeout=_TO_CONNECT)
    if [False] in peers.gather([group is not None]) or group is None:
        LOG.warning(
            "The ranks cannot connect over gloo, so checkpoints are coordinated over the default "
            "group, and within its timeout. Set GLOO_SOCKET_IFNAME to the job's network interface."
        )
        return None
    connected: dist.ProcessGroup = group
    connected.set_timeout(PATIENCE)
    return connected
