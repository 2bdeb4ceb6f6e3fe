"""Times training steps under each mode of protection, in blocks between unprotected ones.

The clock waits for the GPU only at the ends of a block. So a mode pays for its own waits, and an
unprotected run keeps its lead over the GPU.
"""

import contextlib
import functools
import itertools
import math
import statistics
import time
import traceback
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

import corechecker
from corechecker.checker import profile_next
from corechecker.devices import open_device
from corechecker.faults import Fault, inject
from eval.models import checkpointing, usual_attention
from eval.rivals import has_sdcguard

BLOCK = 3
"""The fewest steps in a timed block."""

CONVICTION_TRIES = 20
CONVICTION_ROWS = 4096
"""Of a square product that gives every SM a tile."""

ROUNDS = 9

# Reasons for having no figure
OUT_OF_TIME, NOT_REACHED, NOT_INSTALLED = "out of time", "not reached", "not installed"
FAILED = "failed"  # followed by the error

Protect = Callable[..., corechecker.Checker]
SetUp = Callable[[Any], AbstractContextManager[object]]


class Meter:
    """The clock and the memory of a GPU. A rehearsal has only the clock."""

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def clock(self) -> float:
        return time.monotonic()

    def now(self) -> float:
        """The clock, once the GPU is idle."""
        torch.get_device_module(self._device).synchronize(self._device)
        return self.clock()

    def peak(self) -> int:
        """The most bytes allocated since the last call."""
        if self._device.type != "cuda":
            return 0
        peak = torch.cuda.max_memory_allocated(self._device)
        torch.cuda.reset_peak_memory_stats(self._device)
        return peak


class Workload:
    """Optimizer steps with fused AdamW, on one batch of random tokens."""

    def __init__(self, model: Any, batch: int, tokens: int) -> None:
        self.model, self.micro_batches, self.attention = model, 1, usual_attention(model)
        self.ids = torch.randint(model.config.vocab_size, (batch, tokens), device=model.device)
        self._optimizer = torch.optim.AdamW(model.parameters(), lr=1e-6, fused=True)

    def about(self) -> dict[str, Any]:
        batch, tokens = self.ids.shape
        how = {"micro_batches": self.micro_batches, "attention": self.attention}
        return {"batch": batch, "tokens": tokens, **how}

    def step(self, protection: AbstractContextManager[object]) -> None:
        self._optimizer.zero_grad()
        with protection:
            for ids in self.ids.chunk(self.micro_batches):
                self.model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        self._optimizer.step()


class Guard(NamedTuple):
    """A mode while it is on."""

    step: Callable[[], AbstractContextManager[object]]
    checks: Callable[[], int] | None = None
    """Counts the checked steps, if only some are."""

    profile_next: Callable[[], int] = lambda: 0
    """Makes the next checked step a profiling step, and gives how many share one, or 0."""


@dataclass(frozen=True)
class Mode:
    open: Callable[[Any], AbstractContextManager[Guard]]
    settling: int = 1
    """The fewest steps that run before the timing starts."""

    steps: int = 2 + BLOCK
    """A guess at all its steps, by which to decide whether it fits."""


class UnmeasurableError(Exception):
    """Says why a mode is skipped."""


def failure(error: Exception) -> str:
    """Prints the traceback, and gives the reason to record."""
    traceback.print_exception(error)
    return f"{FAILED}: {error!r}"


def tolerant(mode: Mode) -> Mode:
    """The same mode, whose errors cost only its own figure. Not for ranks that keep in step."""

    @contextlib.contextmanager
    def open_(model: Any) -> Iterator[Guard]:
        try:
            with mode.open(model) as guard:
                yield guard
        except (UnmeasurableError, torch.OutOfMemoryError):
            raise
        except Exception as error:
            raise UnmeasurableError(failure(error)) from error

    return replace(mode, open=open_)


def _protected(
    protect: Protect,
    steps: int = Mode.steps,
    settling: int = 1,
    set_up: SetUp = contextlib.nullcontext,
    first: Callable[[Any, corechecker.Checker], None] = lambda model, checker: None,
    **options: Any,
) -> Mode:
    @contextlib.contextmanager
    def open_(model: Any) -> Iterator[Guard]:
        with set_up(model), protect(model, **options) as checker:
            first(model, checker)
            yield Guard(
                checker.step, lambda: checker.report().steps_checked, lambda: profile_next(checker)
            )

    return Mode(open_, settling, steps)


