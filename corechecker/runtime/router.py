"""Sends each intercepted op where it belongs: to a checked step, the injector, or torch.

The state is the process's and not a thread's, because CUDA's backward runs on another thread.
torch's kernels are replaced only for checked steps and for ``inject``.
"""

import contextlib
import itertools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import torch

from corechecker import torch_private
from corechecker.intercept import custom_ops, flash_attn, table
from corechecker.intercept.calls import Call
from corechecker.intercept.cuda_graphs import is_making_graph
from corechecker.intercept.hooks import Check, Function, Hooks, Observer
from corechecker.intercept.kernel_call import KernelCall
from corechecker.intercept.layers import current_phase
from corechecker.intercept.operands import READERS, NoProduct
from corechecker.intercept.overrides import KEYS, Overrides, bypassed, is_bypassed
from corechecker.intercept.threads import Watch
from corechecker.records.fault import SAVED, ArmedFault
from corechecker.records.op_call import (
    ExtensionCall,
    OpCall,
    RerunSpec,
    default_generator,
    tensors_in,
)
from corechecker.records.ops import FULL_NAMES, MATRIX_KINDS, OPS, OpKind
from corechecker.runtime.device_registry import DeviceRegistry
from corechecker.runtime.op_faults import FaultyCall, Strikes, aimed_at, ops_aimed_at

if TYPE_CHECKING:
    from corechecker.runtime.step import CheckedStep

_CPU = torch.device("cpu")
_ALWAYS = frozenset((name, key) for name in OPS if OPS[name] in MATRIX_KINDS for key in KEYS)


