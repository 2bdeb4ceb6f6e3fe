"""Plants one gross error in any op of any step, and counts the runs that end with healthy weights.

Each fault is tried at every=1, 4 and 100, with reruns and without, on a tiny model in fp32. Runs
go on after a repaired finding. Exits 1 if a run with no fault moves, or an SM is named wrongly.
"""

import argparse
import contextlib
import dataclasses
import functools
import itertools
import logging
import random
import sys
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import clip_grad_norm_, parameters_to_vector

import corechecker
from corechecker.datatypes.ops import FULL_NAMES, OPS, OpKind
from corechecker.devices import open_device
from corechecker.faults import Fault, inject
from corechecker.options import Keywords
from eval import provenance, subject
from eval.arguments import at_least, run
from eval.capture import calls_of
from eval.data import read_documents
from eval.errors import UsageError
from eval.models import MODELS

INTERVALS = 1, 4, 100
ERRORS: dict[str, dict[str, Any]] = {
    "NaN": {"kind": "nan"},
    "infinity": {"kind": "inf"},
    "1e12 x RMS": {"kind": "offset", "size": 1e12},
    "1e4 x RMS": {"kind": "offset", "size": 1e4},
}
OUTCOMES = HEALTHY, MOVED, RUINED, STOPPED = "healthy", "moved", "not finite", "stopped"

ROUNDING = 1e-3
"""Weights are healthy within this share of the distance that training has moved them."""


class Runs:
    """The same fine-tuning, again and again."""

    def __init__(self, job: subject.Subject, steps: int) -> None:
        self._job, self._steps = job, steps
        self._first = self._weights()
        self._healthy = self._train(None, None, 0)
        self.named: set[int] = set()
        """By the findings of the latest run."""

    def sites(self) -> list[Fault]:
        """A fault for each call of an op in a step."""
        ops = [op for op, name in FULL_NAMES.items() if OPS[name] is not OpKind.GEMM]
        probes = [Fault(op=op, dtype=torch.float32) for op in ops if "::" not in op]
        calls = calls_of(probes, lambda: self._job.backward(0))
        with corechecker.protect(self._job.model) as checker, checker.step():
            self._job.backward(0)
        # The first tile that the SM computes from that GEMM on.
        return [Fault(sm=0, onset=n) for n in range(checker.report().gemms_checked)] + calls

    def outcome(self, fault: Fault | None, step: int, options: Keywords | None) -> str:
        try:
            weights = self._train(options, fault, step)
        except (corechecker.CorruptionError, corechecker.CheckError):
            return STOPPED
        if not weights.isfinite().all():
            return RUINED
        off, trained = (weights - self._healthy).norm(), (self._first - self._healthy).norm()
        return HEALTHY if off <= ROUNDING * trained else MOVED

    def _train(self, options: Keywords | None, fault: Fault | None, struck: int) -> Tensor:
        model, self.named = self._job.model, set()
        optimizer = torch.optim.AdamW(model.parameters(), lr=subject.LEARNING_RATE, fused=True)

        def clip() -> Tensor:
            return clip_grad_norm_(model.parameters(), 1.0)

        def note(finding: corechecker.Finding) -> None:
            self.named |= set() if finding.sm is None else {finding.sm}

        with subject.restored(model), contextlib.ExitStack() as stack:
            if options is not None:
                options = {**options, "on_fault": "continue", "on_finding": note}
                checker = stack.enter_context(corechecker.protect(model, **options))
            for step in range(self._steps):
                work = functools.partial(self._job.backward, step)
                with inject(fault) if fault and step == struck else contextlib.nullcontext():
                    if options is None:
                        work()
                        clip()
                    else:
                        checker.run(work, clip=clip)
                optimizer.step()
            return self._weights()

    def _weights(self) -> Tensor:
        return parameters_to_vector(self._job.model.parameters()).detach()


def campaign(options: argparse.Namespace) -> int:
    device = provenance.best_device()
    model, tokens = subject.load(options.model, "tiny", read_documents(None), device)
    job = subject.Subject(model.float(), device, tokens, batch=2, length=16, seed=options.seed)
    runs = Runs(job, options.steps)
    setups: dict[str, Keywords | None] = {"unprotected": None}
    for every, rerun in itertools.product(INTERVALS, (False, True)):
        setups[f"every={every}, rerun={rerun}"] = {"every": every, "rerun": rerun}
    is_wrong = any(runs.outcome(None, 0, setup) != HEALTHY for setup in setups.values())
    sites, sms = runs.sites(), open_device(device).sms
    counts: Counter[tuple[str, str, str]] = Counter()
    for number, error in zip(range(options.trials), itertools.cycle(ERRORS)):
        chance = random.Random(f"{options.seed} {number}")
        for _ in range(100):  # one that does no harm says nothing
            site, step = chance.choice(sites), chance.randrange(options.steps)
            sm = None if site.op else chance.choice(sms)
            seed = chance.getrandbits(31)
            fault = dataclasses.replace(site, sm=sm, rate=1, strikes=1, seed=seed, **ERRORS[error])
            if runs.outcome(fault, step, None) != HEALTHY:
                break
        else:
            raise UsageError(f"No error of {error} harmed the model. Give more --steps.")
        for name, setup in setups.items():
            counts[name, error, runs.outcome(fault, step, setup)] += 1
            is_wrong |= bool(runs.named - {sm})
    print(f"{options.trials} harmful errors among {len(sites)} sites and {options.steps} steps,")
    print(f"on a {provenance.hardware(device)}. The columns of errors count the healthy runs.\n")
    print(table(list(setups), counts))
    return int(is_wrong)


def table(setups: Sequence[str], counts: Counter[tuple[str, str, str]]) -> str:
    rows = [["", *OUTCOMES, *ERRORS], ["---"] * (1 + len(OUTCOMES) + len(ERRORS))]
    for name in setups:
        totals = [sum(counts[name, error, outcome] for error in ERRORS) for outcome in OUTCOMES]
        healthy = [counts[name, error, HEALTHY] for error in ERRORS]
        rows.append([name, *(f"{n} ({n / sum(totals):.0%})" for n in totals), *map(str, healthy)])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m eval.gross_faults", description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default="llama3.2-1b")
    add("--trials", type=at_least(1), default=100)
    add("--steps", type=at_least(2), default=8, help="in a run")
    add("--seed", type=at_least(0), default=0)
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        return run(parser, arguments, campaign)


if __name__ == "__main__":
    logging.getLogger("corechecker").disabled = True
    sys.exit(main(sys.argv[1:]))
