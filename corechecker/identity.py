"""Which machine, which card and which software: what a vendor asks for. Nothing here raises."""

import contextlib
import importlib.metadata
import os
import platform
import socket
from collections.abc import Callable
from pathlib import Path
from typing import Any

__version__ = "0.1.0"

SIMULATED_DEVICES = "CORECHECKER_SIMULATED_DEVICES"
"""As CUDA_VISIBLE_DEVICES, for simulated devices: their numbers, by local rank."""

_BOOT_ID = Path("/proc/sys/kernel/random/boot_id")
_LIBRARIES = (
    "triton",
    "transformers",
    "accelerate",
    "lightning",
    "megatron-core",
    "transformer-engine",
    "flash-attn",
)


def host() -> dict[str, Any]:
    """The host's name, its boot id (an SM's id may change at a boot) and the versions installed."""
    import torch  # not above: `corechecker run` starts without it

    versions = {
        "corechecker": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "cuda": torch.version.cuda,
        **{name: _or_none(importlib.metadata.version, name) for name in _LIBRARIES},
    }
    return {
        "host": _or_none(socket.gethostname),
        "boot_id": _or_none(lambda: _BOOT_ID.read_text().strip()),
        "versions": {name: version for name, version in versions.items() if version},
    }


def is_simulated(device: str) -> bool:
    """Going by its id, which for a real GPU is its UUID."""
    return not device.startswith("GPU-")


def simulated_id(rank: int) -> str:
    if not (listed := os.environ.get(SIMULATED_DEVICES)):
        return f"simulated-{rank}"
    numbers = listed.split(",")
    return f"simulated-{numbers[int(os.environ.get('LOCAL_RANK', rank)) % len(numbers)]}"


def cuda_id(index: int) -> str:
    import torch

    return f"GPU-{torch.cuda.get_device_properties(index).uuid}"


def cuda_names() -> dict[str, str]:
    """Each visible GPU's id, and what CUDA_VISIBLE_DEVICES must call it."""
    import torch

    names, given = {}, os.environ.get("CUDA_VISIBLE_DEVICES", "")
    with contextlib.suppress(RuntimeError):
        for index in range(torch.cuda.device_count()):
            each = torch.cuda.get_device_properties(index)
            # The name of a MIG instance ends in its profile, such as "MIG 1g.10gb".
            is_instance = " MIG " in each.name or f"MIG-{each.uuid}" in given
            names[cuda_id(index)] = f"{'MIG' if is_instance else 'GPU'}-{each.uuid}"
    return names


def gpu(device: str) -> dict[str, str | None]:
    """What NVML knows of the GPU with this id, and None for the rest.

    It is looked up by UUID, because NVML's indices ignore CUDA_VISIBLE_DEVICES.
    """
    facts: dict[str, str | None] = dict.fromkeys(["serial", "pci", "vbios", "driver"])
    if is_simulated(device):
        return facts
    with contextlib.suppress(Exception):  # no package, no driver, or a GPU that fell off the bus
        import pynvml as nvml

        nvml.nvmlInit()
        try:
            facts["driver"] = _or_none(nvml.nvmlSystemGetDriverVersion)
            card = _card(nvml, device)
            facts["serial"] = _or_none(nvml.nvmlDeviceGetSerial, card)  # GeForce cards have none
            facts["pci"] = _or_none(lambda: nvml.nvmlDeviceGetPciInfo(card).busId)
            facts["vbios"] = _or_none(nvml.nvmlDeviceGetVbiosVersion, card)
        finally:
            nvml.nvmlShutdown()  # NVML counts its users, so torch's own session stays open
    return facts


def _card(nvml: Any, device: str) -> Any:
    try:
        return nvml.nvmlDeviceGetHandleByUUID(device)
    except nvml.NVMLError_NotFound:  # CUDA's UUID may be that of a MIG instance
        instance = nvml.nvmlDeviceGetHandleByUUID(device.replace("GPU-", "MIG-", 1))
        return nvml.nvmlDeviceGetDeviceHandleFromMigDeviceHandle(instance)


def _or_none(ask: Callable[..., str | bytes], *args: object) -> str | None:
    with contextlib.suppress(Exception):
        answer = ask(*args)
        return answer.decode() if isinstance(answer, bytes) else answer
    return None
