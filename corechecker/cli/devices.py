"""``corechecker devices``."""

import dataclasses
import json
from pathlib import Path
from typing import Annotated

import typer

from corechecker import policy
from corechecker.cli import terminal
from corechecker.formats import DEVICES
from corechecker.identity import cuda_names
from corechecker.record import host_list, reader
from corechecker.reporting.summary import Summary
from corechecker.text import printable

_UNKNOWN = "unknown: it is not on this host's list, and no record was named"


def devices(
    sources: Annotated[
        list[Path] | None,
        typer.Argument(
            help="Run folders, checkpoint folders, and files from `scan --json`.",
            show_default=False,
        ),
    ] = None,
    healthy: Annotated[
        bool,
        typer.Option(
            "--healthy", help="Print only a CUDA_VISIBLE_DEVICES value of the other GPUs."
        ),
    ] = False,
    forget: Annotated[
        str | None,
        typer.Option(metavar="GPU", help="Take this GPU off the host's list, as after a repair."),
    ] = None,
    simulated: Annotated[
        int | None,
        typer.Option(min=1, help="Take this many simulated devices in place of the GPUs."),
    ] = None,
    as_json: terminal.JsonOption = False,
) -> None:
    """List the visible GPUs, and which are condemned by the host's list or by findings."""
    if forget is not None:
        if sources or healthy or as_json:
            raise terminal.UsageError("--forget takes one GPU's id, and nothing else.")
        _forget(forget)
        raise typer.Exit(terminal.CLEAN)
    if healthy and not sources:
        raise terminal.UsageError(
            "--healthy needs to know where findings were recorded. Name the job's run_dir, its "
            "checkpoint folder or a file from `corechecker scan --json`."
        )
    try:
        record = reader.read(sources or ())
    except ValueError as error:
        raise terminal.UsageError(printable(str(error))) from error
    lost = record.damage and ["A finding may have been lost.", *record.damage]
    silent = [
        f"{path} has no event log, report or scan, and no checkpoint that a checker watched, so it "
        "says nothing of any GPU."
        for path, kinds in record.holds.items()
        if not kinds
    ]
    if lost or silent:
        raise terminal.UsageError(printable(" ".join([*lost, *silent])))
    listed = {device: gpu.listed for device, gpu in record.gpus.items() if gpu.listed}
    condemned, visible = policy.condemned(record.gpus), _visible(simulated)
    if not visible and (healthy or not listed):
        raise terminal.UsageError("torch sees no GPU. To try this without one, give --simulated N.")
    left = [name for device, name in visible.items() if device not in condemned]
    named = {device: why for device, why in condemned.items() if device in visible}
    errors = terminal.console(stderr=True)
    shown = {*named, *(() if healthy else listed)}
    elsewhere = [f"{d} is not visible here: {w}" for d, w in condemned.items() if d not in shown]
    for remark in (*Summary(record).remarks(), *record.notes, *elsewhere):
        errors.print(printable(remark), soft_wrap=True)
    if as_json:
        fields = {
            "devices": [{"device": device, "finding": named.get(device)} for device in visible],
            "cuda_visible_devices": ",".join(left) if sources else None,
            "listed": list(map(dataclasses.asdict, listed.values())),
        }
        print(json.dumps(DEVICES.header | fields, indent=1))
    elif healthy:
        for device, why in named.items():
            errors.print(printable(f"Left out {device}: {why}"), soft_wrap=True)
        if left:
            print(",".join(left))
        else:
            errors.print("No GPU is left.")
    else:
        for device in visible:
            status = named.get(device, "no finding" if sources else _UNKNOWN)
            terminal.console().print(printable(f"{device}  {status}"), soft_wrap=True)
        for device in filter(lambda device: device not in visible, listed):
            line = f"{device}  not visible here: {condemned[device]}"
            terminal.console().print(printable(line), soft_wrap=True)
    # A value that can be used is a success, so that `export X=$(...)` works under `set -e`.
    clean = bool(left) if healthy else not named
    raise typer.Exit(terminal.CLEAN if clean else terminal.CORRUPTION)


def _visible(simulated: int | None) -> dict[str, str]:
    """Each device's id, and its name for CUDA: the UUID, since indices depend on who counts."""
    if simulated:
        return {f"simulated-{rank}": str(rank) for rank in range(simulated)}
    return cuda_names()


def _forget(device: str) -> None:
    if not host_list.forget(device):
        raise terminal.UsageError(
            f"{device!r} is not on this host's list. `corechecker devices` shows the ids."
        )
    print(f"{device} is off this host's list. A run folder that condemns it still leaves it out.")
