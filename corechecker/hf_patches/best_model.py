"""Has ``load_best_model_at_end`` take the best checkpoint that is whole and not suspect."""

import contextlib
import functools
import math
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from corechecker import policy
from corechecker.formats import read_json
from corechecker.record.checkpoint import Checkpoint
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError
from corechecker.recovery.inspection import discovery
from corechecker.text import printable


def choose(trainer: Any, directory: Path, *, allow_suspect: bool) -> None:
    """Points the Trainer's state at it, before anything is loaded. All ranks call this."""
    state, world = trainer.state, World()
    wanted, passed_over = Path(state.best_model_checkpoint).absolute(), []
    objection = functools.partial(policy.objection, allow_suspect=allow_suspect, to_train=False)
    ranked = world.on_rank0(
        lambda: [each for each in _ranked(trainer, directory) if _is_of_this_run(trainer, *each)]
    )
    for each, score in ranked:
        if each.manifest and not objection(each):
            each = discovery.verified(each, world)
        if why := objection(each):
            passed_over.append(f"  {each.path.name}: {why}.")
            continue
        if each.path != wanted:
            state.best_model_checkpoint, state.best_metric = str(each.path), score
            state.best_global_step = each.contents.step
        if each.path != wanted or policy.suspicion(each):
            first = (
                f"load_best_model_at_end loads {each.path} (trust: {policy.trust(each)}), with "
                f"{_metric(trainer)} {score}{', and passes over:' if passed_over else '.'}"
            )
            text = "\n".join(map(printable, [first, *passed_over]))
            warnings.warn(text, RuntimeWarning, stacklevel=1)
        return
    lines = [
        f"load_best_model_at_end finds no checkpoint in {directory} that was evaluated, is "
        "whole and is not suspect.",
        *passed_over,
        "Nothing was loaded, so the model is that of the last step. Train again from a checkpoint "
        "that `corechecker checkpoints` trusts.",
    ]
    raise ResumeError("\n".join(map(printable, lines)))


def needed(trainer: Any, directory: Path, *, final: bool) -> list[Path]:
    """The Trainer's best, and those that ``choose`` would take now and after a finding."""
    if not (best := trainer.state.best_model_checkpoint):
        return []
    ranked = (
        _ranked(trainer, directory) if trainer.args.load_best_model_at_end and not final else []
    )
    sound = [each for each, _ in ranked if not policy.objection(each, to_train=False)]
    safe = [each for each in sound if not policy.is_at_risk(each)]
    return [Path(best).absolute(), *(each.path for each in (*sound[:1], *safe[:1]))]


def _ranked(trainer: Any, directory: Path) -> list[tuple[Checkpoint, float]]:
    """With their scores: the Trainer's best, and then the rest in the order that it would take."""
    state, sign = trainer.state, -1 if trainer.args.greater_is_better else 1
    scores = _scores(trainer, state.log_history)
    best = {Path(state.best_model_checkpoint).absolute(): state.best_metric}
    rest = {
        directory / f"checkpoint-{step}": scores[step]
        for step in sorted(scores, key=lambda step: (sign * scores[step], step))
    }
    found = ((discovery.examine(path), score) for path, score in (best | rest | best).items())
    return [(each, score) for each, score in found if each is not None]


def _is_of_this_run(trainer: Any, checkpoint: Checkpoint, score: float) -> bool:
    """Another run may have saved a step that this one has only evaluated."""
    if checkpoint.path == Path(trainer.state.best_model_checkpoint).absolute():
        return True
    with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
        history = read_json(checkpoint.path / "trainer_state.json")["log_history"]
        return _scores(trainer, history)[checkpoint.step] == score
    return False


def _scores(trainer: Any, history: Iterable[Mapping[str, Any]]) -> dict[int, float]:
    name = _metric(trainer)
    return {log["step"]: log[name] for log in history if math.isfinite(log.get(name, math.nan))}


def _metric(trainer: Any) -> str:
    return f"eval_{trainer.args.metric_for_best_model.removeprefix('eval_')}"
