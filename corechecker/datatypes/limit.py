"""The checksum's weights, and the constants of the limit on its residual.

docs/how-it-works.md gives the formulas. The kernels and the simulated device both read them here.
"""

import enum
import random

import torch

from corechecker.datatypes.gemm import Precision

WIDEST_TILE = 256

ENCODING_ERROR = 2.0**-17
"""Relative error of ``B·w`` kept as two bf16 parts."""

ERROR_PER_TERM: dict[Precision, float] = {
    "bf16": 2.0**-24 / 16,
    "fp16": 2.0**-24 / 8,  # its checksum runs in TF32, which has the range that B·w needs
    "tf32": 2.0**-24 / 8,
    "fp32": 2.0**-24 / 4,
}
"""Tensor cores truncate once per 16 or 8 terms, so the error grows with K and not with its root."""

LIMIT_FACTOR = 2.0
LIMIT_FLOOR = 2.0**-120
GROSS_FACTOR = 16.0
GROSS_FLOOR = 2.0**-100

SUM_ERROR = 2.0**-18
QUARTER_ERROR_PER_TERM = 2.0**-27
"""The fused product's limit. Its encodings stay in fp32, so only their own sums are rounded."""

ONE_SIGN_FACTOR = 2.0
"""Truncated terms of one sign all shrink their sum, where those of both signs mostly cancel."""

SAME_SUMS = 2.0**-18
"""Two SMs add up the same accumulator in different orders. Their sums then differ by less."""

LOST_SQUARE = 2.0**-126
"""The most that one element's square can lose to underflow."""

SMALLEST_SQUARES = 2.0**-100
LARGEST_SCALE = 2.0**60
"""Outside these two, fp32 norms say nothing about a row."""


class Grade(enum.IntEnum):
    """How a tile's worst row compares with its checksum."""

    PASS = 0
    DOUBT = 1  # it was rounded wrongly, or its operands' size makes the limit meaningless
    FAIL = 2
    GROSS = 3  # beyond what rounding could do to any operands of these norms


def checksum_weights() -> torch.Tensor:
    """Fixed values in ±[0.5, 1), so that swapped or opposite errors in a row do not cancel."""
    draw = random.Random(0).random
    values = [(0.5 + draw() / 2) * (1 if draw() < 0.5 else -1) for _ in range(WIDEST_TILE)]
    return torch.tensor(values, dtype=torch.float32, device="cpu")


def weight(i: torch.Tensor) -> torch.Tensor:
    """The fused product's: for ``i`` below 128, distinct values in ±[0.75, 1).

    Their signs look random, and their sum over a quarter is as far from 0 as chance would have it.
    The kernels compile this function and the next, and fold them into constants.
    """
    return (384 + (i * 37 & 127)) * (1 - ((i * i * 40503 + i * 10909) >> 14 & 2)) * (1 / 512)


def lane_weight(column: torch.Tensor) -> torch.Tensor:
    """The factor of a column's weight that differs between the four threads that share a row."""
    return (128 + (column & 6)) * (1 - ((column & 4) >> 1 & ~column)) * (1 / 128)
