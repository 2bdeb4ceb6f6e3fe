"""The options of ``protect``."""

import os
from dataclasses import dataclass
from typing import Literal

import torch.distributed as dist

from corechecker.records.fault import is_between, is_whole


@dataclass(frozen=True, kw_only=True)
class Options:
    every: int = 1
    budget: float | None = None
    on_fault: Literal["raise", "continue"] = "raise"
    run_dir: str | os.PathLike[str] | None = None
    process_group: "dist.ProcessGroup | None" = None
    twins: float = 0.01
    recompute: bool = True
    gemm: Literal["checksum", "vendor"] = "checksum"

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
        if not isinstance(self.recompute, bool):
            raise ValueError(f"recompute must be True or False, not {self.recompute!r}.")
        if self.gemm not in ("checksum", "vendor"):
            raise ValueError(f'gemm must be "checksum" or "vendor", not {self.gemm!r}.')
        if not isinstance(self.run_dir, str | os.PathLike | None) or self.run_dir == "":
            raise ValueError(f"run_dir must be the path of a folder or None, not {self.run_dir!r}.")
        if self.process_group is not None and not (
            dist.is_available() and isinstance(self.process_group, dist.ProcessGroup)
        ):
            raise ValueError(
                "process_group must be a torch.distributed group that this rank belongs to, or "
                f"None for all ranks, not {self.process_group!r}."
            )
