"""Follows ``save_state`` and ``load_state``, and keeps the global batch of a script that uses them.

The script's loop is its own, so only it can load a checkpoint. It counts batches and may
accumulate by hand, so on fewer ranks it is the loader's batch that grows, and every count stays.
"""

import atexit
import contextlib
import dataclasses
import math
import os
import sys
import weakref
from collections.abc import Callable
from fractions import Fraction
from pathlib import Path
from typing import Any

from torch.utils.data import SequentialSampler

from corechecker.record import journal
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.journal import Found, Training, only
from corechecker.record.manifest import Contents
from corechecker.recovery.errors import ResumeError
from corechecker.supervisor import follower, keeper, rollback, settings, worker
from corechecker.supervisor.succession import SCRIPT, Past, warn, warn_of_batch, warn_of_samples
from corechecker.supervisor.worker import PROGRESS


@dataclasses.dataclass
class _Run:
    """What is known of one Accelerator."""

    earlier: Training | None
    """The run of this script that a finding has stopped."""

    loader_batch: int | None = None  # of the first loader, over all ranks
    growth: Fraction = Fraction(1)  # of each rank's batch
    more_ranks: int = 0  # how many it had, beyond those that it has
    keeper: "keeper.Keeper | None" = None
    start: Checkpoint | None = None
    has_loaded = has_stepped = has_begun = False


_runs: weakref.WeakKeyDictionary[Any, _Run] = weakref.WeakKeyDictionary()


def _run(accelerator: Any) -> _Run:
    if accelerator not in _runs:
        job = journal.current_job(journal.read_folder(Path(settings.given().run_dir)))
        loops = [each for each in journal.interrupted(job) if each.script == SCRIPT]
        loops = [each for each in loops if str(each.folder).endswith(rollback.SUFFIX)]
        _runs[accelerator] = _Run(loops[-1] if loops and any(only(Found, job)) else None)
    return _runs[accelerator]


def prepare_loader(
    original: Callable[..., Any], accelerator: Any, /, data_loader: Any, *args: Any, **kwargs: Any
) -> Any:
    """The first loader that a script prepares gives its batch, and all grow in one proportion."""
    if PROGRESS.in_trainer or getattr(data_loader, "_is_accelerate_prepared", False):
        return original(accelerator, data_loader, *args, **kwargs)
    run, ranks = _run(accelerator), 1 if accelerator.split_batches else accelerator.num_processes
    size = getattr(getattr(data_loader, "batch_sampler", None), "batch_size", None)
    if run.loader_batch is None:
        run.loader_batch = (size or 1) * ranks
        if run.earlier and size and run.earlier.global_batch != _global_batch(accelerator):
            _keep_batch(accelerator, run, run.earlier.global_batch, ranks)
            sampler = data_loader.sampler
            if not (isinstance(sampler, SequentialSampler) or accelerator.use_seedable_sampler):
                warn_of_samples("without use_seedable_sampler, their order depends on the ranks")
    if size and run.growth != 1:
        data_loader.batch_sampler.batch_size = math.ceil(size * run.growth)
        if data_loader.batch_size is not None:
            vars(data_loader)["batch_size"] = math.ceil(size * run.growth)
    return original(accelerator, data_loader, *args, **kwargs)


def _keep_batch(accelerator: Any, run: _Run, wanted: int, ranks: int) -> None:
    together, spare = divmod(wanted, accelerator.gradient_accumulation_steps)
    if spare or together % ranks:
        follower.misfit(together, model_parallel=1)
        raise ResumeError(f"This job cannot keep its global batch of {wanted} on {ranks} ranks.")
    run.growth, run.loader_batch = Fraction(together, run.loader_batch), together
    run.more_ranks = int(ranks * run.growth) - ranks
    warn_of_batch(wanted, f"a batch of {together // ranks} on each rank")


def _global_batch(accelerator: Any) -> int:
    batch = _run(accelerator).loader_batch or accelerator.num_processes
    return int(batch * accelerator.gradient_accumulation_steps)


def step_scheduler(original: Callable[..., None], ours: Any, /, *args: Any, **kwargs: Any) -> None:
    """Accelerate steps a scheduler once for each rank, so the lost ranks' steps are made up."""
    more = next((r.more_ranks for each, r in _runs.items() if ours in each._schedulers), 0)
    inner = ours.scheduler
    before = getattr(inner, "last_epoch", None)
    original(ours, *args, **kwargs)
    if ours.step_with_optimizer and getattr(inner, "last_epoch", None) != before:
        for _ in range(more):
            if inner.last_epoch < getattr(inner, "total_steps", sys.maxsize):
                inner.step(*args, **kwargs)


