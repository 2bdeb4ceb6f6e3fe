"""The options of ``protect``."""

import difflib
import os
import re
from collections.abc import Callable, Collection, Set
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypedDict

from corechecker.datatypes.fault import is_between, is_whole
from corechecker.record.findings import Finding

if TYPE_CHECKING:  # `corechecker run` checks its flags without torch, which is slow to import
    import torch.distributed as dist

_EXAMPLES = {
    "every": "every=1 checks all steps, and every=10 one in ten",
    "budget": "budget=0.01 allows 1%",
    "twins": "twins=0.01 adds about 1% to a checked step, twins=1.0 runs every op twice, and "
    "twins=0 none",
    "min_coverage": "min_coverage=0.9 fails a step with under 90% of its matrix FLOPs checked",
    "replicas_every": "replicas_every=100 compares replicas once in 100 steps, and 0 never",
}


class Keywords(TypedDict, total=False):
    """For signatures: whatever opens a checker takes ``**options: Unpack[Keywords]``."""

    every: int
    budget: float | None
    on_fault: Literal["raise", "continue"]
    on_finding: Callable[[Finding], object] | None
    run_dir: str | os.PathLike[str] | None
    evidence: bool
    process_group: "dist.ProcessGroup | None"
    replicas_every: int
    twins: float
    recompute: bool
    gemm: Literal["checksum", "vendor"]
    min_coverage: float | None
    twin_ops: Collection[str]
    rerun: bool


@dataclass(frozen=True, kw_only=True)
class Options:
    every: int = 1
    budget: float | None = None
    on_fault: Literal["raise", "continue"] = "raise"
    on_finding: Callable[[Finding], object] | None = None
    run_dir: str | os.PathLike[str] | None = None
    evidence: bool = True
    process_group: "dist.ProcessGroup | None" = None
    replicas_every: int = 100
    twins: float = 0.01
    recompute: bool = True
    gemm: Literal["checksum", "vendor"] = "checksum"
    min_coverage: float | None = None
    twin_ops: Collection[str] = ()
    rerun: bool = True

    @classmethod
    def of(cls, keywords: Keywords) -> "Options":
        known = list(Keywords.__annotations__)
        for name in keywords:
            if name not in known:
                close = difflib.get_close_matches(name, known, n=1)
                hint = f"Did you mean {close[0]}?" if close else f"There are {', '.join(known)}."
                raise TypeError(f"corechecker has no option {name!r}. {hint}")
        return cls(**keywords)

    def __post_init__(self) -> None:
        def need(name: str, valid: bool, wanted: str) -> None:
            if not valid:
                example = f": {_EXAMPLES[name]}" if name in _EXAMPLES else ""
                raise ValueError(f"{name} must be {wanted}, not {getattr(self, name)!r}{example}.")

        need("every", is_whole(self.every, 1), "an integer of 1 or more")
        is_budget = self.budget is None or is_between(self.budget, 1e-6, 1)
        need("budget", is_budget, "a fraction of the run's time, above 0 and up to 1")
        if self.budget is not None and self.every != 1:
            raise ValueError(
                "Give every or budget, not both: each decides which steps are checked."
            )
        need("on_fault", self.on_fault in ("raise", "continue"), '"raise" or "continue"')
        need("twins", is_between(self.twins, 0, 1), "a fraction from 0 to 1")
        is_share = self.min_coverage is None or is_between(self.min_coverage, 0, 1)
        need("min_coverage", is_share, "a fraction from 0 to 1")
        names = self.twin_ops if isinstance(self.twin_ops, list | tuple | Set) else [None]
        are_ops = all(isinstance(name, str) and re.fullmatch(r"\w+::\w+", name) for name in names)
        need("twin_ops", are_ops, 'a list of names such as "library::op"')
        require_bools(recompute=self.recompute, evidence=self.evidence, rerun=self.rerun)
        is_function = self.on_finding is None or callable(self.on_finding)
        need("on_finding", is_function, "a function that takes a Finding")
        need("replicas_every", is_whole(self.replicas_every, 0), "a number of steps")
        need("gemm", self.gemm in ("checksum", "vendor"), '"checksum" or "vendor"')
        group = "a torch.distributed group that this rank belongs to, or None for all ranks"
        need("process_group", self.process_group is None or _is_group(self.process_group), group)
        if self.run_dir is not None:
            is_path = isinstance(self.run_dir, str | os.PathLike) and self.run_dir != ""
            need("run_dir", is_path, "the path of a folder or None")
            if "://" in os.fspath(self.run_dir):
                raise ValueError(f"run_dir must be a mounted folder, not the URL {self.run_dir!r}.")
            # Once, because the program may change its working directory.
            object.__setattr__(self, "run_dir", Path(self.run_dir).expanduser().absolute())


def _is_group(value: object) -> bool:
    import torch.distributed as dist

    return dist.is_available() and isinstance(value, dist.ProcessGroup)


def require_bools(**options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
