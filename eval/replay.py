"""Trials on captured GEMMs. Every method sees each product before any repair."""

import dataclasses
import itertools
import random
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch

from corechecker.datatypes.fault import ArmedFault, Fault, arm
from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.ledger import Ledger
from corechecker.datatypes.tiling import choose_tiling
from corechecker.devices import Device
from corechecker.devices.fingerprints import fingerprint
from corechecker.devices.simulated.arithmetic import as_bits
from corechecker.devices.simulated.checksums import ByRows
from corechecker.devices.simulated.parts import Part
from corechecker.runtime.schedule import Schedule
from corechecker.voting import Tally
from eval import capture
from eval.capture import Captured
from eval.fault_models import CATALOGUE, describe
from eval.plan import INTERVALS, Plan
from eval.rivals import Verdicts, rivals_of
from eval.trial import OURS, PATHS, Trial

OPENING = 4
"""The GEMMs with which a step begins, where its opening audits fall."""

MOST_STRIKES = 20
"""In checked steps. After these an ``interval`` trial counts as a miss."""


class Step(NamedTuple):
    gemms: Sequence[Captured]
    audited: bool = True
    healthy: int = 0
    """How many of its first GEMMs come before the fault."""


class _Reference(NamedTuple):
    """A product without any fault."""

    out: torch.Tensor
    accumulator: int | None  # its fingerprint
    suspects: int
    verdicts: Verdicts


class Replayer:
    def __init__(self, open_device: Callable[[], Device], *, notes_paths: bool = False) -> None:
        self._open_device, self._notes_paths = open_device, notes_paths
        self._references: dict[tuple[Captured, bool], _Reference] = {}

    def run(self, trial: Trial, chance: random.Random, steps: Sequence[Step]) -> None:
        """Runs the steps with the trial's fault in all stages, and gives a verdict after each."""
        # A bf16 model has next to no fp32 GEMM, so every other one is computed in fp32.
        in_fp32 = itertools.cycle((False, trial.fault == "fp32-only"))
        products = [[self._product(each, next(in_fp32)) for each in step.gemms] for step in steps]
        device, model = self._open_device(), CATALOGUE[trial.fault]
        device.audit_draws.seed(chance.getrandbits(32))  # or all trials would audit the same calls
        drawn = model.draw(device.sms, chance)
        trial.planted = sorted(fault.sm for fault in drawn if fault.sm is not None)
        trial.drawn, trial.exact = describe(drawn), True
        first_strike = arm(
            *(dataclasses.replace(f, rate=1, strikes=1) for f in drawn if model.rare)
        )
        faults = arm(*(fault for fault in drawn if not (model.rare and fault.strikes)))
        tally, call = Tally(len(device.sms)), 0
        for step, of_step in zip(steps, products, strict=True):
            is_audited = step.audited and not model.rare  # whose first strike is no accident
            for index, (captured, gemm, reference) in enumerate(of_step):
                begun = index >= step.healthy
                control = trial.fault if begun else None
                active, certain = (
                    tuple(f for f in each if begun and f.applies(gemm.a.dtype, captured.phase))
                    for each in (faults, first_strike)
                )
                if control in ("operand-flip", "nan-data"):
                    gemm.a, reference = gemm.a.clone(), reference._replace(verdicts={})
                if control == "nan-data":
                    gemm.a[_any_element(gemm.a, chance)] = torch.nan
                    reference = reference._replace(out=capture.healthy_product(device, gemm))
                with device.stages(gemm) as stages:
                    stages.checksum(active)
                    if control == "operand-flip" and not stages.tiling.fused:
                        _flip_in_memory(gemm.a, chance)
                    audit = device.choose_audit(stages.tiles) if is_audited else None
                    stages.product(active + certain, check=True, audit=audit)
                    if control == "operand-flip" and stages.tiling.fused:  # it has its checksum
                        _flip_in_memory(gemm.a, chance)
                    if control == "output-flip":
                        _flip_in_memory(gemm.out, chance)
                    _observe(trial, device, gemm, stages.accumulator, reference)
                    if self._notes_paths:
                        trial.paths.append(PATHS[stages.tiling.fused])
                        if trial.changed and trial.first_path is None:
                            trial.first_path = trial.paths[-1]
                    stages.replay(active, call)
                trial.exact &= capture.same_bits(gemm.out, reference.out)
                call += 1
            _judge(trial, device, tally)
            trial.end_step(trial.steps + 1)

    def strike(self, trial: Trial, chance: random.Random, captured: Captured, **kind: Any) -> None:
        """One strike of a fault of that ``kind`` in one product, with no audit to help."""
        (_, gemm, reference), device = self._product(captured), self._open_device()
        struck = False
        while not struck:  # a small GEMM leaves SMs idle, so SMs are drawn until one gets a tile
            sm = chance.choice(device.sms)
            fault = ArmedFault(Fault(sm=sm, strikes=1, seed=chance.getrandbits(31), **kind))
            device.drain()
            with device.stages(gemm) as stages:
                stages.checksum(())
                stages.product((fault,), check=True)
                if struck := bool(fault.strikes_left(gemm.out.device) < 1):
                    _observe(trial, device, gemm, stages.accumulator, reference)
                    if stages.tiling.fused and stages.accumulator is not None:
                        trial.suspected_by_rows = _fails_by_rows(device, gemm, stages.accumulator)
                stages.replay((), 0)
        trial.planted, trial.precision, trial.depth = [sm], gemm.precision, gemm.shape[3]
        trial.exact = capture.same_bits(gemm.out, reference.out)
        ledger = _judge(trial, device, Tally(len(device.sms)))
        trial.suspected = ledger.replayed > reference.suspects

    def _product(self, captured: Captured, wide: bool = False) -> tuple[Captured, Gemm, _Reference]:
        if (captured, wide) not in self._references:
            device, gemm = self._open_device(), captured.gemm(wide)
            with device.stages(gemm) as stages:
                stages.checksum(())
                stages.product((), check=True)
                stages.replay((), 0)
            rivals = rivals_of(gemm.grouped(), stages.accumulator)
            self._references[captured, wide] = _Reference(
                gemm.out,
                _digest(stages.accumulator),
                device.drain().replayed,
                {name: objects() for name, objects in rivals.items()},
            )
        return captured, captured.gemm(wide), self._references[captured, wide]


