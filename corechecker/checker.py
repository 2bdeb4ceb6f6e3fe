"""Opens a checker, which decides what is checked and what a finding does to the run."""

import contextlib
import functools
import logging
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Unpack

from torch import nn

from corechecker.checks.replica_check import ReplicaCheck
from corechecker.checks.replicas import Supply
from corechecker.distributed import Peers, is_distributed
from corechecker.errors import CheckError, CorruptionError
from corechecker.options import Keywords, Options
from corechecker.records.findings import Report
from corechecker.reporting import open_listeners
from corechecker.reporting.messages import explain, subject
from corechecker.runtime.attribution import Attributor
from corechecker.runtime.checks import Checks
from corechecker.runtime.consensus import Consensus, describe
from corechecker.runtime.history import History
from corechecker.runtime.inference import InferenceBlocks
from corechecker.runtime.result import Listener, StepResult, merge, publish
from corechecker.runtime.router import ROUTER
from corechecker.runtime.schedule import BudgetSchedule, Schedule
from corechecker.runtime.step import CheckedStep

_LOG = logging.getLogger("corechecker")
_listening_to_all: "weakref.WeakSet[Listener]" = weakref.WeakSet()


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
        first_step: int = 0,
        abandoned: Callable[[], bool] = lambda: False,
    ) -> None:
        """``abandoned`` tells whether whoever should have closed this checker no longer can."""
        if not isinstance(model, nn.Module):
            raise TypeError(f"protect() takes the model, an nn.Module, not {type(model).__name__}.")
        self._model: nn.Module | None = model
        self._options, self._abandoned = options, abandoned
        self._history = History(first_step=first_step)
        self._in_step = self._held_open = False
        self._turning: int | None = None  # the thread that is beginning or ending a step
        self._is_telling = self._has_said_goodbye = self._must_close = False
        self._attributor: Attributor | None = None  # while a step that is due is open
        self._step: CheckedStep | None = None
        self._routing = contextlib.ExitStack()
        self._checks = Checks(options, model)
        self._inference = InferenceBlocks(self._begin_inference)
        self._step_thread, self._evaluated = 0, 0
        self._listeners: list[Listener] = []
        self._replicas = ReplicaCheck(options.replicas_every, first_step)
        self._known = StepResult()  # all steps so far, merged
        self._consensus = Consensus(options, self._replicas)
        # Until they have met, ranks cannot know that their schedules are the same.
        self._must_meet = True
        self._was_non_finite = False
        self._schedule = (
            Schedule(options.every)
            if options.budget is None
            else BudgetSchedule(options.budget, first_step, self._checks.synchronize)
        )
        with Checker._lock:
            close_if_abandoned()
            if Checker._open is not None:
                raise CheckError(
                    "Another checker is open, and one checks every GEMM of the process. Use that "
                    "one, or close() it first; `with protect(model) as checker:` does so for you."
                )
            self._listeners += open_listeners(options)
            Checker._open = self
            self._listeners += _listening_to_all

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
        known = self._known
        return Report(
            findings=publish(known.incidents, known.named),
            findings_total=known.total,
            totals={device: dict(counts) for device, counts in known.totals.items()},
            faulty_sms=self._faulty_sms(),
            steps=self._history.steps,
            steps_checked=self._history.steps_checked,
            steps_failed=self._history.steps_failed,
            steps_partly_checked=self._history.steps_partly_checked,
            steps_non_finite=self._history.steps_non_finite,
            steps_after_last_check=self._history.steps - self._history.steps_at_last_check,
            inferences_checked=self._history.inferences_checked,
            inferences_partly_checked=self._history.inferences_partly_checked,
            unknown_flops=sorted(self._checks.unknown_flops),
            last_clean_step=self._history.last_clean_step,
            replica_checks=self._history.replica_checks,
            gemms_checked=self._checks.gemms_checked,
            tiles_replayed=self._checks.tiles_replayed,
            unchecked=dict(self._checks.unchecked),
            simulated=self._checks.simulated,
            coverage=self._checks.coverage(),
        )

    def close(self) -> None:
        """Leaves the process as it was before ``protect``. Closing twice does nothing.

        A signal handler may call it. If it has interrupted the beginning or the end of a step, it
        ends the log, and the rest follows as soon as the handler returns or raises.
        """
        if self._turning == threading.get_ident():
            self._must_close = True
            if not self._is_telling:
                self._say_goodbye()
            return
        with Checker._lock:
            if Checker._open is self:
                self._inference.close(functools.partial(self._conclude_inference, False))
                end_step(self, GeneratorExit())  # a callback's, which nobody else will end
                self._routing.close()
                ROUTER.hold(False)
                Checker._open, self._model = None, None
                self._checks.close()
                self._replicas.close()
                self._say_goodbye()

    def __enter__(self) -> "Checker":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _say_goodbye(self) -> None:
        if not self._has_said_goodbye:
            self._has_said_goodbye = True
            for listener in self._listeners:
                with _contained(type(listener).__name__):
                    listener.closed(self.report())

    def _finish_turning(self) -> None:
        self._turning, self._is_telling = None, False
        if self._must_close:
            self._must_close = False
            self.close()

    def _is_due(self, index: int) -> bool:
        return self._must_meet or self._schedule.is_due(index)

    def _begin(self) -> None:
        if self._model is None:
            raise CheckError("This checker is closed. Open another with protect(model).")
        if self._in_step:
            raise CheckError(
                "A step is already open. Use one `with checker.step():` for each optimizer step, "
                "around all of its micro-batches."
            )
        if self._inference.are_open:
            raise CheckError(
                "A step cannot begin while checker.inference() is open. Leave that first."
            )
        index, self._in_step = self._history.next_step, True
        self._step_thread = threading.get_ident()
        self._history.steps += 1
        try:
            self._turning = threading.get_ident()
            self._schedule.begin(index)
            if self._model is not None and self._is_due(index):
                self._attributor = Attributor(index, self._model, self._checks.faults)
                ROUTER.hold(True)
                self._step = self._checks.begin(self._attributor)
                self._routing.enter_context(ROUTER.checking(self._step))
        except BaseException as error:
            self._end(error)
            raise
        self._finish_turning()

    def _end(self, error: BaseException | None) -> None:
        """Gives the verdict. If the step raised ``error``, that goes first and this only warns."""
        index, attributor, step = self._history.next_step - 1, self._attributor, self._step
        self._attributor = self._step = None
        keep = False
        try:
            self._turning = threading.get_ident()
            self._routing.close()
            if attributor is not None:
                result = self._conclude(attributor, step, error)
                if error is None:
                    self._raise_for(result)
                if result.findings:
                    text = explain(result, self._options.run_dir)
                    warnings.warn(text, RuntimeWarning, stacklevel=4)
            elif error is None:
                self._schedule.end(index)
                self._tell(StepResult(step=index))
            keep = error is None and self._model is not None and self._is_due(index + 1)
        finally:
            ROUTER.hold(keep)
            self._in_step = False
            self._finish_turning()

    def _conclude(
        self, attributor: Attributor, step: CheckedStep | None, error: BaseException | None
    ) -> StepResult:
        """Finishes this rank's result, and agrees on one with the other ranks.

        Whatever goes wrong here is told to them too, since they must not be left waiting.
        """
        own, model, index = attributor.result, attributor.model, attributor.result.step
        own.alerted = bool(self._known.total)
        gpu = self._checks.gpu(model) if step is None else step.gpu or self._checks.opened_gpu()
        peers = Peers(self._options.process_group, gpu)
        try:
            # An abandoned step has no verdict to tell the other ranks of.
            if not isinstance(error, GeneratorExit) and not peers.wait_for_gpus(
                self._checks.synchronize, failure=describe(error)
            ):
                step = None
            if step is not None:
                self._checks.conclude(step, interrupted=error is not None)
            if step is not None and error is None and self._model is not None:
                own.interval = self._schedule.end(index)
                self._replicas.prepare(index, model, step.callers, peers, urgent=own.alerted)
        except Exception as failure:
            own.problems.append(f"the step could not be concluded: {failure!r}")
        if self._model is None:
            own.problems.append("the checker was closed inside the step. Close it afterwards.")

        attribute = functools.partial(self._checks.add_mismatches, attributor)
        result = self._consensus.reach(own, peers, error, attribute)
        result.checked = not result.problems
        self._record(result, own)

        self._must_meet = result.interval is None
        if self._known.total or result.alerted:
            self._schedule = Schedule(1)
        elif result.interval is not None:
            self._schedule.agree(index, result.interval)
        if result.non_finite and not self._was_non_finite:  # an op with no check may have made it
            self._checks.in_doubt = True
            check_next(self)
        self._was_non_finite = result.non_finite
        self._tell(result)
        return result

    @contextlib.contextmanager
    def _inferring(self, *, together: bool) -> Iterator[None]:
        """``together`` gives all ranks one verdict, so all must come here alike."""
        if self._in_step and self._step_thread != threading.get_ident():
            raise CheckError("checker.inference() cannot begin while another thread is in a step.")
        if self._step is not None:
            yield
            return
        with self._inference.block(
            functools.partial(self._conclude_inference, together)
        ) as results:
            yield
        for result in results:
            self._raise_for(result)
            if result.findings:
                warnings.warn(explain(result, self._options.run_dir), RuntimeWarning, stacklevel=3)
        if self._model is None:
            raise CheckError(
                "The checker was closed inside checker.inference(). Close it afterwards."
            )

    def _begin_inference(self) -> CheckedStep:
        if self._model is None:
            raise CheckError("This checker is closed. Open another with protect(model).")
        attributor = Attributor(self._history.next_step, self._model, self._checks.faults)
        attributor.result.inference = True
        return self._checks.begin(attributor)

    def _conclude_inference(
        self, together: bool, span: CheckedStep, error: BaseException | None
    ) -> StepResult:
        own = span.attributor.result
        try:
            self._checks.conclude(span, interrupted=True)
        except Exception as failure:
            own.problems.append(f"it could not be concluded: {failure!r}")
        was_idle, own.idle = own.idle is not None, None
        if together and is_distributed():
            peers = Peers(self._options.process_group, span.gpu)
            result = self._consensus.reach(own, peers, error, lambda mismatches: None)
        else:
            result = own.bounded()
            result.non_finite, result.partly_checked = own.non_finite, own.partly_checked
        result.inference, result.checked = True, not (result.problems or was_idle)
        self._record(result, own)
        if result.findings and (together or not is_distributed()):  # the ranks keep one schedule
            self._schedule = Schedule(1)
        if not was_idle or result.is_eventful or result.is_partial:
            self._tell(result)
        return result

    def _record(self, result: StepResult, own: StepResult) -> None:
        result.step, result.coverage, result.unknown_flops = (
            own.step,
            own.coverage,
            own.unknown_flops,
        )
        result.first_non_finite, result.unseen_attention = (
            own.first_non_finite,
            own.unseen_attention,
        )
        result.failed_hooks = own.failed_hooks
        self._history.record(result)
        if result.is_eventful:
            self._known = merge([self._known, result])
        result.findings = publish(result.incidents, self._known.named)
        result.own = publish(own.incidents, self._known.named | own.named)

    def _raise_for(self, result: StepResult) -> None:
        unresolved = any("unresolved" in counts for counts in result.totals.values())
        if result.findings and (unresolved or result.problems or self._options.on_fault == "raise"):
            raise CorruptionError(explain(result, self._options.run_dir), result.findings)
        if result.problems:
            raise CheckError(
                f"{subject(result).capitalize()} could not be checked: {result.problems[0]}"
            )

    def _faulty_sms(self) -> dict[str, list[int]]:
        return {device: list(sms) for device, sms in self._known.convicted.items() if sms}

    def _tell(self, result: StepResult) -> None:
        result.faulty_sms, result.report = self._faulty_sms(), self.report
        result.last_clean_step = self._history.last_clean_step
        result.settled_step = self._history.settled_step
        result.run, result.devices = self._consensus.run, list(self._checks.devices.values())
        self._is_telling = True
        for listener in self._listeners:
            with _contained(type(listener).__name__):
                listener.step_ended(result)
        self._is_telling = False
        if self._options.on_finding is not None:
            failed = False
            for finding in result.findings:
                try:
                    self._options.on_finding(finding)
                except Exception:
                    if not failed:
                        _LOG.exception("on_finding raised. The step's verdict stands.")
                    failed = True


