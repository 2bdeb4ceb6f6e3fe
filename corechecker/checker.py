"""``protect``: opens and ends steps, passes their verdicts on, and raises."""

import contextlib
import functools
import os
import threading
import warnings
from collections.abc import Callable, Iterator
from typing import TypeVar, Unpack, cast

from torch import nn

from corechecker import supervision
from corechecker.checks.replicas import Supply
from corechecker.errors import CheckError, CorruptionError, NothingToCheckError
from corechecker.options import Keywords, Options
from corechecker.record.findings import Report
from corechecker.reporting.explanation import explain, explain_failure
from corechecker.reporting.listeners import LISTENING_TO_ALL, Listeners
from corechecker.runtime.attribution import Attributor
from corechecker.runtime.history import History
from corechecker.runtime.inference import InferenceBlocks
from corechecker.runtime.judge import Judge
from corechecker.runtime.passes import Passes, with_clipping
from corechecker.runtime.router import ROUTER
from corechecker.runtime.step import CheckedStep
from corechecker.runtime.trigger import Readings
from corechecker.runtime.verdict import Listener, Verdict

T = TypeVar("T")


def protect(model: nn.Module, **options: Unpack[Keywords]) -> "Checker":
    """Opens a checker. Every GEMM of the process is checked inside its ``step()``.

    Args:
        model: Supplies the layer names. It is not changed.

    Keyword Args:
        every (1): Check steps 0, ``every``, 2 * ``every`` and so on, and all after a finding.
        budget (None): Instead of ``every``: space the checked steps so that they add at most this
            fraction to the run's time, going by their measured cost.
        on_fault ("raise"): ``"raise"`` raises CorruptionError when a step has a finding.
            ``"continue"`` warns, and raises only for what is unresolved. Repair is always on.
        on_finding (None): Called on every rank with each Finding of a step, before any exception.
        run_dir (None): A folder for the event log and the evidence.
        evidence (True): After a finding, keep the operands of one failing tile in ``run_dir``.
        process_group (None): The ranks that share a verdict, by default all. Each opens a checker.
        replicas_every (100): The steps between two comparisons of what data-parallel ranks must
            hold alike. 0 turns them off.
        twins (0.01): The fraction that running a sample of the other ops twice may add to a checked
            step. 1.0 runs all of them twice, and 0 none.
        recompute (True): Compare what gradient checkpointing recomputes with the forward pass.
        gemm ("checksum"): ``"vendor"`` keeps the vendor's GEMMs, and checks each by a twin.
        min_coverage (None): A step with a smaller or unknown share of its matrix FLOPs checked
            raises CheckError. By default, under half is "partly checked", and warned of once.
        twin_ops (()): Custom ops that repeat bit for bit and may get twins, as ``"library::op"``.
        rerun (True): ``run`` and the trainers' callbacks run a suspicious step again.
    """
    return Checker(model, Options.of(options))


