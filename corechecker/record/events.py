"""The lines of the event log, and how they are read. docs/formats.md describes the fields."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, TextIO

from corechecker.formats import EVENTS, NewerFormatError, parse_json, validated
from corechecker.record.findings import Finding, require_shares
from corechecker.text import count

PATTERN = "events-*-rank*.jsonl*"  # also if it is zipped, so that the reader can say so
LONGEST_LINE = 4 << 20
"""A log may have any number of lines. The longest lists the ranks of a group."""

_KIND = re.compile(r'\s*\{\s*"event"\s*:\s*"(\w+)"')
_EVENTFUL = re.compile(r'"checked"\s*:\s*f|"findings"\s*:\s*[1-9]|"(partly|non_fin|problem|rerun)')
_NO_FINDINGS = re.compile(r'"findings"\s*:\s*0')
_UNLESS_EMPTY = {
    "unchecked",
    "partly_checked",
    "non_finite",
    "problem",
    "restart",
    "unknown_flops",
    "rerun",
    "recovered",
}


@dataclass(kw_only=True)
class LogStart:
    log: str
    rank: int
    world_size: int
    group: list[int] | None = None
    host: str | None = None
    boot_id: str | None = None
    versions: dict[str, str] = field(default_factory=dict)
    options: dict[str, Any] = field(default_factory=dict)


@dataclass
class RunId:
    run: str


@dataclass(kw_only=True)
class Card:
    device: str
    name: str | None = None
    sms: list[int]
    serial: str | None = None
    pci: str | None = None
    vbios: str | None = None
    driver: str | None = None


@dataclass(kw_only=True)
class Conviction:
    step: int
    device: str
    sms: list[int]
    host: str | None = None
    rank: int | None = None


@dataclass(kw_only=True)
class Omitted:
    """How many findings of one kind were not written."""

    step: int
    device: str
    sm: int | None = None
    check: str
    outcome: str
    tied_with: tuple[int, ...] | None = None
    count: int = 0


@dataclass(kw_only=True)
class Step:
    step: int
    steps: int
    checked: bool
    simulated: bool
    findings: int
    gemms_checked: int
    tiles_replayed: int
    coverage: dict[str, dict[str, float]]
    last_clean_step: int | None = None
    unchecked: dict[str, int] = field(default_factory=dict)
    partly_checked: bool = False
    non_finite: str | None = None
    problem: str | None = None
    restart: str | None = None
    unknown_flops: list[str] = field(default_factory=list)
    rerun: bool = False
    recovered: bool = False


@dataclass(kw_only=True)
class Inference(Step):
    pass


@dataclass
class Gap:
    events: int


@dataclass
class LogEnd:
    steps: int


Event = LogStart | RunId | Card | Conviction | Finding | Omitted | Step | Gap | LogEnd
_KINDS: dict[str, type[Event]] = {
    "start": LogStart,
    "run": RunId,
    "device": Card,
    "conviction": Conviction,
    "finding": Finding,
    "omitted": Omitted,
    "step": Step,
    "inference": Inference,
    "gap": Gap,
    "end": LogEnd,
}
_NAMES = {kind: name for name, kind in _KINDS.items()}


def encode(event: Event) -> bytes:
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="milliseconds")
    line = {
        **(EVENTS.header if isinstance(event, LogStart) else {}),
        "event": _NAMES[type(event)],
        "time": now.replace("+00:00", "Z"),
    }
    fields = event.to_dict() if isinstance(event, Finding) else vars(event)
    line |= {name: value for name, value in fields.items() if value or name not in _UNLESS_EMPTY}
    return json.dumps(line, separators=(",", ":")).encode() + b"\n"


def read(
    file: TextIO, note: Callable[[str, bool], None], *, steps: bool
) -> Iterator[tuple[Event, str | None]]:
    """Each event and its time. Every log in the file begins with a LogStart.

    Args:
        note: Takes what is odd about the file, and whether a finding may be lost with it.
        steps: False leaves out steps and inference, which are nearly all of a log.
    """
    start: LogStart | None = None
    damaged = first_damaged = 0
    for number, line in enumerate(iter(functools.partial(file.readline, LONGEST_LINE + 1), ""), 1):
        if len(line) > LONGEST_LINE:
            limit = f"is over the limit of {LONGEST_LINE >> 20} MiB"
            note(f"is not read on from line {number}, which {limit}.", True)
            break
        if not steps and line.startswith(('{"event":"step"', '{"event":"inference"')):
            continue
        fields = None
        try:
            fields = validated(parse_json(line), dict[str, Any])  # cat leaves each BOM in place
            if "format" in fields:
                start = None
                EVENTS.check(fields, file.name)
                event: Event | None = (start := validated(fields, LogStart))
            elif start is None or fields.get("event") == "start":
                raise ValueError
            elif (kind := _KINDS.get(validated(fields.get("event"), str))) is Finding:
                event = Finding.from_dict(fields)
            else:
                event = validated(fields, kind) if kind else None
            require_shares(event.coverage if isinstance(event, Step) else {})
            time = fields.get("time")
        except NewerFormatError:
            raise
        except ValueError:
            if fields is None and not line.endswith("\n") and line.strip():
                hides = start is None or not _is_routine(line, alone=start.world_size == 1)
                note(f"has a torn last line ({number}), now skipped.", hides)
            elif line.strip():
                damaged, first_damaged = damaged + 1, first_damaged or number
        else:
            if isinstance(event, Gap):
                note(f"lacks {count(event.events, 'event')}: its disk could not be written.", True)
            if event is not None:  # a later release may add kinds
                yield event, time if isinstance(time, str) else None
    if damaged:
        note(f"has {count(damaged, 'line')} that cannot be read, first line {first_damaged}.", True)


def _is_routine(torn: str, *, alone: bool) -> bool:
    """Whether what is left of a line shows that it told of no finding."""
    kind = _KIND.match(torn)
    if kind is None or "\0" in torn:  # NULs are what a crash leaves of lines that were never synced
        return False
    if kind[1] == "step":  # it follows this rank's findings, and counts those of the others
        return not _EVENTFUL.search(torn) and (alone or bool(_NO_FINDINGS.search(torn)))
    return kind[1] == "end"
