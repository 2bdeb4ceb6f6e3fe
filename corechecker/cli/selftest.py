"""``corechecker selftest``."""

import dataclasses
from typing import Any

from corechecker.cli import hook_table, probing, terminal
from corechecker.cli.usage import UsageError, parse_fault
from corechecker.datatypes.fault import arm, fault_of
from corechecker.datatypes.gemm import DTYPES
from corechecker.devices import open_device
from corechecker.diagnostics.selftest import run, suites
from corechecker.formats import SELFTEST
from corechecker.reporting import keep_out
from corechecker.reporting.messages import CLEAN, CORRUPTION, COULD_NOT_CHECK
from corechecker.reporting.restarts import PLANTED


def selftest(
    device: terminal.DeviceOption = "auto",
    inject: probing.InjectOption = None,
    as_json: terminal.JsonOption = False,
) -> str:
    """Try the kernels against torch and a planted fault, and the hooks into other libraries."""
    faults = arm(*(fault_of(parse_fault(text)) for text in inject or ()))
    if others := {armed.fault.unit for armed in faults} - {None, *DTYPES}:
        raise UsageError(
            f"--inject: the self-test runs GEMMs in {', '.join(DTYPES)}. `corechecker scan` tests "
            f"the unit {others.pop()}."
        )
    if any(armed.fault.op for armed in faults):
        raise UsageError("--inject: the self-test runs only GEMMs. `corechecker run` takes an op.")
    chosen = terminal.choose_devices(device)
    devices: list[dict[str, Any]] = []
    with terminal.progress_bar() as bar:
        for gpu in map(open_device, chosen):
            probing.require_reach(faults, gpu)
            results: list[dict[str, Any]] = []
            every_suite = [[], *(each for name in DTYPES for each in suites(gpu, name))]
            for variants in bar.track(every_suite, description="Self-test"):
                results += map(dataclasses.asdict, run(gpu.torch_device, variants, faults))
            faulty = sorted({sm for each in results for sm in each["faulty_sms"]})
            if faulty:
                keep_out.after_failed_test(gpu.id, faulty, planted=bool(faults))
            entry = {"device": gpu.id, "name": gpu.name, "simulated": gpu.simulated}
            devices.append(entry | {"results": results, "faulty_sms": faulty})
    hooks = hook_table.try_all()
    passed = not any(result["failure"] for entry in devices for result in entry["results"])
    passed &= not any(row.failed for row in hooks)
    if as_json:
        rows = [row._asdict() for row in hooks]
        print(SELFTEST.dumps(passed=passed, devices=devices, injected=inject or [], hooks=rows))
    else:
        hook_table.show(hooks)
        _show(devices, passed, bool(faults))
    if any(entry["faulty_sms"] for entry in devices):
        return CORRUPTION
    return CLEAN if passed else COULD_NOT_CHECK


def _show(devices: list[dict[str, Any]], passed: bool, injected: bool) -> None:
    out = terminal.console()
    for entry in devices:
        out.print(f"{entry['name']} ({entry['device']})", style="bold")
        for result in entry["results"]:
            path = ", fused" * result["fused"]
            line = f"{result['precision'] or 'fingerprints'}{path}: {result['test']}"
            if result["failure"]:
                out.print(f"  FAILED {line}: {result['failure']}", style="red")
            else:
                out.print(f"  ok     {line}")
    out.print("The self-test passed." if passed else "The self-test failed.", style="bold")
    for entry in devices:
        if sms := entry["faulty_sms"]:
            named = ", ".join(f"SM {sm}" for sm in sms)
            out.print(
                f"Silent data corruption on {entry['device']}: {named} computed wrong results, and "
                "the other SMs pass. Take this GPU out of service.",
                style="bold red",
            )
    if injected:
        out.print(PLANTED)
    if all(entry["simulated"] for entry in devices):
        out.print("It ran on the CPU: no GPU was tested.")
