"""How the ranks of a torch.distributed job talk.

Every message is an all-reduce. All backends have it, and under NCCL it opens none of the further
connections that sends and receives would.
"""

import contextlib
import functools
import logging
import os
import re
import threading
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import torch
import torch.distributed as dist

if TYPE_CHECKING:
    from torch._C._distributed_c10d import Store

_LOG = logging.getLogger("corechecker")

GRACE = 10.0
"""Seconds for which a rank whose step raised waits for the others to reach the verdict."""

_FIRST_LOOK = 1.0
"""Seconds of waiting for a verdict before the first look at the store. Later looks are rarer."""

_HINT = 60.0

_LAST_LOOK = 600.0
"""After this the wait is left to the backend, which may notice a timeout in no other way."""

_MEET, _LEAVE = "meet", "leave"

_DRIVER = Path("/proc/driver/nvidia/version")
"""The kernel's driver. In a container, CUDA's own version may be that of a newer compat library."""

_NVLS_REPEATS_FROM = 570
"""The driver of CUDA 12.8."""

_meetings: "weakref.WeakKeyDictionary[dist.ProcessGroup, int]" = weakref.WeakKeyDictionary()
"""Counted by group and not by checker, so that no key of the store is used twice."""


class NoAnswerError(Exception):
    """Another rank died, or left the step."""


def is_distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def this_rank() -> int:
    return dist.get_rank() if is_distributed() else 0


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def has_cpu_backend(group: "dist.ProcessGroup | None") -> bool:
    return "cpu:" in dist.get_backend_config(group)


def reductions_repeat(gpu: torch.device | None) -> bool:
    """Whether a collective adds the same values up to the same bits in every call.

    From Hopper on NCCL may add in the NVLink switch (NVLS), where older drivers keep no order.
    """
    if gpu is None or not is_distributed() or os.environ.get("NCCL_NVLS_ENABLE") == "0":
        return True
    return torch.cuda.get_device_capability(gpu) < (9, 0) or _driver() >= _NVLS_REPEATS_FROM


@functools.cache
def _driver() -> int:
    """The major version, or 0 if it is unknown."""
    with contextlib.suppress(OSError):
        if version := re.search(r"\s(\d{3,})\.\d+", _DRIVER.read_text()):
            return int(version[1])
    return 0