class ReplayTrials:
    """The experiments: which GEMMs a trial runs, and where its fault begins."""

    def __init__(self, replayer: Replayer, steps: Sequence[Sequence[Captured]], plan: Plan) -> None:
        self._replayer, self._steps, self._gemms = replayer, steps, plan.replay_gemms

    def replay(self, trial: Trial, chance: random.Random) -> None:
        """One short step, with the fault there as it begins."""
        drawn = chance.choices(chance.choice(self._steps), k=self._gemms)
        self._replayer.run(trial, chance, [Step(drawn)])

    def onset(self, trial: Trial, chance: random.Random) -> None:
        """Some of the rest of a step from a GEMM drawn at random, and some of the next step.

        The first step gets no audit at all, so that those which open a step cannot flatter it.
        """
        number, half = chance.randrange(len(self._steps)), self._gemms // 2
        first, second = self._steps[number], self._steps[(number + 1) % len(self._steps)]
        trial.onset = chance.random()
        rest = _abridged(first[int(trial.onset * len(first)) :], 1, half, chance)
        following = _abridged(second, OPENING, self._gemms - half, chance)
        self._replayer.run(trial, chance, [Step(rest, audited=False), Step(following)])

    def element(self, trial: Trial, chance: random.Random) -> None:
        """One wrong accumulator element in one GEMM."""
        size = float(trial.fault) * chance.choice((-1, 1))
        self._replayer.strike(trial, chance, self._any(chance), kind="offset", size=size)

    def interval(self, trial: Trial, chance: random.Random) -> None:
        """Single flips at random times, until one is found. Only those in checked steps are run."""
        every, strikes = INTERVALS[trial.fault]
        schedule, now = Schedule(every), chance.uniform(0, every)
        first, checked, trial.strikes_passed = int(now), 0, 0
        while checked < MOST_STRIKES:
            now += chance.expovariate(strikes)
            if schedule.is_due(int(now)):
                checked += 1
                self._replayer.strike(
                    trial, chance, self._any(chance), bit=chance.randrange(16, 32)
                )
                if trial.found:
                    break
            trial.strikes_passed += 1
        trial.steps = int(now) - first + 1
        trial.steps_to_detection = trial.steps if trial.found else None
        trial.detected, trial.exact = {OURS: trial.found}, not trial.strikes_passed

    def _any(self, chance: random.Random) -> Captured:
        return chance.choice(chance.choice(self._steps))


