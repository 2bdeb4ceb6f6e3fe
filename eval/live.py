"""Trials on the model itself, through ``protect`` and ``inject`` as a user would call them."""

import contextlib
import dataclasses
import math
import random
import warnings
from collections.abc import Generator, Sequence
from typing import NamedTuple

import torch

import corechecker
from corechecker.faults import Fault, inject
from eval.fault_models import CATALOGUE, describe
from eval.plan import Plan
from eval.rivals import loss_watch
from eval.subject import Subject
from eval.trial import OURS, RUNS, Losses, Trial

ONSET_STEPS = 3
"""A fault that begins anywhere does so in one of the first this many."""


class _Run(NamedTuple):
    losses: list[float]
    gradient_norms: list[float]
    held_out: list[float]
    weights: list[int]
    course: str


class Trainer:
    def __init__(
        self, subject: Subject, plan: Plan, sms: Sequence[int], gemms: int, tile_rows: int
    ) -> None:
        """``gemms`` and ``tile_rows`` are how many one step has."""
        self._subject, self._plan, self._sms = subject, plan, sms
        self._gemms, self._tile_rows = gemms, tile_rows
        self._healthy_gradients: dict[int, list[int]] = {}
        self._healthy_run: _Run | None = None

    def steps(self, trial: Trial, chance: random.Random) -> None:
        """Checked steps without updates, until the SM is convicted or the fault is over."""
        faults, active = self._plant(trial, chance, self._plan.most_steps)
        if CATALOGUE[trial.fault].rare:  # or its strike would mostly go to an opening audit
            faults = self._delayed(trial, faults, chance.uniform(0.1, 0.5))
        if faults:
            self._run_steps(trial, faults, active, min(active.stop, self._plan.most_steps))
            return
        steps = self._plan.healthy_steps
        batches = range(trial.number * steps, (trial.number + 1) * steps)
        with self._subject.protect() as checker:
            for index in batches:
                self._checked_step(trial, checker, index, batches)
        self._subject.model.zero_grad()

    def onset(self, trial: Trial, chance: random.Random) -> None:
        """Likewise from a GEMM and a step drawn at random, to the end of the next step at most."""
        faults, _ = self._plant(trial, chance, 0)
        late, first = self._delayed(trial, faults, chance.random()), chance.randrange(ONSET_STEPS)
        self._run_steps(trial, late, range(first, first + 2), first + 2)

    def _delayed(self, trial: Trial, faults: Sequence[Fault], share: float) -> tuple[Fault, ...]:
        trial.onset = share
        return tuple(dataclasses.replace(f, onset=int(share * self._gemms)) for f in faults)

    def _run_steps(self, trial: Trial, faults: Sequence[Fault], active: range, steps: int) -> None:
        gradients = {}
        with (
            self._subject.protect() as checker,
            contextlib.closing(_faulty_steps(faults, active, steps)) as indices,
        ):
            for index in indices:
                self._checked_step(trial, checker, index, active)
                gradients[index] = self._subject.gradients()
                if trial.steps_to_conviction is not None:
                    break
        trial.exact = all(seen == self._reference(index) for index, seen in gradients.items())
        trial.changed = trial.repaired > 0 or not trial.exact
        self._subject.model.zero_grad()

    def training(self, trial: Trial, chance: random.Random) -> None:
        """The same fine-tuning three times: healthy, faulty, and faulty but protected."""
        faults, active = self._plant(trial, chance, self._plan.training_steps)
        healthy = self._healthy_run = self._healthy_run or self._train((), active, None)
        faulty, protected = self._train(faults, active, None), self._train(faults, active, trial)
        trial.changed = faulty.weights != healthy.weights or trial.repaired > 0
        trial.exact = protected.weights == healthy.weights
        trial.detected["watch"] = loss_watch(faulty.losses, faulty.gradient_norms)
        trial.watch_false_alarm = loss_watch(healthy.losses, healthy.gradient_norms)
        for name, run in zip(RUNS, (healthy, faulty, protected), strict=True):
            trial.losses[name], trial.held_out[name] = _finite(run.losses), _finite(run.held_out)
            trial.courses[name] = run.course

    def _plant(
        self, trial: Trial, chance: random.Random, steps: int
    ) -> tuple[tuple[Fault, ...], range]:
        model = CATALOGUE[trial.fault]
        faults = self._subject.place(model.draw(self._sms, chance), chance)
        trial.drawn = describe(faults)
        trial.planted = sorted(
            self._subject.sm_id(f.rank, f.sm) for f in faults if f.sm is not None
        )
        return faults, model.steps or range(steps)

    def _checked_step(
        self, trial: Trial, checker: corechecker.Checker, index: int, active: range
    ) -> tuple[float, bool]:
        """Scores one step. Returns its loss, and whether its gradients may be used."""
        loss, usable, problem = attempt(self._subject, checker, index)
        report = checker.report()
        trial.tile_rows += self._tile_rows
        trial.problem = problem or trial.problem
        trial.detected[OURS] = bool(report.findings)
        trial.repaired = sum(totals.get("repaired", 0) for totals in report.totals.values())
        record_sms(self._subject, trial, report)
        if report.findings and trial.first_check is None:
            trial.first_check = report.findings[0].check
        trial.end_step(index - active.start + 1)
        return loss, usable

    def _reference(self, index: int) -> list[int]:
        if index not in self._healthy_gradients:
            with inject():
                self._subject.backward(index)
            self._healthy_gradients[index] = self._subject.gradients()
        return self._healthy_gradients[index]

    def _train(self, faults: Sequence[Fault], active: range, trial: Trial | None) -> _Run:
        """Protected if there is a ``trial`` to score. The weights are put back afterwards.

        A step that raises ends a user's job, and the launcher goes on with it on another GPU.
        """
        subject, steps = self._subject, self._plan.training_steps
        losses, norms, course = [], [], "applied every update"
        with contextlib.ExitStack() as stack:
            update = stack.enter_context(subject.fine_tuning())
            if trial is not None:
                checker = stack.enter_context(subject.protect())
            indices = _faulty_steps(faults, active, steps)
            for index in stack.enter_context(contextlib.closing(indices)):
                if trial is None:
                    loss, usable = subject.backward(index).item(), True
                else:
                    loss, usable = self._checked_step(trial, checker, index, active)
                if not usable:
                    course = "stopped, and went on from that step on a healthy GPU"
                    indices.close()
                    break
                losses.append(loss)
                norms.append(update())
            with inject():
                for index in range(len(losses), steps):
                    losses.append(subject.backward(index).item())
                    norms.append(update())
            stack.callback(subject.model.train)
            subject.model.eval()
            with inject(), torch.no_grad():
                batches = range(self._plan.held_out_batches)
                held_out = [subject.loss(index, held_out=True).item() for index in batches]
            return _Run(losses, norms, held_out, subject.weights(), course)


