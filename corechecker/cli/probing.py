"""What ``scan`` and ``replay`` share: their options, the loop over GPUs, and the verdict."""

import dataclasses
import json
import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any, NoReturn

import typer
from rich.console import Console

from corechecker import identity
from corechecker.cli import terminal
from corechecker.cli.usage import UsageError, parse_fault
from corechecker.datatypes.fault import UNITS, ArmedFault, arm, fault_of
from corechecker.datatypes.probes import Probe
from corechecker.devices import Device, open_device
from corechecker.diagnostics.scan import Scan, Scanner, Symptom
from corechecker.formats import Format
from corechecker.runtime.device_registry import require_sms

STATUS = {
    "clean": terminal.CLEAN,
    "corruption": terminal.CORRUPTION,
    "could not check": terminal.COULD_NOT_CHECK,
}
SYMPTOMS = {
    "outvoted": "some SM differed from the rest, too seldom to name it",
    "scattered": "too many SMs differed to name one",
    "common": "the SMs agreed on a result that the CPU refutes",
    "memory": "a value changed in memory",
}

DeviceOption = Annotated[
    str,
    typer.Option(
        help="cuda (all GPUs), cuda:N, simulated, or interpreter (the real kernels, slowly, on "
        "the CPU)."
    ),
]
SecondsOption = Annotated[
    float, typer.Option(help="How long to go on, for all GPUs together. One pass always finishes.")
]
InjectOption = Annotated[
    list[str] | None,
    typer.Option(
        metavar="FAULT",
        help="Plant a fault, to see it found: sm=77,unit=fp32. May be repeated. The units are "
        f"{', '.join(UNITS)}.",
    ),
]


class Session:
    """The scanners of one command."""

    def __init__(self, device: str, seconds: float, inject: Sequence[str] | None) -> None:
        if not 0 <= seconds < math.inf:
            raise UsageError(f"--seconds must be a finite number, 0 or more, not {seconds}.")
        self._started, self._seconds, self._passes = time.monotonic(), seconds, 0
        self._injected = list(inject or ())
        faults = [fault_of(parse_fault(text)) for text in self._injected]
        self.scanners: list[Scanner] = []
        self._unopened: list[str] = []
        # "auto" must not fall back on the simulated device, which would pass a node with no GPU.
        for gpu in terminal.choose_devices("cuda" if device == "auto" else device):
            armed = arm(*faults)
            try:
                scanner = Scanner(open_device(gpu), armed)
            except RuntimeError as error:  # the other GPUs still get their verdict
                self._unopened.append(f"{gpu} could not be opened: {error}")
                continue
            require_reach(armed, scanner.device)
            for fault in faults:
                if fault.unit not in (None, *scanner.prober.units):
                    raise UsageError(f"--inject: the {scanner.device.name} has no {fault.unit}.")
            self.scanners.append(scanner)

    def run(self, title: str, one_pass: Callable[[int], Iterable[Probe]], length: int) -> None:
        """One whole pass of ``length`` probes, and then more until the time is up."""
        with terminal.progress_bar() as bar:
            task = bar.add_task(title, total=100)
            while not self._passes or self._has_time():
                for done, probe in enumerate(one_pass(self._passes), start=1):
                    if self._passes and not self._has_time():
                        break
                    for scanner in self.scanners:
                        scanner.examine(probe)
                    by_time = self._elapsed() / self._seconds if self._seconds else 1
                    bar.update(task, completed=100 * min(self._passes + done / length, by_time, 1))
                else:
                    self._passes += 1
            bar.update(task, completed=100)

    def _elapsed(self) -> float:
        return time.monotonic() - self._started

    def _has_time(self) -> bool:
        return self._elapsed() < self._seconds and not all(s.failure for s in self.scanners)

    def finish(
        self,
        stored_as: Format,
        as_json: bool,
        fields: Mapping[str, Any],
        describe: Callable[[Scanner], tuple[dict[str, Any], str]],
    ) -> NoReturn:
        """Prints the verdict and exits. ``describe`` gives a device's own fields, and a line."""
        scans = [(scanner, scanner.result()) for scanner in self.scanners]
        problems = self._unopened + [
            f"{scanner.device.id}: {problem}"
            for scanner, scan in scans
            for problem in scan.problems
        ]
        corrupt = any(scan.corrupt for _, scan in scans)
        verdict = "corruption" if corrupt else "could not check" if problems else "clean"
        faulty_sms = {
            scanner.device.id: list(scan.faulty) for scanner, scan in scans if scan.faulty
        }
        simulated = any(scanner.device.simulated for scanner in self.scanners)
        if as_json:
            summary = {
                **stored_as.header,
                "verdict": verdict,
                "faulty_sms": faulty_sms,
                "problems": problems,
                "simulated": simulated,
                "injected": self._injected,
                "passes": self._passes,
                "seconds": round(self._elapsed(), 2),
                "host": identity.host(),
                **fields,
                "devices": [_entry(s, scan) | describe(s)[0] for s, scan in scans],
            }
            print(json.dumps(summary, indent=1))
        else:
            out = terminal.console()
            for scanner, scan in scans:
                out.print(f"{scanner.device.name} ({scanner.device.id})", style="bold")
                _show(out, scan, describe(scanner)[1])
            for problem in problems:
                out.print(problem, style="yellow")
            if simulated:
                out.print("This ran on the CPU: no GPU was tested.")
            if self._injected:
                out.print("Faults were planted with --inject, so this is no verdict on a GPU.")
            # One unbroken line, the last, which a script can quote.
            out.print(_conclusion(verdict, scans), style="bold", soft_wrap=True)
        raise typer.Exit(STATUS[verdict])


