"""``corechecker report``."""

import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from corechecker.cli import terminal
from corechecker.cli.terminal import say
from corechecker.cli.usage import UsageError, blaming_input
from corechecker.record.gpus import GpuRecord
from corechecker.reporting import accounts, messages, page, vendor
from corechecker.reporting.summary import Summary, summarise
from corechecker.text import count, percent, quoted, some

_MOST_SHOWN = 8
_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}
_VERDICT_COLOURS = {messages.CLEAN: "green", messages.CORRUPTION: "red"}

T = TypeVar("T")


def report(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="RUN_DIR...", help="Folders, event logs, reports or scans."),
    ],
    html: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Also write one self-contained page.")
    ] = None,
    bundle: Annotated[
        Path | None,
        typer.Option(metavar="FILE.zip", help="Also write one file for the GPU's vendor."),
    ] = None,
    with_evidence: Annotated[
        bool,
        typer.Option("--with-evidence", help="Put a failing tile in it, which is your data."),
    ] = False,
    min_coverage: Annotated[
        float | None,
        typer.Option(
            metavar="SHARE",
            help="A step with a smaller share of its matrix FLOPs checked is only partly checked. "
            "By default the run's own min_coverage, or 0.5.",
        ),
    ] = None,
    as_json: terminal.JsonOption = False,
) -> str:
    """Say whether a job's model is good, which GPU is at fault, and what to do next."""
    if min_coverage is not None and not 0 <= min_coverage <= 1:
        raise UsageError(f"--min-coverage is a share from 0 to 1, not {min_coverage}.")
    if with_evidence and bundle is None:
        raise UsageError("--with-evidence goes with --bundle FILE.zip.")
    if bundle is not None and bundle.suffix.lower() != ".zip":  # as in `--bundle run/*`
        raise UsageError(f"--bundle takes a name that ends in .zip, not {quoted(bundle)}.")
    with blaming_input(ValueError):
        summary = summarise(paths, min_coverage)
    contents = [] if bundle is None else _write_bundle(summary, bundle, with_evidence)
    try:
        if as_json:
            print(summary.to_json())
        else:
            _show(summary)
    finally:
        if html is not None:
            _write_page(summary, Path(os.path.expanduser(html)))
    for line in contents:
        say(line, stderr=as_json)
    return summary.verdict


def _write_page(summary: Summary, file: Path) -> None:
    if file.suffix.lower() in (".json", ".jsonl", ".safetensors"):  # as in `--html run/*`
        raise UsageError(
            f"--html would write over {quoted(file)}. Give it a name such as report.html."
        )
    text = page.render(summary)
    with blaming_input(OSError, lead=f"The page cannot be written to {quoted(file)}: "):
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")


def _write_bundle(summary: Summary, file: Path, with_evidence: bool) -> list[str]:
    """Returns what to tell of it."""
    file = Path(os.path.expanduser(file))
    if not summary.suspects:
        raise UsageError("No GPU here has a finding, so there is nothing for a vendor.")
    with blaming_input(OSError, ValueError, lead=f"{quoted(file)} was not written: "):
        contents = vendor.write_bundle(summary, file, with_evidence=with_evidence)
    return ["", f"Wrote {quoted(file)}. It holds:", *(f"  {line}" for line in contents)]


def _show(summary: Summary) -> None:
    outcome = summary.outcome
    say(f"{outcome.title.upper()}. {outcome.sentence}", f"bold {_COLOURS[outcome.tone]}")
    for label, text in outcome.lines():
        say(f"{label}: {text}")
    if step := outcome.next_step():
        say(f"Next: {step[0]}")
        say(f"  {step[1]}", "cyan")
    _section("What the checks found")
    colour = _VERDICT_COLOURS.get(summary.verdict, "yellow")
    say(f"{summary.verdict.upper()}. {summary.headline}", colour)
    if summary.simulation:
        say(summary.simulation, "yellow")
    for story in summary.stories[:_MOST_SHOWN]:
        _section("What happened", story)
    for gpu in _first(summary.suspects, "GPU"):
        title = f"{gpu.device} (host {gpu.host or 'unknown'}, rank {accounts.ranks(gpu)})"
        _section(title, _of_gpu(gpu))
        if gpu.convicted and gpu.sms:
            say("  Its SMs, the convicted in brackets:")
            terminal.console().print(terminal.sm_map(gpu.sms, gpu.convicted))
    if others := [gpu.device for gpu in summary.gpus[len(summary.suspects) :]]:
        _section(f"{count(len(others), 'GPU')} with no finding", [some(others, 4)])
    for run in _first(summary.runs, "run"):
        _section(f"{accounts.title(run)}: {accounts.verdict(run)}", accounts.account(run))
        for measure, shares in accounts.shares(run).items():
            parts = [f"{check} {percent(share)}" for check, share in shares.items()]
            say(f"  Coverage of {measure}: {', '.join(parts)}.")
        if accounts.unseen_ops(run):
            say(f"  Op sites with no check: {accounts.unseen_ops(run)}.")
    if summary.notes:
        _section("Notes", _first(summary.notes, "note", 3 * _MOST_SHOWN))
    if advice := list(summary.advice()):
        _section("What else to do")
        for text, command in advice:
            say(f"  {text}")
            if command:
                say(f"    {command}", "cyan")


def _section(title: str, lines: Iterable[str] = ()) -> None:
    say()
    say(title, "bold")
    for line in lines:
        say(f"  {line}")


def _first(items: Sequence[T], noun: str, most: int = _MOST_SHOWN) -> Iterator[T]:
    """After them, it says how many are left."""
    yield from items[:most]
    if len(items) > most:
        say(f"  And {count(len(items) - most, f'more {noun}')}; --json has all.")


def _of_gpu(gpu: GpuRecord) -> Iterator[str]:
    if facts := [f"{label} {value}" for label, value in accounts.facts(gpu)]:
        yield ", ".join(facts)
    yield accounts.grounds(gpu)
    for label, value in accounts.history(gpu):
        yield f"{label}: {value}."
    if gpu.findings:
        yield f"Outcomes: {messages.outcomes(gpu.outcomes)}."
    tallies = {
        "Checks": gpu.checks.most_common(),
        "SMs": [(f"SM {sm}", number) for sm, number in gpu.by_sm.most_common()],
        "Layers": [(layer or "the model", number) for layer, number in gpu.layers.most_common()],
    }
    for title, tally in tallies.items():
        if tally:
            yield f"{title}: {some([f'{name} ({n:,})' for name, n in tally], 4)}."
