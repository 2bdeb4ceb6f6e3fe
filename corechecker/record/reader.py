"""The one reader of all that runs leave.

That is logs, reports, journals, notes, checkpoints, scans, and the host's list of condemned GPUs.
"""

import contextlib
import fnmatch
import functools
import hashlib
import io
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from corechecker import formats
from corechecker.files import regular
from corechecker.record import events, host_list, journal, manifest, markers, scans
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.findings import Report
from corechecker.record.gpus import FACTS, GpuRecords
from corechecker.record.logs import LogMerger, Note
from corechecker.record.runs import RunRecord

_HEAD = 1 << 20  # a tool that sorts keys puts the format after the findings
_EVIDENCE = "evidence-*-rank{}-*.safetensors"
_OUR_NAMES = re.compile(
    "|".join(map(fnmatch.translate, (events.PATTERN, _EVIDENCE.format("*"), markers.SUSPECT)))
)
_FORMAT = re.compile(r'"format"\s*:\s*"([\w-]+)"')

Kind = Literal["log", "other"]
"""A log or a report, which tell what was checked, or another file that speaks of GPUs."""


@dataclass
class Record:
    runs: dict[str, RunRecord] = field(default_factory=dict)
    gpus: GpuRecords = field(default_factory=GpuRecords)
    journals: dict[Path, list[journal.Entry]] = field(default_factory=dict)
    """The entries of each folder that has any, also if only a log in it was named."""

    checkpoints: dict[Path, Checkpoint] = field(default_factory=dict)
    """Those below the paths, and where the journals point. Of their files, only sizes are known."""

    has_planted_scan: bool = False
    evidence: list[Path] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    """What was odd about the input."""

    damage: list[str] = field(default_factory=list)
    """Those notes that tell of a loss, which may have been that of a finding."""

    has_finding: bool = False
    """Also if no log has it, or no GPU is to blame."""

    holds: dict[Path, set[Kind]] = field(default_factory=dict)
    """For each path that was named."""

    @property
    def unlogged(self) -> list[Path]:
        """The paths that were named and have no log or report, other than a scan's own file."""
        return [
            path
            for path, kinds in self.holds.items()
            if "log" not in kinds and not any(path in gpu.scans for gpu in self.gpus.values())
        ]

    @property
    def has_planted_faults(self) -> bool:
        in_jobs = any(map(journal.has_planted_faults, self.journals.values()))
        return in_jobs or self.has_planted_scan

    def origin(self, loop: journal.Training) -> Checkpoint | None:
        """What that loop went on from, if it is still there."""
        return self.checkpoints.get(Path(loop.checkpoint).absolute()) if loop.checkpoint else None

    def note(self, subject: object, text: str, damage: bool = True) -> None:
        self.notes.append(f"{subject} {text}".strip())
        self.damage += self.notes[-1:] * damage

    def add_entries(self, entries: Iterable[journal.Entry], source: Path) -> None:
        """What a journal holds against GPUs."""
        for entry in entries:
            self.has_finding |= isinstance(entry, journal.Found)
            if isinstance(entry, journal.GaveUp):
                self.note(source, f"says that a process stopped checking, after {entry.error}.")
            elif isinstance(entry, journal.Found) and not entry.tied:
                self.gpus[entry.device].accuse(source, entry.sms)
                self.gpus[entry.device].seen_on(entry.host, None, None)
            elif isinstance(entry, journal.Scanned) and entry.verdict == "corruption":
                self.gpus[entry.device].accuse(source, entry.sms, scan=True)


def read(
    paths: Iterable[str | os.PathLike[str]],
    *,
    min_coverage: float | None = None,
    steps: bool = True,
    whole_list: bool = True,
) -> Record:
    """Reads the files named, ours at any depth below the folders named, and the host's list.

    Args:
        min_coverage: A step with a smaller share of its matrix FLOPs checked is only partly
            checked. By default each run's own setting holds.
        steps: False is several times as quick, and enough to tell which GPUs are to blame.
        whole_list: False takes from the host's list only the GPUs that the files speak of.

    Raises:
        ValueError: A path does not exist.
    """
    named = [Path(os.path.expanduser(path)) for path in paths]
    reader = _Reader(min_coverage, steps)
    below = {path: list(reader.search(path)) for path in named}
    files = {os.path.realpath(file): file for found in below.values() for file in found}
    # Of two accounts of the same steps the first is kept, so the fuller ones go first.
    order = sorted(files.values(), key=lambda file: (file.suffix != ".jsonl", -_size(file)))
    kinds = {file: reader.add(file, file in below) for file in order}
    record = reader.record
    for path, found in below.items():
        record.holds[path] = {kind for f in found if (kind := kinds[files[os.path.realpath(f)]])}
    folders = {file.parent for file in order if kinds[file] == "log" or file.match(journal.PATTERN)}
    for folder in sorted(folders) if steps else ():
        record.evidence += evidence_in(folder)
        with contextlib.suppress(ValueError):  # which is noted, if the journal was asked for
            reader.add_story(folder)
    reader.add_host_list(whole_list)
    is_logged = any(run.has_finding for run in record.runs.values())
    for file in () if is_logged else order:
        if file.match(_EVIDENCE.format("*")):
            record.note(file, "is evidence of a finding that no log has.")
    record.has_finding |= is_logged or any(gpu.named for gpu in record.gpus.values())
    return record


