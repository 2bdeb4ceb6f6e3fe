"""Follows every checker of a job's process, whoever opened it: for the journal, and --inject."""

import atexit
import contextlib
import dataclasses
import itertools
import os
import socket
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, cast

import torch
import torch.distributed as dist

from corechecker import identity
from corechecker.checker import Checker, listen
from corechecker.distributed import is_distributed, this_rank
from corechecker.faults import Fault, inject
from corechecker.options import Keywords, Options
from corechecker.records import journal
from corechecker.records.findings import Finding, Report
from corechecker.recovery.errors import ResumeError
from corechecker.reporting.announcer import LOG
from corechecker.runtime.result import StepResult
from corechecker.supervisor import settings

yielding: list[Callable[[], None]] = []
"""Called before the script opens a checker of its own, so that ours can make way."""

script_protects = False

calls = itertools.count()
"""Numbers the process's loops that can be resumed."""

resumed_step = 0
"""Where ``Checkpoints`` last resumed."""

_planted = list(settings.given().planted)
_faults = contextlib.ExitStack()
atexit.register(_faults.close)


def keywords() -> Keywords:
    """For a checker that we open."""
    given = settings.given()
    return cast(Keywords, {**given.options, "run_dir": given.run_dir, "on_finding": _ours})


def _ours(finding: Finding) -> None:
    """As ``on_finding``, it tells our checkers from the script's."""


def world_size() -> int:
    return dist.get_world_size() if is_distributed() else 1


def note(*records: journal.Record) -> None:
    try:
        journal.append(Path(settings.given().journal), *records)
    except OSError as error:
        LOG.error("corechecker run will not learn what this rank did: %s", error)


def open_checker(
    make: Callable[..., None], checker: Checker, model: Any, options: Options, **kwargs: Any
) -> None:
    """A script's own options stand. If they have no run_dir, they get ours."""
    global script_protects
    if options.on_finding is not _ours:
        script_protects = True
        for make_way in yielding:
            make_way()
    flags = settings.given().options
    if overruled := [name for name, value in flags.items() if getattr(options, name) != value]:
        text = "corechecker run: the script opens its own checker, and that decides %s."
        LOG.warning(text, ", ".join(overruled))
    options = dataclasses.replace(options, run_dir=options.run_dir or settings.given().run_dir)
    make(checker, model, options, **kwargs)
    first_step = kwargs.get("first_step")
    listen(checker, _Follower(options, counts_from_0=first_step is None))
    note(journal.Opened(ranks=world_size()))
    _plant(resumed_step if first_step is None else first_step)


def resume(method: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Wraps ``Checkpoints.resume`` and ``choose``, which show that the script can be restarted."""
    global resumed_step
    batch, replicas = kwargs.get("global_batch"), kwargs.get("data_parallel") or world_size()
    try:
        start = method(*args, **kwargs)
    except ResumeError:
        if isinstance(batch, int) and batch % replicas:
            model_parallel = max(1, world_size() // replicas)
            note(
                journal.Misfit(call=next(calls), global_batch=batch, model_parallel=model_parallel)
            )
        raise
    resumed_step = start.step
    training = journal.Training(
        call=next(calls),
        step=start.step,
        checkpoint=start.path and str(start.path),
        global_batch=start.data_parallel * start.micro_batch * start.accumulation,
        model_parallel=max(1, world_size() // start.data_parallel),
    )
    note(training)
    return start


class _Follower:
    """A listener."""

    def __init__(self, options: Options, *, counts_from_0: bool) -> None:
        self._options, self._counts_from_0 = options, counts_from_0
        self._has_checked = False
        self._told: set[tuple[object, ...]] = set()

    def step_ended(self, result: StepResult) -> None:
        step = result.step + (resumed_step if self._counts_from_0 else 0)
        if result.findings:
            self._tell(result, step)
        if result.checked and not self._has_checked:
            self._has_checked = True
            note(journal.Checked())
        if _planted and not result.inference:
            _plant(step + 1)

    def closed(self, report: Report) -> None:
        """The faults stay, as a GPU's do."""

    def _tell(self, result: StepResult, step: int) -> None:
        unresolved = any("unresolved" in counts for counts in result.totals.values())
        stops = bool(self._options.on_fault == "raise" or unresolved or result.problems)
        by_device: dict[tuple[str, int], list[Finding]] = {}
        for finding in result.findings:
            by_device.setdefault((finding.device, finding.rank), []).append(finding)
        news = []
        for (device, _), findings in by_device.items():
            found = _found(findings, step, result.faulty_sms.get(device, []), stops)
            if (key := (device, found.tied, stops, *found.sms)) not in self._told:
                self._told.add(key)
                news.append(found)
        if news:
            note(*news)


def _found(findings: Sequence[Finding], step: int, sms: list[int], stops: bool) -> journal.Found:
    first, per_node = findings[0], int(os.environ.get("LOCAL_WORLD_SIZE", world_size()))
    node = first.rank // per_node
    return journal.Found(
        step=step,
        device=first.device,
        host=first.host,
        sms=sms,
        tied=not sms and all(each.tied_with for each in findings),
        stops=stops,
        here=first.host == socket.gethostname() and node == this_rank() // per_node,
        node=node,
        nodes=max(1, world_size() // per_node),
    )


def _plant(step: int) -> None:
    """Starts the faults of this process's GPU that are due by this step."""
    for planted in [each for each in _planted if each.from_step <= step]:
        _planted.remove(planted)
        if torch.cuda.is_available():
            mine = f"GPU-{torch.cuda.get_device_properties(torch.cuda.current_device()).uuid}"
        else:
            mine = identity.simulated_id(this_rank())
        if planted.device in (None, mine):
            _faults.enter_context(inject(Fault(**planted.fields)))
