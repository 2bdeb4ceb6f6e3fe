"""One step's calls that our kernels do not compute: each gets a twin, or is counted as left."""

import math
import threading
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from corechecker.checks.coverage import Sites
from corechecker.checks.snapshots import Recorder
from corechecker.checks.twin import twin
from corechecker.checks.twin_schedule import (
    TwinSchedule,
    Window,
    run_seconds,
    size_of,
    twin_seconds,
)
from corechecker.datatypes.op_call import OpCall, tensors_in
from corechecker.datatypes.ops import FULL_NAMES, INDUCTOR_GEMM, MATRIX_KINDS, OPS, OpKind
from corechecker.intercept.layers import Locator, calling_modules, current_phase
from corechecker.options import Options

_PRODUCTS = (OpKind.GEMM, OpKind.PRODUCT)
_TWINNED = (*_PRODUCTS, OpKind.ATTENTION, OpKind.REPEATABLE, OpKind.CUSTOM)
_SKIPPED = (OpKind.REPEATABLE, OpKind.CUSTOM)
_SMALL_OPS = {op for op, name in FULL_NAMES.items() if OPS[name] not in MATRIX_KINDS}
_REPEATABLE = {op for op, name in FULL_NAMES.items() if OPS[name] is OpKind.REPEATABLE}
_FLOATS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)


class Dispute(NamedTuple):
    """A call whose runs differed."""

    op: str
    device: torch.device
    module: nn.Module | None
    phase: str
    shape: tuple[int, ...]
    outcome: str