def evidence_in(folder: Path, rank: int | str = "*") -> list[Path]:
    """Oldest first."""
    try:
        return sorted(folder.glob(_EVIDENCE.format(rank)))
    except OSError:
        return []


def home(loop: journal.Training) -> str:
    """The folder of its checkpoints, or nothing if that is not known."""
    return loop.folder or os.path.dirname(loop.checkpoint or "")


def events_in(log: Path) -> Iterator[tuple[events.Event, str | None]]:
    """Of a log that ``read`` has noted the flaws of. Raises OSError or ValueError."""
    with _opened(regular(log)) as (_, text):
        yield from events.read(text, lambda *note: None, steps=True)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[bytes, io.TextIOWrapper]]:
    """Its first bytes, and its text."""
    with io.BufferedReader(io.FileIO(path), _HEAD) as file:
        head = file.peek(_HEAD)
        yield head, io.TextIOWrapper(file, json.detect_encoding(head), errors="replace")


class _Reader:
    def __init__(self, min_coverage: float | None, steps: bool) -> None:
        self.record, self._steps = Record(), steps
        self._logs = LogMerger(self.record.runs, self.record.gpus, min_coverage)
        self._journal = functools.cache(lambda path: journal.read([path]))

    def search(self, path: Path) -> Iterator[Path]:
        if not os.path.exists(path):
            raise ValueError(f"{path} does not exist. Name the run_dir that protect() was given.")
        if not path.is_dir():
            yield path
            return

        def unreadable(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):  # a checkpoint that was just pruned
                self.record.note(error.filename, f"cannot be read: {error.strerror}.")

        visited: set[str] = set()
        for parent, folders, names in os.walk(path, onerror=unreadable, followlinks=True):
            if (real := os.path.realpath(parent)) in visited:
                folders.clear()
                continue
            visited.add(real)
            folders.sort()
            for file in (Path(parent, name) for name in sorted(names)):
                is_json = file.suffix.lower() in (".json", ".jsonl") and file.is_file()
                if is_json or _OUR_NAMES.match(file.name):
                    yield file

    def add(self, path: Path, is_named: bool) -> Kind | None:
        is_ours = is_named or path.match(events.PATTERN)
        try:
            if path.match(journal.PATTERN):
                return self._add_journal(path)
            if path.name in (manifest.NAME, markers.SUSPECT):
                return self._add_checkpoint(Checkpoint.read(path.parent))
            if path.match(manifest.NOTES):
                self.record.has_finding = True
                for device, sms in manifest.FindingNote.read(path).devices.items():
                    self.record.gpus[device].accuse(path, sms)
            elif not path.match(_EVIDENCE.format("*")):
                return self._add_by_format(path if is_named else regular(path), is_ours)
        except OSError as error:
            self.record.note(path, f"cannot be read: {error.strerror}.", is_ours)
            return "log" if is_ours else None
        except ValueError as error:
            self.record.note("", f"{str(error).rstrip('.')}.")
        return "other"

    def add_story(self, folder: Path) -> None:
        """The folder's journals, and the checkpoints of their loops."""
        files = sorted(folder.glob(journal.PATTERN))
        entries = sorted((e for file in files for e in self._journal(file)), key=lambda e: e.time)
        if entries:
            self.record.journals[folder] = entries
        loops = journal.only(journal.Training, entries)
        paths = {Path(each.checkpoint) for each in loops if each.checkpoint}
        for saves in filter(None, set(map(home, loops))):
            with contextlib.suppress(OSError):
                paths.update(file.parent for file in Path(saves).glob(f"*/{manifest.NAME}"))
        for path in sorted(paths - self.record.checkpoints.keys()):
            with contextlib.suppress(OSError):
                self._keep(Checkpoint.read(path))

    def add_host_list(self, is_whole: bool) -> None:
        try:
            listings = host_list.read().values()
        except OSError as error:
            self.record.note(error.filename, f"cannot be read: {error.strerror}.", is_whole)
            return
        for listing in listings:
            if is_whole or listing.device in self.record.gpus:
                gpu = self.record.gpus[listing.device]
                gpu.listed, gpu.host = gpu.listed or listing, gpu.host or listing.host

    def _keep(self, checkpoint: Checkpoint) -> None:
        files = checkpoint.manifest.files if checkpoint.manifest and self._steps else {}
        if any(_size(checkpoint.path / name) != each.bytes for name, each in files.items()):
            checkpoint = replace(checkpoint, integrity="damaged", flaw="a file has another size")
        self.record.checkpoints[checkpoint.path.absolute()] = checkpoint

    def _add_journal(self, path: Path) -> Kind | None:
        self.record.add_entries(entries := self._journal(path), path)
        names_a_gpu = any(isinstance(each, journal.Found | journal.Scanned) for each in entries)
        return "other" if names_a_gpu else None

    def _add_checkpoint(self, checkpoint: Checkpoint) -> Kind | None:
        path, record = checkpoint.path, checkpoint.record
        if checkpoint.integrity in ("damaged", "unreadable"):
            raise ValueError(checkpoint.flaw)
        self._keep(checkpoint)
        for device, sms in record.faulty_sms.items():
            self.record.gpus[device].accuse(path / manifest.NAME, sms)
        is_explained = record.faulty_sms or any(path.parent.glob(manifest.NOTES))
        if (checkpoint.marked or record.findings) and not is_explained:
            raise ValueError(
                f"{path} is suspect, but the note that names the GPU is not beside it. Name the "
                "job's run_dir instead."
            )
        return "other" if record.watched else None

    def _add_by_format(self, path: Path, is_ours: bool) -> Kind | None:
        note = functools.partial(self.record.note, path)
        with _opened(path) as (head, text):
            named = set(_FORMAT.findall(head.decode(text.encoding, "replace")))
            if is_ours and not head:
                note("is empty: its disk may have been full.")
            elif formats.EVENTS.name in named or (is_ours and path.suffix == ".jsonl"):
                self._logs.add_logs(events.read(text, note, steps=self._steps), path, note)
            elif is_ours or not named.isdisjoint([formats.REPORT.name, *scans.FORMATS]):
                try:
                    return self._add_json(path, text.read(formats.MOST_BYTES + 1), is_ours, note)
                except ValueError as error:
                    raise ValueError(f"{path} cannot be read: {error}") from error
            else:
                return None
        return "log"

    def _add_json(self, path: Path, text: str, is_ours: bool, note: Note) -> Kind | None:
        """Another program's file may have one of ours within it."""
        fields: Any = formats.parse_json(text)
        name = str(fields.get("format")) if isinstance(fields, dict) else None
        if name in scans.FORMATS:
            self._add_scan(path, scans.parse(fields))
            return "other"
        if not (is_ours or name == formats.REPORT.name):
            return None
        digest = hashlib.sha256(text.encode()).hexdigest()[:16]
        self._logs.add_report(Report.from_fields(fields), digest, path, note)
        return "log"

    def _add_scan(self, path: Path, scan: scans.StoredScan) -> None:
        failed = {*scan.faulty_sms, *(gpu.device for gpu in scan.devices if gpu.symptoms)}
        for each in scan.devices:
            gpu = self.record.gpus[each.device]
            facts = {name: each.gpu.get(name) for name in FACTS} | {"name": each.name}
            gpu.describe(events.Card(device=each.device, sms=each.sms, **facts))
            gpu.seen_on(scan.host.host, None, None)
            passed = "passed" if scan.verdict == "clean" else "gave no verdict"
            gpu.scans[path] = "failed" if each.device in failed else passed
        self.record.has_planted_scan |= bool(scan.injected)
        is_loss = not path.match(scans.PATTERN)  # whose verdict the journal has
        if scan.injected and not scan.simulated:
            self.record.note(path, "had its faults planted, so it is no verdict on a GPU.", is_loss)
        elif scan.verdict != "clean" and not failed:
            self.record.note(path, "is of a scan that could not check. Run it again.", is_loss)
        else:
            for device in failed:
                self.record.gpus[device].accuse(path, scan.faulty_sms.get(device, ()), scan=True)


def _size(file: Path) -> int:
    try:
        return file.stat().st_size
    except OSError:
        return 0
