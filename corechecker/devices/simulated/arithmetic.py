"""The kernels' arithmetic in torch ops, for the simulated device."""

import contextlib
import hashlib
from collections.abc import Iterator
from dataclasses import dataclass, replace

import torch

from corechecker.datatypes import limit
from corechecker.datatypes.gemm import Gemm, Precision
from corechecker.datatypes.limit import Grade
from corechecker.datatypes.tiling import Tiling, cdiv

WEIGHTS = limit.checksum_weights()


@contextlib.contextmanager
def true_fp32() -> Iterator[None]:
    """Keeps autocast and ``set_float32_matmul_precision`` from coarsening the simulation."""
    matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    with contextlib.ExitStack() as undo, torch.no_grad(), torch.autocast("cpu", enabled=False):
        if matmul.fp32_precision not in ("none", "ieee"):
            undo.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            matmul.fp32_precision = "ieee"
        yield


def operand(x: torch.Tensor, precision: Precision) -> torch.Tensor:
    """A or B as the tensor cores see it, in fp32: many CPUs are slow at bf16."""
    if precision != "tf32":
        return x.float()
    rounded = ((x.view(torch.int32) + 0x1000) & -0x2000).view(torch.float32)
    return torch.where(x.isnan(), x, rounded)


def accumulate(gemm: Gemm) -> torch.Tensor:
    """All accumulators. A CPU product's bits depend on its shape, so a replay repeats all of it."""
    a, b = operand(gemm.a, gemm.precision), operand(gemm.b, gemm.precision)
    return torch.mm(a[0], b[0])[None] if len(a) == 1 else torch.bmm(a, b)


def finish(acc: torch.Tensor, gemm: Gemm, region: tuple[int | slice, ...]) -> torch.Tensor:
    """The epilogue up to the rounding, for the part of the output at ``region``."""
    if gemm.alpha != 1:
        acc = acc * gemm.alpha
    if gemm.addend is not None:
        acc = acc + gemm.addend[region].float() * gemm.beta
    return acc


def as_bits(x: torch.Tensor) -> torch.Tensor:
    return x.view(torch.int32 if x.element_size() == 4 else torch.int16)


def misrounded(stored: torch.Tensor, exact: torch.Tensor, tiling: Tiling) -> torch.Tensor:
    """For each row of each tile. The counterpart of ``grade_rounding`` and of ``misrounded``."""
    width = tiling.block_n
    if stored.dtype == torch.float32 or not (wrong := stored != exact.to(stored.dtype)).any():
        rows = *stored.shape[:2], cdiv(stored.shape[2], width)
        return stored.new_zeros(rows, dtype=torch.bool)
    if tiling.fused and stored.dtype == torch.bfloat16:
        wrong &= (as_bits(stored) - (as_bits(exact) >> 16)) & ~1 != 0
    else:
        half_ulp, tiny = (2**-8, 2**-126) if stored.dtype == torch.bfloat16 else (2**-11, 2**-25)
        wrong &= ~((stored - exact).abs() - half_ulp * exact.abs() <= tiny)
    padded = torch.nn.functional.pad(wrong & exact.isfinite(), (0, -wrong.shape[2] % width))
    return padded.reshape(*padded.shape[:2], -1, width).any(3)


def alike(one: torch.Tensor, other: torch.Tensor) -> torch.Tensor:
    return (one == other) | (one.isnan() & other.isnan())


def fingerprint(tile: torch.Tensor) -> int:
    values = tile.detach().float()
    values = torch.where(values.isnan(), torch.nan, values).contiguous()
    return int.from_bytes(hashlib.blake2b(values.numpy().data, digest_size=8).digest(), "little")


def error_of(wrong: torch.Tensor, right: torch.Tensor) -> float:
    """The largest difference, as a share of the largest finite value in ``right``."""
    wrong, right = wrong.float(), right.float()
    gaps = (wrong - right).abs().nan_to_num(torch.inf, torch.inf)
    gap = gaps.masked_fill(alike(wrong, right), 0).max()
    return float(gap / right.nan_to_num(0, 0, 0).abs().max()) if gap else 0.0


def row_sums(x: torch.Tensor, width: int) -> tuple[torch.Tensor, torch.Tensor]:
    """For each row and each ``width`` columns of ``x``, the weighted sum and the sum of squares."""
    whole = x.shape[2] // width * width
    sums, squares = [], []
    for part in (x[:, :, :whole], x[:, :, whole:]):
        if part.shape[2]:
            columns = min(width, part.shape[2])
            blocks = part.unflatten(2, (part.shape[2] // columns, columns))
            if blocks.stride(3) == 1:
                sums.append(blocks @ WEIGHTS[:columns])
                squares.append(torch.linalg.vector_norm(blocks, dim=3).square())
            else:  # transposed: the same, in the order of memory
                blocks = blocks.permute(0, 2, 3, 1)
                weights = WEIGHTS[:columns].expand(*blocks.shape[:2], 1, -1)
                sums.append((weights @ blocks)[:, :, 0].mT)
                squares.append(blocks.square().sum(2).mT)
    return torch.cat(sums, 2), torch.cat(squares, 2)


@dataclass(frozen=True)
class Checksum:
    expected: torch.Tensor  # groups, m, tiles_n
    a_squares: torch.Tensor  # groups, m, 1
    b_squares: torch.Tensor  # groups, 1, tiles_n
    depth: int
    width: int
    precision: Precision

    def of_tile(self, group: int, rows: slice, tile_n: int) -> "Checksum":
        groups, tiles_n = slice(group, group + 1), slice(tile_n, tile_n + 1)
        expected, a_squares = self.expected[groups, rows, tiles_n], self.a_squares[groups, rows]
        b_squares = self.b_squares[groups, :, tiles_n]
        return replace(self, expected=expected, a_squares=a_squares, b_squares=b_squares)

    def grades(self, acc: torch.Tensor) -> torch.Tensor:
        """The Grade of every row of every tile. The counterpart of ``kernels.checksum.grade``."""
        sums, squares = row_sums(acc, self.width)
        residual = (sums - self.expected).abs()
        k = max(self.depth, 1)
        unit = limit.ENCODING_ERROR + k * limit.ERROR_PER_TERM[self.precision]
        typical = squares.sqrt() + self.a_squares.sqrt() * self.b_squares.sqrt() / k**0.5
        bound = limit.LIMIT_FACTOR * unit * typical + limit.LIMIT_FLOOR
        passes = (residual <= bound) & bound.isfinite()

        lost = k * limit.LOST_SQUARE
        scale = (self.a_squares + lost).sqrt() * (self.b_squares + lost * self.width).sqrt()
        measurable = (scale < limit.LARGEST_SCALE) & self.expected.isfinite()
        precise = torch.minimum(self.a_squares, self.b_squares) >= limit.SMALLEST_SQUARES
        explicable = residual <= limit.GROSS_FACTOR * unit * scale + limit.GROSS_FLOOR
        failure = torch.where(
            explicable, torch.where(precise, Grade.FAIL, Grade.DOUBT), Grade.GROSS
        )
        return torch.where(passes, Grade.PASS, torch.where(measurable, failure, Grade.DOUBT))
