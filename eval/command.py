"""Evaluates corechecker on one model: what it detects, whom it names, and on a GPU what it costs.

DIR gets results.json and report.html. The same command resumes a campaign that was stopped.
"""

import argparse
import contextlib
import dataclasses
import functools
import gc
import hashlib
import math
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch

from corechecker.devices import open_device
from eval import outputs, overhead, provenance, subject, tables
from eval.arguments import DATA_HELP, at_least, run
from eval.campaign import Campaign, deterministic
from eval.data import read_documents
from eval.errors import UsageError
from eval.files import claimed
from eval.models import MODELS
from eval.plan import PLANS, Key, Plan, plan_for
from eval.results import Results
from eval.rivals import has_sdcguard
from eval.trial import Trial

SAVE_EVERY_S = 10
SIZES = {
    "batch": (1, "sequences in a step"),
    "tokens": (2, "tokens in a sequence"),
    "replay_trials": (0, "trials on captured GEMMs, for each fault model"),
    "onset_trials": (0, "the same, with the fault beginning anywhere in a step"),
    "paired_trials": (0, "trials in the emulator and in the simulator, for each fault model"),
    "interval_trials": (0, "trials of the time to detection, for each interval and strike rate"),
    "element_trials": (0, "trials with one wrong element, for each error size"),
    "step_trials": (0, "trials on whole steps, for each fault model"),
    "training_trials": (0, "fine-tuning runs, for each fault model"),
    "training_steps": (2, "steps in a fine-tuning run"),
    "op_trials": (0, "one-off and exactly repeating trials, for each fault outside our GEMMs"),
    "recurring_trials": (0, "trials of up to 100 steps, for each fault outside our GEMMs"),
}
"""Fields of Plan that an option sets, each with its lowest value and its meaning."""


class Rig:
    """Where a campaign runs: on one device, unless a subclass spreads or emulates it."""

    def __init__(self, options: argparse.Namespace) -> None:
        self.options, self.device = options, provenance.best_device()
        self.weights = subject.weights_of(
            options.model, options.scale, options.weights, random_weights=options.random_weights
        )

    @functools.cached_property
    def documents(self) -> list[str]:
        return read_documents(self.options.data)

    def settings(self) -> dict[str, Any]:
        """What shapes a trial besides the options."""
        return {
            "hardware": provenance.hardware(self.device),
            "sm_ids": max(open_device(self.device).sms) + 1,
            "text_sha256": self.text_digest,
        }

    @functools.cached_property
    def text_digest(self) -> str:
        return hashlib.sha256(subject.joined(self.documents).encode()).hexdigest()[:16]

    def load(self, plan: Plan) -> subject.Subject:
        name, seed = self.options.model, self.options.seed
        self._model, tokens = subject.load(name, self.weights, self.documents, self.device)
        loaded = subject.Subject(
            self._model, self.device, tokens, batch=plan.batch, length=plan.tokens, seed=seed
        )
        subject.require_trainable(loaded, name)
        return loaded

    @contextlib.contextmanager
    def loaded(self, plan: Plan) -> Iterator[Callable[[Key], Trial]]:
        """Loads the model, and gives the function that runs a trial."""
        loaded = self.load(plan)
        with deterministic():
            yield Campaign(loaded, plan).run

    def overhead(self, deadline: float) -> dict[str, Any]:
        """Times the model, after ``loaded`` has ended."""
        gc.collect()  # the captured GEMMs
        return overhead.measure_model(self._model, deadline)


def parser_for(
    module: str, about: str | None, lacks: Collection[str], models: Collection[str] | None = None
) -> argparse.ArgumentParser:
    """The command ``lacks`` those sizes of a plan, and so their trials."""
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    add = parser.add_argument
    any_model = f"a causal language model's hub id or folder, or one of {', '.join(MODELS)}"
    add("--model", required=True, choices=models, help=None if models else any_model)
    add("--scale", required=True, choices=("tiny", "full"))
    add("--out", type=Path, metavar="DIR", help="by default in eval/results, by model and scale")
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--weights", type=Path, metavar="DIR", help="in place of the hub's")
    weights.add_argument("--random-weights", action="store_true", help="the true shape, offline")
    add("--data", help=DATA_HELP)
    add("--seed", type=at_least(0), default=0)
    add("--plan", choices=PLANS, help="the campaign's size, by default as --scale")
    add("--seconds", type=at_least(1), help="start no trial after this long")
    add("--overhead-seconds", type=at_least(0), help="on a GPU; by default 120 in the full plan")
    for name, (lowest, meaning) in SIZES.items():
        if name not in lacks:
            add(f"--{name.replace('_', '-')}", type=at_least(lowest), metavar="N", help=meaning)
    no_trials = {name: 0 for name in lacks if name.endswith("_trials")}
    parser.set_defaults(prefix=module.partition(".")[2], **no_trials)
    return parser


def main(arguments: Sequence[str]) -> int:
    parser = parser_for("eval", __doc__, lacks=["paired_trials"])
    return run(parser, arguments, lambda options: evaluate(Rig(options)))


def evaluate(rig: Rig) -> int:
    options, on_gpu, tiny = rig.options, rig.device.type == "cuda", rig.options.scale == "tiny"
    deadline = time.monotonic() + (options.seconds or math.inf)
    plan_name = options.plan or ("short" if tiny and rig.weights != "tiny" else options.scale)
    sizes = {name: v for name, v in vars(options).items() if name in SIZES and v is not None}
    plan = dataclasses.replace(plan_for(plan_name, on_gpu=on_gpu), **sizes)
    settings = {
        "model": options.model,
        "weights": rig.weights,
        "simulated": not on_gpu,
        "seed": options.seed,
        "plan": plan_name,
        "sdcguard": has_sdcguard(),
        **plan.shape,
        **rig.settings(),
    }
    parts = options.prefix, re.sub(r"[^\w.-]+", "-", options.model).strip("-."), "tiny" * tiny
    out = options.out or tables.FOLDER / "-".join(filter(None, parts))
    if (seconds := options.overhead_seconds) is None:
        seconds = 120 if plan_name == "full" else 0
    with claimed(out):
        results = Results.resume(out, settings)
        done = {trial.key for trial in results.trials}
        keys = [key for key in plan.trials() if key not in done]
        results.pending = len(keys)
        timed = seconds > 0 and on_gpu and not (results.overhead and results.overhead["modes"])
        try:
            if keys or timed:
                results.invocations.append(options.invocation)
                _run_trials(rig, plan, keys, results, out, deadline)
            if timed and time.monotonic() < deadline:
                results.overhead = rig.overhead(min(deadline, time.monotonic() + seconds))
        except KeyboardInterrupt:
            outputs.publish(results, out)
            raise
        except torch.OutOfMemoryError as error:
            raise UsageError(
                "The GPU ran out of memory. The trials so far are saved. Lower --batch or "
                "--tokens, or give --training-trials 0, which needs no optimizer."
            ) from error
        return outputs.publish(results, out)


def _run_trials(
    rig: Rig, plan: Plan, keys: list[Key], results: Results, out: Path, deadline: float
) -> None:
    with rig.loaded(plan) as run_trial:
        saved = time.monotonic()
        try:
            for key in keys:
                if time.monotonic() > deadline:
                    break
                results.trials.append(run_trial(key))
                results.pending -= 1
                if time.monotonic() > saved + SAVE_EVERY_S:
                    results.save(out)
                    saved = time.monotonic()
                    progress = f"{len(results.trials):,} trials done, {results.pending:,} to go"
                    print(progress, file=sys.stderr)
        finally:
            results.save(out)