def backward(original: Callable[..., Any], accelerator: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not PROGRESS.in_trainer and not (run := _run(accelerator)).has_stepped:
        run.has_stepped = True
        if run.more_ranks and accelerator._schedulers:
            warn(
                "corechecker run steps the scheduler as often as before. If the script multiplies "
                "its length by num_processes, it will end early."
            )
        if run.earlier and not run.has_loaded:
            _starting_over(run.earlier)
    return original(accelerator, *args, **kwargs)


def _starting_over(earlier: Training) -> None:
    given, folder = settings.given(), Path(str(earlier.folder))
    is_our_restart = bool(only(Found, journal.read([Path(given.journal)])))
    if is_our_restart and not given.restart_anyway and rollback.sound(rollback.kept_in(folder)):
        raise ResumeError(
            f"This script has not called load_state, so it would start over. "
            f"{keeper.advice(folder)} To start over, run the same command again."
        )
    warn("corechecker run starts from scratch: the script has loaded no checkpoint.")


def load(
    original: Callable[..., Any],
    accelerator: Any,
    /,
    input_dir: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if PROGRESS.in_trainer:
        return original(accelerator, input_dir, *args, **kwargs)
    run = _run(accelerator)

    def vouch(models: object, folder: Any) -> None:
        path = Path(folder).expanduser().absolute()
        stores = [Path(str(each.folder)) for each in (run.earlier, run.keeper) if each]
        run.start = start = keeper.vouch(path, *stores)
        saved = start.contents.global_batch if start else None
        if saved not in (None, now := _global_batch(accelerator)):
            text = f"{path} was trained with a global batch of {saved}, and this run's is {now}."
            if run.earlier or settings.given().left_out:
                raise ResumeError(f"{text} Change the batch size to match.")
            warn(f"corechecker run: {text}")

    if input_dir is not None:  # it may have been moved, which Accelerate would only call missing
        vouch(None, input_dir)
        output = original(accelerator, input_dir, *args, **kwargs)
    else:
        with accelerator.register_load_state_pre_hook(vouch):
            output = original(accelerator, None, *args, **kwargs)
    run.has_loaded = True
    if run.start is not None:
        if not run.has_stepped:
            PROGRESS.resumed_step = PROGRESS.next_step = run.start.step
        _begin(accelerator, run, run.start.path.parent)
    return output


def save(
    original: Callable[..., Any],
    accelerator: Any,
    /,
    output_dir: Any = None,
    *args: Any,
    **kwargs: Any,
) -> Any:
    if PROGRESS.in_trainer:
        return original(accelerator, output_dir, *args, **kwargs)
    run, project = _run(accelerator), accelerator.project_configuration
    is_named = not project.automatic_checkpoint_naming
    if (output_dir if is_named else project.project_dir) is None:  # which Accelerate refuses
        return original(accelerator, output_dir, *args, **kwargs)
    numbered = "checkpoints", f"checkpoint_{project.iteration}"
    path = (Path(output_dir) if is_named else Path(project.project_dir, *numbered)).absolute()
    if not run.has_begun:
        series = path.parent if rollback.is_numbered(path) else path
        _begin(accelerator, run, rollback.beside(series))
    if run.keeper is None:
        return original(accelerator, output_dir, *args, **kwargs)
    with run.keeper.making_way(path) if is_named else contextlib.nullcontext():
        before = _stamps(path)
        output = original(accelerator, output_dir, *args, **kwargs)
    files = [file for file, stamp in _stamps(path).items() if before.get(file) != stamp]
    contents = Contents(
        step=PROGRESS.next_step,
        global_batch=_global_batch(accelerator),
        topology={"world_size": accelerator.num_processes},
    )
    run.keeper.keep(path, contents, filter(_is_rank_0s, files))
    run.keeper.prune()
    return output


def _is_rank_0s(file: Path) -> bool:
    """The other ranks may still be writing their generators' states."""
    return not file.name.startswith("random_states_") or file.stem == "random_states_0"


def _stamps(folder: Path) -> dict[Path, tuple[int, int]]:
    stamps = {}
    for file in filter(Path.is_file, folder.rglob("*")):
        with contextlib.suppress(OSError):
            status = file.stat()
            stamps[file] = status.st_size, status.st_mtime_ns
    return stamps


def _begin(accelerator: Any, run: _Run, folder: Path) -> None:
    """At the first save or load, which shows that the script can be resumed."""
    if accelerator.is_main_process:
        if run.keeper is not None:
            run.keeper.stop()
        run.keeper = keeper.Keeper(folder, accelerator._models, run.start)
    had_begun, run.has_begun = run.has_begun, True
    if accelerator.is_local_main_process and not had_begun:
        begun = (past := Past(folder)).beginning(
            step=run.start.step if run.start else 0,
            checkpoint=str(run.start.path) if run.start else None,
            global_batch=_global_batch(accelerator),
            model_parallel=1,
        )
        worker.note(begun)
        atexit.register(_end, past, os.getpid())


def _end(past: Past, process: int) -> None:
    """Nothing tells of such a loop's end but that its script has raised no error."""
    if os.getpid() == process and not (hasattr(sys, "last_value") or PROGRESS.was_stopped):
        past.note_end()
