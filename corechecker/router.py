"""Sends each intercepted op where it belongs: to a checked step, the injector, or torch.

The state is the process's and not a thread's, because CUDA's backward runs on another thread.
torch's kernels are replaced only for checked steps and for ``inject``.
"""

import contextlib
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import torch

from corechecker.checks import selftest
from corechecker.devices import Device, open_device
from corechecker.intercept.layers import current_phase
from corechecker.intercept.operands import NoProduct, Reader
from corechecker.intercept.overrides import Overrides
from corechecker.ranks import this_rank
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm


class Step(Protocol):
    """A checked step."""

    on_gpu: bool

    def check(self, op: str, gemm: Gemm, faults: Sequence[ArmedFault]) -> None: ...

    def count_unchecked(self, op: str) -> None: ...


class Devices(dict[torch.device, Device]):
    """Opens each device on its first use."""

    def __init__(self) -> None:
        super().__init__()
        self._ready: dict[tuple[int, str], Device] = {}
        self._lock = threading.Lock()

    def ready_for(self, gemm: Gemm, faults: Sequence[ArmedFault]) -> Device:
        key = gemm.out.get_device(), gemm.precision
        if (device := self._ready.get(key)) is None:
            where = gemm.out.device
            with self._lock:
                if where.type == "cuda":
                    selftest.require(where, gemm.precision)
                if where not in self:
                    self[where] = open_device(where, this_rank())
                device = self._ready[key] = self[where]
        if faults:
            require_sms(faults, device)
        return device

    def synchronize(self) -> None:
        for device in list(self.values()):
            device.synchronize()


def require_sms(faults: Sequence[ArmedFault], device: Device) -> None:
    """A fault that can never strike would make a test pass for the wrong reason."""
    for armed in faults:
        if armed.fault.sm not in (None, *device.sms):
            raise ValueError(
                f"The {device.name} has no SM {armed.fault.sm}. Give the Fault an sm from "
                f"{device.sms[0]} to {device.sms[-1]}."
            )


class _Router:
    def __init__(self) -> None:
        self._overrides = Overrides(self._handle)
        self.forget()

    def forget(self) -> None:
        self._lock = threading.Lock()
        self._step: Step | None = None
        self._held = False
        self._injections: dict[object, tuple[ArmedFault, ...]] = {}
        self._faults: tuple[ArmedFault, ...] = ()
        self._faulty_devices = Devices()

    def hold(self, held: bool) -> None:
        """Keeps our kernels in place between two checked steps: swapping takes milliseconds."""
        if held != self._held:
            self._held = held
            self._update()

    @contextlib.contextmanager
    def checking(self, step: Step) -> Iterator[None]:
        try:
            self._step = step
            self._update()
            yield
        finally:
            self._step = None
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

    def _update(self) -> None:
        with self._lock:
            self._faults = sum(self._injections.values(), ())
            if not self._injections:
                self._faulty_devices = Devices()  # so that the next injection repeats this one
            if self._held or self._step is not None or self._injections:
                self._overrides.install()
            else:
                self._overrides.remove()

    def _handle(
        self, op: str, reader: Reader | None, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> torch.Tensor | None:
        step, faults = self._step, self._faults
        if step is None and not self._injections:
            return None
        if reader and _is_ours(args[0], step):
            try:
                reading = reader(*args, **kwargs)
            except NoProduct:
                return None
            if reading is not None:
                gemm, result = reading
                if faults:
                    dtype, phase = gemm.a.dtype, current_phase()
                    faults = tuple(
                        f
                        for f in faults
                        if f.hits_gemms(gemm.precision) and f.applies(dtype, phase)
                    )
                if step is not None:
                    step.check(op, gemm, faults)
                else:
                    self._faulty_devices.ready_for(gemm, faults).unchecked_gemm(gemm, faults)
                return result
        if step is not None:
            step.count_unchecked(op)
        return None


def _is_ours(operand: torch.Tensor, step: Step | None) -> bool:
    if operand.is_cuda:
        # A captured graph would run one call's launches for ever, with nobody reading the ledger.
        return not torch.cuda.is_current_stream_capturing()
    # Simulating a stray CPU GEMM of a GPU run would check nothing real, yet count as checking.
    return step is None or not step.on_gpu


ROUTER = _Router()

if hasattr(os, "register_at_fork"):
    # A data loader's worker that is forked inside a step has no part in that step.
    os.register_at_fork(after_in_child=ROUTER.forget)