@contextlib.contextmanager
def _contained(who: str) -> Iterator[None]:
    """Logs and does not warn, because a warning can be made an exception."""
    try:
        yield
    except Exception:
        _LOG.exception("corechecker's %s failed. The verdict stands.", who)


def open_checker() -> Checker | None:
    return Checker._open


def close_if_abandoned() -> None:
    """Closes the open checker, if whoever should have done that no longer can."""
    with Checker._lock:
        if Checker._open is not None and Checker._open._abandoned():
            Checker._open.close()


def begin_step(checker: Checker) -> None:
    """Opens a step for a callback, which has no block to wrap. If it has one open, that goes on."""
    if not checker._held_open:
        checker._begin()
        checker._held_open = True


def end_step(checker: Checker, error: BaseException | None = None) -> bool:
    """Ends the step that ``begin_step`` opened. Returns whether there was one."""
    was_open, checker._held_open = checker._held_open, False
    if was_open:
        checker._end(error)
    return was_open


def drop_step(checker: Checker) -> None:
    """Ends the step that ``begin_step`` opened as inference, since no update will follow it.

    It needs no other rank, and it only warns of a finding.
    """
    if not checker._held_open:
        return
    step, checker._attributor, checker._step = checker._step, None, None
    checker._held_open = checker._in_step = False
    checker._history.steps -= 1
    checker._routing.close()
    if step is not None:
        step.attributor.result.inference = True
        if (result := checker._conclude_inference(False, step, None)).findings:
            warnings.warn(explain(result, checker._options.run_dir), RuntimeWarning, stacklevel=2)