def _convict_an_sm(model: Any, checker: corechecker.Checker) -> None:
    sms = open_device(model.device).sms
    fault = Fault(sm=sms[len(sms) // 2], bit=28)
    x = torch.randn(CONVICTION_ROWS, 128, device=model.device, dtype=torch.bfloat16)
    for _ in range(CONVICTION_TRIES):
        with warnings.catch_warnings(action="ignore"), inject(fault), checker.step():
            torch.mm(x, x.T)
        if checker.report().faulty_sms:
            break
    if {tuple(sms) for sms in checker.report().faulty_sms.values()} != {(fault.sm,)}:
        raise UnmeasurableError(f"{FAILED}: the fault on SM {fault.sm} got no conviction")


@contextlib.contextmanager
def _sdcguard(model: Any, precise: bool | str = False) -> Iterator[Guard]:
    if not has_sdcguard():
        raise UnmeasurableError(NOT_INSTALLED)
    import sdcguard

    guard, steps = sdcguard.SDCGuard(every=1, precise=precise).protect(model), itertools.count()
    try:
        yield Guard(lambda: guard.on_step(next(steps)))
    finally:
        guard.unprotect()


UNPROTECTED = Mode(
    lambda model: contextlib.nullcontext(Guard(contextlib.nullcontext)), steps=1 + BLOCK
)


def modes_of(protect: Protect, checkpointed: SetUp) -> dict[str, Mode]:
    """In the order in which they get their turn."""
    return {
        "every=1": _protected(protect, every=1),
        "quarantined": _protected(protect, first=_convict_an_sm, on_fault="continue"),
        "budget=0.01": _protected(protect, steps=50, settling=20, budget=0.01),
        "sdcguard": Mode(_sdcguard),
        "every=4": _protected(protect, steps=9, every=4),
        "every=10": _protected(protect, steps=21, every=10),
        "twins=0": _protected(protect, twins=0),
        "twins=1.0": _protected(protect, steps=8, twins=1.0),
        "gemm=vendor": _protected(protect, steps=8, gemm="vendor"),
        "recompute=True": _protected(protect, steps=7, set_up=checkpointed, recompute=True),
        "recompute=False": _protected(protect, steps=7, set_up=checkpointed, recompute=False),
    }


MODES = modes_of(corechecker.protect, checkpointing) | {
    "sdcguard-precise": Mode(functools.partial(_sdcguard, precise=True)),
    "sdcguard-fused": Mode(functools.partial(_sdcguard, precise="fused")),
    "every=100": _protected(corechecker.protect, steps=201, every=100),
}

ADDITIONS = {
    "the quarantine": ("quarantined", "every=1"),
    "the default share of twins": ("every=1", "twins=0"),
    "a twin for every op": ("twins=1.0", "twins=0"),
    "the recompute check": ("recompute=True", "recompute=False"),
}
"""What one thing costs: the mode with it, and the mode without."""


class _Block(NamedTuple):
    step_s: float
    steps: int
    peak: int


def _time_block(workload: Workload, mode: Mode, meter: Meter, deadline: float) -> _Block:
    with mode.open(workload.model) as guard:

        def run(fewest: int) -> int:
            """Ends on a checked step, so that a block holds whole intervals."""
            steps, checked = 0, False
            while steps < fewest or not checked:
                if meter.clock() > deadline:
                    raise UnmeasurableError(OUT_OF_TIME)
                before = guard.checks and guard.checks()
                workload.step(guard.step())
                steps, checked = steps + 1, not guard.checks or guard.checks() != before
            return steps

        run(mode.settling)
        meter.peak()
        started = meter.now()
        steps = run(BLOCK)
        ended = meter.now()
        step_s = (ended - started) / steps
        if (cycle := guard.profile_next()) > 1:
            # No block is long enough to hold one, so it is timed apart and counted at its share.
            interval = run(1)
            step_s += ((meter.now() - ended) / interval - step_s) / cycle
        return _Block(step_s, steps, meter.peak())


def compare(
    workload: Workload,
    modes: Mapping[str, Mode],
    meter: Meter,
    deadline: float,
    rounds: int = ROUNDS,
    tell: Callable[[dict[str, Any]], None] = lambda so_far: None,
) -> dict[str, Any]:
    """Gives each mode a block in turn, and compares it with the unprotected blocks beside it.

    ``tell`` gets the results so far after every mode's turn.
    """
    baselines = [_time_block(workload, UNPROTECTED, meter, math.inf)]
    samples: dict[str, list[tuple[_Block, float]]] = {name: [] for name in modes}
    refused: dict[str, str] = {}

    def results(otherwise: str) -> dict[str, Any]:
        peak = max(block.peak for block in baselines)
        return workload.about() | {
            "unprotected_step_s": _spread([block.step_s for block in baselines]),
            "unprotected_peak_bytes": peak,
            "modes": {
                name: {
                    "overhead": _spread([overhead for _, overhead in taken]),
                    "steps": sum(block.steps for block, _ in taken),
                    "extra_peak_bytes": max(block.peak for block, _ in taken) - peak,
                }
                for name, taken in samples.items()
                if taken
            },
            "skipped": {
                name: refused.get(name, otherwise)
                for name in modes
                if not samples[name] or refused.get(name, "").startswith(FAILED)
            },
        }

    for _, (name, mode) in itertools.product(range(rounds), modes.items()):
        closing = UNPROTECTED.steps * baselines[-1].step_s
        if name in refused or meter.now() + mode.steps * baselines[-1].step_s + closing > deadline:
            continue
        try:
            block = _time_block(workload, mode, meter, deadline - closing)
        except UnmeasurableError as reason:
            refused[name] = str(reason)
        except torch.OutOfMemoryError:
            refused[name] = "out of memory"
        else:
            baselines.append(_time_block(workload, UNPROTECTED, meter, math.inf))
            beside = statistics.mean(each.step_s for each in baselines[-2:])
            samples[name].append((block, block.step_s / beside - 1))
        tell(results(NOT_REACHED))
    return results(OUT_OF_TIME)


def _spread(values: list[float]) -> dict[str, float]:
    return {
        "median": statistics.median(values),
        "lowest": min(values),
        "highest": max(values),
        "blocks": len(values),
    }
