"""Sends each intercepted op where it belongs: to a checked step, the injector, or torch.

The state is the process's and not a thread's, because CUDA's backward runs on another thread.
torch's kernels are replaced only for checked steps and for ``inject``.
"""

import contextlib
import functools
import itertools
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import torch

from corechecker import torch_private
from corechecker.datatypes.fault import SAVED, ArmedFault
from corechecker.datatypes.op_call import OpCall, tensors_in
from corechecker.datatypes.ops import FULL_NAMES, MATRIX_KINDS, OPS, OpKind
from corechecker.intercept import custom_ops, flash_attn, table
from corechecker.intercept.calls import Call
from corechecker.intercept.cuda_graphs import is_making_graph
from corechecker.intercept.hooks import Check, Function, Hooks, Observer
from corechecker.intercept.kernel_call import ExtensionCall, KernelCall
from corechecker.intercept.layers import current_phase
from corechecker.intercept.operands import READERS, NoProduct
from corechecker.intercept.overrides import KEYS, Overrides, bypassed, is_bypassed
from corechecker.options import Options
from corechecker.runtime.device_registry import DeviceRegistry
from corechecker.runtime.op_faults import FaultyCall, Strikes, aimed_at, ops_aimed_at
from corechecker.runtime.step import CheckedStep


@functools.lru_cache(maxsize=1)
def _matrix_ops(namespaces: tuple[str, ...]) -> frozenset[tuple[str, str]]:
    known = [name for name, kind in OPS.items() if kind in MATRIX_KINDS]
    return frozenset(itertools.product([*known, *flash_attn.ops_in(namespaces)], KEYS))