def evaluating(checker: Checker, *, together: bool) -> contextlib.AbstractContextManager[None]:
    """Wraps one batch of a trainer's evaluation. Batches are checked as often as steps are."""
    index, checker._evaluated = checker._evaluated, checker._evaluated + 1
    if checker._model is None or index % checker._schedule.interval:
        return contextlib.nullcontext()
    return checker._inferring(together=together)


def check_next(checker: Checker) -> None:
    """Has the next step to begin checked, whatever the schedule. All ranks must ask alike."""
    checker._schedule.add(checker._history.next_step)


def listen(checker: Checker, listener: Listener) -> None:
    """From now on ``listener`` hears how each step ends. Listening twice is listening once."""
    if listener not in checker._listeners:
        checker._listeners.append(listener)


def listen_to_all(listener: Listener) -> None:
    """``listener`` hears the open checker and, for as long as it lives, every later one."""
    with Checker._lock:
        _listening_to_all.add(listener)
        if Checker._open is not None:
            listen(Checker._open, listener)


def history(checker: Checker) -> History:
    """The checker's record so far. It also works after ``close()``."""
    return checker._history


def model_of(checker: Checker) -> nn.Module | None:
    """None once it is closed."""
    return checker._model


def profile_next(checker: Checker) -> int:
    """Makes the next checked step a profiling step, for a benchmark.

    Returns how many checked steps share one of those, or 0 if there are none.
    """
    checker._checks.twin_schedule.restart()
    return checker._checks.twin_schedule.cycle


def add_replicas(checker: Checker, supply: Supply) -> None:
    """Has the replica check compare what ``supply`` gives as a step ends, with no collective."""
    checker._replicas.supplies.append(supply)


def add_wrapper(checker: Checker, wrapper: nn.Module) -> None:
    """Shows the replica check a wrapper of the model, which may be DDP."""
    checker._replicas.finder.notice([wrapper])
