"""The tile table, tilings.json: a tiling for each architecture, precision and class of shape.

Nothing is tuned at run time, so equal shapes give equal bits. kernels/tune.py writes the table.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from corechecker.datatypes.gemm import Gemm, Precision

TABLE_FILE = Path(__file__).with_name("tilings.json")
TABLE: dict[str, Any] = json.loads(TABLE_FILE.read_text(encoding="utf-8"))

NO_TILES = range(0)

NARROW = 32
"""A LoRA rank, or the batch in decoding. With this few rows, a product is computed transposed.

Hopper's matrix instruction takes 64 rows at a time, but as few as 8 columns.
"""

SQUARE_SPEED = 0.9
"""Of 128 x 128 tiles against 128 x 256, which load a quarter less for each FLOP. It is assumed."""

FUSED_SPEEDS = {"large": 1.0, "square": SQUARE_SPEED, "medium": 0.65, "small": 0.45}
"""Assumed likewise. The smaller ones wait for their loads."""


class Tiling(NamedTuple):
    block_m: int
    block_n: int
    block_k: int
    warps: int
    stages: int
    resident: int  # blocks on each SM
    fused: bool = False


def shared_memory(capability: int) -> int:
    """The most that one block may use, in bytes."""
    return {80: 163, 90: 227, 100: 227, 103: 227}.get(capability, 99) * 1024


def cdiv(size: int, block: int) -> int:
    return -(-size // block)


def slots(size: int, block: int, groups: int, ragged: bool) -> int:
    """How many blocks cover an axis in all groups. On a ragged axis some may be empty."""
    return size // block + groups if ragged else cdiv(size, block) * groups


def tilings_for(capability: int, precision: Precision) -> dict[str, Tiling]:
    """By class of shape. The table's "other" fits the least shared memory of any GPU, 99 KiB."""
    architecture = TABLE.get(f"sm_{capability}", TABLE["other"])
    entries = architecture["half" if precision in ("bf16", "fp16") else precision]
    return {name: Tiling(*entry) for name, entry in entries.items()}


def fused_tilings_for(capability: int, precision: Precision) -> dict[str, Tiling]:
    """Empty where there is no fused product."""
    entries = TABLE.get(f"sm_{capability}", {}).get("fused", {})
    is_half = precision in ("bf16", "fp16")
    return {name: Tiling._make([*entry, True]) for name, entry in entries.items() if is_half}


def choose_fused(tilings: Mapping[str, Tiling], gemm: Gemm, sms: int) -> Tiling | None:
    """The one whose last wave ends soonest; None if the GEMM needs the general path.

    It takes two tiles each way. Only another tile can show that a copy of an operand is corrupt.
    """
    _, m, n, _ = gemm.shape

    def time(name: str) -> float:
        rows, columns = tilings[name][:2]
        return cdiv(cdiv(m, rows) * cdiv(n, columns), sms) * rows * columns / FUSED_SPEEDS[name]

    fitting = [name for name, each in tilings.items() if m > each.block_m and n > each.block_n]
    return tilings[min(fitting, key=time)] if fitting and gemm.is_fusable else None


def shape_class(groups: int, m: int, n: int, sms: int) -> str:
    """``m`` is the rows of a typical group."""
    if n <= NARROW:
        return "narrow"

    def tiles(rows: int, columns: int) -> int:
        over_half_filled = 2 * m > rows and 2 * n > columns
        return groups * cdiv(m, rows) * cdiv(n, columns) * over_half_filled

    if 4 * tiles(128, 256) >= 3 * sms:
        # Padding and a last wave that is partly empty take as long as real work.
        large, square = cdiv(tiles(128, 256), sms), cdiv(tiles(128, 128), sms)
        return "square" if square / SQUARE_SPEED < 2 * large else "large"
    return "medium" if 4 * tiles(64, 128) >= 3 * sms else "small"


def choose_tiling(
    tilings: Mapping[str, Tiling], shape: tuple[int, int, int, int], ragged: str, sms: int
) -> Tiling:
    """If the table leaves a class out, "large" stands in for "square" and "small" for the rest."""
    groups, m, n, _ = shape
    rows = cdiv(m, groups) if ragged == "rows" else m
    name = shape_class(groups, rows, n, sms)
    return tilings.get(name) or tilings.get(name.replace("square", "large")) or tilings["small"]
