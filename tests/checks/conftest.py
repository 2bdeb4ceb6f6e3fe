import pytest

from corechecker.runtime import attribution

_HEALTHY = {}


@pytest.fixture(autouse=True)
def _one_scan_of_a_healthy_device(monkeypatch):
    """A finding with no SM sets off a scan, which is the same each time unless an SM is faulty."""
    scan = attribution.short_scan

    def shared(device, faults):
        if not device.simulated or any(x.fault.op is None or x.fault.unit for x in faults):
            return scan(device, faults)
        if device.id not in _HEALTHY:
            _HEALTHY[device.id] = scan(device, faults)
        return _HEALTHY[device.id]

    monkeypatch.setattr(attribution, "short_scan", shared)
