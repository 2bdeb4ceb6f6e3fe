"""Evaluates corechecker on one model under Megatron-Core, with a process for each rank.

DIR gets results.json and report.html. The same command resumes a campaign that was stopped.
"""

import argparse
import contextlib
import random
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from eval import command, subject
from eval.arguments import at_least, run
from eval.errors import UsageError
from eval.megatron import prepare
from eval.megatron.ranks import Ranks
from eval.models import config_of
from eval.plan import ALONE, Key, Plan
from eval.trial import Trial

WORKER = "eval.megatron.worker"
TINY_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
"""So that each of two tensor-parallel ranks has a group of heads."""


class _Rig(command.Rig):
    def __init__(self, options: argparse.Namespace) -> None:
        options.invocation["versions"]["megatron-core"] = prepare.megatron_version()
        super().__init__(options)
        name, self._size = options.model, options.tp * options.pp
        self._layout = {
            "tensor_model_parallel_size": options.tp,
            "pipeline_model_parallel_size": options.pp,
        }
        self._config = config_of(name, tiny=self.weights == "tiny")
        if self.weights == "tiny":
            self._config.update(TINY_HEADS)
        _require_divisible(name, self._config, options.tp, options.pp)
        self._on_gpu = self.weights != "tiny" and torch.cuda.device_count() >= self._size
        if not (self._on_gpu or self.weights == "tiny" or name == subject.ALWAYS_PRETRAINED):
            raise UsageError(
                f"{name} at TP={options.tp}, PP={options.pp} needs {self._size} GPU(s), and torch "
                f"sees {torch.cuda.device_count()}. --scale tiny runs on the CPU."
            )
        self.device = torch.device("cuda", 0) if self._on_gpu else torch.device("cpu")
        if self.weights in ("tiny", "random"):
            self._source: bytes | Path = subject.joined(self.documents).encode()
            return
        self._source = folder = options.prepared or prepare.DEFAULT_FOLDER / name
        stamps = prepare.prepare(name, options.weights, options.data, folder)
        self.weights = stamps[prepare.CHECKPOINT]["source"]
        self.text_digest = stamps[prepare.DATA]["id"]
        self._config, _ = prepare.read_description(folder / prepare.HUGGING_FACE)
        subject.require_shape(name, self._config, str(folder))

    def settings(self) -> dict[str, Any]:
        one, layout = super().settings(), f"TP={self.options.tp}, PP={self.options.pp}"
        return one | {
            "hardware": f"{self._size} x {one['hardware']} (Megatron, {layout})",
            "ranks": self._size,
            "layout": layout,
            "sm_ids": self._size * one["sm_ids"],
        }

    @contextlib.contextmanager
    def loaded(self, plan: Plan) -> Iterator[Callable[[Key], Trial]]:
        seed, sm_ids = self.options.seed, super().settings()["sm_ids"]
        with Ranks(self._size, on_gpu=self._on_gpu) as ranks:
            model = self._config, self._layout, self._source
            ranks.call(f"{WORKER}:load", *model, plan, seed, sm_ids)

            def run_trial(key: Key) -> Trial:
                rank = random.Random(f"{seed} {list(key)} rank").randrange(self._size)
                only = rank if key.experiment in ALONE else None
                trials: list[Trial] = ranks.call(f"{WORKER}:run", key, only=only)
                trials[0].tile_rows = sum(trial.tile_rows for trial in trials)
                return trials[0]

            yield run_trial

    def overhead(self, deadline: float) -> dict[str, Any]:
        """On new ranks, whose memory is empty. The last one has the model's head."""
        seconds = deadline - time.monotonic()
        with Ranks(self._size, on_gpu=self._on_gpu) as ranks:
            return dict(ranks.call(f"{WORKER}:measure", self._config, self._layout, seconds)[-1])


def _require_divisible(name: str, config: Any, tp: int, pp: int) -> None:
    for option, size, count, what in (
        ("--tp", tp, config.num_key_value_heads, "groups of attention heads"),
        ("--pp", pp, config.num_hidden_layers, "layers"),
    ):
        if count % size:
            raise UsageError(f"{name} has {count} {what} here. Give a {option} that divides that.")


def main(arguments: Sequence[str]) -> int:
    lacks = "paired_trials", "op_trials", "recurring_trials"  # those need a Hugging Face model
    parser = command.parser_for("eval.megatron", __doc__, lacks, prepare.NAMES)
    add = parser.add_argument
    add("--tp", type=at_least(1), default=2, help="ranks that share a layer")
    add("--pp", type=at_least(1), default=2, help="pipeline stages")
    add("--prepared", type=Path, metavar="DIR", help="by default eval/results/prepared/MODEL")
    return run(parser, arguments, lambda options: command.evaluate(_Rig(options)))