class Attempt(NamedTuple):
    loss: float
    usable: bool
    """Whether the gradients may be applied."""

    problem: str | None = None


def attempt(subject: Subject, checker: corechecker.Checker, index: int) -> Attempt:
    """One checked step, whatever its verdict."""
    loss = math.nan
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Silent data corruption", RuntimeWarning)
            with checker.step():
                loss = subject.backward(index).item()
    except corechecker.CorruptionError:
        return Attempt(loss, False)  # unresolved: it is in the report
    except corechecker.CheckError as error:
        return Attempt(loss, False, str(error))
    return Attempt(loss, True)


def record_sms(subject: Subject, trial: Trial, report: corechecker.Report) -> None:
    sm_id, ranks = subject.sm_id, {f.device: f.rank for f in report.findings}
    trial.convicted = sorted(
        sm_id(ranks[device], sm) for device, sms in report.faulty_sms.items() for sm in sms
    )
    # Later evidence can withdraw a name, but an SM that was named once has been named.
    named = {sm_id(f.rank, f.sm) for f in report.findings if f.sm is not None}
    trial.named = sorted(named.union(trial.named, trial.convicted))


def _faulty_steps(faults: Sequence[Fault], active: range, steps: int) -> Generator[int, None, None]:
    """Counts steps, with the faults on in the active ones and corechecker's product in all."""
    with inject(), contextlib.ExitStack() as burst:
        for index in range(steps):
            if index == active.start:
                burst.enter_context(inject(*faults))
            if index == active.stop:
                burst.close()
            yield index


def _finite(values: Sequence[float]) -> Losses:
    return [value if math.isfinite(value) else None for value in values]
