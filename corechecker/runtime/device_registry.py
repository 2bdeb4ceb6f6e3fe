"""The devices in use. On a GPU, no kind of kernel runs before it has had the self-test."""

import collections
import functools
import threading
import weakref
from collections.abc import Sequence

import torch

from corechecker.devices import Device, open_device
from corechecker.diagnostics import selftest
from corechecker.distributed import this_rank
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm
from corechecker.records.tiling import Tiling

Convictions = collections.deque[tuple[Device, str, tuple[int, ...]]]


class DeviceRegistry(dict[torch.device, Device]):
    """Opens each device on its first use."""

    def __init__(self) -> None:
        super().__init__()
        self._lock = threading.RLock()
        self.convictions: Convictions = collections.deque()
        """A device, a test and the SMs that failed it, until a step makes findings of them."""

    def at(self, device: torch.device) -> Device:
        if device not in self:
            with self._lock:
                if device not in self:
                    opened = open_device(device, this_rank())
                    if opened.needs_selftest:
                        # Through a proxy, so that its memory goes with its last reference.
                        given = weakref.proxy(opened), self.convictions
                        _test(*given, None)
                        opened.vet = functools.partial(_vet, *given)
                    self[device] = opened
        return self[device]

    def ready_for(self, gemm: Gemm, faults: Sequence[ArmedFault]) -> Device:
        device = self.at(gemm.out.device)
        if faults:
            require_sms(faults, device)
        return device

    def synchronize(self) -> None:
        for device in list(self.values()):
            device.synchronize()


def _vet(device: Device, convictions: Convictions, gemm: Gemm, tiling: Tiling) -> None:
    _test(device, convictions, selftest.Variant.of(gemm, tiling))


def _test(device: Device, convictions: Convictions, variant: selftest.Variant | None) -> None:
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