def require_reach(faults: Sequence[ArmedFault], device: Device) -> None:
    """A fault that can never strike would pass for a sound GPU."""
    try:
        require_sms(faults, device)
    except ValueError as error:
        raise UsageError(f"--inject: {error}") from error


def json_number(value: float | None) -> float | str | None:
    """JSON has no infinity. As in a Finding, that is the string "inf"."""
    return "inf" if value == math.inf else value


def _entry(scanner: Scanner, scan: Scan) -> dict[str, Any]:
    device = scanner.device
    return {
        "device": device.id,
        "name": device.name,
        "gpu": identity.gpu(device.id),
        "sms": scan.sms,
        "unreached_sms": scan.unreached,
        "faulty_units": scan.faulty,
        "symptoms": [
            dataclasses.asdict(s) | {"error": json_number(s.error)} for s in scan.symptoms
        ],
    }


def _show(out: Console, scan: Scan, line: str) -> None:
    out.print(terminal.sm_map(scan.sms, scan.faulty, scan.unreached))
    out.print(line)
    for symptom in scan.symptoms:
        out.print(_sentence(symptom), style="red")
    out.print()


def _sentence(symptom: Symptom) -> str:
    named = f"SM {symptom.sm} differed from the rest"
    what = SYMPTOMS[symptom.kind] if symptom.sm is None else named
    times = "once" if symptom.launches == 1 else f"{symptom.launches} times"
    size = f", by up to {symptom.error:.2g} of the largest value" if symptom.error else ""
    return f'{symptom.unit}: {what} ({times}{size}; first in "{symptom.probe}").'


def _conclusion(verdict: str, scans: Sequence[tuple[Scanner, Scan]]) -> str:
    if verdict == "could not check":
        return "Could not check: this is not a pass."
    if verdict == "clean":
        return f"No fault showed on {sum(len(scan.sms) for _, scan in scans)} SMs."
    parts = []
    for scanner, scan in scans:
        if scan.corrupt:
            sms = [f"SM {sm} ({', '.join(units)})" for sm, units in scan.faulty.items()]
            parts.append(f"{scanner.device.id}, {' and '.join(sms) or 'no SM named'}")
    return f"Corruption on {'; '.join(parts)}."
