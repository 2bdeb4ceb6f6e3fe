"""Follows every checker of a job's process, whoever opened it: for the journal, and --inject."""

import atexit
import contextlib
import dataclasses
import functools
import itertools
import socket
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import torch

from corechecker import identity
from corechecker.datatypes.fault import fault_of
from corechecker.distributed import this_rank, world_size
from corechecker.errors import CheckError, CorruptionError
from corechecker.faults import inject
from corechecker.options import Keywords, Options
from corechecker.record import journal
from corechecker.record.findings import Finding
from corechecker.reporting.launchers import local_ranks
from corechecker.reporting.messages import LOG
from corechecker.runtime.verdict import Listener, Verdict
from corechecker.supervisor import notices, own_saves, pipe, settings

yielding: list[Callable[[], object]] = []
"""Called before the script opens a checker of its own, so that ours can make way."""

script_protects = False

calls = itertools.count()
"""Numbers the process's loops that can be resumed."""

resumed_step = 0
"""Where ``Checkpoints`` or Accelerate last resumed."""

next_step, was_stopped = 0, False
"""How many steps the job has taken, and whether a finding has ended the last of them."""

_planted = list(settings.given().planted)
_faults = contextlib.ExitStack()
atexit.register(_faults.close)


def keywords() -> Keywords:
    """For a checker that we open."""
    given = settings.given()
    return cast(Keywords, {**given.options, "run_dir": given.run_dir, "on_finding": _ours})


def _ours(finding: Finding) -> None:
    """As ``on_finding``, it tells our checkers from the script's."""


def note(*entries: journal.Entry) -> None:
    own_saves.SAVES.has_manifests |= any(journal.only(journal.Training, entries))
    try:
        journal.append(Path(settings.given().journal), *entries)
    except OSError as error:
        try:
            pipe.send(settings.given().pipe, entries)
        except OSError:
            LOG.error("corechecker run will not learn what this rank did: %s", error)


def must_raise(error: Exception) -> bool:
    """The script did not ask for a checker, so only a finding stops it, or the user's flag."""
    is_demanded = settings.given().options.get("min_coverage") is not None
    return isinstance(error, CorruptionError) or (is_demanded and isinstance(error, CheckError))


def give_up(error: Exception) -> None:
    """Call this while handling an error of our own."""
    LOG.exception("corechecker has failed, and this process goes on WITH NO CHECKS.")
    note(journal.GaveUp(error=type(error).__name__))


def make_lenient(callback: Any, stop: Callable[[], object], *meant: type[Exception]) -> None:
    """Has a trainer's callback that we added give up after an error of its own, and ``stop``.

    The ``meant`` errors are still raised.
    """
    has_failed = False

    def guarded(hook: Callable[..., Any], /, *args: Any, **kwargs: Any) -> None:
        nonlocal has_failed
        try:
            if not has_failed:
                hook(*args, **kwargs)
        except Exception as error:
            if must_raise(error) or isinstance(error, meant):
                raise
            has_failed = True
            give_up(error)
            with contextlib.suppress(Exception):  # it may well fail in the same way
                stop()

    for name in (name for name in vars(type(callback)) if name.startswith("on_")):
        hook = getattr(callback, name)
        setattr(callback, name, functools.wraps(hook)(functools.partial(guarded, hook)))


def opening(options: Options) -> Options:
    """A script's own options stand. If they have no run_dir, they get ours."""
    global script_protects
    left_out = settings.given().left_out
    for gpu in _gpus_in_use().intersection(left_out) if left_out else ():
        raise SystemExit(
            f"corechecker run: the job has chosen {gpu}, which is left out. It must keep to the "
            "GPUs that it is given, so remove settings such as gpu_ids or CUDA_VISIBLE_DEVICES."
        )
    if options.on_finding is not _ours:
        script_protects = True
        for make_way in yielding:
            make_way()
    if folder := settings.given().prometheus_dir:
        notices.export_from_job(folder)
    flags = settings.given().options
    if overruled := [name for name, value in flags.items() if getattr(options, name) != value]:
        text = "corechecker run: the script opens its own checker, and that decides %s."
        LOG.warning(text, ", ".join(overruled))
    return dataclasses.replace(options, run_dir=options.run_dir or settings.given().run_dir)


def opened(first_step: int | None) -> Listener:
    note(journal.Opened(ranks=world_size()))
    _plant(resumed_step if first_step is None else first_step)
    return _Follower(counts_from_0=first_step is None)


def misfit(global_batch: int, model_parallel: int) -> None:
    note(journal.Misfit(call=next(calls), global_batch=global_batch, model_parallel=model_parallel))


def resume_at(step: int) -> None:
    global resumed_step, next_step
    resumed_step = next_step = step


def resumed(step: int, path: str | None, global_batch: int, replicas: int) -> None:
    """``Checkpoints`` has resumed, which shows that the script can be restarted."""
    resume_at(step)
    model_parallel = max(1, world_size() // replicas)
    note(
        journal.Training(
            call=next(calls),
            step=step,
            checkpoint=path,
            global_batch=global_batch,
            model_parallel=model_parallel,
        )
    )


class _Follower(Listener):
    def __init__(self, *, counts_from_0: bool) -> None:
        self._counts_from_0 = counts_from_0
        self._has_checked = self._has_stopped = False
        self._told: set[tuple[object, ...]] = set()

    def step_ended(self, verdict: Verdict) -> None:
        global next_step, was_stopped
        step = verdict.step + (resumed_step if self._counts_from_0 else 0)
        own_saves.SAVES.step_ended(verdict)
        news: list[journal.Entry] = []
        for found in _found(verdict, step) if verdict.findings else ():
            if (key := (found.device, found.tied, found.stops, *found.sms)) not in self._told:
                self._told.add(key)
                news.append(found)
        stops = verdict.stops and bool(verdict.findings)
        # After a finding, this tells the launcher that the script has caught it and trains on.
        goes_on = self._has_stopped and not verdict.inference
        if goes_on or (verdict.checked and not (self._has_checked or self._has_stopped or stops)):
            self._has_checked, self._has_stopped = True, False
            news.append(journal.Checked())
        self._has_stopped |= stops
        next_step, was_stopped = step + (not verdict.inference), self._has_stopped
        if news:
            note(*news)
        if _planted and not verdict.inference:
            _plant(step + 1)


def _found(verdict: Verdict, step: int) -> Iterator[journal.Found]:
    per_node, blamed = local_ranks(world_size()), verdict.blamed
    for device, (first, *_) in verdict.by_device().items():
        node = first.rank // per_node
        yield journal.Found(
            step=step,
            device=device,
            host=first.host,
            sms=verdict.report.faulty_sms.get(device, []),
            tied=device not in blamed,
            stops=verdict.stops,
            here=first.host == socket.gethostname() and node == this_rank() // per_node,
            node=node,
            nodes=max(1, world_size() // per_node),
        )


def _own_gpu() -> str:
    if torch.cuda.is_available():
        return _id(torch.cuda.current_device())
    return identity.simulated_id(this_rank())


def _gpus_in_use() -> set[str]:
    """One process may spread its model over several."""
    indices = filter(torch.cuda.memory_allocated, range(torch.cuda.device_count()))
    return {_own_gpu(), *map(_id, indices)}


def _id(index: int) -> str:
    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def _plant(step: int) -> None:
    """Starts the faults of this process's GPU that are due by this step."""
    for planted in [each for each in _planted if each.from_step <= step]:
        _planted.remove(planted)
        if planted.device in (None, _own_gpu()):
            _faults.enter_context(inject(fault_of(planted.fields)))
