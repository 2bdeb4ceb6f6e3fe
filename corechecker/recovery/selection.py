"""Which checkpoint a run goes on from, and which may be deleted."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

from corechecker import policy
from corechecker.formats import read_json
from corechecker.record.checkpoint import Checkpoint
from corechecker.record.manifest import CONFIG, Contents
from corechecker.recovery import fit
from corechecker.recovery.collective import World
from corechecker.recovery.errors import ResumeError, refusing
from corechecker.recovery.inspection import discovery
from corechecker.recovery.start import Start


@dataclasses.dataclass(frozen=True)
class Choice:
    chosen: Checkpoint | None
    passed_over: list[Checkpoint]
    others: list[Checkpoint]
    """Those in the folder that were not looked at."""

    def reasons(self) -> dict[Path, str]:
        return {each.path: policy.objection(each) or "" for each in self.passed_over}

    def start(
        self, world: World, global_batch: int, micro_batch: int | None, data_parallel: int
    ) -> Start:
        """How the run goes on from here. Refuses a batch that is another, or does not fit."""
        chosen = self.chosen
        contents = chosen.contents if chosen else Contents()
        saved_batch = contents.global_batch or int(global_batch)
        contents = dataclasses.replace(contents, global_batch=saved_batch)
        misfit = fit.job_misfit(saved_batch, world.size, data_parallel)
        micro_batch, accumulation = (
            (0, 0) if misfit else fit.split(contents, data_parallel, micro_batch)
        )
        if chosen and saved_batch != global_batch:
            advice = f"a micro-batch of {micro_batch} and an accumulation of {accumulation} give it"
            raise ResumeError(
                f"{chosen.path} was trained with a global batch of {saved_batch}, and this run's "
                f"is {global_batch}. That would change what a step means to the schedule, the "
                f"optimizer and the position in the data. Keep {saved_batch}: {misfit or advice}."
            )
        if misfit:
            raise ResumeError(
                f"This run cannot start: {misfit}. If that is not how many ranks split the batch, "
                "pass data_parallel."
            )
        step = contents.step or 0
        return Start(
            step=step,
            samples=step * saved_batch if contents.samples is None else contents.samples,
            path=chosen.path if chosen else None,
            trust=policy.trust(chosen) if chosen else "unknown",
            data_parallel=data_parallel,
            micro_batch=micro_batch,
            accumulation=accumulation,
            config=self._config(world),
            passed_over=self.reasons(),
        )

    def _config(self, world: World) -> Any:
        ours = self.chosen and self.chosen.manifest
        if not self.chosen or not ours or ours.adopted or CONFIG not in ours.files:
            return None
        path = self.chosen.path / CONFIG
        with refusing(f"{path} cannot be read"):
            return world.on_rank0(lambda: read_json(path))


def candidates(directory: Path, only: Path | None) -> list[Checkpoint]:
    """Newest first. A folder that is not there has none; one that cannot be read is refused."""
    try:
        if only is not None:
            return list(filter(None, [discovery.examine(only)]))
        found = discovery.list_checkpoints(directory)
    except FileNotFoundError:
        return []
    except OSError as error:
        raise ResumeError(f"{directory} cannot be searched: {error.strerror}.") from error
    # It may be one checkpoint itself, whose parts have no step of their own.
    itself = None if any(each.manifest for each in found) else discovery.examine(directory)
    if itself and (itself.manifest or all(each.contents.step is None for each in found)):
        return [itself]
    return found


def choose(found: list[Checkpoint], world: World, *, allow_suspect: bool = False) -> Choice:
    """Takes the first that is whole and not suspect. Only those up to it are read."""
    passed_over: list[Checkpoint] = []
    for at, each in enumerate(found):
        if not policy.objection(each, allow_suspect=allow_suspect):
            each = discovery.verified(each, world)
        if not policy.objection(each, allow_suspect=allow_suspect):
            return Choice(each, passed_over, found[at + 1 :])
        passed_over.append(each)
    return Choice(None, passed_over, [])


def surplus(
    found: list[Checkpoint], world: World, *, keep: int, spare: Collection[Path], final: bool
) -> list[Path]:
    """All but the newest ``keep``, and whichever a resume would take now or after a finding.

    Those of later steps than the newest save also stay, until the run has made up for them.

    Args:
        final: This run is over, so only a later run's finding can still come.
    """
    newest = next((each for each in found if each.manifest), None)
    if newest is not None:
        found = [c for c in found if c.integrity == "unfinished" or c.step <= newest.step]
    counted = [each for each in found if each.integrity != "unfinished"]
    counted[1:] = sorted(counted[1:], key=lambda each: each.path not in spare)
    kept = {each.path for each in counted[:keep]} | set(spare)
    sound = [each for each in found if not policy.objection(each)]
    if not all(each.path in kept for each in sound):
        # Unless the one just saved is there to fall back on, the last one must be read to be sure.
        read = sound[0] is not newest

        @functools.cache
        def is_whole(at: int) -> bool:
            return not policy.objection(discovery.verified(sound[at], world, read=read))

        for needed in _needs(newest, final):
            whole = (each.path for at, each in enumerate(sound) if needed(each) and is_whole(at))
            kept.update(itertools.islice(whole, 1))
    return [each.path for each in found if each.path not in kept]


def _needs(newest: Checkpoint | None, final: bool) -> list[Callable[[Checkpoint], bool]]:
    """The newest whole checkpoint of each of these sorts stays."""
    needs: list[Callable[[Checkpoint], bool]] = [
        lambda each: True,
        lambda each: policy.trust(each) != "unknown",
    ]
    if newest:
        clean = newest.step - newest.record.steps_since_clean_check
        # A finding reaches back to the last clean checked step, and a replica mismatch further.
        # That of a later run reaches only steps that were left unchecked.
        needs.append(lambda each: not policy.is_at_risk(each) or each.step < clean + final)
        if not final:
            needs.append(lambda each: not policy.is_at_risk(each))
    return needs
