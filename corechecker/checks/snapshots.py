"""Records each run of a checkpointed call, for the recompute check.

A run leaves snapshots of its arguments, of what goes into each module and each dense GEMM, and of
its result. Their fingerprints stay on the device until the step ends.

Most snapshots feed a later one, which an error in them reaches too. The first step fingerprints
them all, and learns from autograd's graph which those are. Later steps leave them out.
"""

import contextlib
import functools
import itertools
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Iterator, Sequence, Set
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from corechecker import torch_private
from corechecker.checks.rerun import Conditions
from corechecker.checks.weights import Weights
from corechecker.datatypes.op_call import default_generator, tensors_in, version_of
from corechecker.devices.fingerprints import fingerprint
from corechecker.intercept.cuda_graphs import is_making_graph
from corechecker.intercept.hooks import Function, Observer
from corechecker.intercept.overrides import bypassed
from corechecker.intercept.threads import is_alone

ARGUMENT, RESULT = "argument", "result"

SAMPLE = 256
"""The values that are kept of an argument, to tell rounding from damage."""

LARGEST_STATE = 1 << 16
"""A buffer of more elements is taken for weights or a table, and is known by its version alone."""

_WATCHED = frozenset({bool, int, float, str, torch.Generator})

Key = tuple[Hashable, int]
"""What a snapshot is of, and how many such the run has had before."""


class SnapshotPlan(NamedTuple):
    """What a step has learnt for later ones."""

    left_out: Set[Key]  # they need no fingerprint
    absent: Set[Key]  # they had no tensor of their own


class Taken(NamedTuple):
    """The part of a snapshot that is not there if it is left out."""

    fingerprint: Tensor
    metadata: tuple[torch.Size, torch.dtype, torch.device]  # it must be equal for a comparison
    site: tuple[object, ...]  # what like snapshots of like checkpoints have in common
    sources: Sequence[Key]  # while learning: the nearest earlier snapshots that feed it
    sample: Tensor | None  # of an argument
    draws: Tensor  # the state of its device's generator


@dataclass(slots=True)
class RunSnapshot:
    taken: Taken | None
    entered: int  # how many modules were entered before
    products: int  # a hash of the matrix ops that came before
    calls: int  # how many calls came before
    unrepeatable: str | None  # one of them that may differ from run to run

    # If a module is entered here:
    state: tuple[int, ...] | None = None  # its mode and versions
    scalars: tuple[object, ...] = ()  # among its attributes
    buffers: Sequence[tuple[Tensor, Tensor | None]] = ()  # and the small ones' fingerprints


@dataclass
class CheckpointRun:
    outer: tuple["CheckpointRun", ...]
    """For a forward run inside other checkpoints' runs, those: they get the snapshots too."""

    conditions: Conditions
    snapshots: dict[Key, RunSnapshot] = field(default_factory=dict)
    calls: list[tuple[str, int]] = field(default_factory=list)
    """The op and the FLOPs of each call that no other check covers."""

    seen: dict[Hashable, int] = field(default_factory=dict)
    entered: list[nn.Module] = field(default_factory=list)
    unrepeatable: str | None = None
    is_selective: bool = False  # it may skip ops whose results were saved
    products: int = 0
    generators: list[torch.Generator] = field(default_factory=list)
    draws: list[Tensor] = field(default_factory=list)
    draws_after: list[Tensor] = field(default_factory=list)
    changed_arguments: bool = False
    covered: Counter[tuple[str, int]] = field(default_factory=Counter)
    edges: dict[Hashable, Key | None] | None = None
    """While a recomputation is learnt from: the edges of its graph so far, with their snapshots."""

    @property
    def has_drawn(self) -> bool:
        """Whether the generator of a forward run's device moved, by any thread's doing."""
        return not torch.equal(self.draws[-1], self.draws_after[-1])

    def starts(self) -> dict[torch.Generator, Tensor]:
        """The states from which to run it again. Beside other threads, only those that moved."""
        states = zip(self.generators, self.draws, self.draws_after, strict=True)
        return {each: one for each, one, other in states if is_alone() or not one.equal(other)}

    def sources_of(self, x: Tensor, key: Key) -> list[Key]:
        """Follows the graph back to earlier snapshots. A part that another has seen is left out."""
        try:
            if self.edges is None or x.grad_fn is None:
                return []
        except RuntimeError:  # a view that autograd refuses, since its base has been changed
            return []
        sources, own = [], (x.grad_fn, x.output_nr)
        pending: list[Any] = [] if key[0] == ARGUMENT else [own]
        while pending:
            if (edge := pending.pop()) not in self.edges:
                self.edges[edge] = None
                pending += [each for each in edge[0].next_functions if each[0] is not None]
            elif (source := self.edges[edge]) is not None:
                sources.append(source)
        self.edges[own] = key
        return sources


