"""``corechecker selftest``."""

import dataclasses
import json
from typing import Any

import typer

from corechecker.cli import hook_table, terminal
from corechecker.devices import open_device
from corechecker.diagnostics.selftest import run
from corechecker.records.gemm import DTYPES


def selftest(device: terminal.DeviceOption = "auto", as_json: terminal.JsonOption = False) -> None:
    """Try the kernels against torch and a planted fault, and the hooks into other libraries."""
    places = terminal.choose_devices(device)
    devices: list[dict[str, Any]] = []
    with terminal.progress_bar() as bar:
        task = bar.add_task("Self-test", total=len(places) * (1 + len(DTYPES)))
        for torch_device in places:
            opened, results = open_device(torch_device), []
            for precision in None, *DTYPES:
                results += [dataclasses.asdict(result) for result in run(torch_device, precision)]
                bar.advance(task)
            devices.append(
                {
                    "device": opened.id,
                    "name": opened.name,
                    "simulated": opened.simulated,
                    "results": results,
                }
            )
    hooks = hook_table.try_all()
    passed = not any(result["failure"] for entry in devices for result in entry["results"])
    passed &= not any(row.failed for row in hooks)
    if as_json:
        summary = {"format": "corechecker-selftest", "version": 2, "passed": passed}
        rows = [row._asdict() for row in hooks]
        print(json.dumps({**summary, "devices": devices, "hooks": rows}, indent=1))
    else:
        hook_table.show(hooks)
        _show(devices, passed)
    raise typer.Exit(terminal.CLEAN if passed else terminal.COULD_NOT_CHECK)


def _show(devices: list[dict[str, Any]], passed: bool) -> None:
    out = terminal.console()
    for entry in devices:
        out.print(f"{entry['name']} ({entry['device']})", style="bold")
        for result in entry["results"]:
            line = f"{result['precision'] or 'fingerprints'}: {result['test']}"
            if result["failure"]:
                out.print(f"  FAILED {line}: {result['failure']}", style="red")
            else:
                out.print(f"  ok     {line}")
    out.print("The self-test passed." if passed else "The self-test failed.", style="bold")
    if all(entry["simulated"] for entry in devices):
        out.print("It ran on the CPU: no GPU was tested.")
