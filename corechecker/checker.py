"""``protect`` and its Checker: which steps are checked, and what a finding does to the run."""

import contextlib
import dataclasses
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import Literal

import torch.distributed as dist
from torch import nn

from corechecker import ranks
from corechecker.errors import CheckError, CorruptionError
from corechecker.listeners import Listener, Verdict
from corechecker.messages import describe
from corechecker.options import Options
from corechecker.records.findings import Finding, Report
from corechecker.router import ROUTER
from corechecker.run_dir import ReportFile
from corechecker.schedule import BudgetSchedule, Schedule
from corechecker.steps import CheckedStep, Checks, News


def protect(
    model: nn.Module,
    *,
    every: int = 1,
    budget: float | None = None,
    on_fault: Literal["raise", "continue"] = "raise",
    run_dir: str | os.PathLike[str] | None = None,
    process_group: "dist.ProcessGroup | None" = None,
    twins: float = 0.01,
    recompute: bool = True,
    gemm: Literal["checksum", "vendor"] = "checksum",
) -> "Checker":
    """Opens a checker. Every GEMM of the process is checked inside its ``step()``.

    Args:
        model: Supplies the layer names. It is not changed.
        every: Check steps 0, ``every``, 2 * ``every`` and so on, and all steps after a finding.
        budget: Instead of ``every``: space the checked steps so that they add at most this fraction
            to the run's time, going by their measured cost.
        on_fault: ``"raise"`` raises CorruptionError when a step has a finding. ``"continue"``
            warns, and raises only for what is unresolved. Tiles are repaired either way.
        run_dir: A folder for the report, which is written at every finding and on closing.
        process_group: The ranks that share a verdict, by default all. Each must open a checker.
        twins: The fraction that running a sample of the other ops twice may add to a checked step.
            1.0 runs all of them twice, and 0 none.
        recompute: Compare what gradient checkpointing recomputes with the forward pass.
        gemm: ``"vendor"`` keeps the vendor's GEMMs, bit for bit, and checks each by a twin.
    """
    options = Options(
        every=every,
        budget=budget,
        on_fault=on_fault,
        run_dir=run_dir,
        process_group=process_group,
        twins=twins,
        recompute=recompute,
        gemm=gemm,
    )
    return Checker(model, options)


