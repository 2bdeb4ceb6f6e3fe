"""A simulated GEMM as dense parts, and where their tiles lie."""

import dataclasses
import itertools
import math

import torch

from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.tiling import Tiling, cdiv
from corechecker.devices.simulated.arithmetic import fingerprint


class Part:
    """A dense product: all of a batched GEMM, or one group of a ragged one."""

    def __init__(self, gemm: Gemm, tiling: Tiling, first: int, origin: tuple[int, int]) -> None:
        self.gemm, self.tiling, self.first, self.origin = gemm, tiling, first, origin
        groups, m, n, _ = gemm.shape
        self.grid = (groups, cdiv(m, tiling.block_m), cdiv(n, tiling.block_n))
        self.end = first + math.prod(self.grid)

    def coordinates(self, index: int) -> tuple[int, int, int]:
        """A tile's group, and its indices along M and N."""
        rest, tile_n = divmod(index - self.first, self.grid[2])
        return *divmod(rest, self.grid[1]), tile_n

    def index(self, group: int, tile_m: int, tile_n: int) -> int:
        return self.first + (group * self.grid[1] + tile_m) * self.grid[2] + tile_n

    def worst(self, by_row: torch.Tensor) -> torch.Tensor:
        """For each tile, the highest value among its rows."""
        groups, tiles_m, tiles_n = self.grid
        padded = torch.nn.functional.pad(by_row, (0, 0, 0, -by_row.shape[1] % self.tiling.block_m))
        return padded.reshape(groups, tiles_m, -1, tiles_n).amax(2).flatten()

    def addend_fingerprint(self, index: int) -> int | None:
        addend = self.gemm.addend
        return None if addend is None else fingerprint(addend[self.region(index)])

    def region(self, index: int) -> tuple[int, slice, slice]:
        group, tile_m, tile_n = self.coordinates(index)
        rows, columns = self.tiling.block_m, self.tiling.block_n
        return (
            group,
            slice(tile_m * rows, (tile_m + 1) * rows),
            slice(tile_n * columns, (tile_n + 1) * columns),
        )


def split(gemm: Gemm, tiling: Tiling) -> list[Part]:
    if gemm.offsets is None:
        return [Part(gemm, tiling, 0, (0, 0))]
    _, m, _, k = gemm.shape
    size = m if gemm.ragged == "rows" else k
    bounds = [0, *gemm.offsets.clamp(0, size).tolist()]
    parts: list[Part] = []
    for group, span in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
        one = slice(group, group + 1)
        rows, depth = (span, slice(0, k)) if gemm.ragged == "rows" else (slice(0, m), span)
        dense = dataclasses.replace(
            gemm,
            a=gemm.a[one, rows, depth],
            b=gemm.b[one, depth],
            out=gemm.out[one, rows],
            addend=None if gemm.addend is None else gemm.addend[one, rows],
            ragged="none",
            offsets=None,
        )
        if dense.out.numel():
            parts.append(Part(dense, tiling, parts[-1].end if parts else 0, (group, rows.start)))
    return parts
