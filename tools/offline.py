"""Compiles the kernels for a GPU that is not there, through the launches that a real one gets."""

import contextlib
import itertools
from collections.abc import Iterator
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from corechecker.datatypes.tiling import shared_memory
from corechecker.devices.base import LEDGER_CAPACITY
from corechecker.devices.kernel_device import AS_IT_IS, KernelDevice
from corechecker.launch.runners import CompiledRunner, KernelRunner, Launch
from corechecker.options import Options
from corechecker.runtime.attribution import Attributor
from corechecker.runtime.checks import Checks
from corechecker.runtime.router import ROUTER
from tools.machine_code import Binary

_DRIVERS = itertools.count()


class OfflineDriver:
    """The part of Triton's driver that a launch uses. It records the launch instead."""

    def __init__(self, capability: int) -> None:
        self._capability = capability
        self.launched: list[Binary] = []
        self._name = f"offline-{next(_DRIVERS)}"  # Triton keeps its loaded kernels by device
        self.utils: Any = self
        self.library: Any = self
        self._loaded: list[Binary] = []

    def get_current_device(self) -> object:
        return self._name

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": shared_memory(self._capability)}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: object) -> tuple[Any, ...]:
        self._loaded.append(Binary(name, shared, cubin))
        return self, len(self._loaded), 0, 0, 1024

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: object, metadata: object) -> Any:
        return lambda x, y, z, stream, function, *arguments: self._record(function)

    def cuLaunchKernelEx(self, config: object, function: Any, *parameters: object) -> int:  # noqa: N802
        self._record(function.value)
        return 0

    def cuCtxGetCurrent(self, context: object) -> int:  # noqa: N802
        return 0

    def _record(self, function: int) -> None:
        self.launched.append(self._loaded[function - 1])


class IdleRunner(KernelRunner):
    """Compiles nothing and starts nothing."""

    def bind(self, kernel: Any, blocks: int, stream: int, arguments: tuple[Any, ...]) -> Launch:
        return lambda: 0


class OfflineDevice(KernelDevice):
    """Takes CPU tensors and computes nothing. ``launched`` lists what a GPU would have run."""

    simulated = True
    torch_device = torch.device("cpu")
    sms = tuple(range(132))

    def __init__(self, capability: int, driver: OfflineDriver | None = None) -> None:
        self.id = self.name = f"sm_{capability}"
        self._driver = driver or OfflineDriver(capability)
        self.launched = self._driver.launched
        with self.current():
            runner = CompiledRunner(0, self._driver.library)
        super().__init__(runner, len(self.sms), capability, LEDGER_CAPACITY)

    def current(self) -> contextlib.AbstractContextManager[object]:
        if triton.runtime.driver._active is self._driver:
            return AS_IT_IS
        return self._activated()

    @contextlib.contextmanager
    def _activated(self) -> Iterator[None]:
        drivers = triton.runtime.driver
        before = drivers._active
        drivers.set_active(self._driver)
        try:
            yield
        finally:
            drivers.set_active(before)

    def synchronize(self) -> None:
        """Nothing runs."""


def checking_on(
    device: KernelDevice, model: torch.nn.Module
) -> contextlib.AbstractContextManager[None]:
    """A checked step, of GEMMs alone and with no verdict, on a device that computes nothing."""
    checks = Checks(Options(twins=0, recompute=False), model)
    checks.devices[device.torch_device] = device
    return ROUTER.checking(checks.begin(Attributor(0, model, checks.faults)))
