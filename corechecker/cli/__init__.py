"""The ``corechecker`` command. It exits 0 for clean, 1 for corruption, 2 for could not check."""

import errno
import functools
import importlib
import io
import sys
import traceback
from collections.abc import Callable, Iterable
from typing import Annotated, Any

import typer

from corechecker.cli.usage import UsageError
from corechecker.errors import CheckError
from corechecker.identity import __version__
from corechecker.reporting.messages import CLEAN, CORRUPTION

COMMANDS = ("run", "demo", "selftest", "scan", "replay", "report", "checkpoints", "devices")
_STATUS, _COULD_NOT_CHECK = {CLEAN: 0, CORRUPTION: 1}, 2


def _guarded(command: Callable[..., str]) -> Callable[..., None]:
    """Exits by the command's verdict, or explains a bad path or a failing output.

    On a broken pipe Typer would exit with 1.
    """

    @functools.wraps(command)
    def run(**options: Any) -> None:
        try:
            try:
                raise typer.Exit(_STATUS.get(command(**options), _COULD_NOT_CHECK))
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


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"corechecker {__version__}")
        raise typer.Exit


def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, help="Print the version.")
    ] = False,
) -> None:
    pass


def make_app(names: Iterable[str] = COMMANDS) -> typer.Typer:
    app = typer.Typer(
        help="Catch silent data corruption on GPUs, name the faulty SM, and repair the result.",
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
    )
    app.callback()(_options)
    for name in names:
        command = getattr(importlib.import_module(f"{__name__}.{name}"), name)
        # All that follows the first word of run's command belongs to that command.
        settings = {"allow_interspersed_args": name != "run"}
        app.command(context_settings=settings)(_guarded(command))
    return app


def main() -> None:
    try:
        # The other commands import torch, which these must not wait for.
        is_quick = sys.argv[1:2] in (["run"], ["--version"])
        make_app(["run"] if is_quick else COMMANDS)(prog_name="corechecker")
    except (CheckError, UsageError) as error:
        print(f"corechecker: {error}", file=sys.stderr)
        sys.exit(_COULD_NOT_CHECK)
    except Exception:  # Python's own status for a crash is 1, which would mean corruption
        traceback.print_exc()
        sys.exit(_COULD_NOT_CHECK)
