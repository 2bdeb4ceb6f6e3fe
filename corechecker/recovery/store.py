"""One job's folder of checkpoints, whoever writes and loads the tensors in them."""

import contextlib
import dataclasses
import itertools
import logging
import os
import re
import warnings
from collections.abc import Callable, Collection, Iterator, Sequence
from pathlib import Path

from torch import nn

from corechecker import policy
from corechecker.files import sync_folder
from corechecker.record import manifest, markers
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.manifest import CheckRecord, Contents, Digests, Framework, Manifest
from corechecker.recovery import digests, selection
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError, SaveError, refusing
from corechecker.recovery.inspection import discovery, external, finite
from corechecker.recovery.start import Start
from corechecker.recovery.tracking.tracker import TrustTracker
from corechecker.reporting.messages import LOG
from corechecker.text import printable

_OUR_NAMES = re.compile(r"step-\d{8,}(\.\d+)?")

Modules = Sequence[nn.Module]


class Store:
    """All ranks call each method that takes a ``World``."""

    def __init__(self, directory: Path) -> None:
        self.directory = directory
        self.trust = TrustTracker(directory)
        self._cache = discovery.Cache()
        self._position = (0, 0)
        """The step, and the samples consumed, at the last save or resume."""

    def locate(self, path: str | os.PathLike[str]) -> Path:
        """A bare name is that of a checkpoint in the folder."""
        path = Path(path).expanduser()
        return self.directory / path if len(path.parts) == 1 else path.absolute()

    def samples(self, step: int, global_batch: int, given: int | None) -> int:
        last_step, consumed = self._position if step >= self._position[0] else (0, 0)
        return int(consumed + (step - last_step) * global_batch if given is None else given)

    def open(self, contents: Contents, world: World, modules: Modules) -> tuple[Path, CheckRecord]:
        """A new folder to save into, which a finding can mark from now on."""
        record = self._agreed_record(contents, world, modules, stored=[])
        with saving(None, world):
            folder = world.on_rank0(lambda: self._new_folder(contents.step or 0))
        self._saved(folder, contents, record, world)
        return folder, record

    def adopt(
        self,
        folder: Path,
        world: World,
        step: int,
        global_batch: int,
        samples: int | None,
        modules: Modules = (),
    ) -> None:
        """``modules`` hold the weights that were saved. Without them, the files are looked at."""
        with saving(None, world):
            seen = world.on_rank0(lambda: _recognised(folder))
            given = seen.samples if samples is None else samples
            contents = dataclasses.replace(
                seen,
                step=int(step),
                samples=self.samples(step, global_batch, given),
                global_batch=int(global_batch),
                topology=seen.topology | {"world_size": (ranks := World().size)},
            )
            alone = world.size < ranks  # then the others may yet write their generators' states
            stored = finite.in_folder(folder, world) if alone or not modules else []
            record = self._agreed_record(contents, world, modules, stored)
            but = markers.PREFIX, markers.TRAINER_UNFINISHED, *["rng_state_"] * alone
            files = digests.digest_folder(folder, world, but=but)
            self.seal(folder, contents, record, files, world, adopted=True)
        self._saved(folder, contents, record, world)

    def seal(
        self,
        folder: Path,
        contents: Contents,
        record: CheckRecord,
        files: Digests,
        world: World,
        *,
        adopted: bool,
    ) -> None:
        """The manifest is what makes a checkpoint, so it is written last."""

        def seal() -> None:
            if flaw := digests.damage(folder, files, World.alone(), read=False):
                raise SaveError(f"For rank 0, {flaw}. All ranks must see one folder.")
            sync_folder(folder)
            sync_folder(folder.parent)
            sealed = Manifest(
                contents=contents,
                record=record,
                adopted=adopted,
                adopted_as=folder.name if adopted else None,
                saved_at=self._cache.next_time(folder, self.directory),
                trust=policy.trust_at_save(record),
                files=files,
            )
            digests.write(folder / manifest.NAME, sealed.encode())
            # Other code saves a step again into the same folder, whose markers were the old one's.
            for name in (markers.UNFINISHED, *[markers.SUSPECT, markers.CONFIRMED] * adopted):
                (folder / name).unlink(missing_ok=True)

        world.on_rank0(seal)

    def prune(
        self,
        world: World,
        *,
        keep: int,
        ours: Callable[[Checkpoint], bool],
        spare: Collection[Path] = (),
        final: bool = False,
    ) -> None:
        """``ours`` tells whether a checkpoint may be deleted at all. See ``selection.surplus``."""

        def deletable() -> list[Checkpoint]:
            if not self.directory.is_dir():
                return []
            return [
                each
                for each in discovery.list_checkpoints(self.directory, self._cache)
                if ours(each) and each.integrity != "unreadable" and not each.path.is_symlink()
            ]

        found = world.on_rank0(deletable)
        paths = selection.surplus(
            found, world, keep=keep, spare=[*spare, *self.trust.fallback()], final=final
        )
        for path in paths:
            self.trust.at_risk.forget(path)
        world.on_rank0(lambda: _remove(paths))

    def choose(
        self,
        world: World,
        *,
        only: Path | None,
        kind: Framework | None = None,
        allow_suspect: bool,
        start_afresh: bool,
        options_go_to: str = "",
    ) -> selection.Choice:
        """With a ``kind``, only what ``Checkpoints.save`` wrote for it will do."""
        where = only or self.directory

        def search(directory: Path, only: Path | None) -> list[Checkpoint]:
            return world.on_rank0(
                lambda: [_judged(each, kind) for each in selection.candidates(directory, only)]
            )

        with refusing(f"{where} cannot be searched"):
            found = search(self.directory, only)
            taken = selection.choose(found, world, allow_suspect=allow_suspect)
            beside = []
            if only is not None:
                with contextlib.suppress(ResumeError):
                    beside = [each for each in search(only.parent, None) if each.path != only]
                if only.parent.resolve() == self.directory.resolve():
                    taken = dataclasses.replace(taken, others=beside)
            # What this release or this user cannot read may well be sound.
            final = only is not None or any(each.integrity == "unreadable" for each in found)
            if taken.chosen is not None or (start_afresh and not final):
                return taken
            lines = [f"There is no checkpoint to resume from in {where}."]
            if only and found:
                lines = [f"The checkpoint {only} is refused."]
            lines += [f"  {path.name}: {why}." for path, why in taken.reasons().items()]
            lines += [] if found else [world.on_rank0(lambda: _what_is_in(where))]
            if other := selection.choose(beside, world).chosen:
                lines.append(
                    f"Resume from {other.path}: it is the newest beside it that is whole and not "
                    f"suspect (step {other.contents.step}, trust: {policy.trust(other)})."
                )
            elif only and found:
                lines.append(f"No other checkpoint in {only.parent} will do either.")
        to = options_go_to and f" to {options_go_to}"
        if not allow_suspect and any(policy.suspicion(e) and not e.flaw for e in taken.passed_over):
            lines.append(f"To take a suspect checkpoint all the same, pass allow_suspect=True{to}.")
        if not start_afresh and not final:
            lines.append(f"To start from scratch, pass start_afresh=True{to}.")
        raise ResumeError("\n".join(map(printable, lines)))

    def begin(self, start: Start, world: World) -> Start:
        """The run goes on from ``start``."""
        self._position = (start.step, start.samples)
        if world.rank != 0:
            return start
        for path, why in start.passed_over.items():
            LOG.warning("corechecker passed over %s.", printable(f"{path}: {why}"))
        if start.path is None:
            with contextlib.suppress(OSError):  # so that a finding before any save leaves its note
                self.directory.mkdir(parents=True, exist_ok=True)
            where = printable(str(self.directory))
            LOG.warning("corechecker starts from scratch: %s has nothing to resume from.", where)
        else:
            level = (
                logging.WARNING if start.passed_over or start.trust == "suspect" else logging.INFO
            )
            told = start.step, printable(str(start.path)), start.trust
            LOG.log(level, "corechecker resumes at step %d from %s (trust: %s).", *told)
        return start

    def _saved(self, folder: Path, contents: Contents, record: CheckRecord, world: World) -> None:
        self._position = (contents.step or 0, contents.samples or 0)
        self.trust.saved(folder, contents.step or 0, record)
        if (why := policy.suspicion_at_save(record)) and world.rank == 0:
            LOG.warning(
                "corechecker: %s. A resume will pass over it, and over every later save, until you "
                "resume from a sound checkpoint or start with a new model%s.",
                printable(f"{folder} is suspect: {why}"),
                f", without {', '.join(record.faulty_sms)}" if record.faulty_sms else "",
            )

    def _agreed_record(
        self, contents: Contents, world: World, modules: Modules, stored: list[str]
    ) -> CheckRecord:
        """``stored`` names a weight that is not finite in the files, if they have shown one."""

        def mine() -> tuple[object, CheckRecord]:
            record = self.trust.record(contents.step or 0, modules)
            record = dataclasses.replace(record, non_finite=stored or finite.in_model(modules))
            return (contents.step, contents.global_batch), record

        def merge(parts: list[tuple[object, CheckRecord]]) -> CheckRecord:
            if len(said := {said for said, _ in parts}) > 1:
                raise ValueError(f"The ranks disagree on (step, global_batch): {said}.")
            return CheckRecord.worst([record for _, record in parts])

        return world.combine(mine, merge)

    def _new_folder(self, step: int) -> Path:
        """A step that is saved again, after a rollback, gets a folder of its own."""
        folder = self.directory
        try:
            folder.mkdir(parents=True, exist_ok=True)
            for attempt in itertools.count(1):
                folder = self.directory / (f"step-{step:08}" + f".{attempt}" * (attempt > 1))
                with contextlib.suppress(FileExistsError):
                    folder.mkdir()
                    break
            markers.mark(folder, markers.UNFINISHED, "This checkpoint's save has not finished.")
        except OSError as error:
            raise digests.unwritable(error.filename or folder, error) from error
        return folder


