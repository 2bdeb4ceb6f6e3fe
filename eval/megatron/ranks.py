"""Processes that form one process group, and run the functions that they are sent.

Whoever sends is no rank itself. So it notices a rank that fails or dies, ends the others instead of
leaving them in a collective, and is spared the shims.
"""

import contextlib
import datetime
import logging
import multiprocessing
import os
import pkgutil
import signal
import sys
import tempfile
import threading
import warnings
from concurrent import futures
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from typing import Any

import torch
import torch.distributed as dist

from eval.errors import UsageError

TIMEOUT = datetime.timedelta(minutes=10)
GPU_ONLY = ("transformer_engine", "apex")
"""Megatron prefers their layers and optimizers wherever it can import them."""


class Ranks(contextlib.ExitStack):
    """``size`` ranks on this host: each with a GPU over NCCL, or on the CPU over gloo."""

    def __init__(self, size: int, *, on_gpu: bool = False) -> None:
        super().__init__()
        # Forking is quicker, but importing Megatron in the server could start CUDA there.
        start = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
        place = size, self.enter_context(tempfile.TemporaryDirectory()), on_gpu
        self._pools = [self.enter_context(ProcessPoolExecutor(1, start)) for _ in range(size)]
        try:
            for pid in self.call("os:getpid"):
                self.callback(_kill, pid)
            self._wait([pool.submit(_join, i, *place) for i, pool in enumerate(self._pools)])
        except BaseException:
            self.close()
            raise

    def call(self, function: str, *args: Any, only: int | None = None) -> list[Any]:
        """Each rank's result of ``"module:function"``, which need not be importable here."""
        pools = self._pools if only is None else [self._pools[only]]
        return self._wait([pool.submit(_run, function, *args) for pool in pools])

    def _wait(self, calls: list[futures.Future[Any]]) -> list[Any]:
        done, _ = futures.wait(calls, return_when=futures.FIRST_EXCEPTION)
        if errors := [error for call in done if (error := call.exception())]:
            self.close()
            if any(isinstance(error, BrokenProcessPool) for error in errors):
                raise UsageError(
                    "A rank's process died. The usual cause is too little host memory: see dmesg. "
                    "The same command resumes the work."
                )
            raise errors[0]
        return [call.result() for call in calls]


def _kill(pid: int) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.kill(pid, signal.SIGKILL)


def _run(function: str, *args: Any) -> Any:
    return pkgutil.resolve_name(function)(*args)


def _join(rank: int, size: int, folder: str, on_gpu: bool) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the sender saves its work, and then ends us
    threading.Thread(target=_end_with_parent, daemon=True).start()
    for category in (UserWarning, FutureWarning):  # Megatron's, on every rank
        warnings.simplefilter("ignore", category)
    logging.getLogger("corechecker").setLevel(logging.ERROR)
    if on_gpu:
        os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # as tensor parallelism asks
        torch.cuda.set_device(rank)
    else:
        os.environ["CUDA_VISIBLE_DEVICES"] = ""
        if sys.platform == "linux":  # else gloo's threads preempt the holder of a lock, and spin
            with contextlib.suppress(OSError):
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
        sys.modules.update(dict.fromkeys(GPU_ONLY))  # type: ignore[arg-type]
    torch.set_num_threads(max(1, torch.get_num_threads() // size))
    dist.init_process_group(
        "nccl" if on_gpu else "gloo",
        init_method=f"file://{folder}/rendezvous",
        rank=rank,
        world_size=size,
        timeout=TIMEOUT,
    )


def _end_with_parent() -> None:
    """A rank that outlived a killed command would hold its GPU for ever."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
