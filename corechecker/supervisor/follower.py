"""Follows every checker of a job's process, whoever opened it: for the journal, and --inject."""

import dataclasses
import functools
import itertools
import socket
from collections.abc import Iterator

import torch

from corechecker import identity
from corechecker.datatypes.fault import fault_of
from corechecker.distributed import this_rank, world_size
from corechecker.faults import inject
from corechecker.options import Options
from corechecker.record import journal
from corechecker.reporting.launchers import local_ranks
from corechecker.reporting.messages import LOG
from corechecker.runtime.verdict import Listener, Verdict
from corechecker.supervisor import own_saves, settings, worker
from corechecker.supervisor.worker import PROGRESS, note

_calls = itertools.count()  # numbers the loops that resume with ``Checkpoints``
_planted = list(settings.given().planted)


def opening(options: Options) -> Options:
    """A script's own options stand. If they have no run_dir, they get ours."""
    left_out = settings.given().left_out
    for gpu in _gpus_in_use().intersection(left_out) if left_out else ():
        raise SystemExit(
            f"corechecker run: the job has chosen {gpu}, which is left out. It must keep to the "
            "GPUs that it is given, so remove settings such as gpu_ids or CUDA_VISIBLE_DEVICES."
        )
    if options.on_finding is not worker.ours:
        PROGRESS.script_protects = True
        for make_way in worker.yielding:
            make_way()
    if folder := settings.given().prometheus_dir:
        _export_metrics(folder)
    flags = settings.given().options
    if overruled := [name for name, value in flags.items() if getattr(options, name) != value]:
        text = "corechecker run: the script opens its own checker, and that decides %s."
        LOG.warning(text, ", ".join(overruled))
    return dataclasses.replace(options, run_dir=options.run_dir or settings.given().run_dir)


def opened(first_step: int | None) -> Listener:
    note(journal.Opened(ranks=world_size()))
    _plant(PROGRESS.resumed_step if first_step is None else first_step)
    return _Follower(counts_from_0=first_step is None)


def misfit(global_batch: int, model_parallel: int) -> None:
    call = next(_calls)
    note(journal.Misfit(call=call, global_batch=global_batch, model_parallel=model_parallel))


def resumed(step: int, path: str | None, global_batch: int, replicas: int) -> None:
    """``Checkpoints`` has resumed, which shows that the script can be restarted."""
    PROGRESS.resumed_step = PROGRESS.next_step = step
    note(
        journal.Training(
            call=next(_calls),
            step=step,
            checkpoint=path,
            global_batch=global_batch,
            model_parallel=max(1, world_size() // replicas),
        )
    )


class _Follower(Listener):
    def __init__(self, *, counts_from_0: bool) -> None:
        self._counts_from_0, self._has_checked = counts_from_0, False
        self._told: set[tuple[object, ...]] = set()

    def step_ended(self, verdict: Verdict) -> None:
        offset = PROGRESS.resumed_step if self._counts_from_0 else 0
        step, stops = verdict.step + offset, verdict.stops and bool(verdict.findings)
        news: list[journal.Entry] = []
        for found in _found(verdict, step) if verdict.findings else ():
            if (key := (found.device, found.tied, found.stops, *found.sms)) not in self._told:
                self._told.add(key)
                news.append(found)
        # After a finding, this tells the launcher that the script has caught it and trains on.
        goes_on = PROGRESS.was_stopped and not verdict.inference
        PROGRESS.was_stopped = stops or (PROGRESS.was_stopped and verdict.inference)
        if goes_on or (verdict.checked and not (self._has_checked or PROGRESS.was_stopped)):
            self._has_checked = True
            news.append(journal.Checked())
        if stops or verdict.vouches:
            clean = verdict.report.last_clean_step if stops else verdict.settled_step
            own_saves.judge(None if clean is None else clean + offset)
        if news:
            note(*news)
        if not verdict.inference:
            PROGRESS.next_step = step + 1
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


@functools.cache
def _export_metrics(folder: str) -> object:
    """The job goes on if that fails. The cache keeps the registry alive."""
    try:
        from prometheus_client import CollectorRegistry

        from corechecker.integrations.prometheus import export_metrics

        export_metrics(registry=(registry := CollectorRegistry()), textfile_dir=folder)
    except (ImportError, ValueError) as error:
        LOG.warning("corechecker run: this rank writes no metrics: %s", error)
        return None
    return registry


def _own_gpu() -> str:
    if torch.cuda.is_available():
        return identity.cuda_id(torch.cuda.current_device())
    return identity.simulated_id(this_rank())


def _gpus_in_use() -> set[str]:
    """One process may spread its model over several."""
    indices = filter(torch.cuda.memory_allocated, range(torch.cuda.device_count()))
    return {_own_gpu(), *map(identity.cuda_id, indices)}


def _plant(step: int) -> None:
    """Starts the faults of this process's GPU that are due by this step."""
    for planted in [each for each in _planted if each.from_step <= step]:
        _planted.remove(planted)
        if planted.device in (None, _own_gpu()):
            worker.faults.enter_context(inject(fault_of(planted.fields)))
