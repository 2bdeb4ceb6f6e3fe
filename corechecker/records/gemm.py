"""One matrix product, in the single form that every device takes."""

from dataclasses import dataclass
from typing import Literal

import torch

Precision = Literal["bf16", "fp16", "tf32", "fp32"]
Ragged = Literal["none", "rows", "depth"]

DTYPES: dict[Precision, torch.dtype] = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "tf32": torch.float32,
    "fp32": torch.float32,
}


@dataclass(slots=True, kw_only=True)
class Gemm:
    """``out[g] = alpha * a[g] @ b[g] + beta * addend[g]`` for every group ``g``.

    All tensors have three dimensions and any strides, and ``out`` overlaps none of the others.
    In a ragged (MoE) product, group ``g`` takes only ``offsets[g - 1]:offsets[g]`` of the rows
    or of the depth, and the tensors that the groups share have a group stride of zero.
    """

    a: torch.Tensor  # groups, m, k
    b: torch.Tensor  # groups, k, n
    out: torch.Tensor  # groups, m, n
    precision: Precision
    addend: torch.Tensor | None = None  # groups, m, n
    alpha: float = 1.0
    beta: float = 1.0
    ragged: Ragged = "none"
    offsets: torch.Tensor | None = None  # groups; int32, contiguous

    @property
    def shape(self) -> tuple[int, int, int, int]:
        """Groups, m, n and k."""
        groups, m, k = self.a.shape
        return groups, m, self.b.shape[2], k
