"""The host's list of condemned GPUs, which outlasts their jobs. docs/formats.md describes it.

Each entry is a file of its own that counts by being there. So writers need no lock, and no damage
lets a GPU back in.
"""

import contextlib
import os
import re
import socket
import urllib.parse
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path

from corechecker.files import regular, write_atomically
from corechecker.formats import LISTING, read_json, validated
from corechecker.identity import is_simulated

VARIABLE = "CORECHECKER_STATE_DIR"

_NAME = re.compile(r"([\w-]+)@(.*)\.json")
_is_set_aside = False


@dataclass(frozen=True, kw_only=True)
class Listing:
    device: str
    host: str
    time: str | None = None
    reason: str
    sms: list[int] = field(default_factory=list)
    run_dir: str | None = None


def is_chosen() -> bool:
    """Whether the user has named the folder."""
    return bool(os.environ.get(VARIABLE))


def folder() -> Path:
    """Raises OSError, or ImportError where only what ``protect`` needs is installed."""
    if is_chosen():
        return Path(os.path.expanduser(os.environ[VARIABLE]))
    import platformdirs

    with contextlib.suppress(RuntimeError):
        if (usual := platformdirs.user_state_path("corechecker")).is_absolute():
            return usual
    raise OSError("this user has no home folder")


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """In this block the list is neither read nor written."""
    global _is_set_aside
    before, _is_set_aside = _is_set_aside, True
    try:
        yield
    finally:
        _is_set_aside = before


def read() -> dict[Path, Listing]:
    """Oldest first. Raises OSError.

    A UUID is the same GPU under any host's name, as in a new container. A simulated id is not.
    """
    try:
        files = [] if _is_set_aside else sorted(folder().iterdir())
    except (OSError, ImportError) as error:
        # A user who cannot read their own folder, as in some containers, has written nothing there.
        if is_chosen() and not isinstance(error, FileNotFoundError | NotADirectoryError):
            raise
        return {}
    listed = {}
    for file in files:
        if named := _NAME.fullmatch(file.name):
            device, host = named[1], urllib.parse.unquote(named[2])
            if not is_simulated(device) or (is_chosen() and host == socket.gethostname()):
                listed[file] = _listing(file, device, host)
    return dict(sorted(listed.items(), key=lambda item: item[1].time or ""))


def _listing(file: Path, device: str, host: str) -> Listing:
    try:
        fields = LISTING.check(read_json(regular(file)), "it")
        return validated(fields | {"device": device, "host": host}, Listing)
    except (OSError, ValueError, ImportError) as error:
        why = error.strerror if isinstance(error, OSError) else str(error).rstrip(".")
        return Listing(device=device, host=host, reason=f"its entry cannot be read ({why})")


def add(listing: Listing) -> bool:
    """Returns False if the GPU's first entry stands. Raises OSError, or as ``folder`` does."""
    if _is_set_aside:
        return False
    file = folder() / f"{listing.device}@{urllib.parse.quote(listing.host, safe='')}.json"
    if file.exists():
        return False
    file.parent.mkdir(parents=True, exist_ok=True)
    write_atomically(file, f"{LISTING.dumps(**vars(listing))}\n".encode())
    return True


def forget(device: str) -> bool:
    """Returns whether it was listed. Raises OSError."""
    files = [file for file, listing in read().items() if listing.device == device]
    for file in files:
        file.unlink(missing_ok=True)
    return bool(files)
