"""The host's side of the kernels: arguments, scratch and launches. Nothing here syncs."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
import triton.language as tl

from corechecker.kernels import layout
from corechecker.kernels.checksum import CHUNK, PANELS, encode_kernel, expect_kernel
from corechecker.kernels.injection import fault_table
from corechecker.kernels.layout import Board, Matrix, Problem, Scratch, Variant
from corechecker.kernels.product import product_kernel
from corechecker.kernels.replay import replay_kernel
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm
from corechecker.records.limit import ERROR_PER_TERM
from corechecker.records.tiling import Tiling, cdiv, slots

CHECKSUM_BLOCKS_PER_SM = 4
SHORTEST_SPLIT = 512
SPARE_BLOCKS = 2
"""Blocks beyond one per item, so that a small GEMM has somewhere to go from a quarantined SM."""


@dataclass(frozen=True, slots=True)
class Grid:
    """The blocks of one launch."""

    blocks: int
    share: int  # the most items that one block takes
    placement: torch.Tensor | None  # virtual SMs, for the interpreter
    launch: int  # counts launches, so that injected faults differ from one to the next


class Place(Protocol):
    def __call__(self, blocks: int, items: int, excluded: int) -> Grid:
        """The grid for a queue of ``items`` that SMs of an ``excluded`` standing do not serve."""


def set_words(sm_ids: int) -> int:
    """Variant.words for SM ids below ``sm_ids``."""
    return 1 << (cdiv(sm_ids, 32) - 1).bit_length()


class Launches:
    """The launches of one GEMM, on the current stream."""

    def __init__(
        self,
        gemm: Gemm,
        tiling: Tiling,
        *,
        board: Board,
        sms: int,
        place: Place,
    ) -> None:
        groups, m, n, k = gemm.shape
        self._gemm, self._tiling, self._board = gemm, tiling, board
        self._sms, self._place = sms, place
        self._strips = slots(m, tiling.rows, groups, gemm.ragged == "rows")
        self._width = cdiv(n, tiling.columns)
        self.tiles = self._strips * self._width
        self._variant = Variant(
            tiling.rows,
            tiling.columns,
            tiling.depth,
            gemm.precision,
            ERROR_PER_TERM[gemm.precision],
            gemm.ragged,
            gemm.alpha != 1,
            gemm.addend is not None,
            board.ballots.shape[1] - layout.RECORD.value,
        )
        out = _matrix(gemm.out)
        self._problem = Problem(
            _matrix(gemm.a),
            _matrix(gemm.b),
            out,
            out if gemm.addend is None else _matrix(gemm.addend),
            board.standings if gemm.offsets is None else gemm.offsets,
            groups,
            m,
            n,
            k,
            float(gemm.alpha),
            float(gemm.beta),
        )
        self._scratch = self._allocate()

    def checksum(self, faults: Sequence[ArmedFault]) -> None:
        groups, _, _, k = self._gemm.shape
        most = CHECKSUM_BLOCKS_PER_SM * self._sms
        items = slots(k, CHUNK.value, groups, self._gemm.ragged == "depth") * self._width
        grid = self._place(min(items + SPARE_BLOCKS, most), items, layout.BARRED.value)
        self._start(encode_kernel, faults, grid, items, grid.share, grid.launch)

        items = self._strips * cdiv(self._width, PANELS.value)
        splits = max(1, min(most // items, k // SHORTEST_SPLIT))
        items *= splits
        grid = self._place(min(items + SPARE_BLOCKS, most), items, layout.BARRED.value)
        self._start(expect_kernel, faults, grid, items, grid.share, grid.launch, splits)

    def product(
        self, faults: Sequence[ArmedFault], *, check: bool, audit: range | None = None
    ) -> None:
        stride, phase = (1, -1) if audit is None else (audit.step, audit.start)
        most = self._sms * (1 if self._tiling.warps == 8 else 2)
        blocks = min(self.tiles + SPARE_BLOCKS, most)
        grid = self._place(blocks, self.tiles, layout.QUARANTINED.value)
        self._start(
            product_kernel,
            faults,
            grid,
            self.tiles,
            grid.share,
            grid.launch,
            stride,
            phase,
            CHECK=check,
        )

    def replay(self, faults: Sequence[ArmedFault], call: int) -> None:
        grid = self._place(self._sms, self.tiles, layout.BARRED.value)
        self._start(replay_kernel, faults, grid, self.tiles, grid.launch, call)

    def _start(
        self,
        kernel: Any,
        faults: Sequence[ArmedFault],
        grid: Grid,
        *arguments: int,
        **constants: bool,
    ) -> None:
        start: Callable[..., object] = kernel[(grid.blocks,)]
        start(
            self._problem,
            self._scratch,
            self._board,
            grid.placement,
            fault_table(tuple(faults), self._gemm.out.device) if faults else None,
            *arguments,
            V=Variant._make(map(tl.constexpr, self._variant)),
            num_warps=self._tiling.warps,
            num_stages=self._tiling.stages,
            # The compiler could fuse differently in the product and the replay, changing bits.
            enable_fp_fusion=False,
            **constants,
        )

    def _allocate(self) -> Scratch:
        gemm, variant = self._gemm, self._variant
        groups, _, _, k = gemm.shape
        panels = groups * self._width
        sizes = (
            layout.COUNTERS,
            panels * variant.words,
            self._strips * variant.words,
            panels,
            self._strips * variant.rows,
            self.tiles * variant.rows,
        )
        aligned = [cdiv(size, 4) * 4 for size in sizes]
        zeroed = gemm.out.new_zeros(sum(aligned), dtype=torch.int32).split_with_sizes(aligned)
        counters, panel_sms, strip_sms, *sums = zeroed
        length = cdiv(k, CHUNK.value) * CHUNK.value
        return Scratch._make(
            itertools.chain(
                (counters, panel_sms, strip_sms),
                (part.view(torch.float32) for part in sums),
                (
                    gemm.out.new_empty(
                        (self._width if gemm.ragged == "depth" else panels) * 2 * length,
                        dtype=torch.bfloat16 if gemm.precision == "bf16" else torch.float32,
                    ),
                    gemm.out.new_empty(self.tiles * layout.RECORD.value, dtype=torch.int64),
                    gemm.out.new_empty(self._sms * variant.rows * variant.columns),
                ),
            )
        )


def _matrix(tensor: torch.Tensor) -> Matrix:
    groups, rows, columns = tensor.stride()
    # The stride of a lone group is arbitrary, and would only multiply the compiled variants.
    return Matrix(tensor, groups if len(tensor) > 1 else 0, rows, columns)
