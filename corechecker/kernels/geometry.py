"""From a queue index to a tile, and from a tile to addresses."""

from typing import Any, NamedTuple

import triton
import triton.language as tl

from corechecker.kernels.layout import Matrix, Problem

BAND = tl.constexpr(8)
"""Rows of tiles that are worked on together, so that their tiles share A and B in the L2 cache."""


class Tile(NamedTuple):
    """``row >= row_end`` flags an empty slot of a ragged product."""

    tile_m: Any
    tile_n: Any
    group: Any
    row: Any
    row_end: Any
    column: Any
    k_start: Any
    k_end: Any


@triton.jit
def group_start(p: Problem, group: tl.tensor, size: tl.tensor) -> tl.tensor:
    """Clamped, so that bad offsets cannot lead outside the tensors."""
    offset = tl.load(p.offsets + group - 1, mask=group > 0, other=0)
    return tl.minimum(tl.maximum(offset, 0), size)


@triton.jit
def locate(
    p: Problem, slot: tl.tensor, size: tl.tensor, BLOCK: tl.constexpr, RAGGED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The group of a block of an axis, the block's start, and the group's end.

    On a ragged axis a group's first slot is ``start // BLOCK + group``. That leaves room for every
    partial block, and needs neither the offsets on the host nor a prefix sum.
    """
    if RAGGED:
        group = slot * 0
        last = group + p.groups - 1
        while group < last:
            middle = (group + last + 1) // 2
            reached = group_start(p, middle, size) // BLOCK + middle <= slot
            group = tl.where(reached, middle, group)
            last = tl.where(reached, last, middle - 1)
        start = group_start(p, group, size)
        first = start + (slot - start // BLOCK - group) * BLOCK
        end = group_start(p, group + 1, size)
    else:
        per_group = (size + BLOCK - 1) // BLOCK
        group = slot // per_group
        first = slot % per_group * BLOCK
        end = size
    return group, first, end


@triton.jit
def tile_in(p: Problem, tile_m: tl.tensor, tile_n: tl.tensor, CFG: tl.constexpr) -> Tile:
    if CFG.a_tma != "":  # it has one group, which saves a division
        group, row, row_end = tile_m * 0, tile_m * CFG.BLOCK_M, p.m
    else:
        group, row, row_end = locate(p, tile_m, p.m, CFG.BLOCK_M, CFG.ragged == "rows")
    if CFG.ragged == "depth":
        k_start = group_start(p, group, p.k)
        k_end = tl.maximum(group_start(p, group + 1, p.k), k_start)
    else:
        k_start = 0
        k_end = p.k
    return Tile(
        tile_m.to(tl.int64), tile_n, group, row, row_end, tile_n * CFG.BLOCK_N, k_start, k_end
    )


@triton.jit
def tile_at(p: Problem, index: tl.tensor, tiles: tl.tensor, CFG: tl.constexpr) -> Tile:
    """The queue's order: down each column of a band, band after band."""
    width = tl.cdiv(p.n, CFG.BLOCK_N)
    first = index // (BAND * width) * BAND
    height = tl.minimum(tiles // width - first, BAND)
    within = index % (BAND * width)
    return tile_in(p, first + within % height, within // height, CFG)


@triton.jit
def extent(p: Problem, t: Tile, CFG: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """A tile's rows and columns that are not padding."""
    return tl.minimum(t.row_end - t.row, CFG.BLOCK_M), tl.minimum(p.n - t.column, CFG.BLOCK_N)


@triton.jit
def position_of(p: Problem, t: Tile, CFG: tl.constexpr) -> tl.tensor:
    """Where the scratch has a tile's sums and its record: row after row."""
    return t.tile_m * tl.cdiv(p.n, CFG.BLOCK_N) + t.tile_n


@triton.jit
def addresses(x: Matrix, group: tl.tensor, rows: tl.tensor, columns: tl.tensor) -> tl.tensor:
    start = x.data + group.to(tl.int64) * x.group_stride
    down = rows.to(tl.int64)[:, None] * x.row_stride
    return start + down + columns.to(tl.int64)[None, :] * x.column_stride


@triton.jit
def part_of(
    x: Matrix,
    p: Problem,
    t: Tile,
    top: tl.tensor,
    left: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses in ``x`` of a part of a tile, and which of them are not padding."""
    rows = t.row + top + tl.arange(0, ROWS)
    columns = t.column + left + tl.arange(0, COLUMNS)
    inside = (rows < t.row_end)[:, None] & (columns < p.n)[None, :]
    return addresses(x, t.group, rows, columns), inside
