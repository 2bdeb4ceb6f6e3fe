"""The node's GPUs: which there are, how a job is kept to some of them, and their scan."""

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

from corechecker import identity
from corechecker.errors import CheckError
from corechecker.record import scans
from corechecker.record.journal import Scanned
from corechecker.supervisor.processes import Runner
from corechecker.supervisor.settings import Settings

SCAN_SECONDS, SCAN_TIMEOUT = 10, 600

_ASK_CUDA = "import json, corechecker.identity as i; print(json.dumps(i.cuda_names()))"


class Gpus:
    """Those that CUDA would see, or else the simulated ones with these numbers."""

    def __init__(self, simulated: range | None) -> None:
        self.simulated = simulated
        count = _count() if simulated is None else len(simulated)
        self.count = len(self._ask_cuda()) if count is None else count

    @functools.cached_property
    def names(self) -> dict[str, str]:
        """Each one's id, and what the environment calls it.

        NVML numbers GPUs in another order than CUDA, so this asks torch, which takes seconds.
        """
        if self.simulated is not None or not self.count:
            return {f"simulated-{number}": str(number) for number in self.simulated or ()}
        # DeepSpeed's launcher takes only indices, so UUIDs are used only where the user gave them.
        pairs = zip(self._ask_cuda().items(), _visible() or itertools.count(), strict=False)
        return {gpu: name if name.startswith("MIG-") else str(at) for (gpu, name), at in pairs}

    def _ask_cuda(self) -> dict[str, str]:
        asked = subprocess.run([sys.executable, "-c", _ASK_CUDA], capture_output=True, text=True)
        names: dict[str, str] = {}
        with contextlib.suppress(IndexError, ValueError):
            names = json.loads(asked.stdout.splitlines()[-1])
        if not names:
            raise CheckError(
                "The driver has GPUs here, but torch sees none. `corechecker selftest --device "
                f"cuda` tells more. {asked.stderr.strip()[-500:]}".strip()
            )
        return names

    def environment(self, devices: Sequence[str] | None) -> dict[str, str]:
        """Shows a process these alone. None is all, which leaves real GPUs as they are."""
        if self.simulated is not None:
            numbers = ",".join(self.names[device] for device in devices or self.names)
            return {identity.SIMULATED_DEVICES: numbers, "CUDA_VISIBLE_DEVICES": ""}
        if devices is None:
            return {}
        return {"CUDA_VISIBLE_DEVICES": ",".join(self.names[device] for device in devices)}

    def scan(self, device: str, settings: Settings, runner: Runner) -> Scanned:
        command = [sys.executable, "-m", "corechecker", "scan", "--json"]
        if identity.is_simulated(device):
            command += ["--device=simulated", "--seconds=0"]
        else:
            command += [f"--seconds={SCAN_SECONDS}"]
        for fault in (each for each in settings.planted if each.device in (None, device)):
            command.append("--inject=" + ",".join(f"{k}={v}" for k, v in fault.fields.items()))
        environment = {"CUDA_VISIBLE_DEVICES": self.names.get(device, device)}
        environment[identity.SIMULATED_DEVICES] = device.removeprefix("simulated-")
        deadline = time.monotonic() + SCAN_TIMEOUT
        with (
            contextlib.suppress(OSError, ValueError, KeyError),
            tempfile.TemporaryFile() as output,
        ):
            runner.run(command, environment, lambda: time.monotonic() > deadline, output)
            output.seek(0)
            text = output.read()
            scan = json.loads(text[text.index(b'{\n "format"') :])  # a sitecustomize may print
            scans.keep(Path(settings.run_dir), scan)
            sms = [sm for each in scan["faulty_sms"].values() for sm in each]
            return Scanned(device=device, verdict=scan["verdict"], sms=sms)
        return Scanned(device=device, verdict="could not check", sms=[])


def _visible() -> list[str] | None:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    return None if listed is None else [name.strip() for name in listed.split(",")]


def _count() -> int | None:
    """Without starting CUDA, which stops at the first entry of its list that names no GPU.

    None if a card is cut into MIG instances: how many of them CUDA shows depends on the driver.
    """
    import pynvml as nvml

    has_instances = False
    try:
        nvml.nvmlInit()
        present: int = nvml.nvmlDeviceGetCount()
        for index in range(present):
            with contextlib.suppress(nvml.NVMLError):  # most cards have no such mode
                card = nvml.nvmlDeviceGetHandleByIndex(index)
                has_instances |= nvml.nvmlDeviceGetMigMode(card)[0] == nvml.NVML_DEVICE_MIG_ENABLE
        nvml.nvmlShutdown()
    except nvml.NVMLError:  # no driver
        return 0

    def is_gpu(name: str) -> bool:
        return name.startswith(("GPU-", "MIG-")) or (name.isdecimal() and int(name) < present)

    listed = _visible()
    count = present if listed is None else len(list(itertools.takewhile(is_gpu, listed)))
    return None if count and has_instances else count
