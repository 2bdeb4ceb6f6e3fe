"""``corechecker report``."""

import functools
import os
from collections.abc import Callable
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console

from corechecker.cli import terminal
from corechecker.record.gpus import GpuRecord
from corechecker.reporting import accounts, messages, page, vendor
from corechecker.reporting.summary import Summary, summarise
from corechecker.text import count, percent, printable, quoted, some

_MOST_SHOWN = 8
_COLOURS = {"good": "green", "warn": "yellow", "bad": "red"}
_ENDINGS = {
    messages.CLEAN: (terminal.CLEAN, "green"),
    messages.CORRUPTION: (terminal.CORRUPTION, "red"),
    messages.COULD_NOT_CHECK: (terminal.COULD_NOT_CHECK, "yellow"),
    messages.PARTLY_CHECKED: (terminal.COULD_NOT_CHECK, "yellow"),
}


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
) -> None:
    """Say whether a job's model is good, which GPU is at fault, and what to do next."""
    if min_coverage is not None and not 0 <= min_coverage <= 1:
        raise terminal.UsageError(f"--min-coverage is a share from 0 to 1, not {min_coverage}.")
    if with_evidence and bundle is None:
        raise terminal.UsageError("--with-evidence goes with --bundle FILE.zip.")
    if bundle is not None and bundle.suffix.lower() != ".zip":  # as in `--bundle run/*`
        raise terminal.UsageError(f"--bundle takes a name that ends in .zip, not {quoted(bundle)}.")
    try:
        summary = summarise(paths, min_coverage)
    except ValueError as error:
        raise terminal.UsageError(printable(str(error))) from error
    contents = [] if bundle is None else _write_bundle(summary, bundle, with_evidence)
    try:
        if as_json:
            print(summary.to_json())
        else:
            _show(summary, terminal.console())
    finally:
        if html is not None:
            _write_page(summary, Path(os.path.expanduser(html)))
    for line in contents:
        _say(terminal.console(stderr=as_json), line)
    raise typer.Exit(_ENDINGS[summary.verdict][0])


def _write_page(summary: Summary, file: Path) -> None:
    if file.suffix.lower() in (".json", ".jsonl", ".safetensors"):  # as in `--html run/*`
        raise terminal.UsageError(
            f"--html would write over {quoted(file)}. Give it a name such as report.html."
        )
    text = page.render(summary)
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8")
    except OSError as error:
        raise terminal.UsageError(
            f"The page cannot be written to {quoted(file)}: {error.strerror}."
        ) from error


def _write_bundle(summary: Summary, file: Path, with_evidence: bool) -> list[str]:
    """Returns what to tell of it."""
    file = Path(os.path.expanduser(file))
    if not summary.suspects:
        raise terminal.UsageError("No GPU here has a finding, so there is nothing for a vendor.")
    try:
        contents = vendor.write_bundle(summary, file, with_evidence=with_evidence)
    except (OSError, ValueError) as error:
        raise terminal.UsageError(printable(f"{quoted(file)} was not written: {error}")) from error
    return ["", f"Wrote {quoted(file)}. It holds:", *(f"  {line}" for line in contents)]


def _say(out: Console, text: str, style: str | None = None) -> None:
    """Unwrapped, so that a command can be copied. The terminal may not have a name's letters."""
    text = printable(text).encode(out.encoding, "backslashreplace").decode(out.encoding)
    out.print(text, style=style, soft_wrap=True)


def _show(summary: Summary, out: Console) -> None:
    say, outcome = functools.partial(_say, out), summary.outcome

    def heading(text: str) -> None:
        out.print()
        say(text, "bold")

    def rest(shown: int, total: int, noun: str) -> None:
        if total > shown:
            say(f"  And {count(total - shown, f'more {noun}')}; --json has all.")

    say(f"{outcome.title.upper()}. {outcome.sentence}", f"bold {_COLOURS[outcome.tone]}")
    for label, text in outcome.lines():
        say(f"{label}: {text}")
    if step := outcome.next_step():
        say(f"Next: {step[0]}")
        say(f"  {step[1]}", "cyan")
    heading("What the checks found")
    say(f"{summary.verdict.upper()}. {summary.headline}", _ENDINGS[summary.verdict][1])
    if summary.simulation:
        say(summary.simulation, "yellow")
    for story in summary.stories[:_MOST_SHOWN]:
        heading("What happened")
        for line in story:
            say(f"  {line}")
    for gpu in summary.suspects[:_MOST_SHOWN]:
        heading(f"{gpu.device} (host {gpu.host or 'unknown'}, rank {accounts.ranks(gpu)})")
        _show_gpu(gpu, say)
        if gpu.convicted and gpu.sms:
            say("  Its SMs, the convicted in brackets:")
            out.print(terminal.sm_map(gpu.sms, gpu.convicted))
    rest(_MOST_SHOWN, len(summary.suspects), "GPU")
    if others := [gpu.device for gpu in summary.gpus[len(summary.suspects) :]]:
        heading(f"{count(len(others), 'GPU')} with no finding")
        say(f"  {some(others, 4)}")
    for run in summary.runs[:_MOST_SHOWN]:
        heading(f"{accounts.title(run)}: {accounts.verdict(run)}")
        for line in accounts.account(run):
            say(f"  {line}")
        for measure, shares in accounts.shares(run).items():
            parts = [f"{check} {percent(share)}" for check, share in shares.items()]
            say(f"  Coverage of {measure}: {', '.join(parts)}.")
        if accounts.unseen_ops(run):
            say(f"  Op sites with no check: {accounts.unseen_ops(run)}.")
    rest(_MOST_SHOWN, len(summary.runs), "run")
    if summary.notes:
        heading("Notes")
        for note in summary.notes[: 3 * _MOST_SHOWN]:
            say(f"  {note}")
        rest(3 * _MOST_SHOWN, len(summary.notes), "note")
    if advice := list(summary.advice()):
        heading("What else to do")
        for text, command in advice:
            say(f"  {text}")
            if command:
                say(f"    {command}", "cyan")


def _show_gpu(gpu: GpuRecord, say: Callable[[str], None]) -> None:
    if facts := [f"{label} {value}" for label, value in accounts.facts(gpu)]:
        say(f"  {', '.join(facts)}")
    say(f"  {accounts.grounds(gpu)}")
    for label, value in accounts.history(gpu):
        say(f"  {label}: {value}.")
    if gpu.findings:
        say(f"  Outcomes: {messages.outcomes(gpu.outcomes)}.")
    tallies = {
        "Checks": gpu.checks.most_common(),
        "SMs": [(f"SM {sm}", number) for sm, number in gpu.by_sm.most_common()],
        "Layers": [(layer or "the model", number) for layer, number in gpu.layers.most_common()],
    }
    for title, tally in tallies.items():
        if tally:
            say(f"  {title}: {some([f'{name} ({n:,})' for name, n in tally], 4)}.")
