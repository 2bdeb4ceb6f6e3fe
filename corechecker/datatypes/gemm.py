"""One matrix product, in the single form that every device takes."""

from dataclasses import dataclass, field, replace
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
PRECISIONS: dict[torch.dtype, Precision] = {DTYPES[name]: name for name in ("bf16", "fp16", "fp32")}


@dataclass(slots=True, kw_only=True)
class Gemm:
    """``out[g] = alpha * a[g] @ b[g] + beta * addend[g]`` for every group ``g``.

    The tensors have any strides, and ``out`` overlaps none of the others. With one group they may
    all lack the first dimension: making views is slow.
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
    shape: tuple[int, int, int, int] = field(init=False)
    """Groups, m, n and k."""

    def __post_init__(self) -> None:
        sizes = self.a.shape
        self.shape = sizes[0] if len(sizes) == 3 else 1, sizes[-2], self.b.shape[-1], sizes[-1]

    def grouped(self) -> "Gemm":
        """The same product, with three dimensions to every tensor."""
        if self.a.dim() == 3:
            return self
        addend = None if self.addend is None else self.addend[None]
        return replace(self, a=self.a[None], b=self.b[None], out=self.out[None], addend=addend)

    def transposed(self) -> "Gemm":
        """``out.T = b.T @ a.T``, in the same memory."""
        addend = None if self.addend is None else self.addend.mT
        return replace(self, a=self.b.mT, b=self.a.mT, out=self.out.mT, addend=addend)

    @property
    def is_fusable(self) -> bool:
        """Whether it is a linear layer's kind: one aligned 16-bit product, at most with a bias."""
        (groups, _, n, _), out, addend = self.shape, self.out, self.addend
        return (
            groups == self.alpha == 1
            and self.ragged == "none"
            and out.dtype == self.a.dtype
            and tma_order(out) == "rows"
            and n % 8 == 0  # a TMA store writes 16 bytes at a time
            and bool(tma_order(self.a) and tma_order(self.b))
            and (
                addend is None
                or (
                    (self.beta, addend.dtype, addend.stride()[-2:]) == (1, out.dtype, (0, 1))
                    and addend.data_ptr() % 16 == 0
                )
            )
        )


def tma_order(x: torch.Tensor) -> str:
    """Whether TMA can read a 16-bit matrix by "rows" or by "columns"; empty if it cannot."""
    (*_, rows, columns), (*_, row_stride, column_stride) = x.shape, x.stride()
    sized = 0 < rows < 2**31 and 0 < columns < 2**31
    if x.element_size() == 2 and x.data_ptr() % 16 == 0 and sized:
        if column_stride == 1 and row_stride >= columns and row_stride % 8 == 0:
            return "rows"
        if row_stride == 1 and column_stride >= rows and column_stride % 8 == 0:
            return "columns"
    return ""
