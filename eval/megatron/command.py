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

from corechecker.devices import open_device
from eval import command, provenance, subject
from eval.arguments import at_least, exit_status
from eval.data import read_documents
from eval.errors import UsageError
from eval.megatron import prepare
from eval.megatron.ranks import Ranks
from eval.models import config_of
from eval.plan import ALONE, Key, Plan
from eval.trial import Trial

MODULE, WORKER = "eval.megatron", "eval.megatron.worker"
TINY_HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
"""So that each of two tensor-parallel ranks has a group of heads."""


class _Rig:
    def __init__(self, options: argparse.Namespace) -> None:
        name, self._seed = options.model, options.seed
        self._sizes, self._size = {"tp": options.tp, "pp": options.pp}, options.tp * options.pp
        self.weights = subject.weights_of(
            name,
            tiny=options.scale == "tiny",
            folder=options.weights,
            random_weights=options.random_weights,
        )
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
        self._sm_ids = max(open_device(self.device).sms) + 1
        self._source: bytes | tuple[Path, Path]
        if self.weights in ("tiny", "random"):
            documents = read_documents(options.data)
            self._source = "\n\n".join(documents)[: subject.CHARACTERS].encode()
            self._text = subject.text_digest(documents)
        else:
            self._use_prepared(name, options)

    def _use_prepared(self, name: str, options: argparse.Namespace) -> None:
        folder = options.prepared or prepare.default_folder(name)
        stamps = prepare.prepare(name, options.weights, options.data, folder)
        self.weights, self._text = stamps[prepare.CHECKPOINT]["source"], stamps[prepare.DATA]["id"]
        self._config, _ = prepare.read_description(folder / prepare.HUGGING_FACE)
        subject.require_shape(name, self._config, str(folder))
        self._source = folder / prepare.CHECKPOINT, folder / prepare.TOKENS

    def settings(self) -> dict[str, Any]:
        layout = "TP={tp}, PP={pp}".format(**self._sizes)
        return {
            "hardware": f"{self._size} x {provenance.hardware(self.device)} (Megatron, {layout})",
            "ranks": self._size,
            "layout": layout,
            "sm_ids": self._size * self._sm_ids,
            "text_sha256": self._text,
        }

    @contextlib.contextmanager
    def loaded(self, plan: Plan) -> Iterator[Callable[[Key], Trial]]:
        with Ranks(self._size, on_gpu=self._on_gpu) as ranks:
            model = (self._config, self._sizes, self._source)
            ranks.call(f"{WORKER}:load", *model, plan, self._seed, self._sm_ids)

            def run(key: Key) -> Trial:
                trials: list[Trial]
                if key.experiment in ALONE:
                    rank = random.Random(f"{self._seed} {list(key)} rank").randrange(self._size)
                    trials = ranks.call(f"{WORKER}:run_alone", key, only=rank)
                else:
                    trials = ranks.call(f"{WORKER}:run", key)
                trials[0].tile_rows = sum(trial.tile_rows for trial in trials)
                return trials[0]

            yield run

    def overhead(self, deadline: float) -> dict[str, Any]:
        """On new ranks, whose memory is empty. The last one has the model's head."""
        seconds = deadline - time.monotonic()
        with Ranks(self._size, on_gpu=self._on_gpu) as ranks:
            return dict(ranks.call(f"{WORKER}:measure", self._config, self._sizes, seconds)[-1])


def _require_divisible(name: str, config: Any, tp: int, pp: int) -> None:
    for option, size, count, what in (
        ("--tp", tp, config.num_key_value_heads, "groups of attention heads"),
        ("--pp", pp, config.num_hidden_layers, "layers"),
    ):
        if count % size:
            raise UsageError(f"{name} has {count} {what} here. Give a {option} that divides that.")


def main(arguments: Sequence[str]) -> int:
    parser = command.parser_for(MODULE, __doc__, prepare.NAMES)
    add = parser.add_argument
    add("--tp", type=at_least(1), default=2, help="ranks that share a layer")
    add("--pp", type=at_least(1), default=2, help="pipeline stages")
    add("--prepared", type=Path, metavar="DIR", help="by default eval/results/prepared/MODEL")
    options = parser.parse_args(arguments)
    invocation = provenance.invocation(MODULE, arguments)

    def run() -> int:
        invocation["versions"]["megatron-core"] = prepare.megatron_version()
        return command.evaluate(_Rig(options), options, invocation)

    try:
        return exit_status(run)
    except KeyboardInterrupt:  # while the model was being prepared
        return command.INTERRUPTED
