"""The fused product's sums and limits in torch ops: the counterpart of ``kernels.quarters``."""

import functools

import torch
from torch import Tensor
from torch.nn.functional import pad

from corechecker.datatypes import limit
from corechecker.datatypes.limit import Grade
from corechecker.datatypes.tiling import Tiling


@functools.cache
def _weights(rows: int, columns: int) -> tuple[Tensor, Tensor]:
    """``u``, and ``w`` as a matrix with a column for each of the four threads that share a row."""
    with torch.inference_mode(False):
        i, j = (torch.arange(size, device="cpu") for size in (rows, columns))
        w = limit.weight(j & ~6) * limit.lane_weight(j)
        lanes = (j // 2 % 4)[:, None] == torch.arange(4, device="cpu")
        return limit.weight(i + 64).float(), (w[:, None] * lanes).float()


def _in_halves(x: Tensor, block: int) -> Tensor:
    """The rows of ``x``, padded to whole blocks, as [half of a block, row, column]."""
    if beyond := -len(x) % block:
        x = pad(x, (0, 0, 0, beyond))
    return torch.unflatten(x, 0, (-1, block // 2))


def encode(a: Tensor, b: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """``u·A`` and ``B·w``, each with a row for every half of a tile."""
    u, w = _weights(tiling.block_m // 2, tiling.block_n // 2)
    return u @ _in_halves(a, tiling.block_m), w.sum(1) @ _in_halves(b.T, tiling.block_n)


def expect(a_codes: Tensor, b_codes: Tensor) -> tuple[Tensor, Tensor]:
    """For each quarter, the expected sum and its scale, which is negative if it is too small."""
    a_squares, b_squares = a_codes.square().sum(1)[:, None], b_codes.square().sum(1)[None, :]
    scale = a_squares.sqrt() * b_squares.sqrt()
    precise = torch.minimum(a_squares, b_squares) >= limit.SMALLEST_SQUARES
    return a_codes @ b_codes.T, torch.where(precise, scale, -scale)


def observe(acc: Tensor, tiling: Tiling) -> tuple[Tensor, Tensor]:
    """For each quarter, ``u·C·w`` and the squares of its threads' partial sums."""
    u, w = _weights(tiling.block_m // 2, tiling.block_n // 2)
    if beyond := -acc.shape[1] % tiling.block_n:
        acc = pad(acc, (0, beyond))
    by_thread = (acc.unflatten(1, (-1, len(w))) @ w).flatten(1)
    partials = (_in_halves(by_thread, tiling.block_m) * u[:, None]).unflatten(2, (-1, 4))
    return partials.sum((1, 3)), partials.square().sum((1, 3))


def unit(depth: int) -> float:
    return limit.SUM_ERROR + depth * limit.QUARTER_ERROR_PER_TERM


def bound(squares: Tensor, expected: Tensor, scale: Tensor, depth: int) -> Tensor:
    size, spread = squares.sqrt(), scale.abs() / depth**0.5
    aligned = torch.where(spread < size, 1 - (spread / size).square(), 0.0)
    shrinkage = depth * limit.ONE_SIGN_FACTOR * limit.QUARTER_ERROR_PER_TERM * aligned
    allowed = unit(depth) * (size + spread) + shrinkage * torch.maximum(size, expected.abs())
    return torch.add(allowed, limit.LIMIT_FLOOR)


def grades(seen: Tensor, squares: Tensor, expected: Tensor, scale: Tensor, depth: int) -> Tensor:
    """Of each quarter, up to FAIL."""
    allowed = bound(squares, expected, scale, depth)
    passes = ((seen - expected).abs() <= allowed) & allowed.isfinite()
    measurable = (scale > 0) & (scale < limit.LARGEST_SCALE) & expected.isfinite()
    return torch.where(passes, Grade.PASS, torch.where(measurable, Grade.FAIL, Grade.DOUBT))


def is_gross(residual: float, a: Tensor, b: Tensor) -> bool:
    """For a tile of these operands."""
    a_norm, b_norm = (x.float().square().add(limit.LOST_SQUARE).sum().sqrt() for x in (a, b))
    scale = float(a_norm * b_norm)
    explicable = residual <= limit.GROSS_FACTOR * unit(len(b)) * scale + limit.GROSS_FLOOR
    return scale < limit.LARGEST_SCALE and not explicable
