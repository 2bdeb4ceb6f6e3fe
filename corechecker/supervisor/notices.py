"""Tells a command, a webhook and Prometheus of findings, restarts, and a job that is given up.

It hears the journal's entries. Receivers are served in the background, so none delays a restart.
"""

import contextlib
import functools
import html
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time
import urllib.parse
from collections.abc import Callable, Sequence
from typing import Any

from corechecker.formats import NOTICE
from corechecker.record.journal import Attempt, End, Entry, Found
from corechecker.reporting import messages, restarts
from corechecker.supervisor.settings import Settings
from corechecker.text import count, printable

WEBHOOK = "CORECHECKER_WEBHOOK"

TIMEOUT = 60.0
"""Seconds for a receiver to take one notice."""

LAST_WAIT = 5.0
"""Seconds for all that are not done when the launcher exits."""

_TURN = 1.5  # seconds that a notice waits for the one before it, to keep their order

Notice = dict[str, Any]


def say(text: str) -> None:
    with contextlib.suppress(OSError):  # the terminal may be gone, and the job goes on
        print(f"corechecker run: {printable(text)}", file=sys.stderr, flush=True)


class _RefusedError(Exception):
    """The message says why, and holds no URL."""


class Notifier:
    """Raises ValueError for a receiver that can never work."""

    def __init__(self, settings: Settings, *, command: str | None, webhook: str | None) -> None:
        self._run_dir = settings.run_dir
        self._receivers: dict[str, Callable[[Notice], None]] = {}
        self._deliveries: dict[str, list[threading.Thread]] = {}
        self._processes: set[subprocess.Popen[bytes]] = set()
        self._found: dict[tuple[object, ...], Found] = {}  # of this attempt
        self._has_found = self._planted = self._is_over = False
        os.environ.pop(WEBHOOK, None)  # a job may write its environment to a file
        if command is not None:
            if not command.strip():
                raise ValueError("--on-finding takes a shell command, such as 'cat >> told.jsonl'.")
            self._receivers["--on-finding"] = functools.partial(self._run, command)
        if webhook is not None:
            self._receivers["--webhook"] = functools.partial(_post, _checked(webhook))
        if settings.prometheus_dir is not None:
            self._receivers["--prometheus-dir"] = _metrics(settings.prometheus_dir)

    def hear(self, entry: Entry) -> None:
        """Takes each entry of this launcher's journal, in order. An End waits for the receivers."""
        match entry:
            case Found():  # every rank says so
                if self._found.setdefault((entry.device, entry.stops, *entry.sms), entry) is entry:
                    self._has_found = True
                    then = "The job is stopped." if entry.stops else "The job goes on, in doubt."
                    self._send("finding", f"{restarts.describe(entry)} {then}", [entry])
            case Attempt():
                if found := [each for each in self._found.values() if each.stops]:
                    gpus = f" on {count(len(entry.gpus), 'GPU')}" * bool(entry.gpus)
                    why = f"after corruption in step {found[0].step}"
                    self._send("restart", f"The job is restarted{gpus}, {why}.", found)
                self._found, self._planted = {}, entry.planted
            case End():
                if (self._has_found or entry.status == os.EX_TEMPFAIL) and not entry.finished:
                    text = f"The job is given up, with exit status {entry.status}. {entry.outcome}"
                    self._send("given_up", text, list(self._found.values()), entry.status)
                self._wait()

    def _send(
        self, event: str, text: str, found: Sequence[Found], status: int | None = None
    ) -> None:
        host, report = socket.gethostname(), messages.report_command(self._run_dir)
        planted = f" {restarts.PLANTED}" * self._planted
        fields = "step", "device", "host", "sms", "tied", "stops", "here"
        notice = NOTICE.header | {
            "event": event,
            "time": restarts.iso_time(time.time()),
            "text": printable(f"corechecker on {host}: {text}{planted} For more: {report}"),
            "host": host,
            "run_dir": self._run_dir,
            "planted": self._planted,
            "status": status,
            "findings": [{name: getattr(each, name) for name in fields} for each in found],
        }
        for name in self._receivers:
            earlier = self._deliveries.setdefault(name, [])
            work = functools.partial(self._deliver, name, notice, earlier[-1:])
            earlier.append(thread := threading.Thread(target=work, daemon=True))
            thread.start()

    def _deliver(self, name: str, notice: Notice, earlier: Sequence[threading.Thread]) -> None:
        for thread in earlier:
            thread.join(_TURN)
        try:
            if not self._is_over:
                self._receivers[name](notice)
        except Exception as error:  # whose own text may have the URL
            why = str(error) if isinstance(error, _RefusedError) else _reason(error)
            if not self._is_over:
                say(f"{name} failed on the notice {notice['event']!r}: {why}.")

    def _wait(self) -> None:
        deadline = time.monotonic() + LAST_WAIT
        for name, threads in self._deliveries.items():
            for thread in threads:
                thread.join(max(0, deadline - time.monotonic()))
            if late := sum(thread.is_alive() for thread in threads):
                say(f"{name} has not taken {count(late, 'notice')}, and is not waited for.")
        self._is_over = True
        for process in list(self._processes):
            _kill(process)

    def _run(self, command: str, notice: Notice) -> None:
        """The shell sees only what the user typed. The job's standard output stays its own."""
        with subprocess.Popen(
            command, shell=True, stdin=subprocess.PIPE, stdout=2, start_new_session=True
        ) as process:
            self._processes.add(process)
            try:
                process.communicate(f"{json.dumps(notice)}\n".encode(), TIMEOUT)
            except subprocess.TimeoutExpired:
                _kill(process)
                raise _RefusedError(f"it took over {TIMEOUT:g} s") from None
            finally:
                self._processes.discard(process)
        if process.returncode:
            raise _RefusedError(f"exit status {process.returncode}")


