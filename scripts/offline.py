"""Compiles the kernels for a GPU that is not there, through the launches that a real one gets."""

import contextlib
import re
import subprocess
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
import triton
from triton.backends.compiler import GPUTarget

from corechecker.devices.kernel_device import KernelDevice
from corechecker.kernels.launch import Grid
from corechecker.records.gemm import Precision
from corechecker.records.tiling import Tiling, tilings_within

SHARED_MEMORY = {80: 166912, 86: 101376, 90: 232448, 100: 232448}
"""The most that one block may use, in bytes, by compute capability."""


@dataclass(frozen=True)
class Binary:
    """A kernel as it would have been launched."""

    name: str
    shared_memory: int
    cubin: bytes

    def sass(self) -> str:
        return self._dump("-sass")

    def registers_and_stack(self) -> tuple[int, int]:
        """A stack, in bytes for each thread, means that registers were spilled."""
        usage = re.search(r"REG:(\d+) STACK:(\d+)", self._dump("-res-usage"))
        assert usage is not None
        return int(usage[1]), int(usage[2])

    def _dump(self, flag: str) -> str:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            file.write(self.cubin)
            file.flush()
            command = [triton.knobs.nvidia.cuobjdump.path, flag, file.name]
            return subprocess.check_output(command, text=True)


class _Driver:
    """The part of Triton's driver that a launch uses. It records the launch instead."""

    def __init__(self, capability: int, launched: list[Binary]) -> None:
        self._capability, self._launched = capability, launched
        self.utils = self

    def get_current_device(self) -> str:
        return f"offline-{id(self._launched)}-{self._capability}"

    def get_current_stream(self, device: object) -> int:
        return 0

    def get_current_target(self) -> GPUTarget:
        return GPUTarget("cuda", self._capability, 32)

    def get_device_properties(self, device: object) -> dict[str, int]:
        return {"max_shared_mem": SHARED_MEMORY[self._capability]}

    def load_binary(self, name: str, cubin: bytes, shared: int, device: object) -> tuple[Any, ...]:
        return self, Binary(name, shared, cubin), 0, 0, 1024

    def unload_module(self, module: object) -> None:
        """Nothing was loaded."""

    def launcher_cls(self, source: object, metadata: object) -> Any:
        launched = self._launched
        return lambda x, y, z, stream, binary, *arguments: launched.append(binary)


class OfflineDevice(KernelDevice):
    """Takes CPU tensors and computes nothing. ``launched`` lists what a GPU would have run."""

    simulated = True
    torch_device = torch.device("cpu")
    sms = tuple(range(132))

    def __init__(self, capability: int) -> None:
        self.id = self.name = f"sm_{capability}"
        self.launched: list[Binary] = []
        self._capability = capability
        self._driver = _Driver(capability, self.launched)
        super().__init__(len(self.sms))

    def tilings(self, precision: Precision) -> tuple[Tiling, ...]:
        return tilings_within(precision, SHARED_MEMORY[self._capability])

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        drivers = triton.runtime.driver
        before = drivers._active
        drivers.set_active(self._driver)
        try:
            yield
        finally:
            drivers.set_active(before)

    def _place(self, blocks: int, items: int, excluded: int) -> Grid:
        return Grid(blocks, items, None, self._next_launch())

    def synchronize(self) -> None:
        """Nothing runs."""
