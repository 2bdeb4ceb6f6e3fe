"""Divides a step's time between attention, the MLPs, the head and the rest."""

import contextlib
import functools
import itertools
from typing import Any

import torch

from eval.timing import BLOCK, UNPROTECTED, Mode, Workload

PARTS = {"self_attn": "attention", "mlp": "MLP", "lm_head": "head"}
PARTS |= {"self_attention": "attention", "output_layer": "head"}  # in Megatron
REST = "rest"


def splits(workload: Workload, checked: Mode) -> dict[str, dict[str, float]]:
    return {"unprotected": split(workload, UNPROTECTED), "every=1": split(workload, checked)}


def split(workload: Workload, mode: Mode) -> dict[str, float]:
    """Seconds of one step in each part, forward and backward together.

    Its hooks cost time, so it runs apart from the measurement of overhead.
    """
    marks: list[tuple[str, Any]] = []

    def mark(part: str, *_: object) -> None:
        marks.append((part, torch.cuda.Event(enable_timing=True)))
        marks[-1][1].record()

    def on_gradient(values: object, part: str) -> None:
        tensor = values[0] if isinstance(values, tuple) else values
        if isinstance(tensor, torch.Tensor) and tensor.requires_grad:
            tensor.register_hook(functools.partial(mark, part))

    def entering(part: str, _: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        mark(part)
        on_gradient(args or kwargs.get("hidden_states"), REST)

    def leaving(part: str, _: object, args: object, output: object) -> None:
        mark(REST)
        on_gradient(output, part)

    with mode.open(workload.model) as guard, contextlib.ExitStack() as hooks:
        workload.step(guard.step())
        for name, module in workload.model.named_modules():
            if part := PARTS.get(name.rpartition(".")[2]):
                before, after = functools.partial(entering, part), functools.partial(leaving, part)
                hooks.enter_context(module.register_forward_pre_hook(before, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(after))
        mark(REST)
        for _ in range(BLOCK):
            workload.step(guard.step())
        mark(REST)
    marks[-1][1].synchronize()
    seconds = dict.fromkeys((*PARTS.values(), REST), 0.0)
    for (part, start), (_, end) in itertools.pairwise(marks):
        seconds[part] += start.elapsed_time(end) / 1000 / BLOCK
    return seconds
