"""The devices in use. A GPU is opened only once its kernels have passed the self-test."""

import threading
from collections.abc import Sequence

import torch

from corechecker.checks import selftest
from corechecker.devices import Device, open_device
from corechecker.ranks import this_rank
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm


class Devices(dict[torch.device, Device]):
    """Opens each device on its first use."""

    def __init__(self) -> None:
        super().__init__()
        self._ready: dict[tuple[int, str], Device] = {}
        self._lock = threading.RLock()

    def at(self, where: torch.device) -> Device:
        if where not in self:
            with self._lock:
                if where.type == "cuda":
                    selftest.require(where, None)
                if where not in self:
                    self[where] = open_device(where, this_rank())
        return self[where]

    def ready_for(self, gemm: Gemm, faults: Sequence[ArmedFault]) -> Device:
        key = gemm.out.get_device(), gemm.precision
        if (device := self._ready.get(key)) is None:
            where = gemm.out.device
            with self._lock:
                if where.type == "cuda":
                    selftest.require(where, gemm.precision)
                device = self._ready[key] = self.at(where)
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