def _abridged(
    gemms: Sequence[Captured], opening: int, most: int, chance: random.Random
) -> list[Captured]:
    """The ``opening`` first, and others drawn at random, in their order."""
    others = range(opening, len(gemms))
    drawn = chance.sample(others, min(max(most - opening, 0), len(others)))
    return [*gemms[:opening], *(gemms[index] for index in sorted(drawn))]


def _digest(accumulator: torch.Tensor | None) -> int | None:
    return None if accumulator is None else int(fingerprint(accumulator))


def _observe(
    trial: Trial,
    device: Device,
    gemm: Gemm,
    accumulator: torch.Tensor | None,
    reference: _Reference,
) -> None:
    """Notes the harm, and what the other methods make of it.

    A method declines a trial if it would not judge one of the GEMMs that changed even in health.
    So whether a trial is compared does not depend on who found its fault.
    """
    harm = capture.damage(gemm, reference.out, device.tiling_for(gemm).block_n)
    trial.changed |= harm.changed
    trial.gemms_changed += harm.changed
    trial.gemms_over_limit += harm.over_limit
    trial.gemms_over_rounding += harm.over_rounding
    trial.tile_rows += capture.tile_rows(device, gemm)
    if harm.changed:
        declining = (name for name, verdict in reference.verdicts.items() if verdict is None)
        trial.declined = sorted({*trial.declined, *declining})
    is_healthy = not harm.changed and _digest(accumulator) == reference.accumulator
    known = reference.verdicts if is_healthy else {}
    for name, objects in rivals_of(gemm.grouped(), accumulator).items():
        if not trial.detected.get(name):
            trial.detected[name] = bool(known[name] if name in known else objects())


def _fails_by_rows(device: Device, gemm: Gemm, accumulator: torch.Tensor) -> bool:
    """Whether the general path's checksum would have failed these very sums."""
    tiling = choose_tiling(device.tilings(gemm.precision), gemm.shape, "none", len(device.sms))
    part = Part(gemm.grouped(), tiling, 0, (0, 0))
    return bool(ByRows(part, (), lambda item: 0, 0).grades(accumulator).any())


def _judge(trial: Trial, device: Device, tally: Tally) -> Ledger:
    """The verdict that the end of a step would give.

    No SM is quarantined, which would leave the other methods less to find in the next step.
    """
    ledger = device.drain()
    rulings = tally.judge(ledger.ballots)
    trial.detected[OURS] = trial.detected.get(OURS) or bool(rulings)
    trial.repaired += sum(ruling.outcome == "repaired" for ruling in rulings)
    trial.named, trial.convicted = sorted(tally.named.union(trial.named)), sorted(tally.convicted)
    if lost := ledger.unwitnessed + ledger.overflowed + abs(ledger.miscounted):
        trial.problem = f"{lost} tiles got no verdict"
    return ledger


def _any_element(x: torch.Tensor, chance: random.Random) -> tuple[int, ...]:
    return tuple(chance.randrange(size) for size in x.shape)


def _flip_in_memory(x: torch.Tensor, chance: random.Random) -> None:
    width = 8 * x.element_size()
    bit = chance.randrange(width)
    as_bits(x)[_any_element(x, chance)] ^= -(1 << bit) if bit == width - 1 else 1 << bit