def is_ours(checkpoint: Checkpoint) -> bool:
    """Whether pruning may delete it. One that the user has renamed, say to "best", is theirs."""
    if checkpoint.manifest and checkpoint.manifest.adopted:
        numbered = external.step_in_name(checkpoint.path) == checkpoint.contents.step
        return numbered and checkpoint.path.name == checkpoint.manifest.adopted_as
    named = _OUR_NAMES.fullmatch(checkpoint.path.name) is not None
    return named and (checkpoint.manifest is not None or checkpoint.flaw is not None)


@contextlib.contextmanager
def saving(folder: Path | None, world: World) -> Iterator[None]:
    """A save into ``folder`` that failed gives its room back."""
    try:
        yield
    except Exception as error:
        if folder is not None and world.rank == 0:
            with contextlib.suppress(OSError):
                if not (folder / manifest.NAME).exists():
                    markers.remove(folder)
        if isinstance(error, OSError):
            raise SaveError(f"{error} Earlier checkpoints are as they were.") from error
        raise


def _judged(each: Checkpoint, kind: Framework | None) -> Checkpoint:
    """With why ``resume`` cannot load it into this kind of model, if it cannot."""
    ours = each.manifest is not None and not each.manifest.adopted
    if kind is None or each.flaw or (ours and each.contents.kind == kind):
        return each
    lacks = f"other code saved it, or its {manifest.NAME} is missing: see choose()"
    lacks = f"it is of a {each.contents.kind} model, not a {kind} one" if ours else lacks
    return dataclasses.replace(each, contents=dataclasses.replace(each.contents, lacks=lacks))


def _remove(paths: list[Path]) -> None:
    for path in paths:
        try:
            markers.remove(path)
        except OSError as error:
            warnings.warn(f"{path} could not be deleted: {error}", RuntimeWarning, stacklevel=1)


def _recognised(folder: Path) -> Contents:
    if not folder.is_dir() or not any(folder.iterdir()):
        raise SaveError(f"There is no checkpoint in {folder}.")
    contents = external.recognise(folder) or Contents()
    if contents.kind == "megatron" and contents.pinned:
        raise SaveError(
            f"{folder} could not be resumed on other GPUs: {contents.pinned}, which cannot be "
            "resharded. Give Megatron-LM --ckpt-format torch_dist and "
            "--dist-ckpt-optim-fully-reshardable, or save with Checkpoints.save()."
        )
    if flaw := external.damage(folder, contents, read=False):
        raise SaveError(f"The checkpoint is not complete: {flaw}.")
    return contents


def _what_is_in(folder: Path) -> str:
    if not folder.is_dir():
        return "  That is not a folder." if folder.exists() else "  That folder does not exist."
    names = digests.listed([path.name for path in folder.iterdir()])
    return f"  None of what it holds is a checkpoint: {names}." if names else "  It is empty."
