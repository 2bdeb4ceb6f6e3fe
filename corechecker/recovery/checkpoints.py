"""``Checkpoints``: saves that keep the checker's record, and resumes that go by it."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import json
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import torch.distributed as dist
from torch import nn

from corechecker import supervision
from corechecker.datatypes.fault import is_whole
from corechecker.formats import parse_json
from corechecker.record import manifest
from corechecker.record.manifest import Contents, Framework
from corechecker.recovery import digests, selection
from corechecker.recovery.collective import PATIENCE, World
from corechecker.recovery.errors import ResumeError, SaveError, refusing
from corechecker.recovery.start import Start
from corechecker.recovery.state import extra as extra_state
from corechecker.recovery.state.extra import Stateful
from corechecker.recovery.state.pytorch import TorchState
from corechecker.recovery.store import Store, is_ours, saving
from corechecker.recovery.tracking import doubt
from corechecker.reporting.messages import LOG

if TYPE_CHECKING:
    from corechecker.recovery.state.megatron import MegatronState

Model = nn.Module | Sequence[nn.Module]
PathLike = str | os.PathLike[str]
State: TypeAlias = "TorchState | MegatronState"


class Checkpoints:
    """The checkpoints of one training job. All ranks make the same calls, and see the same folder.

    It hears every checker of the process, whether that was opened before it or after.

    Args:
        keep: After each save, delete all but this many. The last trustworthy one stays as well.
    """

    def __init__(self, directory: PathLike, *, keep: int | None = None) -> None:
        if (
            not isinstance(directory, str | os.PathLike)
            or directory == ""
            or "://" in str(directory)
        ):
            raise ValueError(f"Checkpoints takes the path of a mounted folder, not {directory!r}.")
        _require(1, keep=keep)
        self._store = Store(Path(directory).expanduser().absolute())
        self._keep = keep
        self._finish: Callable[[], None] | None = None
        self._thread = concurrent.futures.ThreadPoolExecutor(1, "corechecker-save")
        self._side_group: tuple[object, dist.ProcessGroup] | None = None

    def save(
        self,
        model: Model,
        optimizer: Any,
        *,
        step: int,
        global_batch: int,
        samples: int | None = None,
        micro_batch: int | None = None,
        data_parallel: int | None = None,
        scheduler: Stateful | None = None,
        extra: Mapping[str, Stateful] | None = None,
        config: Any = None,
        asynchronous: bool = False,
    ) -> Path:
        """Writes a new checkpoint, and returns its folder. It never overwrites one.

        Args:
            step: The optimizer steps taken so far, in all runs.
            global_batch: The samples in one optimizer step, over all ranks.
            samples: The samples consumed so far, if not ``global_batch`` in every step.
            micro_batch: A resume goes no higher, unless it is told to.
            data_parallel: The ranks that split the batch, where the model does not show it.
            extra: More objects with ``state_dict`` and ``load_state_dict``, by name.
            config: Anything that JSON can hold.
            asynchronous: Return once the state is copied to the host's memory. See ``wait``.

        Raises:
            SaveError: This save failed, or the asynchronous one before it did.
        """
        self.wait()
        world = World()
        with world.together():
            _require(0, step=step, samples=samples)
            _require(1, global_batch=global_batch, micro_batch=micro_batch)
            state, small = _open(model, optimizer, scheduler, extra)
            contents = Contents(
                kind=state.kind,
                step=int(step),
                samples=self._store.samples(step, global_batch, samples),
                global_batch=int(global_batch),
                micro_batch=micro_batch and int(micro_batch),
                topology=_topology(state, world, data_parallel),
                model=state.dimensions(),
            )
            packed = {name: extra_state.pack(each.state_dict()) for name, each in small.items()}
            encoded = _encoded(config)
        folder, record = self._store.open(contents, world, _listed(model))
        with saving(folder, world):
            files = world.combine(lambda: packed, functools.partial(extra_state.write, folder))
            if encoded is not None:
                files |= world.on_rank0(lambda: digests.write(folder / manifest.CONFIG, encoded))
            write = state.begin_save(folder, world, asynchronous=asynchronous)

        def finish(world: World) -> None:
            try:
                with saving(folder, world):
                    written = files | write(world)
                    self._store.seal(folder, contents, record, written, world, adopted=False)
                self._prune(world)
            except Exception as error:
                if asynchronous:  # nobody may ever wait for the last save
                    LOG.error("An asynchronous save failed: %s", error)
                raise

        if not asynchronous:
            finish(world)
        elif state.writes_in_thread:
            self._finish = self._thread.submit(finish, self._side_world(world)).result
        else:
            self._finish = functools.partial(finish, world)
        return folder

    def wait(self) -> None:
        """Returns once an asynchronous save is on the disk, or raises its SaveError."""
        finish, self._finish = self._finish, None
        if finish is not None:
            finish()

    def resume(
        self,
        model: Model,
        optimizer: Any,
        *,
        global_batch: int,
        micro_batch: int | None = None,
        data_parallel: int | None = None,
        scheduler: Stateful | None = None,
        extra: Mapping[str, Stateful] | None = None,
        path: PathLike | None = None,
        allow_suspect: bool = False,
        start_afresh: bool = False,
    ) -> Start:
        """Loads the newest checkpoint that is whole and not suspect, and says which that was.

        Args:
            micro_batch: The largest that fits in memory. By default, no larger than it was.
            path: Consider only this checkpoint.
            allow_suspect: Do not pass over suspect checkpoints.
            start_afresh: If there is none to take, load nothing and return step 0.

        Raises:
            ResumeError: It was refused, and the model and the optimizer are as they were.
        """
        world = World()
        with refusing("This run cannot resume"), world.together():
            _require(1, global_batch=global_batch, micro_batch=micro_batch)
            state, small = _open(model, optimizer, scheduler, extra)
            topology = _topology(state, world, data_parallel)
        modules = _listed(model)
        taken = self._choose(world, state.kind, path, allow_suspect, start_afresh)
        start = taken.start(world, global_batch, micro_batch, topology["data_parallel"])
        if (folder := start.path) is not None:
            with refusing(f"{folder} cannot be loaded"):
                states = extra_state.read(folder, small, world)
                load = state.begin_load(folder, world)
            with extra_state.restoring(small, states, world):
                try:
                    load()
                except Exception as error:
                    raise ResumeError(
                        f"{folder} was whole and fitted, but loading it failed: {error} The model "
                        "and the optimizer may be partly overwritten: resume again."
                    ) from error
            self._store.trust.loaded(taken, modules)
            return self._begin(start, world)
        if doubt.is_on(modules):
            for module in modules:
                module.zero_grad()  # they are those of the faulty step
        has_state = state.kind != "torch" or any(each.state for each in _listed(optimizer))
        if not self._store.trust.afresh(taken, modules, has_state=has_state):
            start = dataclasses.replace(start, trust="suspect")
        return self._begin(start, world)

    def choose(
        self,
        *,
        global_batch: int,
        micro_batch: int | None = None,
        data_parallel: int | None = None,
        path: PathLike | None = None,
        allow_suspect: bool = False,
        start_afresh: bool = False,
    ) -> Start:
        """Like ``resume``, for checkpoints that other code loads: hand it the result's ``path``."""
        world = World()
        with refusing("This run cannot resume"):
            _require(1, global_batch=global_batch, micro_batch=micro_batch)
            _require(1, data_parallel=data_parallel)
        taken = self._choose(world, None, path, allow_suspect, start_afresh)
        start = taken.start(world, global_batch, micro_batch, data_parallel or world.size)
        self._store.trust.offered(taken)
        return self._begin(start, world)

    def adopt(
        self, path: PathLike, *, step: int, global_batch: int, samples: int | None = None
    ) -> None:
        """Gives a manifest to a checkpoint that other code has just saved, before the next step.

        Raises:
            SaveError: It is incomplete, or its optimizer is in a Megatron format that cannot be
                resharded.
        """
        self.wait()
        _require(0, step=step, samples=samples)
        _require(1, global_batch=global_batch)
        world = World()
        self._store.adopt(self._store.locate(path), world, step, global_batch, samples)
        self._prune(world)

    def _begin(self, start: Start, world: World) -> Start:
        if launcher := supervision.current():
            batch = start.data_parallel * start.micro_batch * start.accumulation
            launcher.resumed(
                start.step, str(start.path) if start.path else None, batch, start.data_parallel
            )
        return self._store.begin(start, world)

    def _prune(self, world: World) -> None:
        if self._keep is not None:
            self._store.prune(world, keep=self._keep, ours=is_ours)

    def _choose(
        self,
        world: World,
        kind: Framework | None,
        path: PathLike | None,
        allow_suspect: bool,
        start_afresh: bool,
    ) -> selection.Choice:
        with contextlib.suppress(SaveError):  # it was logged, and the checkpoint before it will do
            self.wait()
        with refusing(f"path={path!r} cannot be used"):
            only = None if path is None else self._store.locate(path)
        return self._store.choose(
            world, kind=kind, only=only, allow_suspect=allow_suspect, start_afresh=start_afresh
        )

    def _side_world(self, world: World) -> World:
        """Another thread needs a group of its own, or its messages would mix with training's."""
        if world.size == 1:
            return world
        if self._side_group is None or self._side_group[0] is not dist.group.WORLD:
            self._side_group = dist.group.WORLD, dist.new_group(backend="gloo", timeout=PATIENCE)
        return World(self._side_group[1])


