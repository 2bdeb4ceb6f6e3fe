"""What ``scan`` and ``replay`` share: their options, the loop over GPUs, and the verdict."""

import math
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Annotated, Any

import typer

from corechecker import identity
from corechecker.cli import terminal
from corechecker.cli.usage import UsageError, blaming_input, parse_fault
from corechecker.datatypes.fault import UNITS, ArmedFault, arm, fault_of
from corechecker.datatypes.probes import Probe
from corechecker.devices import Device, open_device
from corechecker.diagnostics.scan import Scanner, Symptom
from corechecker.formats import Format, json_number
from corechecker.reporting.messages import CLEAN, CORRUPTION, COULD_NOT_CHECK
from corechecker.reporting.restarts import PLANTED
from corechecker.runtime.device_registry import require_sms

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
    ) -> str:
        """Prints the verdict, and returns it. ``describe`` gives a GPU's own fields, and a line."""
        scans = self.scanners
        problems = self._unopened + [f"{s.device.id}: {why}" for s in scans for why in s.problems]
        verdict, conclusion = _conclude(scans, problems)
        simulated = any(scan.device.simulated for scan in scans)
        if as_json:
            text = stored_as.dumps(
                verdict=verdict,
                faulty_sms={scan.device.id: list(scan.faulty) for scan in scans if scan.faulty},
                problems=problems,
                simulated=simulated,
                injected=self._injected,
                passes=self._passes,
                seconds=round(self._elapsed(), 2),
                host=identity.host(),
                **fields,
                devices=[_entry(scan) | describe(scan)[0] for scan in scans],
            )
            print(text)
            return verdict
        out = terminal.console()
        for scan in scans:
            out.print(f"{scan.device.name} ({scan.device.id})", style="bold")
            out.print(terminal.sm_map(sorted(scan.sms), scan.faulty, scan.unreached))
            out.print(describe(scan)[1])
            for symptom in scan.symptoms:
                out.print(_sentence(symptom), style="red")
            out.print()
        for problem in problems:
            out.print(problem, style="yellow")
        if simulated:
            out.print("This ran on the CPU: no GPU was tested.")
        if self._injected:
            out.print(PLANTED)
        terminal.say(conclusion, "bold")  # one unbroken line, the last, which a script can quote
        return verdict


def require_reach(faults: Sequence[ArmedFault], device: Device) -> None:
    """A fault that can never strike would pass for a sound GPU."""
    with blaming_input(ValueError, lead="--inject: "):
        require_sms(faults, device)


def _entry(scan: Scanner) -> dict[str, Any]:
    return {
        "device": scan.device.id,
        "name": scan.device.name,
        "gpu": identity.gpu(scan.device.id),
        "sms": sorted(scan.sms),
        "unreached_sms": scan.unreached,
        "faulty_units": scan.faulty,
        "symptoms": [vars(each) | {"error": json_number(each.error)} for each in scan.symptoms],
    }


def _sentence(symptom: Symptom) -> str:
    named = f"SM {symptom.sm} differed from the rest"
    what = SYMPTOMS[symptom.kind] if symptom.sm is None else named
    times = "once" if symptom.launches == 1 else f"{symptom.launches} times"
    size = f", by up to {symptom.error:.2g} of the largest value" if symptom.error else ""
    return f'{symptom.unit}: {what} ({times}{size}; first in "{symptom.probe}").'


def _conclude(scans: Sequence[Scanner], problems: Sequence[str]) -> tuple[str, str]:
    """The verdict, and the same as a sentence."""
    parts = []
    for scan in filter(lambda scan: scan.symptoms, scans):
        sms = [f"SM {sm} ({', '.join(units)})" for sm, units in scan.faulty.items()]
        parts.append(f"{scan.device.id}, {' and '.join(sms) or 'no SM named'}")
    if parts:
        return CORRUPTION, f"Corruption on {'; '.join(parts)}."
    if problems:
        return COULD_NOT_CHECK, "Could not check: this is not a pass."
    return CLEAN, f"No fault showed on {sum(len(scan.sms) for scan in scans)} SMs."
