"""Gives a manifest to each checkpoint that Lightning or Accelerate saves. See rollback.py.

Only rank 0 does this, with no collective, since a script may save on that rank alone.
"""

import contextlib
import os
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from torch import nn

from corechecker import policy
from corechecker.distributed import this_rank
from corechecker.record import markers
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.manifest import Contents
from corechecker.recovery import digests
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError
from corechecker.recovery.inspection import discovery
from corechecker.recovery.selection import Choice
from corechecker.recovery.store import Store, saving
from corechecker.supervisor import rollback
from corechecker.supervisor.succession import warn
from corechecker.text import printable


class Keeper:
    def __init__(
        self, folder: Path, modules: Sequence[nn.Module], start: Checkpoint | None
    ) -> None:
        """``folder`` is ours, and ``start`` is what the modules are loaded from."""
        self.folder, self._modules = folder, modules
        self._store = Store(folder)
        if start is not None:
            self._store.trust.loaded(Choice(start, [], rollback.kept_in(folder)), modules)

    def stop(self) -> None:
        self._store.trust.stop()

    @contextlib.contextmanager
    def making_way(self, path: Path) -> Iterator[None]:
        """A save writes into the files that are there, and so would spoil our links to them."""
        pairs = []
        with _contained(path):
            for each in filter(rollback.is_in_place, _from(self.folder, path)):
                pairs = rollback.pairs(each)
                for _, theirs in pairs:
                    theirs.unlink()
        try:
            yield
        except BaseException:
            with _contained(path):
                for ours, theirs in pairs:
                    theirs.unlink(missing_ok=True)
                    rollback.link(ours, theirs)
            raise

    def keep(self, path: Path, contents: Contents, files: Iterable[Path]) -> None:
        """``files`` were just saved: ``path`` itself, or those in that folder."""
        world, real = World.alone(), Path(os.path.realpath(path))
        with _contained(path):
            folder, record = self._store.open(contents, world, self._modules)
            with saving(folder, world):
                digests.write(folder / rollback.ORIGIN, os.fsencode(os.path.relpath(real, folder)))
                for file in files:
                    rollback.link(file, folder / rollback.SAVED / file.relative_to(path))
                found = digests.digest_folder(folder, world, but=markers.PREFIX)
                self._store.seal(folder, contents, record, found, world, adopted=True)

    def prune(
        self, *, final: bool = False, spare: Callable[[], Collection[Path]] = lambda: ()
    ) -> None:
        def may_go(each: Checkpoint) -> bool:
            """Not an older one that is all that tells of a doubt on the library's file."""
            in_doubt = policy.suspicion(each) or policy.is_at_risk(each)
            has_moved = (each.path / rollback.MOVED).exists()
            tells = has_moved or (in_doubt and rollback.is_in_place(each))
            return each.path == newest or not tells

        with _contained(self.folder):
            newest = next((each.path for each in rollback.kept_in(self.folder)), None)
            self._store.prune(World.alone(), keep=1, ours=may_go, spare=spare(), final=final)


def vouch(path: Path, *stores: Path) -> Checkpoint | None:
    """What we know of a checkpoint that a script is about to load, if anything.

    Raises:
        ResumeError: It is suspect or damaged.
    """
    real = Path(os.path.realpath(path))
    folders = dict.fromkeys([*stores, *map(rollback.beside, [real, *real.parents])])
    for store in filter(os.path.isdir, folders):
        for each in _from(store, path):
            if rollback.is_in_place(each):
                each = discovery.verified(each, World.alone(), read=this_rank() == 0)
            elif path.exists() or not (each.path / rollback.MOVED).exists():
                continue
            if why := policy.objection(each):
                raise ResumeError(printable(f"{path} is refused: {why}. {advice(store)}"))
            return each
    return None


def advice(store: Path) -> str:
    if not (sound := rollback.sound(rollback.kept_in(store))):
        return "No other checkpoint of that run will do either."
    kept = sound[0]
    path = rollback.origin(kept) if rollback.is_in_place(kept) else kept.path / rollback.SAVED
    return f"Resume from {path}, the newest that is not suspect (step {kept.step})."


def _from(store: Path, path: Path) -> Iterator[Checkpoint]:
    real = Path(os.path.realpath(path))
    for each in rollback.kept_in(store):
        with contextlib.suppress(OSError):  # rank 0 may just have pruned it
            if real in (rollback.origin(each), each.path / rollback.SAVED):
                yield each


@contextlib.contextmanager
def _contained(path: Path) -> Iterator[None]:
    """The library's own save has gone well, so our trouble must not end the job."""
    try:
        yield
    except Exception as error:
        warn(f"corechecker run cannot keep track of {path}, so it may not be resumed: {error}")