def _kill(process: subprocess.Popen[bytes]) -> None:
    with contextlib.suppress(OSError):
        os.killpg(process.pid, signal.SIGKILL)


def _reason(error: Exception) -> str:
    cause = getattr(error, "reason", error)
    return getattr(cause, "strerror", None) or type(cause).__name__


def _checked(url: str) -> str:
    with contextlib.suppress(ValueError):
        parts = urllib.parse.urlsplit(url)
        is_plain = url.isascii() and url.isprintable() and " " not in url and parts.port != 0
        has_host = parts.hostname and "@" not in parts.netloc
        if is_plain and has_host and parts.scheme in ("http", "https"):
            return url
    raise ValueError(
        "--webhook takes an http:// or https:// URL in ASCII, with no space and no user name."
    )


def _post(url: str, notice: Notice) -> None:
    """Slack shows ``text``, where only these three signs can make a link or a mention."""
    import urllib.request

    class NoRedirects(urllib.request.HTTPRedirectHandler):
        def redirect_request(self, *answer: Any) -> None:
            """It would be followed with no body, and then pass for a delivery."""

    body = notice | {"text": html.escape(notice["text"], quote=False), "mrkdwn": False}
    headers = {"Content-Type": "application/json"}
    request = urllib.request.Request(url, json.dumps(body).encode(), headers)
    try:
        urllib.request.build_opener(NoRedirects).open(request, timeout=TIMEOUT).close()
    except urllib.error.HTTPError as error:
        raise _RefusedError(f"HTTP status {error.code}") from None


def _metrics(folder: str) -> Callable[[Notice], None]:
    """The launcher's own file, since a restart resets the counters of the ranks."""
    try:
        from prometheus_client import CollectorRegistry, Counter, write_to_textfile
    except ImportError as error:
        raise ValueError("--prometheus-dir needs: pip install prometheus-client") from error

    if not folder:
        raise ValueError("--prometheus-dir takes a folder, and was given an empty name.")
    registry, lock = CollectorRegistry(), threading.Lock()
    told = Counter("corechecker_run_events", "What befell the job.", ["event"], registry=registry)
    for event in "finding", "restart", "given_up":
        told.labels(event)
    write = functools.partial(
        write_to_textfile, os.path.join(folder, "corechecker-run.prom"), registry
    )

    def receive(notice: Notice) -> None:
        with lock:
            told.labels(notice["event"]).inc()
            write()

    try:
        write()
    except OSError as error:
        raise ValueError(
            f"--prometheus-dir {folder!r} cannot be written: {error.strerror}. Name the folder of "
            "node_exporter's textfile collector."
        ) from error
    return receive
