"""``corechecker devices``."""

import dataclasses
import sys
from pathlib import Path
from typing import Annotated

import typer

from corechecker import policy
from corechecker.cli import terminal
from corechecker.cli.terminal import say
from corechecker.cli.usage import UsageError, blaming_input
from corechecker.formats import DEVICES
from corechecker.identity import cuda_names
from corechecker.record import host_list, reader
from corechecker.reporting.messages import CLEAN, CORRUPTION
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
) -> str:
    """List the visible GPUs, and which are condemned by the host's list or by findings."""
    if forget is not None:
        if sources or healthy or as_json:
            raise UsageError("--forget takes one GPU's id, and nothing else.")
        return _forget(forget)
    if healthy and not sources:
        raise UsageError(
            "--healthy needs to know where findings were recorded. Name the job's run_dir, its "
            "checkpoint folder or a file from `corechecker scan --json`."
        )
    with blaming_input(ValueError):
        record = reader.read(sources or ())
    lost = record.damage and ["A finding may have been lost.", *record.damage]
    silent = [
        f"{path} has no event log, report or scan, and no checkpoint that a checker watched, so it "
        "says nothing of any GPU."
        for path, kinds in record.holds.items()
        if not kinds
    ]
    if lost or silent:
        raise UsageError(printable(" ".join([*lost, *silent])))
    listed = {device: gpu.listed for device, gpu in record.gpus.items() if gpu.listed}
    condemned, visible = policy.condemned(record.gpus), _visible(simulated)
    if not visible and (healthy or not listed):
        raise UsageError("torch sees no GPU. To try this without one, give --simulated N.")
    left = [name for device, name in visible.items() if device not in condemned]
    named = {device: why for device, why in condemned.items() if device in visible}
    shown = {*named, *(() if healthy else listed)}
    elsewhere = [f"{d} is not visible here: {w}" for d, w in condemned.items() if d not in shown]
    for remark in (*Summary(record).remarks(), *record.notes, *elsewhere):
        say(remark, stderr=True)
    if as_json:
        rows = [{"device": device, "finding": named.get(device)} for device in visible]
        value = ",".join(left) if sources else None
        entries = list(map(dataclasses.asdict, listed.values()))
        print(DEVICES.dumps(devices=rows, cuda_visible_devices=value, listed=entries))
    elif healthy:
        for device, why in named.items():
            say(f"Left out {device}: {why}", stderr=True)
        print(",".join(left) or "No GPU is left.", file=sys.stdout if left else sys.stderr)
    else:
        for device in visible:
            say(f"{device}  {named.get(device, 'no finding' if sources else _UNKNOWN)}")
        for device in filter(lambda device: device not in visible, listed):
            say(f"{device}  not visible here: {condemned[device]}")
    # A value that can be used is a success, so that `export X=$(...)` works under `set -e`.
    clean = bool(left) if healthy else not named
    return CLEAN if clean else CORRUPTION


def _visible(simulated: int | None) -> dict[str, str]:
    """Each device's id, and its name for CUDA: the UUID, since indices depend on who counts."""
    if simulated:
        return {f"simulated-{rank}": str(rank) for rank in range(simulated)}
    return cuda_names()


def _forget(device: str) -> str:
    if not host_list.forget(device):
        raise UsageError(
            f"{device!r} is not on this host's list. `corechecker devices` shows the ids."
        )
    print(f"{device} is off this host's list. A run folder that condemns it still leaves it out.")
    return CLEAN
