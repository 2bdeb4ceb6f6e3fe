"""Runs the command as its child, and sees to it that no process of the job outlives it.

It is a program of its own so that it outlives a launcher that is killed. It takes orders from a
pipe, one byte each: a signal to pass on, or STOP. When the pipe closes, it kills the job.

At a terminal the job stays in the launcher's process group, so that Ctrl-Z and prompts work.
Elsewhere it has its own, so that a script's ``kill 0`` does not reach the launcher. The reaper
leaves, and a relay stays behind to tell it which signals were sent to the launcher's whole group.
"""

import contextlib
import ctypes
import math
import os
import select
import signal
import socket
import sys
import time
from collections.abc import Iterable

import psutil

STOP = 0
QUIET, LINGER = 2.0, 60.0
"""Seconds after the command's end until what it left running is named, and until that is ended.

After a SIGTERM there is no limit but the scheduler's.
"""

ECHO = 0.25
"""Seconds within which a scheduler that signals every process has reached this one too."""

PATIENCE = 40.0
"""Seconds from SIGTERM to SIGKILL. torchrun gives its workers 30."""

_PR_SET_CHILD_SUBREAPER = 36
_TO_THE_GROUP = 128  # added to an order
_FROM_A_TERMINAL = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP)
ENDING = (*_FROM_A_TERMINAL, signal.SIGTERM)


def main(orders: int, command: list[str]) -> int:
    os.set_inheritable(orders, False)
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    group = os.getpgrp() if _has_a_terminal() else 0
    relay, relayed = socket.socketpair()
    if reaper := os.fork():
        relayed.close()
        _relay(orders, relay)
        return _status(os.waitpid(reaper, 0)[1])
    relay.close()
    os.setpgid(0, 0)
    return _reap(relayed.fileno(), command, group, mask)


def _has_a_terminal() -> bool:
    with contextlib.suppress(OSError):
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
        return True
    return False


def _relay(orders: int, reaper: socket.socket) -> None:
    """Returns once the launcher or the reaper has gone."""
    with reaper, contextlib.suppress(OSError):
        while select.select([orders, reaper.fileno()], [], [])[0] == [orders]:
            if not (order := os.read(orders, 1)):
                return
            had_it = order[0] != STOP and signal.sigtimedwait(order, 0.02) is not None
            reaper.send(bytes([order[0] + _TO_THE_GROUP * had_it]))


def _reap(orders: int, command: list[str], group: int, mask: Iterable[int]) -> int:
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)  # orphans become our children
    restored = signal.SIGPIPE, signal.SIGXFSZ  # which Python ignores
    try:
        child = os.posix_spawnp(
            command[0], command, os.environ, setpgroup=group, setsigmask=mask, setsigdef=restored
        )
    except OSError as error:
        print(f"corechecker: {command[0]!r} cannot be run: {error.strerror}.", file=sys.stderr)
        return 126
    status, listening, is_shared, group = 0, [orders], bool(group), group or child
    ended_at = name_at = term_at = kill_at = math.inf
    heard, told = set[int](), set[int]()  # the signals so far, and who has had one that ends it
    while True:
        try:
            while (ended := os.waitpid(-1, os.WNOHANG))[0]:
                if ended[0] == child:
                    child, status = 0, _status(ended[1])
                    ended_at, name_at = time.monotonic(), time.monotonic() + QUIET
        except ChildProcessError:
            return status
        if told and not child:  # a shell has died of our signal, and left the job to us
            for orphan in {each.pid for each in psutil.Process().children()} - told:
                told.add(orphan)
                os.kill(orphan, signal.SIGTERM)
        if time.monotonic() >= name_at:
            name_at = math.inf
            _say(f"waiting for what the command left running: {_names()}.")
        if time.monotonic() >= ended_at + LINGER and signal.SIGTERM not in heard:
            term_at = 0
        if time.monotonic() >= kill_at:
            _signal_all(signal.SIGKILL)
        elif time.monotonic() >= term_at and kill_at == math.inf:
            _say(f"ending {_names()}.")
            _signal_all(signal.SIGTERM)
            kill_at = time.monotonic() + PATIENCE
        if not select.select(listening, [], [], 0.05)[0]:
            continue
        if not (order := os.read(orders, 1)):
            listening, kill_at = [], 0
            continue
        to_group, number = divmod(order[0], _TO_THE_GROUP)
        if number == STOP:
            term_at = 0
        elif (to_all := signal.sigtimedwait([number], ECHO)) and number not in heard:
            pass  # the job has had its own. If not, as with pkill, a second signal reaches it
        elif child:
            is_for_all = to_group or number in _FROM_A_TERMINAL
            reached = {child} | (_members(group) if is_for_all else set())
            for process in () if to_group and is_shared and not to_all else reached:
                with contextlib.suppress(OSError):
                    os.kill(process, number)
            told |= reached if number in ENDING else set()
        elif number in ENDING and to_group and is_shared and number not in heard:
            told |= _members(group) | {0}  # the shell died of it before we heard
        elif number in ENDING:
            term_at = 0
        heard.update({number}.intersection(ENDING))


def _members(group: int) -> set[int]:
    members = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(OSError):
            members |= {process.pid} if os.getpgid(process.pid) == group else set()
    return members


def _status(waited: int) -> int:
    """As a shell gives it."""
    status = os.waitstatus_to_exitcode(waited)
    return status if status >= 0 else 128 - status


def _say(text: str) -> None:
    with contextlib.suppress(OSError):
        print(f"corechecker run: {text}", file=sys.stderr, flush=True)


def _names() -> str:
    names = []
    for process in psutil.Process().children():
        with contextlib.suppress(psutil.Error):
            names.append(f"{process.name()!a} (process {process.pid})")
    return ", ".join(names)


def _signal_all(number: int) -> None:
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error):
            process.send_signal(number)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), sys.argv[2:]))
