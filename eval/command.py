"""Evaluates corechecker on one model: what it detects, whom it names, and on a GPU what it costs.

DIR gets results.json and report.html. The same command resumes a campaign that was stopped.
"""

import argparse
import contextlib
import dataclasses
import gc
import math
import re
import sys
import time
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path
from typing import Any, Protocol

import torch

from corechecker.devices import open_device
from eval import outputs, overhead, provenance, subject, tables
from eval.arguments import at_least, exit_status
from eval.campaign import Campaign, deterministic
from eval.data import read_documents
from eval.errors import UsageError
from eval.files import claimed
from eval.models import MODELS
from eval.plan import PLANS, SHAPING, Key, Plan, plan_for
from eval.results import Results
from eval.rivals import has_sdcguard
from eval.trial import Trial

SAVE_EVERY_S = 10
INTERRUPTED = 130

Sizes = dict[str, tuple[int, str]]
"""Fields of Plan that an option sets, each with its lowest value and its meaning."""

STEP_SIZES = {"batch": (1, "sequences in a step"), "tokens": (2, "tokens in a sequence")}
SIZES = STEP_SIZES | {
    "replay_trials": (0, "trials on captured GEMMs, for each fault model"),
    "onset_trials": (0, "the same, with the fault beginning anywhere in a step"),
    "interval_trials": (0, "trials of the time to detection, for each interval and strike rate"),
    "element_trials": (0, "trials with one wrong element, for each error size"),
    "step_trials": (0, "trials on whole steps, for each fault model"),
    "training_trials": (0, "fine-tuning runs, for each fault model"),
    "training_steps": (2, "steps in a fine-tuning run"),
}
_OP_SIZES = {
    "op_trials": (0, "one-off and exactly repeating trials, for each fault outside our GEMMs"),
    "recurring_trials": (0, "trials of up to 100 steps, for each fault outside our GEMMs"),
}
"""Those trials need a Hugging Face model."""

PAIRED_SIZES = STEP_SIZES | {
    "paired_trials": (0, "trials in the emulator and in the simulator, for each fault model"),
}


class Rig(Protocol):
    """Where a campaign runs."""

    device: torch.device
    weights: str

    def settings(self) -> dict[str, Any]:
        """What shapes a trial besides the plan."""

    def loaded(self, plan: Plan) -> contextlib.AbstractContextManager[Callable[[Key], Trial]]:
        """Loads the model, and gives the function that runs a trial."""

    def overhead(self, deadline: float) -> dict[str, Any]:
        """Times the model, after ``loaded`` has ended."""


class OneDevice:
    def __init__(self, options: argparse.Namespace) -> None:
        self._name, self._seed, self.device = options.model, options.seed, provenance.best_device()
        self.weights = subject.weights_of(
            options.model,
            tiny=options.scale == "tiny",
            folder=options.weights,
            random_weights=options.random_weights,
        )
        self._documents = read_documents(options.data)

    def settings(self) -> dict[str, Any]:
        return {"text_sha256": subject.text_digest(self._documents)}

    def load(self, plan: Plan) -> subject.Subject:
        self._model, tokens = subject.load(self._name, self.weights, self._documents, self.device)
        loaded = subject.Subject(
            model=self._model,
            device=self.device,
            tokens=tokens,
            batch=plan.batch,
            length=plan.tokens,
            seed=self._seed,
        )
        subject.require_trainable(loaded, self._name)
        return loaded

    @contextlib.contextmanager
    def loaded(self, plan: Plan) -> Iterator[Callable[[Key], Trial]]:
        loaded = self.load(plan)
        with deterministic():
            yield Campaign(loaded, plan).run

    def overhead(self, deadline: float) -> dict[str, Any]:
        gc.collect()  # the captured GEMMs
        return overhead.measure_model(self._model, deadline)


