"""Evaluates corechecker on one model: what it detects, whom it names, and on a GPU what it costs.

DIR gets results.json and report.html. The same command resumes a campaign that was stopped.
"""

import argparse
import dataclasses
import gc
import math
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from corechecker.devices import open_device
from eval import outputs, overhead, provenance, subject
from eval.arguments import at_least, exit_status
from eval.campaign import Campaign, deterministic
from eval.data import read_documents
from eval.errors import UsageError
from eval.files import claimed
from eval.models import MODELS
from eval.plan import PLANS, SHAPING, Key, Plan, plan_for
from eval.results import Results
from eval.rivals import has_sdcguard

SAVE_EVERY_S = 10
INTERRUPTED = 130

_SIZES = {
    "batch": (1, "sequences in a step"),
    "tokens": (2, "tokens in a sequence"),
    "replay_trials": (0, "trials on captured GEMMs, for each fault model"),
    "element_trials": (0, "trials with one wrong element, for each error size"),
    "step_trials": (0, "trials on whole steps, for each fault model"),
    "training_trials": (0, "fine-tuning runs, for each fault model"),
    "training_steps": (2, "steps in a fine-tuning run"),
}


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="python -m eval", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, choices=MODELS)
    add("--scale", required=True, choices=("tiny", "full"))
    add("--out", required=True, type=Path, metavar="DIR")
    weights = parser.add_mutually_exclusive_group()
    weights.add_argument("--weights", type=Path, metavar="DIR", help="in place of the hub's")
    weights.add_argument("--random-weights", action="store_true", help="the true shape, offline")
    add("--data", help="a text, JSON or JSON Lines file, or a hub data set as OWNER/NAME[:CONFIG]")
    add("--seed", type=at_least(0), default=0)
    add("--plan", choices=PLANS, help="the campaign's size, by default as --scale")
    add("--seconds", type=at_least(1), help="start no trial after this long")
    add("--overhead-seconds", type=at_least(0), help="on a GPU; by default 120 in the full plan")
    for name, (lowest, meaning) in _SIZES.items():
        add(f"--{name.replace('_', '-')}", type=at_least(lowest), metavar="N", help=meaning)
    return parser


def main(arguments: Sequence[str]) -> int:
    options = _parser().parse_args(arguments)
    return exit_status(lambda: _evaluate(options, provenance.invocation("eval", arguments)))


def _evaluate(options: argparse.Namespace, invocation: dict[str, Any]) -> int:
    deadline = time.monotonic() + (options.seconds or math.inf)
    where, tiny = provenance.best_device(), options.scale == "tiny"
    weights = subject.weights_of(
        options.model, tiny=tiny, folder=options.weights, random_weights=options.random_weights
    )
    plan_name = options.plan or ("short" if tiny and weights != "tiny" else options.scale)
    sizes = {name: size for name in _SIZES if (size := getattr(options, name)) is not None}
    plan = dataclasses.replace(plan_for(plan_name, on_gpu=where.type == "cuda"), **sizes)
    documents = read_documents(options.data)
    settings = {
        "model": options.model,
        "weights": weights,
        "hardware": provenance.hardware(where),
        "simulated": where.type != "cuda",
        "sm_ids": max(open_device(where).sms) + 1,
        "seed": options.seed,
        "plan": plan_name,
        "text_sha256": subject.text_digest(documents),
        "sdcguard": has_sdcguard(),
        **{name: getattr(plan, name) for name in SHAPING},
    }
    with claimed(options.out):
        results = Results.resume(options.out / outputs.RESULTS, settings)
        done = {trial.key for trial in results.trials}
        keys = [key for key in plan.trials() if key not in done]
        results.pending = len(keys)
        seconds = options.overhead_seconds
        if seconds is None:
            seconds = 120 if plan_name == "full" else 0
        untimed = not (results.overhead and results.overhead["modes"])
        timed = seconds > 0 and where.type == "cuda" and untimed
        if keys or timed:
            model, tokens = subject.load(options.model, weights, documents, where)
            loaded = subject.Subject(
                model=model,
                where=where,
                tokens=tokens,
                batch=plan.batch,
                length=plan.tokens,
                seed=options.seed,
            )
            results.invocations.append(invocation)
            try:
                _run_trials(loaded, plan, keys, results, options.out, deadline)
                if timed and time.monotonic() < deadline:
                    gc.collect()  # the captured GEMMs
                    end = min(deadline, time.monotonic() + seconds)
                    results.overhead = overhead.measure_model(options.model, model, end)
            except KeyboardInterrupt:
                outputs.publish(results, options.out)
                return INTERRUPTED
            except torch.OutOfMemoryError as error:
                raise UsageError(
                    "The GPU ran out of memory. The trials so far are saved. Lower --batch or "
                    "--tokens, or give --training-trials 0, which needs no optimizer."
                ) from error
        return outputs.publish(results, options.out)


def _run_trials(
    loaded: subject.Subject,
    plan: Plan,
    keys: list[Key],
    results: Results,
    out: Path,
    deadline: float,
) -> None:
    saved = time.monotonic()
    try:
        with deterministic():
            campaign = Campaign(loaded, plan)
            for key in keys:
                if time.monotonic() > deadline:
                    break
                results.trials.append(campaign.run(key))
                results.pending -= 1
                if time.monotonic() > saved + SAVE_EVERY_S:
                    outputs.save(results, out)
                    saved = time.monotonic()
                    progress = f"{len(results.trials):,} trials done, {results.pending:,} to go"
                    print(progress, file=sys.stderr)
    finally:
        outputs.save(results, out)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
