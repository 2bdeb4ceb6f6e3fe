"""All that follows from a GEMM's shapes and strides alone, worked out once for each."""

from collections.abc import Callable
from typing import NamedTuple

import torch

from corechecker.kernels import layout
from corechecker.kernels.checksum import CHUNK, GRAIN
from corechecker.kernels.layout import KernelConfig
from corechecker.kernels.product import LONGEST_LANE
from corechecker.records.gemm import Gemm
from corechecker.records.limit import ERROR_PER_TERM
from corechecker.records.tiling import Tiling, cdiv, slots

ENCODE_BLOCKS_PER_SM = 4
SHORTEST_SPLIT = 512
SPARE_BLOCKS = 2
"""Blocks beyond one per item, so that a small GEMM has somewhere to go from a quarantined SM."""

MOST_STAGES = 4

Strides = tuple[int, ...]
Layout = tuple[torch.dtype, int, int, int, int]
"""A matrix's dtype, rows and columns, and its two strides."""


class Hardware(NamedTuple):
    sms: int
    words: int  # KernelConfig.words
    capability: int  # 0 for the interpreter, which has TMA loads and nothing else of Hopper's
    shared_memory: int  # the most for the blocks of one SM
    quarantined: int = 0


class Grid(NamedTuple):
    """The blocks of one launch."""

    blocks: int
    items: int
    share: int  # the most items that one block takes
    placement: torch.Tensor | None = None  # virtual SMs, for the interpreter


def set_words(sm_ids: int) -> int:
    """KernelConfig.words for SM ids below ``sm_ids``."""
    return 1 << (cdiv(sm_ids, 32) - 1).bit_length()


class Plan:
    """With ``transposed``, all here describes ``out.T = b.T @ a.T``, which the kernels compute."""

    def __init__(self, gemm: Gemm, tiling: Tiling, hardware: Hardware, transposed: bool) -> None:
        groups, m, n, k = gemm.shape
        a, b, out, addend = (
            gemm.a,
            gemm.b,
            gemm.out,
            gemm.out if gemm.addend is None else gemm.addend,
        )
        if transposed:
            m, n, a, b, out, addend = n, m, b.mT, a.mT, out.mT, addend.mT
        self.tiling, self.transposed = tiling, transposed
        self.shape = groups, m, n, k
        self.strides = tuple(map(_strides, (a, b, out, addend)))
        self.a_layout: Layout = a.dtype, m, k, a.stride(1), a.stride(2)
        self.b_layout: Layout = b.dtype, k, n, b.stride(1), b.stride(2)
        self.tiles_m = slots(m, tiling.block_m, groups, gemm.ragged == "rows")
        width = cdiv(n, tiling.block_n)
        self.tiles = self.tiles_m * width

        a_order, b_order = _tma_order(a), _tma_order(b)
        has_tma = hardware.capability >= 90 or not hardware.capability
        tma = has_tma and groups == 1 and gemm.ragged == "none" and a_order and b_order
        # A TMA store takes shared memory that only Hopper's tilings leave free. It writes 16 bytes
        # at a time, so the output's rows must end on that.
        out_order = _tma_order(out) if tma and hardware.capability == 90 else ""
        if (n if out_order == "rows" else m) % 8:
            out_order = ""
        panels, self.expect_stages = _expect_shape(gemm, tiling, width, hardware.shared_memory)
        self.config = KernelConfig(
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            BLOCK_K=tiling.block_k,
            precision=gemm.precision,
            error_per_term=ERROR_PER_TERM[gemm.precision],
            ragged=gemm.ragged,
            scaled=gemm.alpha != 1,
            has_addend=gemm.addend is not None,
            a_tma=a_order if tma else "",
            b_tma=b_order if tma else "",
            out_tma=out_order,
            dependent_launch=hardware.capability >= 90,
            panels=panels,
            words=hardware.words,
        )

        blocks = tiling.resident * hardware.sms
        chunks = slots(k, CHUNK.value, groups, gemm.ragged == "depth")
        self.encode_grid = _grid(chunks * width, ENCODE_BLOCKS_PER_SM * hardware.sms)
        unsplit = self.tiles_m * cdiv(width, panels)
        self.splits = _splits(unsplit, k, blocks)
        self.expect_grid = _grid(unsplit * self.splits, blocks)
        working = tiling.resident * max(1, hardware.sms - hardware.quarantined)
        lanes = min(self.tiles, working * cdiv(self.tiles, working * LONGEST_LANE))
        self.product_grid = _grid(lanes, blocks)
        self.replay_grid = Grid(hardware.sms, self.tiles, self.tiles)

        # The parts of Scratch, in its order: elements, and their dtype.
        panels = groups * width
        self.zeroed_parts = (
            (layout.COUNTERS, torch.int32),
            (panels * hardware.words, torch.int32),
            (self.tiles_m * hardware.words, torch.int32),
            (hardware.words, torch.int32),
            (panels, torch.float32),
            (self.tiles_m * tiling.block_m, torch.float32),
            (self.tiles * tiling.block_m, torch.float32),
        )
        length = cdiv(k, CHUNK.value) * CHUNK.value
        self.other_parts = (
            ((width if gemm.ragged == "depth" else panels) * length, torch.float32),
            (self.tiles * layout.RECORD.value, torch.int64),
            (hardware.sms * tiling.block_m * tiling.block_n, out.dtype),
        )
        self.launches: dict[object, Callable[[], int]] = {}
        """The single stages that have been bound so far."""