class _Router:
    def __init__(self) -> None:
        # The matrix ops' kernels stay for whole steps, and the others' come and go inside one.
        self._matrix_kernels = Overrides(gemms=self._multiply, others=self._run_op)
        self._other_kernels = Overrides(gemms=self._multiply, others=self._run_op)
        self._checkpoints, self._hooks = Hooks(lambda: table.CHECKPOINTS), Hooks(table.others)
        self.patches = self._hooks.patches
        """For what a hook wraps while it runs. They are removed with the hooks."""

        self.forget()

    def forget(self) -> None:
        self._lock = threading.RLock()
        self._step: CheckedStep | None = None
        self._held = self._updating = self._outdated = False
        self._injections: dict[object, tuple[ArmedFault, ...]] = {}
        self.faults: tuple[ArmedFault, ...] = ()
        self._matrix_kernels.mm = None
        self._faulty_devices = DeviceRegistry()
        self.options: Options | None = None
        """Those of the open checker."""

    @property
    def keeps_vendor(self) -> bool:
        return self.options is not None and self.options.gemm == "vendor"

    @property
    def active(self) -> bool:
        """Whether this thread's ops are being checked or corrupted."""
        return (self._step is not None or bool(self._injections)) and not is_bypassed()

    @property
    def rewrites_gemms(self) -> bool:
        """Whether a plain GEMM that would bypass torch should go through ``torch.mm`` instead."""
        return self.active and not self.keeps_vendor

    def run_extension(self, call: ExtensionCall) -> Any:
        """Runs a kernel that bypasses torch's dispatcher, under its twin and the injector."""
        with bypassed(), torch.no_grad():
            return self._run(call, self._step, call.device.type == "cuda")

    def run_kernel(self, call: KernelCall) -> Any:
        """Runs a user's or Inductor's kernel, under its twin and the injector."""
        step = self._step
        with bypassed():
            may_be_due = (
                step is not None
                and call.repeats()
                and (bool(self.faults) or not step.op_checks.skips(call.op, call.kind))
            )
            if (may_be_due or self.faults) and (device := call.device) is not None:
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
    def checking(self, step: CheckedStep) -> Iterator[None]:
        try:
            self.switch_to(step)
            yield
        finally:
            self._step = None
            step.close()
            self._update()

    def switch_to(self, step: CheckedStep | None) -> None:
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
        wanted = set(itertools.product(ops_aimed_at(self.faults), KEYS)) if self.faults else set()
        if (step := self._step) is not None:
            key = "CUDA" if step.on_gpu else "CPU"
            wanted.update((FULL_NAMES.get(op, op), key) for op in step.op_checks.intercepted)
        self._other_kernels.replace(wanted)

    def _replace_all(self) -> None:
        step, self.faults = self._step, sum(self._injections.values(), ())
        self._matrix_kernels.mm = step.check_mm if step and not self.faults else None
        if self._faulty_devices and not self._injections:  # so that the next one repeats this one
            self._faulty_devices = DeviceRegistry()
        self._replace_kernels()
        if not (step or self._injections or self._held):
            self._matrix_kernels.replace(frozenset())
            self._hooks.remove()
            self._checkpoints.remove()
            return
        self._matrix_kernels.replace(_matrix_ops(tuple(torch.ops)))
        torch_private.import_inductor()
        self._hooks.install(self)
        compares = self._held and self.options and self.options.recompute
        is_struck = any(armed.fault.op == SAVED for armed in self.faults)
        if compares or is_struck or (step and step.recompute.is_on):
            self._checkpoints.install(self)

    def _multiply(self, call: Call) -> Any:
        """Takes the GEMMs that ``check_mm`` leaves. Our kernels compute those that they may."""
        step, faults, op, on_gpu = self._step, self.faults, call.of.op, call.of.on_gpu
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
        if not self.faults:
            if step is None:
                return call.run()
            if of.kind is OpKind.ATTENTION:
                if not step.op_checks.attention_is_due and call.kind is OpKind.ATTENTION:
                    result = call.run()  # with no twin, it needs no layer's name
                    if step.recorder.running:
                        step.recorder.follow(of.op)
                    step.leave(of.op, call.flops(result))
                    return result
            elif of.on_gpu == step.on_gpu and step.op_checks.skips(of.op, of.kind):
                return call.run()
        return self._run(call, step, of.on_gpu)

    def _run_custom(self, call: Call, step: CheckedStep | None) -> Any:
        """Unless it gets twins as a whole, the ops inside it are seen as any others."""
        if step is not None and call.op in step.op_checks.options.twin_ops:
            return self._run(call, step, call.of.on_gpu)
        gemms = 0 if step is None else len(step.gemms)
        with bypassed(False):
            result = call.run()
        if faults := aimed_at(call, self.faults, current_phase(), False):
            Strikes(call.op, faults).hit(call.rerun_spec().outputs(result))
        if step is not None:
            flops = custom_ops.flops(call.of.overload, call.args, call.kwargs, result)
            step.leave(call.op, flops if gemms == len(step.gemms) else None)
        return result

    def _is_ours(self, on_gpu: bool, step: CheckedStep | None) -> bool:
        # Simulating a stray CPU op of a GPU run would check nothing real, yet count as checking.
        is_stray = not on_gpu and step is not None and step.on_gpu
        return not (is_stray or is_making_graph(on_gpu))

    def _run(self, op_call: OpCall, step: CheckedStep | None, on_gpu: bool) -> Any:
        """Runs an op that torch or a vendor computes."""
        if not self._is_ours(on_gpu, step):
            result = op_call.run()
            if step is not None and op_call.kind in (*MATRIX_KINDS, OpKind.CUSTOM):
                step.leave(op_call.op, op_call.flops(result))
            return result
        if self.faults and (
            faults := aimed_at(op_call, self.faults, current_phase(), self.keeps_vendor)
        ):
            op_call = FaultyCall(op_call, faults)
        return op_call.run() if step is None else step.run(op_call)

    def observe(self) -> Observer:
        """Makes the observer of one checkpointed call."""
        step, runs = self._step, 0
        checking = step.recorder.observe() if step is not None and step.recompute.is_on else None

        def observer(arguments: Sequence[Any], function: Function | None) -> Any:
            nonlocal runs
            runs += 1
            if runs > 1 and (faults := [x for x in self.faults if x.fault.op == SAVED]):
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
