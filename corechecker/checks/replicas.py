"""The replica check: what data-parallel ranks must hold alike, they hold alike."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

import torch
import torch.distributed as dist


@dataclass(frozen=True, kw_only=True)
class Replicated:
    """Tensors that have the same names and the same bits on all ranks of ``group``."""

    tensors: Mapping[str, torch.Tensor]
    group: "dist.ProcessGroup"
    kind: str = "parameters"


Supply = Callable[[], Iterable[Replicated]]
