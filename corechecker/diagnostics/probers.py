"""Runs one probe on all the SMs of a device."""

import itertools
from collections.abc import Sequence
from typing import Protocol

import torch

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.probes import OPERATIONS, Poll, Probe, Reading, TileProbe
from corechecker.devices.base import Device
from corechecker.devices.simulated.arithmetic import fingerprint
from corechecker.devices.simulated.device import SimulatedDevice
from corechecker.devices.simulated.injection import corrupt
from corechecker.diagnostics.probe_values import reference


class Prober(Protocol):
    units: Sequence[str]
    """Those that the device has."""

    sm_count: int
    """It may exceed the ids that are known, if other work held some SMs when they were counted."""

    def poll(self, probe: Probe, faults: Sequence[ArmedFault]) -> Poll:
        """One launch, from a fresh copy of the operands. It may miss some SMs."""


def prober_for(device: Device) -> Prober:
    if isinstance(device, SimulatedDevice):
        return SimulatedProber(device)
    from corechecker.diagnostics.kernel_prober import KernelProber

    return KernelProber(device)


class SimulatedProber:
    """One block on each SM, which gives the CPU's result unless a fault is injected."""

    def __init__(self, device: Device) -> None:
        self.units: Sequence[str] = tuple(OPERATIONS)
        self.sm_count = len(device.sms)
        self._sms = device.sms
        self._launches = itertools.count()

    def poll(self, probe: Probe, faults: Sequence[ArmedFault]) -> Poll:
        occasion = "probe", next(self._launches)
        dtype = probe.a.dtype if isinstance(probe, TileProbe) else torch.float32

        def compute(sm: int | None) -> tuple[torch.Tensor, int]:
            result = right.clone()
            corrupt(result, faults, sm, "accumulator", occasion)
            rounded = result.to(dtype)  # in fp32, the very same tensor
            corrupt(rounded, faults, sm, "output", occasion)
            words = result.view(torch.int32)
            return words, hash((words.numpy().tobytes(), fingerprint(rounded)))

        right = reference(probe).words().view(torch.float32)
        healthy = compute(None)
        odd = {sm: compute(sm) for sm in dict.fromkeys(armed.fault.sm for armed in faults)}
        return Poll(
            readings=[Reading(sm, sm, odd.get(sm, healthy)[1]) for sm in self._sms],
            result=lambda block: odd.get(block, healthy)[0],
        )
