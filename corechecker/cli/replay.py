"""``corechecker replay``."""

from pathlib import Path
from typing import Annotated, Any

import typer

from corechecker.cli import probing, terminal
from corechecker.cli.usage import blaming_input
from corechecker.diagnostics import evidence
from corechecker.diagnostics.scan import Scanner
from corechecker.formats import REPLAY, json_number

ORIGIN = {
    "host": "Host",
    "device": "GPU",
    "serial": "Serial number",
    "step": "Step",
    "layer": "Layer",
    "sm": "SM that lost the vote",
    "error": "Error",
}


def replay(
    file: Annotated[Path, typer.Argument(help="An evidence-*.safetensors from a run_dir.")],
    seconds: probing.SecondsOption = 10,
    device: probing.DeviceOption = "cuda",
    inject: probing.InjectOption = None,
    as_json: terminal.JsonOption = False,
) -> str:
    """Compute a captured tile on every SM of every GPU, and compare it with float64."""
    with blaming_input(ValueError):
        tile, metadata = evidence.read(file)
    session = probing.Session(device, seconds, inject)
    if not as_json:
        sizes = " x ".join(map(str, (*tile.a.shape, tile.b.shape[1])))
        terminal.say(f"A {tile.unit} tile, {sizes}, captured from:", "bold")
        for key, label in ORIGIN.items():
            if key in metadata:
                terminal.say(f"  {label}: {metadata[key]}")
    session.run("Replay", lambda _: [tile], 1)
    return session.finish(
        REPLAY, as_json, {"evidence": metadata}, lambda s: _describe(s, metadata.get("device"))
    )


def _describe(scanner: Scanner, origin: str | None) -> tuple[dict[str, Any], str]:
    error, same = scanner.majority_error, scanner.device.id == origin
    line = "This is the GPU of the capture." if same else "This is not the GPU of the capture."
    if error is None:
        line += " No result could be compared with float64."
    else:
        line += f" Most SMs are within {error:.2g} of float64, as a share of the largest value."
    return {"same_gpu": same, "float64_error": json_number(error)}, line
