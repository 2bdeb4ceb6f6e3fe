"""Keeps checked steps out of Inductor's CUDA graphs, and ops out of our hands while one is made."""

import functools
import sys
from typing import Any

import torch

from corechecker import torch_private
from corechecker.intercept.hooks import Function, Router
from corechecker.torch_private import GRAPH_MODULE, graph_warmup

# Inductor's warm-up runs are counted, so that the stack is searched for one only while one runs.
_warmups: list[None] = []
_counter: Function | None = None


def is_making_graph(on_gpu: bool) -> bool:
    """Whether this thread is warming a graph up, or capturing one.

    What we allocated and kept in a warm-up would be in the graph's pool. A captured graph would
    run one call's launches for ever, with nobody reading the ledger.
    """
    # In the step that imports Inductor, there was nothing to wrap yet.
    possible = _warmups or (GRAPH_MODULE in sys.modules and graph_warmup() is not _counter)
    if possible and torch_private.in_graph_warmup():
        return True
    return on_gpu and torch.cuda.is_current_stream_capturing()


def counted(router: Router, run: Function) -> Function:
    @functools.wraps(run)
    def counting(*args: Any, **kwargs: Any) -> Any:
        _warmups.append(None)
        try:
            return run(*args, **kwargs)
        finally:
            _warmups.pop()

    global _counter
    _counter = counting
    return counting


def ungraphed(router: Router, run: Function) -> Function:
    def chosen(*args: Any, **kwargs: Any) -> Any:
        return (torch_private.run_without_graph if router.active else run)(*args, **kwargs)

    return chosen