class Checker:
    """Made by ``protect``. Close it, or use it as a context manager."""

    _open: "Checker | None" = None
    _lock = threading.RLock()

    def __init__(
        self,
        model: nn.Module,
        options: Options,
        *,
        first_step: int | None = None,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        """
        Args:
            first_step: The trainer's number for it, if a trainer opens this checker.
            abandoned: Tells whether whoever should have closed this checker no longer can.
        """
        if not isinstance(model, nn.Module):
            raise TypeError(f"protect() takes the model, an nn.Module, not {type(model).__name__}.")
        if launcher := supervision.current():
            options = launcher.opening(options)
        self._model: nn.Module | None = model
        self._options, self._abandoned = options, abandoned
        self._judge = Judge(options, model, first_step or 0)
        self._inference = InferenceBlocks(self._begin_inference)
        self._in_step = self._held_open = self._must_close = False
        self._turning: int | None = None  # the thread that is beginning or ending a step
        self._attributor: Attributor | None = None  # while a step that is due is open
        self._step: CheckedStep | None = None
        self._routing = contextlib.ExitStack()
        self._step_thread = self._evaluated = 0
        with Checker._lock:
            close_if_abandoned()
            if Checker._open is not None:
                raise CheckError(
                    "Another checker is open, and one checks every GEMM of the process. Use that "
                    "one, or close() it first; `with protect(model) as checker:` does so for you."
                )
            self._listeners = Listeners(options)
            Checker._open = self
        if launcher:
            self._listeners.add(launcher.opened(first_step))

    @contextlib.contextmanager
    def step(self) -> Iterator[None]:
        """Wraps all forward and backward passes of one optimizer step. Leaving gives the verdict.

        Raises:
            CorruptionError: The step has a finding; see ``on_fault``.
            CheckError: The step was due to be checked, and could not be.
        """
        self._begin()
        try:
            yield
        except BaseException as error:
            self._end(error)
            raise
        self._end(None)

    def run(self, work: Callable[[], T], *, clip: Callable[[], object] | None = None) -> T:
        """As ``step()`` around ``work()``, but a suspicious step is run again before its update.

        Args:
            work: Does one optimizer step's forward and backward passes, and returns the loss. It
                may be called twice, so fetch the batches outside it.
            clip: Is called after ``work``, and returns the gradients' norm, as ``clip_grad_norm_``
                does. That saves computing another.

        Returns:
            The loss that belongs to the gradients.
        """
        if not (callable(work) and (clip is None or callable(clip))):
            raise TypeError(
                "run() takes functions, and calls them itself: write checker.run(work), or "
                "checker.run(work, clip=clip), with no brackets after either."
            )
        with self.step():
            if (passes := record_passes(self)) is None:
                return with_clipping(work, clip)[0]
            passes.run(work, clip)
            rerun_if_suspicious(self, passes)
            return cast(T, passes.losses[-1])

    def inference(self) -> contextlib.AbstractContextManager[None]:
        """Wraps evaluation or generation. Leaving gives this rank's verdict on it.

        Several threads may be inside at once, and a finding then reaches all of them. It is no
        training step, and it is no error if nothing ran. Inside a checked step it is part of that.

        Raises:
            CorruptionError: It has a finding; see ``on_fault``.
            CheckError: It could not be checked, or another thread is in a step.
        """
        return self._inferring(together=False)

    def report(self) -> Report:
        """What the finished steps showed. It also works after ``close()``."""
        return self._judge.report()

    def close(self) -> None:
        """Leaves the process as it was before ``protect``. Closing twice does nothing.

        A signal handler may call it. If it has interrupted the beginning or the end of a step, it
        ends the log, and the rest follows as soon as the handler returns or raises.
        """
        if self._turning == threading.get_ident():
            self._must_close = True
            if not self._listeners.is_telling:
                self._listeners.close(self.report())
            return
        with Checker._lock:
            if Checker._open is self:
                self._inference.close(functools.partial(self._conclude_inference, False))
                end_step(self, GeneratorExit())  # a callback's, which nobody else will end
                self._routing.close()
                ROUTER.hold(False)
                Checker._open, self._model = None, None
                self._judge.checks.close()
                self._judge.replicas.finder.close()
                self._judge.reruns.close()
                self._listeners.close(self.report())

    def __enter__(self) -> "Checker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _open_model(self) -> nn.Module:
        if self._model is None:
            raise CheckError("This checker is closed. Open another with protect(model).")
        return self._model

    def _finish_turning(self) -> None:
        self._turning = None
        if self._must_close:
            self._must_close = False
            self.close()

    def _begin(self) -> None:
        self._open_model()
        if self._in_step:
            raise CheckError(
                "A step is already open. Use one `with checker.step():` for each optimizer step, "
                "around all of its micro-batches."
            )
        if self._inference.are_open:
            raise CheckError(
                "A step cannot begin while checker.inference() is open. Leave that first."
            )
        judge, self._in_step, self._step_thread = self._judge, True, threading.get_ident()
        index = judge.history.next_step
        judge.history.steps += 1
        try:
            self._turning = threading.get_ident()
            judge.schedule.begin(index)
            if judge.is_due(index):
                self._begin_checks()
        except BaseException as error:
            self._end(error)
            raise
        self._finish_turning()

    def _begin_checks(self, *, vendor: bool = False) -> None:
        if self._model is not None:
            checks, index = self._judge.checks, self._judge.history.next_step - 1
            self._attributor = Attributor(index, self._model, checks.faults)
            ROUTER.hold(True)
            self._step = checks.begin(self._attributor, vendor=vendor)
            self._routing.enter_context(ROUTER.checking(self._step))

    def _end_checks(self, error: BaseException | None) -> None:
        attributor, step = self._attributor, self._step
        self._attributor = self._step = None
        self._routing.close()
        if attributor is not None:
            self._judge.conclude(attributor, step, error, is_closed=self._model is None)

    def _turn(self, again: Callable[[], bool], *, same_bits: bool = False) -> bool:
        """Ends a run of the open step's passes. Returns whether a checked rerun has begun."""
        judge = self._judge
        try:
            self._turning = threading.get_ident()
            self._end_checks(None)
            if self._in_step and self._model is not None and judge.may_rerun() and again():
                judge.checks.in_doubt = True
                self._begin_checks(vendor=same_bits and not judge.was_checked)
        finally:
            self._finish_turning()
        return self._step is not None

    def _end(self, error: BaseException | None) -> None:
        """Gives the verdict. If the step raised ``error``, that goes first and this only warns."""
        judge = self._judge
        index, keep = judge.history.next_step - 1, False
        try:
            self._turning = threading.get_ident()
            self._end_checks(error)
            verdict, own = judge.end_step(index, error)
            if own is not None or error is None:
                self._listeners.tell(verdict, own)
                self._act_on(verdict, may_raise=error is None, stacklevel=5)
            keep = error is None and self._model is not None and judge.is_due(index + 1)
        finally:
            ROUTER.hold(keep)
            self._in_step = False
            self._finish_turning()

    @contextlib.contextmanager
    def _inferring(self, *, together: bool) -> Iterator[None]:
        if self._in_step and self._step_thread != threading.get_ident():
            raise CheckError("checker.inference() cannot begin while another thread is in a step.")
        if self._step is not None:
            yield
            return
        with self._inference.block(functools.partial(self._conclude_inference, together)) as found:
            yield
        for verdict in found:
            self._act_on(verdict, may_raise=True, stacklevel=4)
        if self._model is None:
            raise CheckError(
                "The checker was closed inside checker.inference(). Close it afterwards."
            )

    def _begin_inference(self) -> CheckedStep:
        judge = self._judge
        attributor = Attributor(judge.history.next_step, self._open_model(), judge.checks.faults)
        attributor.result.inference = True
        return judge.checks.begin(attributor)

    def _conclude_inference(
        self, together: bool, span: CheckedStep, error: BaseException | None
    ) -> Verdict:
        if not (verdict := self._judge.inference(span, error, together)).is_empty:
            self._listeners.tell(verdict, span.attributor.result)
        return verdict

    def _act_on(self, verdict: Verdict, *, may_raise: bool, stacklevel: int) -> None:
        if verdict.findings:
            text = explain(verdict, self._options.run_dir)
            if verdict.stops and may_raise:
                raise CorruptionError(text, verdict.findings)
            warnings.warn(text, RuntimeWarning, stacklevel=stacklevel)
        elif verdict.stops and may_raise:
            raise (NothingToCheckError if verdict.idle else CheckError)(explain_failure(verdict))


def _forget() -> None:
    """A forked process has no part in its parent's checker, and may open one of its own."""
    Checker._open, Checker._lock = None, threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget)


