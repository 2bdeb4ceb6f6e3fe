"""``corechecker checkpoints``."""

import dataclasses
import os
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.table import Table

from corechecker import policy
from corechecker.cli import terminal
from corechecker.cli.terminal import say
from corechecker.cli.usage import UsageError, blaming_input
from corechecker.formats import CHECKPOINTS
from corechecker.record.checkpoint import Checkpoint
from corechecker.reporting.messages import CLEAN, CORRUPTION, COULD_NOT_CHECK
from corechecker.text import printable


def _size(what: str) -> Any:
    return typer.Option(min=1, help=f"Say whether a resume with {what} would work.")


def checkpoints(
    directory: Annotated[Path, typer.Argument(help="A folder of checkpoints, or one checkpoint.")],
    world_size: Annotated[int | None, _size("this many ranks")] = None,
    tp: Annotated[int | None, _size("this tensor-parallel size")] = None,
    pp: Annotated[int | None, _size("this many pipeline stages")] = None,
    quick: Annotated[bool, typer.Option("--quick", help="Check the files' sizes only.")] = False,
    as_json: terminal.JsonOption = False,
) -> str:
    """List checkpoints with their trust and integrity, and the one that a resume would take."""
    # Imported here, because torch's checkpoint package would slow down every other command.
    from corechecker.recovery import ResumeError, selection
    from corechecker.recovery.collective import World
    from corechecker.recovery.inspection import discovery

    directory = Path(os.path.expanduser(directory))
    if not os.path.isdir(directory):
        raise UsageError(printable(f"{directory} is not a folder."))
    with blaming_input(ResumeError):
        found = selection.candidates(directory, None)
    found = [discovery.verified(each, World(), read=not quick) for each in found]
    asked = bool(world_size or tp or pp)
    rows = [
        _row(each) | ({"fit": _fit(each, world_size, tp, pp)} if asked else {}) for each in found
    ]
    taken = next((row for row in rows if not row["problem"]), None)
    if as_json:
        print(CHECKPOINTS.dumps(resume_from=taken and taken["path"], checkpoints=rows))
    else:
        _show(directory, rows, taken)
    if any(policy.suspicion(each) or each.integrity == "damaged" for each in found):
        return CORRUPTION
    return CLEAN if taken and (not asked or taken["fit"]["works"]) else COULD_NOT_CHECK


def _row(checkpoint: Checkpoint) -> dict[str, Any]:
    contents, manifest = checkpoint.contents, checkpoint.manifest
    return {
        "path": str(checkpoint.path),
        "kind": contents.kind,
        "step": contents.step,
        "samples": contents.samples,
        "global_batch": contents.global_batch,
        "topology": contents.topology,
        "trust": policy.trust(checkpoint),
        "integrity": checkpoint.integrity,
        "problem": policy.objection(checkpoint),
        "record": dataclasses.asdict(manifest.record) if manifest else None,
    }


def _fit(
    checkpoint: Checkpoint, world_size: int | None, tp: int | None, pp: int | None
) -> dict[str, Any]:
    """A size that is not given stays as it was. ``works`` is None if that cannot be told."""
    from corechecker.recovery import fit

    contents, old = checkpoint.contents, checkpoint.contents.topology
    pp = pp or old.get("pipeline_parallel", 1)
    # Of a torch model, only the size of a replica is known.
    replica = old.get("world_size", 1) // old.get("data_parallel", old.get("world_size", 1))
    tp = tp or old.get("tensor_parallel", replica if contents.kind == "torch" and pp == 1 else 1)
    world_size = world_size or old.get("world_size", tp * pp)
    works = micro_batch = accumulation = None
    sizes = {"world_size": world_size, "tp": tp, "pp": pp}
    if reason := policy.objection(checkpoint) or fit.misfit(contents, **sizes):
        works = False
    elif unknowns := fit.unknowns(contents, tp=tp, pp=pp):
        reason = f"it does not record its {' or '.join(unknowns)}"
    else:
        works = True
        micro_batch, accumulation = fit.split(contents, world_size // (tp * pp), None)
        reason = f"with a micro-batch of {micro_batch} and an accumulation of {accumulation}"
    batch = {"micro_batch": micro_batch, "accumulation": accumulation}
    return sizes | batch | {"works": works, "reason": reason}


def _show(directory: Path, rows: list[dict[str, Any]], taken: dict[str, Any] | None) -> None:
    table = Table("Checkpoint", "Kind", "Step", "Batch", "Ranks", "Trust", "Integrity", box=None)
    table.columns[0].overflow = "fold"
    for row in rows:
        name, ranks = Path(row["path"]).name, row["topology"].get("world_size")
        cells = name, row["kind"], row["step"], row["global_batch"], ranks, row["trust"]
        texts = [printable("?" if cell is None else str(cell)) for cell in cells]
        table.add_row(*texts, row["integrity"], style="red" if row["problem"] else None)
    if rows:
        terminal.console().print(table)
    for row in rows:
        name = Path(row["path"]).name
        if row["problem"]:
            say(f"{name}: {row['problem']}.")
        elif row["record"] and row["record"]["from_suspect"]:
            say(f"{name}: it descends from a suspect checkpoint, by the user's choice.")
    if taken is None:
        say(f"There is no checkpoint to resume from in {directory}.")
        return
    say(f"A resume would take {taken['path']}.")
    if taken["record"] is None and taken["kind"] != "trainer":
        say("It has no manifest, so choose() takes it, and resume() passes over it.")
    if fit := taken.get("fit"):
        verdict = {True: "would work", False: "would not work", None: "may or may not work"}
        where = f"{fit['world_size']} ranks with TP={fit['tp']} and PP={fit['pp']}"
        say(f"On {where} it {verdict[fit['works']]}: {fit['reason']}.")