class OpChecks:
    def __init__(
        self, schedule: TwinSchedule, options: Options, recorder: Recorder, immovable: set[str]
    ) -> None:
        """``immovable`` holds, across steps, the ops whose twins must keep their placement."""
        self.schedule, self.options = schedule, options
        self._recorder, self._immovable = recorder, immovable
        self._profiling = schedule.is_profiling
        self._all_products = options.gemm == "vendor" or schedule.cycle == 1
        self.locator = Locator()
        self.lock = threading.RLock()  # a signal handler may end the step while it is held
        due = FULL_NAMES if self._profiling else schedule.ops_due()
        self.intercepted = _SMALL_OPS.intersection(due)
        """The ops that it must see now, besides the matrix ops. It is replaced, never changed."""

        self.attention_is_due = len(self.intercepted) < len(due)
        self._ordinals: dict[str, int] = defaultdict(int)
        self._windows: dict[str, Window] = {}
        self.window_edges: set[int] = set()
        self._waiting: set[str] = set()  # their windows have yet to open, so calls have no number

        self.gemms_before: dict[str, list[int]] = defaultdict(list)
        self.costs: dict[str, list[float]] = defaultdict(list)
        self.seconds = 0.0
        """In a profiling step: the GEMMs before each site, its twin's seconds, and the step's."""

        self.sites: Sites = defaultdict(int)
        self.unchecked: dict[str, int] = defaultdict(int)
        self.twinned: set[str] = set()
        self.kinds_left: set[OpKind] = set()
        self.disputes: list[Dispute] = []
        self.products = 0
        """The GEMMs that got a twin because all do, and not by the luck of their turn."""

        self._largest: list[tuple[int, str, torch.Tensor]] = []  # of those, with the mark and op

    def use_windows(self) -> None:
        """Has each small op intercepted only between the GEMMs around its due sites."""
        self._windows = {op: x for op, x in self.schedule.windows().items() if op in _REPEATABLE}
        self.window_edges = {edge for window in self._windows.values() for edge in window[:2]}
        self._waiting = set(self._windows)
        self.intercepted = self.intercepted - self._waiting
        self.move_windows(0)

    def move_windows(self, gemms: int) -> None:
        for op, window in self._windows.items():
            if window.opens == gemms:
                self._ordinals[op] = window.ordinal
                self._waiting.discard(op)
                self.intercepted = self.intercepted | {op}
            elif window.closes == gemms:
                self.intercepted = self.intercepted - {op}

    def skips(self, op: str, kind: OpKind) -> bool:
        """Counts a call that needs nothing else, as most do. Any other must go to ``run``."""
        if kind not in _SKIPPED or self._profiling:
            return False
        with self.lock:
            ordinal = self._ordinals[op]
            if skipped := op in self._waiting or not self.schedule.is_due(op, ordinal):
                self._ordinals[op] = ordinal + 1
        return skipped

    def run(self, op_call: OpCall, gemms: int, is_ready: Callable[[torch.device], bool]) -> Any:
        """``gemms`` is how many the step has checked so far."""
        op, kind = op_call.op, op_call.kind
        is_generated = op == INDUCTOR_GEMM and self.schedule.cycle > 0  # in place of checksums
        certain = kind in _PRODUCTS and (self._all_products or is_generated)
        sampled = kind in _TWINNED and not certain and op not in self._waiting
        with self.lock:
            ordinal = self._ordinals[op]
            self._ordinals[op] = ordinal + sampled
        due = certain or (sampled and self.schedule.is_due(op, ordinal))
        if kind is OpKind.REPEATABLE and not (due or self._profiling):
            return op_call.run()
        device, checked, mark = op_call.device, False, None
        if kind is OpKind.UNREPEATABLE:
            self._recorder.excuse(op)
        elif kind in MATRIX_KINDS:
            self._recorder.follow(op)
            # Whether or not it gets a twin, because the name of its backward comes from here.
            mark = self.locator.mark(())
        if due and device is not None and is_ready(device):
            result, checked = self._twin(op_call, device, mark, certain)
        else:
            result = op_call.run()
        with self.lock:
            flops, is_custom = op_call.flops(result), kind is OpKind.CUSTOM
            if self._profiling:
                read, written = size_of(op_call.inputs), size_of(tensors_in(result))
                if is_custom:  # its twin copies the arguments twice
                    written += 2 * read
                self.seconds += (seconds := run_seconds(read, written, flops or 0))
                if sampled:
                    self.costs[op].append(twin_seconds(seconds, read, written))
                    self.gemms_before[op].append(gemms)
            sites = getattr(op_call, "sites", 1)
            if checked:
                self.sites["twin", op, flops] += sites
                self.products += certain
                self.twinned.add(op)
            elif device is not None or is_custom:
                self.kinds_left.add(kind)
                self.leave(op, flops, sites, listed=mark is not None or is_custom)
        return result

    def non_finite(self) -> list[tuple[int, str]]:
        """The mark and op of each of ``products`` that gave NaN or +inf. A mask gives -inf."""
        return [(mark, op) for mark, op, x in self._largest if not x.item() < math.inf]

    def count_checksums(self, op: str, flops: int, calls: int) -> None:
        self.sites["checksum", op, flops] += calls
        self.seconds += calls * run_seconds(0, 0, flops)

    def leave(self, op: str, flops: int | None, sites: int = 1, *, listed: bool = True) -> None:
        """Counts a call with no check, unless a recomputation covers it. Hold ``lock``."""
        if listed:
            self.unchecked[op] += 1
        if self._recorder.running and self._recorder.note(op, flops or 0, sites):
            sites = 0
        self.sites["unchecked", op, flops] += sites

    def list_unchecked(self) -> str:
        """Each op with its number of calls."""
        return ", ".join(f"{op} ({n})" for op, n in sorted(self.unchecked.items()))

    def _twin(
        self, op_call: OpCall, device: torch.device, mark: int | None, certain: bool
    ) -> tuple[Any, bool]:
        spec = op_call.rerun_spec()
        result, outcome = twin(
            replace(spec, placements=1) if op_call.op in self._immovable else spec
        )
        if certain and current_phase() == "forward":
            assert mark is not None
            floats = (x for x in spec.outputs(result) if x.dtype in _FLOATS and x.numel())
            self._largest += [(mark, op_call.op, x.detach().amax()) for x in floats]
        if outcome == "immovable":
            self._immovable.add(op_call.op)
        elif outcome not in ("cleared", "unjudged"):
            if mark is None:
                module, phase = next(calling_modules(), None), current_phase()
            else:
                module, phase = self.locator.locate(mark)
            shape = max((x.shape for x in spec.outputs(result)), key=torch.Size.numel)
            self.disputes.append(Dispute(op_call.op, device, module, phase, tuple(shape), outcome))
        return result, outcome not in ("unjudged", "immovable")