# The rest is for our own callbacks and listeners, and is no part of a checker's public methods.


def open_checker() -> Checker | None:
    return Checker._open


def close_if_abandoned() -> None:
    """Closes the open checker, if whoever should have done that no longer can."""
    with Checker._lock:
        if Checker._open is not None and Checker._open._abandoned():
            Checker._open.close()


def begin_step(checker: Checker, *, is_last: bool = False) -> None:
    """Opens a step for a callback, which has no block to wrap. If it has one open, that goes on.

    A run's last step is always checked, so that its model does not end in unchecked steps.
    """
    if not checker._held_open:
        if is_last:
            checker._judge.check_next()
        checker._begin()
        checker._held_open = True


def end_step(checker: Checker, error: BaseException | None = None) -> bool:
    """Ends the step that ``begin_step`` opened. Returns whether there was one."""
    was_open, checker._held_open = checker._held_open, False
    if was_open:
        checker._end(error)
    return was_open


def drop_step(checker: Checker, *, may_raise: bool = False) -> None:
    """Ends the step that ``begin_step`` opened as inference, since no update will follow it.

    It needs no other rank, and without ``may_raise`` it only warns of a finding.
    """
    if not checker._held_open:
        return
    step, checker._attributor, checker._step = checker._step, None, None
    checker._held_open = checker._in_step = False
    history(checker).steps -= 1
    checker._routing.close()
    if step is not None:
        step.attributor.result.inference = True
        verdict = checker._conclude_inference(False, step, None)
        checker._act_on(verdict, may_raise=may_raise, stacklevel=3)


