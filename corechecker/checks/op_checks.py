"""One step's calls that our kernels do not compute: each gets a twin, or is counted as left."""

import math
import threading
from collections import Counter, defaultdict
from collections.abc import Callable, Sized
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import nn

from corechecker.checks.coverage import Coverage
from corechecker.checks.snapshots import Recorder
from corechecker.checks.twin import twin
from corechecker.checks.twin_schedule import TwinSchedule, run_seconds, size_of, twin_seconds
from corechecker.intercept.layers import Locator, calling_modules, current_phase
from corechecker.records.op_call import OpCall, tensors_in
from corechecker.records.ops import FULL_NAMES, INDUCTOR_GEMM, MATRIX_KINDS, OPS, OpKind

_PRODUCTS = (OpKind.GEMM, OpKind.PRODUCT)
_TWINNED = (*_PRODUCTS, OpKind.ATTENTION, OpKind.REPEATABLE, OpKind.CUSTOM)
_SKIPPED = (OpKind.REPEATABLE, OpKind.CUSTOM)
_SMALL_OPS = {op for op, name in FULL_NAMES.items() if OPS[name] not in MATRIX_KINDS}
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
        self,
        *,
        twin_schedule: TwinSchedule,
        all_products: bool,
        immovable: set[str],
        recorder: Recorder,
        locator: Locator,
        is_ready: Callable[[torch.device], bool],
        gemms: Sized,
    ) -> None:
        """``immovable`` holds, across steps, the ops whose twins must keep their placement.

        ``gemms`` grows by one for each GEMM that the step checks.
        """
        self._schedule, self._all_products, self._immovable = twin_schedule, all_products, immovable
        self._recorder, self._locator, self._is_ready = recorder, locator, is_ready
        self._profiling = twin_schedule.is_profiling
        self.attention_is_due = self._profiling or not set(twin_schedule.ops_due()) <= _SMALL_OPS
        self._ordinals: dict[str, int] = defaultdict(int)
        self._gemms, self._lock = gemms, threading.RLock()
        self.waiting: set[str] = set()
        """The ops whose windows have yet to open. Their calls have no number."""

        self.gemms_before: dict[str, list[int]] = defaultdict(list)
        self.costs: dict[str, list[float]] = defaultdict(list)
        self.seconds = 0.0
        """In a profiling step, each site's place, and the seconds of its twin and of the step."""

        self.coverage = Coverage()
        self.unchecked: Counter[str] = Counter()
        self.unknown_flops: set[str] = set()
        self.twinned: set[str] = set()
        self.kinds_left: set[OpKind] = set()
        self.disputes: list[Dispute] = []
        self.products = 0
        """The GEMMs that got a twin because all do, and not by the luck of their turn."""

        self._largest: list[tuple[int, str, torch.Tensor]] = []  # of those, with the mark and op

    def open_window(self, op: str, ordinal: int) -> None:
        self._ordinals[op] = ordinal
        self.waiting.discard(op)

    def skips(self, op: str, kind: OpKind) -> bool:
        """Counts a call that needs nothing else, as most do. Any other must go to ``run``."""
        if kind not in _SKIPPED or self._profiling:
            return False
        with self._lock:
            ordinal = self._ordinals[op]
            if skipped := op in self.waiting or not self._schedule.is_due(op, ordinal):
                self._ordinals[op] = ordinal + 1
        return skipped

    def run(self, op_call: OpCall) -> Any:
        op, kind = op_call.op, op_call.kind
        is_generated = op == INDUCTOR_GEMM and self._schedule.cycle > 0  # in place of checksums
        certain = kind in _PRODUCTS and (self._all_products or is_generated)
        sampled = kind in _TWINNED and not certain and op not in self.waiting
        with self._lock:
            ordinal = self._ordinals[op]
            self._ordinals[op] = ordinal + sampled
        due = certain or (sampled and self._schedule.is_due(op, ordinal))
        if kind is OpKind.REPEATABLE and not (due or self._profiling):
            return op_call.run()
        device, checked, mark = op_call.device, False, None
        if kind is OpKind.UNREPEATABLE:
            self._recorder.excuse(op)
        elif kind in MATRIX_KINDS:
            self._recorder.follow(op)
            # Whether or not it gets a twin, because the name of its backward comes from here.
            mark = self._locator.mark(())
        if due and device is not None and self._is_ready(device):
            result, checked = self._twin(op_call, device, mark, certain)
        else:
            result = op_call.run()
        with self._lock:
            if (flops := op_call.flops(result)) is None:
                self.unknown_flops.add(op)
                flops = 0
            if self._profiling:
                read, written = size_of(op_call.inputs), size_of(tensors_in(result))
                if kind is OpKind.CUSTOM:  # its twin copies the arguments twice
                    written += 2 * read
                self.seconds += (seconds := run_seconds(read, written, flops))
                if sampled:
                    self.costs[op].append(twin_seconds(seconds, read, written))
                    self.gemms_before[op].append(len(self._gemms))
            sites = getattr(op_call, "sites", 1)
            is_custom = kind is OpKind.CUSTOM
            if checked:
                self.coverage.add("twin", op, flops, sites)
                self.products += certain
                self.twinned.add(op)
            elif device is not None or is_custom:
                self.kinds_left.add(kind)
                self._leave(op, flops, sites, listed=mark is not None or is_custom)
        return result

    def non_finite(self) -> list[tuple[int, str]]:
        """The mark and op of each of ``products`` that gave NaN or +inf. A mask gives -inf."""
        return [(mark, op) for mark, op, x in self._largest if not x.item() < math.inf]

    def count_checksums(self, op: str, flops: int, calls: int) -> None:
        self.coverage.add("checksum", op, flops, calls)
        self.seconds += calls * run_seconds(0, 0, flops)

    def leave(self, op: str, flops: int | None, sites: int = 1) -> None:
        with self._lock:
            if flops is None:
                self.unknown_flops.add(op)
            self._leave(op, flops or 0, sites, listed=True)

    def _leave(self, op: str, flops: int, sites: int, *, listed: bool) -> None:
        if listed:
            self.unchecked[op] += 1
        if not (self._recorder.running and self._recorder.note(op, flops, sites)):
            self.coverage.add("unchecked", op, flops, sites)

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
                module, phase = self._locator.place(mark)
            shape = max((x.shape for x in spec.outputs(result)), key=torch.Size.numel)
            self.disputes.append(Dispute(op_call.op, device, module, phase, tuple(shape), outcome))
        return result, outcome not in ("unjudged", "immovable")
