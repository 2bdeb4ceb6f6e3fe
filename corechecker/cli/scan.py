"""``corechecker scan``."""

from typing import Any

from corechecker.cli import probing, terminal
from corechecker.datatypes.probes import OPERATIONS
from corechecker.diagnostics.scan import PROBES_IN_A_PASS, Scanner, one_pass
from corechecker.formats import SCAN
from corechecker.reporting import keep_out


def scan(
    seconds: probing.SecondsOption = 10,
    device: probing.DeviceOption = "cuda",
    inject: probing.InjectOption = None,
    as_json: terminal.JsonOption = False,
) -> str:
    """Run the same probes on every SM of every GPU, and name the odd one out."""
    session = probing.Session(device, seconds, inject)
    session.run("Scan", one_pass, PROBES_IN_A_PASS)
    for scanner in session.scanners:
        if scanner.symptoms:
            keep_out.after_failed_test(scanner.device.id, [*scanner.faulty], planted=bool(inject))
    return session.finish(SCAN, as_json, {}, _describe)


def _describe(scanner: Scanner) -> tuple[dict[str, Any], str]:
    probes, units = scanner.probed.total(), list(scanner.probed)
    line = f"{probes} probes of {', '.join(units) or 'no unit'}."
    if absent := [unit for unit in OPERATIONS if unit not in scanner.prober.units]:
        line += f" This GPU has no {' or '.join(absent)} to probe."
    return {"probes": probes, "units": units, "absent_units": absent}, line
