"""One file for a GPU's vendor. Logs are written anew from their known fields, never copied."""

import dataclasses
import json
import re
import uuid
import zipfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from corechecker import formats, policy
from corechecker.diagnostics import evidence
from corechecker.files import regular
from corechecker.identity import __version__
from corechecker.record import events, reader
from corechecker.record.gpus import GpuRecord
from corechecker.reporting import accounts, messages, page, restarts
from corechecker.reporting.redaction import redacted
from corechecker.reporting.summary import Summary
from corechecker.text import printable

_NAMES = (
    "It names hosts, layers, ops, shapes and library versions. It has no argument or path of the "
    "job."
)


def write_bundle(summary: Summary, file: Path, *, with_evidence: bool) -> list[str]:
    """Returns what it holds, in lines. Raises OSError or ValueError, and then writes nothing."""
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f".{uuid.uuid4().hex[:8]}.tmp")
    try:
        draft.touch(0o600 if with_evidence else 0o666)
        with zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED) as bundle:
            contents = _fill(bundle, summary, with_evidence)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)
    return contents


def _fill(bundle: zipfile.ZipFile, summary: Summary, with_evidence: bool) -> list[str]:
    held = {"README.txt": "what happened, and how to repeat it", "report.html": "the report"}
    text = [f"Silent data corruption, as found by corechecker {__version__}", ""]
    text += filter(None, [summary.simulation, restarts.PLANTED * summary.has_planted_faults])
    bundle.writestr("report.html", page.render(summary, for_vendor=True))
    has_tensors = False
    for gpu in [*filter(policy.blame, summary.suspects)] or summary.suspects:
        folder = re.sub(r"[^\w-]", "_", gpu.device, flags=re.ASCII)
        card = formats.VENDOR_GPU.dumps(**accounts.gpu_as_json(gpu))
        bundle.writestr(name := f"{folder}/gpu.json", card)
        held[name] = "the card's identity, and a count of its findings"
        for number, log in enumerate(sorted(gpu.logs), start=1):
            with bundle.open(
                name := f"{folder}/events-{number}.jsonl", "w", force_zip64=True
            ) as to:
                to.writelines(_events_of(gpu, log))
            held[name] = "the steps and findings of a run on it"
        for number, (scan, said) in enumerate(gpu.scans.items(), start=1):
            stored = json.dumps(formats.read_json(regular(scan)), indent=1)
            bundle.writestr(name := f"{folder}/scan-{number}.json", stored)
            held[name] = f"a scan or replay, which {said}"
        tiles = []
        for number, tile in enumerate(_evidence_of(gpu, summary) if with_evidence else (), start=1):
            tiles.append(name := f"{folder}/evidence-{number}.safetensors")
            bundle.writestr(name, tile.read_bytes())
            held[name] = "a failing tile's operands: the job's WEIGHTS, ACTIVATIONS OR GRADIENTS"
        has_tensors |= bool(tiles)
        text += ["", *_instructions(gpu, tiles)]
    contents = [f"{name}: {what}" for name, what in held.items()]
    contents.append(_NAMES if has_tensors else f"{_NAMES} It has no tensor.")
    text += ["", "This file holds:", *(f"  {line}" for line in contents)]
    bundle.writestr("README.txt", "".join(f"{printable(line)}\n" for line in text))
    if with_evidence and not has_tensors:
        contents.append("There is no evidence file of these GPUs to add.")
    elif summary.evidence and not has_tensors:
        contents.append("--with-evidence adds a failing tile, which the vendor can run again.")
    return contents


def _events_of(gpu: GpuRecord, log: Path) -> Iterator[bytes]:
    for event, time in reader.events_in(log):
        if isinstance(event, events.Step):  # an earlier release wrote the command into these
            problem = event.problem and redacted(event.problem)
            event = dataclasses.replace(event, restart=None, problem=problem)
        if getattr(event, "device", gpu.device) == gpu.device:
            line = json.loads(events.encode(event)) | {"time": time}
            yield f"{json.dumps(line, separators=(',', ':'))}\n".encode()


def _evidence_of(gpu: GpuRecord, summary: Summary) -> list[Path]:
    return [file for file in summary.evidence if evidence.read(file)[1].get("device") == gpu.device]


def _instructions(gpu: GpuRecord, tiles: Sequence[str]) -> Iterator[str]:
    yield f"{gpu.device}, on host {gpu.host or 'unknown'}"
    for label, value in accounts.facts(gpu) + accounts.history(gpu):
        yield f"  {label}: {value}"
    yield f"  {accounts.grounds(gpu)}"
    for _, time, first in gpu.examples[:1]:
        shape = " x ".join(map(str, first.shape or ())) or "unknown"
        yield (
            f"  An example: step {first.step}, at {restarts.clock(time)}, in the {first.phase} "
            f"{first.op} of shape {shape}, found by the {first.check} check."
        )
    yield "  To repeat it, run this on the idle GPU, if possible before a reboot renumbers its SMs:"
    scan = messages.scan_command(gpu.device)
    yield f"    {scan} --seconds 60"
    for tile in tiles:
        yield f"    {scan.replace('corechecker scan', f'corechecker replay {tile}')}"
    yield "  Every SM computes the same values, and one that differs is named, with exit status 1."
    yield "  Many faults come and go, or need the heat of training, so a pass does not clear it."
