"""``corechecker scan``."""

from typing import Any

from corechecker.cli import probing, terminal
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
        if (result := scanner.result()).corrupt:
            keep_out.after_failed_test(scanner.device.id, [*result.faulty], planted=bool(inject))
    return session.finish(SCAN, as_json, {}, _describe)


def _describe(scanner: Scanner) -> tuple[dict[str, Any], str]:
    result = scanner.result()
    line = f"{result.probes} probes of {', '.join(result.units) or 'no unit'}."
    if result.absent_units:
        line += f" This GPU has no {' or '.join(result.absent_units)} to probe."
    fields = {"probes": result.probes, "units": result.units, "absent_units": result.absent_units}
    return fields, line