def _expect_shape(gemm: Gemm, tiling: Tiling, width: int, shared_memory: int) -> tuple[int, int]:
    """The panels that one read of A serves, and how many stages of that fit in shared memory."""
    if gemm.precision != "bf16":
        return 16, 2  # its dots take A from registers, which must not be pipelined

    def stages(panels: int) -> int:
        # An encoding that is reused comes as one fp32 value for each GRAIN columns.
        encoded = 4 * panels * cdiv(tiling.block_n, GRAIN.value)
        stage, parts = (GRAIN.value * size for size in (2 * tiling.block_m + encoded, 4 * panels))
        return min(MOST_STAGES, (shared_memory // tiling.resident - parts - 2048) // stage + 1)

    wider = [panels for panels in (32, 64) if width > panels // 2 and stages(panels) >= 3]
    panels = max([16, *wider])
    return panels, max(2, stages(panels))


def _splits(items: int, k: int, blocks: int) -> int:
    """Into how many parts to cut K, so that the last wave of items ends soonest."""
    choices = range(1, max(1, min(k // SHORTEST_SPLIT, blocks)) + 1)
    return min(choices, key=lambda n: cdiv(items * n, blocks) * (cdiv(k, n) + SHORTEST_SPLIT))


def _grid(items: int, most_blocks: int) -> Grid:
    return Grid(min(items + SPARE_BLOCKS, most_blocks), items, items)


def _strides(x: torch.Tensor) -> Strides:
    groups, rows, columns = x.stride()
    # The stride of a lone group is arbitrary, and would only multiply the compiled variants.
    return groups if len(x) > 1 else 0, rows, columns


def _tma_order(x: torch.Tensor) -> str:
    """Whether TMA can read a 16-bit matrix by "rows" or by "columns"; empty if it cannot."""
    (_, rows, columns), (_, row_stride, column_stride) = x.shape, x.stride()
    sized = 0 < rows < 2**31 and 0 < columns < 2**31
    if x.element_size() == 2 and x.data_ptr() % 16 == 0 and sized:
        if column_stride == 1 and row_stride >= columns and row_stride % 8 == 0:
            return "rows"
        if row_stride == 1 and column_stride >= rows and column_stride % 8 == 0:
            return "columns"
    return ""