class Recomputation(NamedTuple):
    """With all that it takes to run it again."""

    forward: CheckpointRun
    again: CheckpointRun
    function: Function
    arguments: Sequence[Any]


class _Stack(threading.local):
    def __init__(self) -> None:
        self.runs: list[CheckpointRun] = []
        self.current: tuple[CheckpointRun, ...] = ()  # the innermost, and its outer ones
        self.last: tuple[Tensor, int, Tensor] | None = None  # with version and fingerprint


class Recorder:
    """For one step."""

    def __init__(self, model: nn.Module, plan: SnapshotPlan | None, on_gpu: bool) -> None:
        """Without a ``plan``, it takes all snapshots and notes their sources."""
        self._model, self._on_gpu = model, on_gpu
        self.on_recomputation: Callable[[Recomputation], None] = lambda each: None
        self._is_learning = plan is None
        self.plan = plan or SnapshotPlan(set(), set())
        self.calls: list[list[CheckpointRun]] = []
        """The runs of each checkpointed call, the forward run first."""

        self.absent: set[Key] = set()
        self.running, self._open = 0, True
        self._stack, self._lock = _Stack(), threading.RLock()
        with unseen():
            self.weights = Weights(model)

    def observe(self) -> Observer:
        runs: list[CheckpointRun] = []
        self.calls.append(runs)
        return functools.partial(self.run, runs)

    def note(self, op: str, flops: int, sites: int) -> bool:
        """Takes a call that has no other check, if it is part of a run."""
        if runs := self._stack.runs:
            runs[-1].calls += [(op, flops)] * sites
        return bool(runs)

    def excuse(self, op: str) -> None:
        for run in self._stack.runs:
            run.unrepeatable = run.unrepeatable or op

    def follow(self, op: str) -> None:
        """Takes every matrix op. Under ``no_grad``, a forward run may choose other kernels."""
        for run in self._stack.current:
            run.products = 0 if run.is_selective else hash((run.products, op))

    def see_gemm(self, op: str, a: Tensor, shape: tuple[int, ...]) -> None:
        is_new = False
        for run in self._stack.current:
            if not run.is_selective:
                name = id(run.entered[-1]) if run.entered else None, shape[2], shape[3]
                is_new = bool(self._snapshot(run, name, a, if_new=not is_new))
                run.products = hash((run.products, op))

    def see_module(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        for run in self._stack.current:
            if snapshot := self._snapshot(run, id(module), args, module):
                _note_state(snapshot, module)
            run.entered.append(module)

    def close(self) -> None:
        self._open = False
        self._unhook()

    @contextlib.contextmanager
    def run(
        self, runs: list[CheckpointRun], given: Sequence[Any], function: Function | None
    ) -> Iterator[Callable[[Any], None]]:
        """With ``runs`` filled in, an Observer."""
        if not self._open or is_making_graph(self._on_gpu):
            yield lambda result: None
            return
        arguments = tensors_in(given)
        conditions = Conditions.now(arguments, self._on_gpu)
        outer = () if runs else self._stack.current
        run = CheckpointRun(outer, conditions, is_selective=torch_private.under_dispatch_mode())
        run.edges = {} if runs and self._is_learning else None
        runs.append(run)
        gpus = dict.fromkeys(x.device for x in arguments if x.is_cuda)
        run.generators = [torch.default_generator, *map(default_generator, gpus)]
        # A function that takes gradients itself is recomputed before its forward run has ended.
        run.draws = run.draws_after = [generator.get_state() for generator in run.generators]
        versions = list(map(version_of, arguments))
        self._stack.last = None  # memory may have changed, whatever the version says
        for argument in arguments:
            self._snapshot(run, ARGUMENT, argument)

        def finished(result: Any) -> None:
            for tensor in tensors_in(result):
                self._snapshot(run, RESULT, tensor)

        self._set_runs([*self._stack.runs, run])
        try:
            yield finished
        finally:
            self._set_runs([other for other in self._stack.runs if other is not run])
            run.edges = self._stack.last = None  # the graph holds activations
            if run is runs[0]:
                run.draws_after = [generator.get_state() for generator in run.generators]
                run.changed_arguments = versions != list(map(version_of, arguments))
            elif function is not None:
                self.on_recomputation(Recomputation(runs[0], run, function, given))

    def _set_runs(self, runs: list[CheckpointRun]) -> None:
        """Those that this thread is in. Modules are seen while any thread is in one."""
        stack, more = self._stack, len(runs) - len(self._stack.runs)
        stack.runs, stack.current = runs, (runs[-1], *runs[-1].outer) if runs else ()
        with self._lock:
            self.running += more
            if not self.running:
                self._unhook()
            elif more > 0 and self._may_hook:
                _HOOKED[:] = [self]
                torch_private.set_global_pre_hook(_entering)

    @functools.cached_property
    def _may_hook(self) -> bool:
        """A global hook would make torch.compile warn, and compile again."""
        return not any(map(torch_private.is_compiled, torch_private.all_modules(self._model)))

    def _unhook(self) -> None:
        if self in _HOOKED:
            torch_private.set_global_pre_hook(None)
            _HOOKED.clear()

    def _snapshot(
        self,
        run: CheckpointRun,
        name: Hashable,
        value: Any,
        module: nn.Module | None = None,
        if_new: bool = False,
    ) -> RunSnapshot | None:
        """Of the first tensor in ``value``. Most calls follow the plan, and never look at it."""
        key = name, run.seen.get(name, 0)
        run.seen[name] = key[1] + 1
        if key in self.plan.absent:
            return None
        taken = None
        if key not in self.plan.left_out:
            tensors = tensors_in(value)
            x = torch_private.local_data(tensors[0]) if tensors else None
            if (
                x is None
                or not x.is_floating_point()
                or x.is_cuda != self._on_gpu
                # Mostly an operand is a module's input, which has its snapshot.
                or (if_new and (x.dim() != 2 or self._is_last(x)))
            ):
                self.absent.add(key)
                return None
            before = type(run.entered[-1]) if run.entered else None
            site = len(run.outer), len(run.snapshots), type(module), before
            with unseen():
                bits, sample = self._fingerprint(x), _sample(x) if name == ARGUMENT else None
                draws = default_generator(x.device).get_state()
            metadata = x.shape, x.dtype, x.device
            taken = Taken(bits, metadata, site, run.sources_of(tensors[0], key), sample, draws)
        so_far = len(run.entered), run.products, len(run.calls), run.unrepeatable
        snapshot = run.snapshots[key] = RunSnapshot(taken, *so_far)
        return snapshot

    def _fingerprint(self, x: Tensor) -> Tensor:
        if self._stack.last is None or not self._is_last(x):
            self._stack.last = x, version_of(x), fingerprint(x)
        return self._stack.last[2]

    def _is_last(self, x: Tensor) -> bool:
        """Whether ``x`` has the very values of the tensor in the last snapshot."""
        if self._stack.last is None:
            return False
        last, version, _ = self._stack.last
        if x.data_ptr() != last.data_ptr() or x.dtype != last.dtype or version_of(x) != version:
            return False
        if x.is_contiguous() and last.is_contiguous():
            return x.numel() == last.numel()
        return (x.shape, x.stride()) == (last.shape, last.stride())


_HOOKED: list[Recorder] = []


def _entering(module: nn.Module, args: tuple[Any, ...]) -> None:
    """Always the same function, or torch.compile would compile anew for each step's hook."""
    if not torch.compiler.is_compiling():
        for recorder in _HOOKED:
            recorder.see_module(module, args)


@contextlib.contextmanager
def unseen() -> Iterator[None]:
    """Hides our own ops from the checks, from dispatch modes and from torch.func."""
    with bypassed(), torch_private.NoDispatchModes(), torch_private.NoTransforms():
        yield


def _sample(x: Tensor) -> Tensor:
    """A piece of a middle row: the first and the last are often padding."""
    x = x.detach()
    if x.dim() and x.numel():
        middle: tuple[int | slice, ...] = *[size // 2 for size in x.shape[:-1]], slice(SAMPLE)
        x = x[middle]
    return x.clone()


def _note_state(snapshot: RunSnapshot, module: nn.Module) -> None:
    parameters, buffers = torch_private.own_tensors(module)
    state = [module.training, *map(version_of, parameters)]
    values = vars(module).values()
    scalars = tuple(itertools.compress(values, map(_WATCHED.__contains__, map(type, values))))
    if torch.Generator in map(type, scalars):  # which no checkpoint restores
        with unseen():
            generators = (x for x in scalars if isinstance(x, torch.Generator))
            state += [hash(generator.get_state().numpy().tobytes()) for generator in generators]
    if buffers:
        state += [*map(version_of, buffers), *map(id, buffers)]
        with unseen():  # they are kept so that no other tensor takes their ids
            present = (x for x in buffers if x is not None)
            snapshot.buffers = [(x, fingerprint(x) if _is_small(x) else None) for x in present]
    snapshot.state, snapshot.scalars = tuple(state), scalars


def _is_small(x: Tensor) -> bool:
    plain = torch_private.local_data(x) is x and not x.is_quantized
    return plain and x.numel() <= LARGEST_STATE and x.untyped_storage().nbytes() > 0