def _listed(given: Any) -> list[Any]:
    return list(given) if isinstance(given, list | tuple) else [given]


def _open(
    model: Model, optimizer: Any, scheduler: Stateful | None, extra: Mapping[str, Stateful] | None
) -> tuple[State, dict[str, Stateful]]:
    modules = _listed(model)
    if not modules or not all(isinstance(module, nn.Module) for module in modules):
        raise TypeError(f"The model must be an nn.Module or a list, not {type(model).__name__}.")
    given = extra_state.named(extra or {}, scheduler)
    state: State
    megatron = sys.modules.get("megatron.core.optimizer.optimizer")
    if megatron and isinstance(optimizer, megatron.MegatronOptimizer):
        from corechecker.recovery.state.megatron import MegatronState

        state = MegatronState(modules, optimizer)
        given = state.stateful(given)
    else:
        state = TorchState(modules, _listed(optimizer))
    return state, given | extra_state.generators(modules)


def _topology(state: State, world: World, data_parallel: int | None) -> dict[str, int]:
    _require(1, data_parallel=data_parallel)
    if data_parallel is None:
        return state.topology(world.size)
    if world.size % data_parallel:
        raise ValueError(f"data_parallel={data_parallel} does not divide the {world.size} ranks.")
    return state.topology(world.size) | {"data_parallel": int(data_parallel)}


def _require(lowest: int, **numbers: object) -> None:
    for name, number in numbers.items():
        optional = name not in ("step", "global_batch")
        if not is_whole(number, lowest) and not (optional and number is None):
            raise ValueError(f"{name} must be an integer of {lowest} or more, not {number!r}.")


def _encoded(config: Any) -> bytes | None:
    if config is None:
        return None
    try:
        parse_json(encoded := json.dumps(config, indent=1).encode())  # or no resume could read it
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(f"config must be something that JSON can hold: {error}.") from error
    return encoded
