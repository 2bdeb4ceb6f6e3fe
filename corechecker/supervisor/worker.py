"""What the hooks in one process of the job share. It does not load the checks."""

import atexit
import contextlib
import dataclasses
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, cast

from corechecker.errors import CheckError, CorruptionError
from corechecker.record import journal
from corechecker.record.findings import Finding
from corechecker.reporting.messages import LOG
from corechecker.supervisor import pipe, settings

if TYPE_CHECKING:
    from corechecker.options import Keywords


@dataclasses.dataclass
class _Progress:
    resumed_step: int = 0
    """Where ``Checkpoints`` or Accelerate last resumed."""

    next_step: int = 0
    was_stopped: bool = False
    """A finding has stopped the job, and it has taken no step since."""

    in_trainer: bool = False
    script_protects: bool = False
    """It has opened a checker of its own."""

    has_manifests: bool = False
    """A loop that can be resumed has begun, so its checkpoints get manifests."""


PROGRESS = _Progress()

yielding: list[Callable[[], object]] = []
"""Called before the script opens a checker of its own, so that ours can make way."""

faults = contextlib.ExitStack()
"""Those of --inject. Registered this early, they outlast the checkers that are closed at exit."""

atexit.register(faults.close)


def keywords() -> "Keywords":
    """For a checker that we open."""
    given = settings.given()
    return cast("Keywords", {**given.options, "run_dir": given.run_dir, "on_finding": ours})


def ours(finding: Finding) -> None:
    """As ``on_finding``, it tells our checkers from the script's."""


def note(*entries: journal.Entry) -> None:
    PROGRESS.has_manifests |= any(journal.only(journal.Training, entries))
    try:
        journal.append(Path(settings.given().journal), *entries)
    except OSError as error:
        try:
            pipe.send(settings.given().pipe, entries)
        except OSError:
            LOG.error("corechecker run will not learn what this rank did: %s", error)


def must_raise(error: Exception) -> bool:
    """The script did not ask for a checker, so only a finding stops it, or the user's flag."""
    is_demanded = settings.given().options.get("min_coverage") is not None
    return isinstance(error, CorruptionError) or (is_demanded and isinstance(error, CheckError))


@contextlib.contextmanager
def giving_up(stop: Callable[[], object], *meant: type[Exception]) -> Iterator[None]:
    """An error of ours calls ``stop``, and does not end the job. The ``meant`` ones still do."""
    try:
        yield
    except Exception as error:
        if must_raise(error) or isinstance(error, meant):
            raise
        LOG.exception("corechecker has failed, and this process goes on WITH NO CHECKS.")
        note(journal.GaveUp(error=type(error).__name__))
        with contextlib.suppress(Exception):  # it may well fail in the same way
            stop()