class Checker:
    """Made by ``protect``. Close it, or use it as a context manager."""

    _open: "Checker | None" = None
    _opening = threading.RLock()

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        *,
        first_step: int = 0,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        """``abandoned`` tells whether whoever should have closed this checker no longer can."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"protect() takes the model, an nn.Module, not {type(model).__name__}.")
        self._model: nn.Module | None = model
        self._options, self._abandoned = options, abandoned
        self._first_step = self._next_step = first_step
        self._in_step = False
        self._routing = contextlib.ExitStack()
        self._checks = Checks(options, model)
        self._listeners: list[Listener] = []
        self._known = News()
        self._steps_checked = 0
        self._schedule = (
            Schedule(options.every)
            if options.budget is None
            else BudgetSchedule(options.budget, first_step, self._checks.synchronize)
        )
        with Checker._opening:
            if Checker._open is not None and Checker._open._abandoned():
                Checker._open.close()
            if Checker._open is not None:
                raise CheckError(
                    "Another checker is open, and one checks every GEMM of the process. Use that "
                    "one, or close() it first; `with protect(model) as checker:` does so for you."
                )
            self._file = None if options.run_dir is None else ReportFile(options.run_dir)
            Checker._open = self

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wraps all forward and backward passes of one optimizer step. Leaving gives the verdict.

        Raises:
            CorruptionError: The step has a finding; see ``on_fault``.
            CheckError: The step was due to be checked, and could not be.
        """
        if self._model is None:
            raise CheckError("This checker is closed. Open another with protect(model).")
        if self._in_step:
            raise CheckError(
                "A step is already open. Use one `with checker.step():` for each optimizer step, "
                "around all of its micro-batches."
            )
        index = self._next_step
        self._next_step += 1
        self._in_step, keep = True, False
        try:
            self._schedule.begin(index)
            if self._schedule.is_due(index):
                ROUTER.hold(True)
                yield from self._check(self._checks.begin(index, self._model))
            else:
                yield
                self._schedule.end(index)
                self._tell(Verdict(step=index, checked=False))
            keep = self._model is not None and self._schedule.is_due(index + 1)
        finally:
            ROUTER.hold(keep)
            self._in_step = False

    def report(self) -> Report:
        """What the finished steps showed. It also works after ``close()``."""
        return Report(
            findings=self._naming(self._known.findings),
            faulty_sms=self._faulty_sms(),
            steps=self._next_step - self._first_step,
            steps_checked=self._steps_checked,
            gemms_checked=self._checks.gemms_checked,
            tiles_replayed=self._checks.tiles_replayed,
            unchecked=dict(self._checks.unchecked),
            simulated=self._checks.simulated,
            coverage=self._checks.coverage(),
        )

    def close(self) -> None:
        """Leaves the process as it was before ``protect``. Closing twice does nothing."""
        with Checker._opening:
            if Checker._open is self:
                self._routing.close()
                ROUTER.hold(False)
                Checker._open, self._model = None, None
                self._checks.close()
                self._save()
                for listener in self._listeners:
                    listener.closed(self.report())

    def __enter__(self) -> "Checker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _check(self, step: CheckedStep) -> Iterator[None]:
        try:
            with self._routing:
                self._routing.enter_context(ROUTER.checking(step))
                yield
        except BaseException:
            # The caller's exception goes first, and other ranks may never get here. But what the
            # step found is kept, and must not be charged to the next one.
            findings = self._learn([self._conclude(step)])
            self._tell(Verdict(step=step.index, checked=False, findings=findings))
            if findings:
                self._save()
                self._warn(findings)
            raise
        news = self._conclude(step)
        if self._model is None:
            news.problems.append("the checker was closed inside the step. Close it afterwards.")
        mine = news if news.findings or news.problems else None
        wanted = self._schedule.end(step.index)
        everyone, interval = ranks.exchange(mine, wanted, self._options.process_group)
        self._schedule.agree(step.index, interval)
        findings = self._learn(everyone)
        problems = [problem for news in everyone for problem in news.problems]
        self._steps_checked += not problems
        self._tell(
            Verdict(step=step.index, checked=not problems, findings=findings, problems=problems)
        )
        if findings:
            self._save()
        trouble = f"Step {step.index} could not be checked: {problems[0]}" if problems else ""
        unresolved = any(finding.outcome == "unresolved" for finding in findings)
        if findings and (unresolved or problems or self._options.on_fault == "raise"):
            message = f"{describe(findings, self._faulty_sms())}\n{trouble}"
            raise CorruptionError(message.rstrip(), findings)
        if problems:
            raise CheckError(trouble)
        if findings:
            self._warn(findings)

    def _conclude(self, step: CheckedStep) -> News:
        news = self._checks.conclude(step)
        if news.idle:
            news.problems.insert(0, news.idle)
        if ranks.is_distributed():
            news.problems = [f"on rank {ranks.this_rank()}, {text}" for text in news.problems]
        return news

    def _learn(self, everyone: list[News]) -> list[Finding]:
        """Adds one step's news to what is known, and returns its findings."""
        findings = [finding for news in everyone for finding in news.findings]
        for news in everyone:
            self._known.named.update(news.named)
            self._known.convicted.update(news.convicted)
        self._known.findings += findings
        if findings:
            self._schedule = Schedule(1)
        return self._naming(findings)

    def _naming(self, findings: list[Finding]) -> list[Finding]:
        """The findings with only those SMs that the evidence so far allows to be named."""
        named = self._known.named
        return [f if f.sm in named[f.device] else dataclasses.replace(f, sm=None) for f in findings]

    def _faulty_sms(self) -> dict[str, list[int]]:
        return {device: sorted(sms) for device, sms in self._known.convicted.items() if sms}

    def _warn(self, findings: list[Finding]) -> None:
        warnings.warn(describe(findings, self._faulty_sms()), RuntimeWarning, stacklevel=5)

    def _tell(self, verdict: Verdict) -> None:
        for listener in self._listeners:
            listener.step_ended(verdict)

    def _save(self) -> None:
        if self._file is not None:
            self._file.write(self.report())


def open_checker() -> Checker | None:
    return Checker._open


def listen(checker: Checker, listener: Listener) -> None:
    """From now on ``listener`` hears how each step ends. Listening twice is listening once."""
    if listener not in checker._listeners:
        checker._listeners.append(listener)