class _Router:
    def __init__(self) -> None:
        self._overrides = Overrides(mm=self._mm, gemms=self._multiply, others=self._run_op)
        self._checkpoints, self._hooks = Hooks(lambda: table.CHECKPOINTS), Hooks(table.others)
        self.patches = self._hooks.patches
        """For what a hook wraps while it runs. They are removed with the hooks."""

        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._step: CheckedStep | None = None
        self._held = self._updating = self._outdated = False
        self._injections: dict[object, tuple[ArmedFault, ...]] = {}
        self._faults: tuple[ArmedFault, ...] = ()
        self._faulty_devices = DeviceRegistry()
        self.keeps_vendor = False
        """Whether the open checker leaves all GEMMs to the vendor's kernels."""

    @property
    def active(self) -> bool:
        """Whether this thread's ops are being checked or corrupted."""
        return (self._step is not None or bool(self._injections)) and not is_bypassed()

    @property
    def rewrites_gemms(self) -> bool:
        """Whether a plain GEMM that would bypass torch should go through ``torch.mm`` instead."""
        return self.active and not self.keeps_vendor

    @property
    def faults(self) -> tuple[ArmedFault, ...]:
        return self._faults

    def run_extension(
        self,
        op: str,
        call: Callable[[], Any],
        *,
        kind: OpKind = OpKind.PRODUCT,
        read: Sequence[torch.Tensor] = (),
        written: Sequence[torch.Tensor] = (),
        generator: torch.Generator | None = None,
        flops: int | None = 0,
        device: torch.device | None = None,
        outputs: Callable[[Any], list[torch.Tensor]] | None = None,
        slack: Callable[[], Sequence[torch.Tensor]] | None = None,
    ) -> Any:
        """Runs a kernel that bypasses torch's dispatcher, under its twin and the injector.

        Args:
            op: Its name, as ``"library::op"``.
            call: Runs it. The ops inside are not seen.
            kind: With ``OpKind.REPEATABLE`` it is no matrix op, and takes turns with the small ops.
            read: The tensors that it only reads.
            written: The tensors that it changes in place.
            generator: The one that it may draw from, if not the device's own.
            flops: For the coverage, or None if they are unknown.
            device: By default where ``written`` is, or else the current GPU, or else the CPU.
            outputs: The parts of its result to compare. By default all, and ``written``.
            slack: How far each output may differ, if healthy runs do not have the same bits.
        """
        if not self.active:
            return call()
        step = self._step
        if device is None:
            on_gpu = torch.cuda.is_available() if step is None else step.on_gpu
            default = torch.device("cuda", torch.cuda.current_device()) if on_gpu else _CPU
            device = written[0].device if written else default

        def everything(result: Any) -> list[torch.Tensor]:
            return list({id(x): x for x in (*tensors_in(result), *written)}.values())

        spec = RerunSpec(
            run=lambda placement: call(),
            outputs=outputs or everything,
            written=written,
            generator=generator or default_generator(device),
            watch=lambda: Watch(read).saw_a_write,
            slack=slack,
        )
        op_call = ExtensionCall(op, kind, device, list(written), call, spec, flops)
        with bypassed(), torch.no_grad():
            return self._run(op_call, step, device.type == "cuda")

    def run_kernel(self, call: KernelCall) -> Any:
        """Runs a user's or Inductor's kernel, under its twin and the injector."""
        step = self._step
        with bypassed():
            may_be_due = (
                step is not None
                and call.repeats()
                and (bool(self._faults) or not step.op_checks.skips(call.op, call.kind))
            )
            if (may_be_due or self._faults) and (device := call.device) is not None:
                result = self._run(call, step, device.type == "cuda")
            else:
                result = call.run()
                if step is not None:
                    step.leave(call.op, call.flops(result), call.sites)
        if step is not None and not call.repeats():
            step.recorder.excuse(call.op)
        return result

    def list_unchecked(self, op: str, flops: int | None = 0, sites: int = 1) -> None:
        """``flops`` is None if they are unknown."""
        if (step := self._step) is not None and not is_bypassed():
            step.leave(op, flops, sites)

    def failed_hooks(self, *, checkpoints: bool) -> dict[Check, str]:
        """The checks that cannot be made in this process, and why."""
        with self._lock:
            return self._hooks.failures() | (self._checkpoints.failures() if checkpoints else {})

    def retry_hooks(self) -> None:
        """A library may have been patched since they were tried."""
        with self._lock:
            self._hooks.forget()
            self._checkpoints.forget()

    def hold(self, held: bool) -> None:
        """Keeps our kernels in place between two checked steps: swapping takes milliseconds."""
        if held != self._held:
            self._held = held
            self._update()

    @contextlib.contextmanager
    def checking(self, step: "CheckedStep") -> Iterator[None]:
        try:
            self._step = step
            self._update()
            yield
        finally:
            self._step = None
            step.close()
            self._update()

    def switch_to(self, step: "CheckedStep | None") -> None:
        """As ``checking``, for steps that follow each other with no gap. The caller closes them."""
        self._step = step
        self._update()

    @contextlib.contextmanager
    def injecting(self, faults: tuple[ArmedFault, ...]) -> Iterator[None]:
        token = object()
        try:
            self._injections[token] = faults
            self._update()
            yield
        finally:
            self._injections.pop(token, None)
            self._update()

    def update_kernels(self) -> None:
        """Intercepts just what the open step and the faults now need."""
        self._update(kernels_only=True)

    def _update(self, *, kernels_only: bool = False) -> None:
        """If a signal handler calls this in the midst of an update, its own comes after that."""
        with self._lock:
            self._outdated = True
            if self._updating:
                return
            try:
                self._updating, self._outdated = True, False
                if kernels_only:
                    self._replace_kernels()
                else:
                    self._replace_all()
            finally:
                self._updating = False
                if self._outdated:
                    self._update()

    def _replace_kernels(self) -> None:
        step = self._step
        wanted: set[tuple[str, str]] = set()
        if self._held or step is not None or self._injections:
            wanted.update(_ALWAYS, itertools.product(flash_attn.loaded_ops(), KEYS))
        if step is not None:
            key = "CUDA" if step.on_gpu else "CPU"
            wanted.update((FULL_NAMES[op], key) for op in step.ops if op in FULL_NAMES)
            wanted.update((op, key) for op in step.custom_ops)
        wanted.update((name, key) for name in ops_aimed_at(self._faults) for key in KEYS)
        self._overrides.replace(wanted)

    def _replace_all(self) -> None:
        self._faults = sum(self._injections.values(), ())
        if not self._injections:  # so that the next injection repeats this one
            self._faulty_devices = DeviceRegistry()
        step = self._step
        self._replace_kernels()
        if step is not None or self._injections or self._held:
            torch_private.import_inductor()
            self._hooks.install(self)
        else:
            self._hooks.remove()
        if (step and step.observes_checkpoints) or any(
            armed.fault.op == SAVED for armed in self._faults
        ):
            self._checkpoints.install(self)
        else:
            self._checkpoints.remove()

    def _mm(self, a: torch.Tensor, b: torch.Tensor, on_gpu: bool) -> torch.Tensor | None:
        """Takes each ``mm`` first. Nearly all of a step's GEMMs are plain ones, and end here."""
        if (step := self._step) is None or self._faults or is_making_graph(on_gpu):
            return None
        return step.check_mm(a, b)

    def _multiply(self, call: Call) -> Any:
        """Takes each other GEMM. Our kernels compute it, if they can and may."""
        step, faults, op, on_gpu = self._step, self._faults, call.of.op, call.of.on_gpu
        if step is None and not self._injections:
            return call.run()
        if not self._is_ours(on_gpu, step):
            return self._run(call, step, on_gpu)
        if self.keeps_vendor:
            is_empty = any(x.numel() == 0 for x in tensors_in(call.args[-2:]))
            return call.run() if is_empty else self._run(call, step, on_gpu)
        if step is None and any(armed.fault.op == op for armed in faults):
            return self._run(call, step, on_gpu)
        try:
            reading = READERS[op](*call.args, **call.kwargs)
        except NoProduct:
            return call.run()
        if reading is None:
            return self._run(call, step, on_gpu)
        gemm, result = reading
        if faults:
            dtype, phase = gemm.a.dtype, current_phase()
            faults = tuple(
                f for f in faults if f.hits_gemm(gemm.precision) and f.applies(dtype, phase)
            )
        if step is None:
            self._faulty_devices.ready_for(gemm, faults).unchecked_gemm(gemm, faults)
        elif not step.check(op, gemm, faults):
            return self._run(call, step, on_gpu)
        return result

    def _run_op(self, call: Call) -> Any:
        """Takes each other op from the dispatcher. Most calls pass straight through."""
        step, of = self._step, call.of
        if of.kind is OpKind.CUSTOM:
            return self._run_custom(call, step)
        if not self._faults:
            if step is None:
                return call.run()
            if of.kind is OpKind.ATTENTION:
                if not step.op_checks.attention_is_due and call.kind is OpKind.ATTENTION:
                    return step.pass_attention(call)
            elif of.on_gpu == step.on_gpu and step.op_checks.skips(of.op, of.kind):
                return call.run()
        return self._run(call, step, of.on_gpu)

    def _run_custom(self, call: Call, step: "CheckedStep | None") -> Any:
        """Unless it gets twins as a whole, the ops inside it are seen as any others."""
        if step is not None and call.op in step.twin_ops:
            return self._run(call, step, call.of.on_gpu)
        gemms = 0 if step is None else len(step.gemms)
        with bypassed(False):
            result = call.run()
        if faults := aimed_at(call, self._faults, current_phase(), False):
            Strikes(call.op, faults).hit(call.rerun_spec().outputs(result))
        if step is not None:
            step.note_custom(call.op)
            flops = custom_ops.flops(call.of.overload, call.args, call.kwargs, result)
            step.leave(call.op, flops if gemms == len(step.gemms) else None)
        return result

    def _is_ours(self, on_gpu: bool, step: "CheckedStep | None") -> bool:
        # Simulating a stray CPU op of a GPU run would check nothing real, yet count as checking.
        is_stray = not on_gpu and step is not None and step.on_gpu
        return not (is_stray or is_making_graph(on_gpu))

    def _run(self, op_call: OpCall, step: "CheckedStep | None", on_gpu: bool) -> Any:
        """Runs an op that torch or a vendor computes."""
        if not self._is_ours(on_gpu, step):
            result = op_call.run()
            if step is not None and op_call.kind in (*MATRIX_KINDS, OpKind.CUSTOM):
                step.leave(op_call.op, op_call.flops(result))
            return result
        if self._faults and (
            faults := aimed_at(op_call, self._faults, current_phase(), self.keeps_vendor)
        ):
            op_call = FaultyCall(op_call, faults)
        return op_call.run() if step is None else step.run(op_call)

    def observe(self) -> Observer:
        """Makes the observer of one checkpointed call."""
        step, runs = self._step, 0
        checking = step.observe() if step is not None and step.observes_checkpoints else None

        def observer(arguments: Sequence[Any], function: Function | None) -> Any:
            nonlocal runs
            runs += 1
            faults = [armed for armed in self._faults if armed.fault.op == SAVED]
            if faults and runs > 1:
                saved = [x for x in tensors_in(arguments) if x.is_floating_point()][:1]
                with bypassed():
                    Strikes(SAVED, faults).hit(saved)
            if checking is None:
                return contextlib.nullcontext(lambda result: None)
            return checking(arguments, function)

        return observer


ROUTER = _Router()

if hasattr(os, "register_at_fork"):
    # A data loader's worker that is forked inside a step has no part in that step.
    os.register_at_fork(after_in_child=ROUTER.forget)
