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
        if not is_whole(self.every, 1):
            raise ValueError(
                f"every must be an integer of 1 or more, not {self.every!r}: "
                "every=1 checks all steps, and every=10 one in ten."
            )
        if self.budget is not None and not is_between(self.budget, 1e-6, 1):
            raise ValueError(
                f"budget must be a fraction of the run's time, above 0 and up to 1, not "
                f"{self.budget!r}: budget=0.01 allows 1%."
            )
        if self.budget is not None and self.every != 1:
            raise ValueError(
                "Give every or budget, not both: each decides which steps are checked."
            )
        if self.on_fault not in ("raise", "continue"):
            raise ValueError(f'on_fault must be "raise" or "continue", not {self.on_fault!r}.')
        if not is_between(self.twins, 0, 1):
            raise ValueError(
                f"twins must be a fraction from 0 to 1, not {self.twins!r}: twins=0.01 adds about "
                "1% to a checked step, twins=1.0 runs every op twice, and twins=0 none."
            )
        if self.min_coverage is not None and not is_between(self.min_coverage, 0, 1):
            raise ValueError(
                f"min_coverage must be a fraction from 0 to 1, not {self.min_coverage!r}: "
                "min_coverage=0.9 fails a step with under 90% of its matrix FLOPs checked."
            )
        names = self.twin_ops if isinstance(self.twin_ops, list | tuple | Set) else [None]
        if not all(isinstance(name, str) and re.fullmatch(r"\w+::\w+", name) for name in names):
            raise ValueError(
                f'twin_ops must be a list of names such as "library::op", not {self.twin_ops!r}.'
            )
        require_bools(recompute=self.recompute, evidence=self.evidence, rerun=self.rerun)
        if self.on_finding is not None and not callable(self.on_finding):
            raise ValueError(
                f"on_finding must be a function that takes a Finding, not {self.on_finding!r}."
            )
        if not is_whole(self.replicas_every, 0):
            raise ValueError(
                f"replicas_every must be a number of steps, not {self.replicas_every!r}: "
                "replicas_every=100 compares replicas once in 100 steps, and 0 never."
            )
        if self.gemm not in ("checksum", "vendor"):
            raise ValueError(f'gemm must be "checksum" or "vendor", not {self.gemm!r}.')
        if not isinstance(self.run_dir, str | os.PathLike | None) or self.run_dir == "":
            raise ValueError(f"run_dir must be the path of a folder or None, not {self.run_dir!r}.")
        if self.run_dir is not None:
            if "://" in os.fspath(self.run_dir):
                raise ValueError(f"run_dir must be a mounted folder, not the URL {self.run_dir!r}.")
            # Once, because the program may change its working directory.
            object.__setattr__(self, "run_dir", Path(self.run_dir).expanduser().absolute())
        if self.process_group is not None and not _is_group(self.process_group):
            raise ValueError(
                "process_group must be a torch.distributed group that this rank belongs to, or "
                f"None for all ranks, not {self.process_group!r}."
            )


def _is_group(value: object) -> bool:
    import torch.distributed as dist

    return dist.is_available() and isinstance(value, dist.ProcessGroup)


def require_bools(**options: object) -> None:
    for name, value in options.items():
        if not isinstance(value, bool):
            raise ValueError(f"{name} must be True or False, not {value!r}.")
