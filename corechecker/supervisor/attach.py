"""Wraps a few functions of each library that a job's process imports.

The rest of corechecker is loaded only when one of those is called, so a process that does not
train, such as torchrun or a loader's worker, never loads it.
"""

import functools
import importlib
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from corechecker.supervisor import settings


def imported(module: ModuleType) -> None:
    """sitecustomize calls this for each module that it watches."""
    match module.__name__:
        case "torch":
            _require_a_gpu_each()
            _divert(module.optim.Optimizer, "__init__", "loop", "make_optimizer")
        case "torch._dynamo.eval_frame":
            from corechecker.supervisor import compiled

            compiled.watch_calls(module)
        case "transformers.trainer":
            _divert(module.Trainer, "__init__", "trainer", "make")
            _divert(module.Trainer, "train", "trainer", "train")
            _divert(module.Trainer, "evaluation_loop", "trainer", "evaluate")
        case "lightning.pytorch.trainer.trainer":
            _divert(module.Trainer, "_fit_impl", "lightning", "fit")
        case "corechecker.checker":
            _divert(module.Checker, "__init__", "worker", "open_checker")
        case "corechecker.recovery.checkpoints":
            _divert(module.Checkpoints, "resume", "worker", "resume")
            _divert(module.Checkpoints, "choose", "worker", "resume")


def _divert(owner: type, method: str, module: str, function: str) -> None:
    """Has the method call one of our functions, with the original as the first argument."""
    original: Callable[..., Any] = getattr(owner, method)

    @functools.wraps(original)
    def diverted(*args: Any, **kwargs: Any) -> Any:
        ours = getattr(importlib.import_module(f"{__package__}.{module}"), function)
        return ours(original, *args, **kwargs)

    setattr(owner, method, diverted)


def _require_a_gpu_each() -> None:
    most, ranks = settings.given().most_ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if most is not None and ranks > most:
        raise SystemExit(
            f"corechecker run: the command starts {ranks} ranks on this node, which has GPUs for "
            f"{most}. Write {{gpus}} for that number, or $CORECHECKER_GPUS in a shell script."
        )