class Peers:
    """The ranks that reach one verdict on a step: without torch.distributed, this one alone."""

    def __init__(self, group: "dist.ProcessGroup | None", gpu: torch.device | None = None) -> None:
        """``gpu`` is used if the group has no CPU backend. The default is the current one."""
        self.size = dist.get_world_size(group) if is_distributed() else 1
        self.group_rank = 0
        """This rank's number in the group."""
        if self.size == 1:
            return
        group = group or dist.group.WORLD
        assert group is not None
        self._group, self.group_rank = group, dist.get_rank(group)
        self._device = torch.device("cpu")
        self._stuck = False
        if not has_cpu_backend(group):
            self._device = group.bound_device_id or gpu or torch.device("cuda")

    @functools.cached_property
    def ranks(self) -> list[int]:
        """The members' numbers in the whole job, in the order of the group."""
        return [this_rank()] if self.size == 1 else dist.get_process_group_ranks(self._group)

    def wait_for_gpus(self, synchronize: Callable[[], None], *, failure: str | None) -> bool:
        """Calls ``synchronize``, unless a step raised on some rank and it does not return in time.

        The GPUs may then be held in a collective that will never be matched. If this gives False,
        leave them alone and go on to ``meet``, which raises.
        """
        if self.size == 1:
            return True

        def wait() -> None:
            with contextlib.suppress(RuntimeError):  # the next use of that GPU raises it again
                synchronize()

        waiter = threading.Thread(target=wait, name="corechecker-wait", daemon=True)
        waiter.start()
        waiter.join(_FIRST_LOOK)
        if not waiter.is_alive():
            return True
        store = self._store(_meetings.get(self._group, 0) + 1)
        if failure is not None:
            with contextlib.suppress(RuntimeError):
                store.set("failure", failure)
        while waiter.is_alive() and failure is None and not _has_failure(store):
            waiter.join(GRACE / 2)
        waiter.join(GRACE)
        self._stuck = waiter.is_alive()
        return not self._stuck

    def all_reduce_max(
        self, values: Sequence[int], *, failure: str | None, patient: bool
    ) -> list[int]:
        """The largest of each value over all ranks. It is the first message of every verdict.

        A rank whose step raised gives a ``failure``. The others may then be inside a collective of
        the model's, which ours must not be paired with. So it leaves word in the group's store,
        where ranks look when they have waited long here, and takes part only if all of them answer.
        """
        if self.size == 1:
            return list(values)
        _meetings[self._group] = number = _meetings.get(self._group, 0) + 1
        with _answered():
            store = self._store(number)
            if self._stuck:
                store.compare_set("decision", "", _LEAVE)
                raise NoAnswerError(store.get("failure").decode(errors="replace"))
            try:
                tensor = torch.tensor(values, dtype=torch.int64, device=self._device)
            except RuntimeError as error:  # a GPU in an error state, which the store does not need
                store.set("failure", failure or f"rank {this_rank()} lost its GPU: {error!r}")
                store.compare_set("decision", "", _LEAVE)
                raise
            if failure is not None:
                store.set("failure", failure)
                self._answer(store, GRACE if patient else 0)
            work = dist.all_reduce(tensor, dist.ReduceOp.MAX, self._group, async_op=True)
            if failure is None:
                self._watch(work, store, first=number == 1 and self.group_rank == 0)
            work.wait()
            return tensor.tolist()

    def gather(self, row: Sequence[int]) -> list[list[int]]:
        """Every rank's row, all of one length."""
        if self.size == 1:
            return [list(row)]
        table = torch.zeros(self.size, len(row), dtype=torch.int64, device="cpu")
        table[self.group_rank] = torch.tensor(row, dtype=torch.int64, device="cpu")
        return self._sum(table).tolist()

    def all_gather_bytes(self, mine: bytes, lengths: Mapping[int, int]) -> dict[int, bytes]:
        """What some ranks have to say. All of several pass the same ``lengths``, by speaker."""
        buffer = bytearray().join(
            mine if rank == self.group_rank else bytes(length) for rank, length in lengths.items()
        )
        heard = self._sum(torch.frombuffer(buffer, dtype=torch.uint8))
        parts = heard.split(list(lengths.values()))
        return {rank: part.numpy().tobytes() for rank, part in zip(lengths, parts, strict=True)}

    def _store(self, meeting: int) -> "Store":
        shared = self._group.get_group_store()
        return dist.PrefixStore(f"corechecker/{meeting}", shared)  # type: ignore[attr-defined]

    def _sum(self, tensor: torch.Tensor) -> torch.Tensor:
        with _answered():
            tensor = tensor.to(self._device)
            dist.all_reduce(tensor, dist.ReduceOp.SUM, self._group)
            return tensor.cpu()

    def _watch(self, work: "dist.Work", store: "Store", *, first: bool) -> None:
        started, look = time.monotonic(), _FIRST_LOOK
        while not work.is_completed() and (waited := time.monotonic() - started) < _LAST_LOOK:
            if waited >= look:
                if _has_failure(store):
                    self._answer(store, 2 * GRACE)
                    return
                look = waited + min(waited, GRACE / 2)
            if first and waited >= _HINT:
                first = False
                _LOG.warning(
                    "corechecker is still waiting for other ranks to end their first step. All %d "
                    "ranks must open a checker, or be left out of its process_group.",
                    self.size,
                )
            time.sleep(min(waited / 64, 0.005))

    def _answer(self, store: "Store", seconds: float) -> None:
        """Returns if all ranks come to the verdict in time. The first decision stored holds."""
        deadline = time.monotonic() + seconds
        complete = store.add("present", 1) == self.size
        while not complete and time.monotonic() < deadline and not store.check(["decision"]):
            time.sleep(0.05 + self.size / 8192)
        if store.compare_set("decision", "", _MEET if complete else _LEAVE).decode() != _MEET:
            raise NoAnswerError(store.get("failure").decode(errors="replace"))


def _has_failure(store: "Store") -> bool:
    """Training can outlive its store, and so must a healthy verdict."""
    with contextlib.suppress(RuntimeError):
        return store.check(["failure"])
    return False


@contextlib.contextmanager
def _answered() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        raise NoAnswerError(f"a rank did not answer: {error!r}") from error
