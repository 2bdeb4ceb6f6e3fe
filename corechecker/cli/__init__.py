"""The ``corechecker`` command. It exits 0 for clean, 1 for corruption, 2 for could not check."""

import errno
import functools
import io
import sys
import traceback
from collections.abc import Callable
from typing import Any

import typer

from corechecker.cli.checkpoints import checkpoints
from corechecker.cli.demo import demo
from corechecker.cli.devices import devices
from corechecker.cli.replay import replay
from corechecker.cli.report import report
from corechecker.cli.scan import scan
from corechecker.cli.selftest import selftest
from corechecker.cli.terminal import COULD_NOT_CHECK, UsageError
from corechecker.errors import CheckError


def _guarded(command: Callable[..., None]) -> Callable[..., None]:
    """Explains a bad path or a failing output. On a broken pipe Typer would exit with 1."""

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            try:
                command(**options)
            finally:
                sys.stdout.flush()
        except OSError as error:
            if error.filename is not None:
                raise UsageError(f"{error.filename!r}: {error.strerror}.") from error
            if error.errno not in (errno.EPIPE, errno.ENOSPC):
                raise
            sys.stdout = io.StringIO()  # or Python would try again as it exits
            raise UsageError(f"The output could not be written: {error.strerror}.") from error

    return run


app = typer.Typer(
    help="Catch silent data corruption on GPUs, name the faulty SM, and repair the result.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)
for command in (demo, selftest, scan, replay, report, checkpoints, devices):
    app.command()(_guarded(command))


def main() -> None:
    try:
        app(prog_name="corechecker")
    except (CheckError, UsageError) as error:
        print(f"corechecker: {error}", file=sys.stderr)
        sys.exit(COULD_NOT_CHECK)
    except Exception:  # Python's own status for a crash is 1, which would mean corruption
        traceback.print_exc()
        sys.exit(COULD_NOT_CHECK)
