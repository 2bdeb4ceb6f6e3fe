"""The devices in use. On a GPU, no kind of kernel runs before it has had the self-test."""

import collections
import functools
import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm
from corechecker.devices import Device, open_device
from corechecker.diagnostics import selftest
from corechecker.distributed import this_rank

Convictions = collections.deque[tuple[Device, str, tuple[int, ...]]]


class DeviceRegistry(dict[torch.device, Device]):
    """Opens each device on its first use."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self.convictions: Convictions = collections.deque()
        """A device, a test and the SMs that failed it, until a step makes findings of them."""

    def __missing__(self, device: torch.device) -> Device:
        with self._lock:
            if device not in self:  # another thread may have opened it meanwhile
                opened = open_device(device, this_rank())
                if opened.needs_selftest:
                    # Through a proxy, so that its memory goes with its last reference.
                    vet = functools.partial(_vet, weakref.proxy(opened), self.convictions)
                    vet()
                    opened.vet = vet
                self[device] = opened
        return self[device]

    def ready_for(self, gemm: Gemm, faults: Sequence[ArmedFault]) -> Device:
        device = self[gemm.out.device]
        if faults:
            require_sms(faults, device)
        return device


def _vet(device: Device, convictions: Convictions, *kind: Any) -> None:
    """Tests the kernels of a GEMM in its tiling, or with neither those of the fingerprints."""
    variant = selftest.Variant.of(*kind) if kind else None
    if sms := selftest.require(device, variant):
        convictions.append((device, variant.precision if variant else "fingerprint", sms))


def require_sms(faults: Sequence[ArmedFault], device: Device) -> None:
    """A fault that can never strike would make a test pass for the wrong reason."""
    for armed in faults:
        if armed.fault.sm not in (None, *device.sms):
            raise ValueError(
                f"The {device.name} has no SM {armed.fault.sm}. Give the Fault an sm from "
                f"{device.sms[0]} to {device.sms[-1]}."
            )