def parser_for(
    module: str, about: str | None, models: Collection[str] | None, sizes: Sizes = SIZES
) -> argparse.ArgumentParser:
    """A command runs only those kinds of trial that are among its ``sizes``.

    With no list of ``models``, it takes any.
    """
    parser = argparse.ArgumentParser(prog=f"python -m {module}", description=about)
    add = parser.add_argument
    any_model = f"a causal language model's hub id or folder, or one of {', '.join(MODELS)}"
    add("--model", required=True, choices=models, help=None if models else any_model)
    add("--scale", required=True, choices=("tiny", "full"))
    add("--out", type=Path, metavar="DIR", help="by default in eval/results, by model and scale")
    parser.set_defaults(prefix=module.partition(".")[2])
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--weights", type=Path, metavar="DIR", help="in place of the hub's")
    weights.add_argument("--random-weights", action="store_true", help="the true shape, offline")
    add("--data", help="a text, JSON or JSON Lines file, or a hub data set as OWNER/NAME[:CONFIG]")
    add("--seed", type=at_least(0), default=0)
    add("--plan", choices=PLANS, help="the campaign's size, by default as --scale")
    add("--seconds", type=at_least(1), help="start no trial after this long")
    add("--overhead-seconds", type=at_least(0), help="on a GPU; by default 120 in the full plan")
    for name, (lowest, meaning) in sizes.items():
        option = f"--{name.replace('_', '-')}"
        add(option, type=at_least(lowest), metavar="N", help=meaning)
    return parser


def main(arguments: Sequence[str]) -> int:
    options = parser_for("eval", __doc__, None, SIZES | _OP_SIZES).parse_args(arguments)
    invocation = provenance.invocation("eval", arguments)
    return exit_status(lambda: evaluate(OneDevice(options), options, invocation))


def evaluate(rig: Rig, options: argparse.Namespace, invocation: dict[str, Any]) -> int:
    deadline = time.monotonic() + (options.seconds or math.inf)
    device, weights, tiny = rig.device, rig.weights, options.scale == "tiny"
    plan_name = options.plan or ("short" if tiny and weights != "tiny" else options.scale)
    given = {
        name: getattr(options, name, 0 if name.endswith("_trials") else None)
        for name in SIZES | _OP_SIZES | PAIRED_SIZES
    }
    sizes: dict[str, Any] = {name: size for name, size in given.items() if size is not None}
    plan = dataclasses.replace(plan_for(plan_name, on_gpu=device.type == "cuda"), **sizes)
    settings = {
        "model": options.model,
        "weights": weights,
        "hardware": provenance.hardware(device),
        "simulated": device.type != "cuda",
        "sm_ids": max(open_device(device).sms) + 1,
        "seed": options.seed,
        "plan": plan_name,
        "sdcguard": has_sdcguard(),
        **{name: getattr(plan, name) for name in SHAPING},
        **rig.settings(),
    }
    parts = options.prefix, re.sub(r"[^\w.-]+", "-", options.model).strip("-."), "tiny" * tiny
    out = options.out or tables.FOLDER / "-".join(filter(None, parts))
    with claimed(out):
        results = Results.resume(out / outputs.RESULTS, settings)
        done = {trial.key for trial in results.trials}
        keys = [key for key in plan.trials() if key not in done]
        results.pending = len(keys)
        seconds = options.overhead_seconds
        if seconds is None:
            seconds = 120 if plan_name == "full" else 0
        untimed = not (results.overhead and results.overhead["modes"])
        timed = seconds > 0 and device.type == "cuda" and untimed
        if keys or timed:
            results.invocations.append(invocation)
            try:
                _run_trials(rig, plan, keys, results, out, deadline)
                if timed and time.monotonic() < deadline:
                    end = min(deadline, time.monotonic() + seconds)
                    results.overhead = rig.overhead(end)
            except KeyboardInterrupt:
                outputs.publish(results, out)
                return INTERRUPTED
            except torch.OutOfMemoryError as error:
                raise UsageError(
                    "The GPU ran out of memory. The trials so far are saved. Lower --batch or "
                    "--tokens, or give --training-trials 0, which needs no optimizer."
                ) from error
        return outputs.publish(results, out)


def _run_trials(
    rig: Rig,
    plan: Plan,
    keys: list[Key],
    results: Results,
    out: Path,
    deadline: float,
) -> None:
    with rig.loaded(plan) as run:
        saved = time.monotonic()
        try:
            for key in keys:
                if time.monotonic() > deadline:
                    break
                results.trials.append(run(key))
                results.pending -= 1
                if time.monotonic() > saved + SAVE_EVERY_S:
                    outputs.save(results, out)
                    saved = time.monotonic()
                    progress = f"{len(results.trials):,} trials done, {results.pending:,} to go"
                    print(progress, file=sys.stderr)
        finally:
            outputs.save(results, out)