def record_passes(checker: Checker) -> Passes | None:
    """For the step that has just begun. None if reruns are off."""
    if checker._model is None or not checker._options.rerun:
        return None
    return checker._judge.reruns.record(checker._model)


def rerun_if_suspicious(checker: Checker, passes: Passes) -> bool:
    """Call it after the step's last pass. Returns whether a rerun has given other results."""
    differed = False
    if checker._turn(functools.partial(checker._judge.wants_rerun, passes)):
        passes.run_again()
        end_rerun(checker, passes.measure())
        passes.finish(as_first=not (differed := checker._judge.reruns.suspicion.differed))
    passes.forget()
    return differed


def leave_reruns_to(checker: Checker, follower: Listener, why: str) -> None:
    """For a trainer that makes its own. ``why`` is said of a step that it does not run again."""
    checker._judge.reruns.obstacle = why
    checker._listeners.add(follower)


def begin_rerun(checker: Checker, sign: str) -> bool:
    """Checks a rerun that a trainer makes itself, on GEMMs that round as the first run's did."""
    return checker._turn(functools.partial(checker._judge.reruns.follow, sign), same_bits=True)


def end_rerun(checker: Checker, again: Readings, first: Readings | None = None) -> None:
    if checker._attributor is not None:
        checker._attributor.result.anomaly_gone = checker._judge.reruns.take(again, first)
        checker._turn(lambda: False)


def evaluating(checker: Checker, *, together: bool) -> contextlib.AbstractContextManager[None]:
    """Wraps one batch of a trainer's evaluation. Batches are checked as often as steps are."""
    index, checker._evaluated = checker._evaluated, checker._evaluated + 1
    if checker._model is None or index % checker._judge.schedule.interval:
        return contextlib.nullcontext()
    return checker._inferring(together=together)


def listen(listener: Listener) -> None:
    """``listener`` hears the open checker and, for as long as it lives, every later one."""
    with Checker._lock:
        LISTENING_TO_ALL.add(listener)
        if Checker._open is not None:
            Checker._open._listeners.add(listener)


def history(checker: Checker) -> History:
    """It also works after ``close()``."""
    return checker._judge.history


def options_of(checker: Checker) -> Options:
    """With what the launcher has added."""
    return checker._options


def checked_model() -> list[nn.Module]:
    """The open checker's, if there is one."""
    return [] if Checker._open is None or Checker._open._model is None else [Checker._open._model]


def profile_next(checker: Checker) -> int:
    """Makes the next checked step a profiling step, for a benchmark.

    Returns how many checked steps have one of those among them, or 0 if there are none.
    """
    checker._judge.checks.twin_schedule.restart()
    return checker._judge.checks.twin_schedule.cycle


def add_replicas(checker: Checker, supply: Supply) -> None:
    """Has the replica check compare what ``supply`` gives as a step ends, with no collective."""
    checker._judge.replicas.finder.supplies.append(supply)


def add_wrapper(checker: Checker, wrapper: nn.Module) -> None:
    """Shows the replica check a wrapper of the model, which may be DDP."""
    checker._judge.replicas.finder.notice([wrapper])
