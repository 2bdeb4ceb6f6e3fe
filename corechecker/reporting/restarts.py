"""Tells a job's story from its journals, in the same words on the terminal and in the report."""

import datetime
from collections.abc import Iterator, Sequence

from corechecker.policy import unseen_fault
from corechecker.record.jobs import Stop, stops
from corechecker.record.journal import End, Entry, Found, Scanned, has_planted_faults, only
from corechecker.text import count

PLANTED = "Faults were planted with --inject, so this is no verdict on a GPU."


def sentences(stop: Stop) -> Iterator[str]:
    for device, found in stop.found.items():
        scan = stop.scans.get(device)
        yield describe(found) + ("" if scan is None else f" {describe_scan(scan)}")
    if stop.restarted:
        text = "Restarted" + (f" on {count(stop.ranks, 'rank')}" if stop.ranks else "")
        lost = count(stop.lost_steps or 0, "step")
        if stop.resumed is None:
            yield f"{text}, from wherever the script starts by itself."
        elif stop.resumed.checkpoint is None:
            yield f"{text}, from scratch, as no checkpoint could be trusted: {lost} lost."
        else:
            back = f"rolled back to step {stop.resumed.step} ({stop.resumed.checkpoint})"
            yield f"{text}, and {back}: {lost} lost."


def stop_as_json(stop: Stop) -> dict[str, object]:
    return {
        "step": stop.step,
        "time": iso_time(stop.time),
        "devices": list(stop.found),
        "ranks": stop.ranks,
        "resumed_step": stop.resumed and stop.resumed.step,
        "checkpoint": stop.resumed and stop.resumed.checkpoint,
        "lost_steps": stop.lost_steps,
    }


def story(entries: Sequence[Entry]) -> list[str]:
    """What stopped the job and what was rolled back, in sentences."""
    return [*_findings(entries), *filter(None, [unseen_fault(entries)])]


def whole_story(entries: Sequence[Entry]) -> list[str]:
    """With how the job ended, unless nothing befell it."""
    ends, lines = only(End, entries[-1:]), _findings(entries)
    ending = ends[0].outcome if ends else "The job is still running, or was killed."
    return lines and [*lines, ending]


def _findings(entries: Sequence[Entry]) -> list[str]:
    lines = [line for stop in stops(entries) for line in sentences(stop)]
    if endured := {f.device: f for f in only(Found, entries) if not f.stops}.values():
        lines += map(describe, endured)
        lines.append("The job went on after that, as on_fault asks, so its result is in doubt.")
    if lines and has_planted_faults(entries):
        lines.append(PLANTED)
    return lines


def describe(found: Found) -> str:
    if found.sms:
        blame = f"SM {', '.join(map(str, found.sms))} is convicted"
    else:
        blame = "it may be another rank's fault" if found.tied else "no SM is convicted"
    what = f"Step {found.step}: corruption on {found.device} (host {found.host}); {blame}."
    return f"[{clock(iso_time(found.time))}] {what}"


def describe_scan(scan: Scanned) -> str:
    if scan.verdict == "corruption":
        sms = f", on SM {', '.join(map(str, scan.sms))}" if scan.sms else ""
        return f"Its scan failed too{sms}."
    if scan.verdict == "clean":
        return "Its scan passed, which does not prove it sound."
    return "It could not be scanned."


def iso_time(seconds: float) -> str | None:
    try:
        return f"{datetime.datetime.fromtimestamp(seconds, datetime.UTC):%Y-%m-%dT%H:%M:%SZ}"
    except (OSError, OverflowError, ValueError):
        return None


def clock(time: str | None) -> str:
    """A stored time, for people."""
    return f"{time[:19].replace('T', ' ')} UTC" if time else "an unknown time"
