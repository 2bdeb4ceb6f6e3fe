"""Wraps a few functions of each library that a job's process imports.

The rest of corechecker is loaded only when one of those is called, so a process that runs no
model, such as torchrun or a loader's worker, never loads it.
"""

import functools
import importlib
import os
from types import ModuleType
from typing import Any

from corechecker import supervision
from corechecker.intercept.patches import around
from corechecker.supervisor import settings, worker


@worker.giving_up(stop=lambda: None)
def imported(module: ModuleType) -> None:
    """sitecustomize calls this for each module that it watches, which may be of any version."""
    match module.__name__:
        case "torch":
            _require_a_gpu_each()
            supervision.current = functools.partial(_ours, "follower")
            _divert(module.optim.Optimizer, "__init__", "loop", "make_optimizer")
            _divert(module.export, "export", "inference", "export")
            _ours("inference").start()
            for name in "save", "load":  # pickle wants one function under both of its names
                _divert(module.serialization, name, "own_saves", name)
                setattr(module, name, getattr(module.serialization, name))
        case "torch.distributed.algorithms.join":
            _divert(module.Join, "__enter__", "company", "enter_join")
            _divert(module.Join, "__exit__", "company", "leave_join")
        case "torch._dynamo.eval_frame":
            _divert(module._TorchDynamoContext, "__init__", "calls", "make_context")
        case "transformers.trainer":
            _divert(module.Trainer, "__init__", "trainer", "make")
            _divert(module.Trainer, "train", "trainer", "train")
            _divert(module.Trainer, "evaluation_loop", "trainer", "evaluate")
        case "transformers.generation.utils":
            _divert(module.GenerationMixin, "generate", "inference", "generate")
        case "lightning.pytorch.trainer.trainer" | "pytorch_lightning.trainer.trainer":
            connector = module._CheckpointConnector
            _divert(module.Trainer, "_fit_impl", "lightning", "fit")
            _divert(module.Trainer, "save_checkpoint", "lightning", "save")
            _divert(connector, "_restore_modules_and_callbacks", "lightning", "restore")
            _divert(module._FitLoop, "setup_data", "lightning", "set_up_data")
            _divert(module._FitLoop, "reset", "lightning", "reset")
            _divert(module._TrainingEpochLoop, "on_run_start", "lightning", "begin_epoch")
        case "accelerate.accelerator":
            _divert(module.Accelerator, "prepare_data_loader", "accelerate", "prepare_loader")
            _divert(module.Accelerator, "backward", "accelerate", "backward")
            _divert(module.Accelerator, "save_state", "accelerate", "save")
            _divert(module.Accelerator, "load_state", "accelerate", "load")
            _divert(module.AcceleratedScheduler, "step", "accelerate", "step_scheduler")


def _ours(module: str) -> Any:
    return importlib.import_module(f"{__package__}.{module}")


def _divert(owner: object, method: str, module: str, function: str) -> None:
    """Has the method call one of our functions, with the original as the first argument."""

    def ours(*args: Any, **kwargs: Any) -> Any:
        return getattr(_ours(module), function)(*args, **kwargs)

    setattr(owner, method, around(ours, getattr(owner, method)))


def _require_a_gpu_each() -> None:
    most, ranks = settings.given().most_ranks, int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    ranks = max(ranks, int(os.environ.get("LOCAL_RANK", 0)) + 1)  # all that Lightning sets
    if most is not None and ranks > most:
        raise SystemExit(
            f"corechecker run: the command starts {ranks} ranks on this node, which has GPUs for "
            f"{most}. Write {{gpus}} for that number, or $CORECHECKER_GPUS in a shell script."
        )
