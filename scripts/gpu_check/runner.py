"""Runs each check in a process of its own, and passes on its output and results as they come."""

import collections
import contextlib
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TextIO

from eval.files import replace_file
from scripts.gpu_check.summary import Status, Summary

ROOT = Path(__file__).resolve().parents[2]
POLL_S = 0.2
FEWEST_SECONDS = 5
UNCOUNTED_SECONDS = 20
"""What a command with --seconds spends on imports before it counts, and on its files after."""

LAST_LINES = 15

Reading = tuple[Status, Any]
"""What a check's file says so far, and what of it goes into the summary."""


@dataclass(frozen=True)
class Check:
    name: str
    arguments: Sequence[str]
    """For Python. ``{out}`` is a scratch folder, and ``{seconds}`` the time to plan for."""

    reads: tuple[str, Callable[[str], Reading]] | None = None
    """The file in ``{out}`` that has its results, and how to read its text."""

    keeps: Sequence[str] = ()
    """Files in ``{out}`` that are copied to DIR."""

    unfinished: int | None = None
    """The exit status with which it says that it could not do everything."""

    environment: Mapping[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Phase:
    """Checks that run side by side."""

    seconds: int
    checks: Sequence[Check]
    vital: bool = False


def allowance(phases: Sequence[Phase], left: float) -> float:
    """The time for the first of these phases: its own ``seconds``, or its share if that is more.

    A vital phase may take all that is left, and those before it must leave it half.
    """
    first, *later = phases
    if first.vital:
        return left
    fair_seconds = left * first.seconds / sum(phase.seconds for phase in phases)
    return min(max(first.seconds, fair_seconds), left / 2 if any(p.vital for p in later) else left)


def run_phases(
    phases: Sequence[Phase], summary: Summary, deadline: float, environment: Mapping[str, str]
) -> None:
    """Ends by ``deadline`` on the monotonic clock."""
    with (summary.out / "checks.log").open("w", encoding="utf-8", buffering=1) as log:
        for position, phase in enumerate(phases):
            seconds = allowance(phases[position:], deadline - time.monotonic())
            if seconds < FEWEST_SECONDS:
                continue
            with contextlib.ExitStack() as cleanup:
                running = [
                    _Process(check, seconds, environment, summary, log, cleanup)
                    for check in phase.checks
                ]
                while running := [process for process in running if process.poll()]:
                    time.sleep(POLL_S)


class _Process:
    def __init__(
        self,
        check: Check,
        seconds: float,
        environment: Mapping[str, str],
        summary: Summary,
        log: TextIO,
        cleanup: contextlib.ExitStack,
    ) -> None:
        self._check, self._seconds, self._summary, self._log = check, seconds, summary, log
        self._started = time.monotonic()
        self._folder = Path(cleanup.enter_context(tempfile.TemporaryDirectory()))
        self._versions: dict[str, tuple[int, int]] = {}
        self._so_far: Status | None = None
        self._last_lines: collections.deque[str] = collections.deque(maxlen=LAST_LINES)
        self._unended_line = ""
        planned = round(max(seconds - UNCOUNTED_SECONDS, seconds / 2))
        arguments = [each.format(out=self._folder, seconds=planned) for each in check.arguments]
        path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
        own = {"HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        with (output := self._folder / "output").open("wb") as sink:
            self._child = subprocess.Popen(
                [sys.executable, *arguments],
                cwd=ROOT,
                env={**os.environ, **own, "PYTHONPATH": path, **environment, **check.environment},
                stdin=subprocess.DEVNULL,
                stdout=sink,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )
        self._output = cleanup.enter_context(output.open(encoding="utf-8", errors="replace"))
        cleanup.callback(self._signal, signal.SIGKILL)
        summary.update(check.name, status="running", seconds_allowed=round(seconds))

    def poll(self) -> bool:
        """Whether it is still running."""
        code, seconds = self._child.poll(), time.monotonic() - self._started
        late = code is None and seconds > self._seconds
        if late:
            self._signal(signal.SIGABRT)  # so that Python prints where each thread is
            self._signal(signal.SIGKILL)
        self._collect()
        if code is None and not late:
            return True
        status = self._status(code)
        self._summary.update(self._check.name, status=status, seconds=round(seconds, 1), exit=code)
        self._write(self._unended_line.splitlines())
        line = f"{self._check.name}: {status} after {seconds:.1f} s"
        print(f"===== {line}", file=self._log)
        print(line, flush=True)
        if status in ("failed", "timed out"):
            print(*(f"    {each}" for each in self._last_lines), sep="\n", flush=True)
        return False

    def _status(self, code: int | None) -> Status:
        """``code`` is None if it was stopped."""
        if self._so_far == "failed" or code not in (0, None, self._check.unfinished):
            return "failed"
        if code == 0:
            return self._so_far or "passed"
        if self._so_far is None:
            return "timed out" if code is None else "failed"
        return "partial"

    def _signal(self, number: signal.Signals) -> None:
        """To its workers too. A process that is stuck in the driver may never end."""
        with contextlib.suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(self._child.pid, number)
            self._child.wait(2)

    def _collect(self) -> None:
        *lines, self._unended_line = (self._unended_line + self._output.read()).split("\n")
        self._write(lines)
        check = self._check
        changed = {
            name: self._if_changed(name) for name in {*check.keeps, *(check.reads or ())[:1]}
        }
        for name in check.keeps:
            if text := changed[name]:
                replace_file(self._summary.out / name, text)
        if check.reads and (text := changed[check.reads[0]]):
            self._so_far, result = check.reads[1](text)
            self._summary.update(check.name, result=result)

    def _write(self, lines: Sequence[str]) -> None:
        self._last_lines.extend(lines)
        self._log.writelines(f"[{self._check.name}] {line}\n" for line in lines)

    def _if_changed(self, name: str) -> str | None:
        if not (path := self._folder / name).exists():
            return None
        stat = path.stat()
        if self._versions.get(name) == (version := (stat.st_mtime_ns, stat.st_size)):
            return None
        self._versions[name] = version
        return path.read_text(encoding="utf-8")
