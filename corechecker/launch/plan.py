"""All that follows from a GEMM's shapes and strides alone, worked out once for each."""

import zlib
from typing import NamedTuple

import torch

from corechecker.datatypes.gemm import Gemm, tma_order
from corechecker.datatypes.limit import ERROR_PER_TERM
from corechecker.datatypes.tiling import Tiling, cdiv, slots
from corechecker.kernels import layout
from corechecker.kernels.checksum import CHUNK, STRIDE
from corechecker.kernels.layout import KernelConfig
from corechecker.kernels.product import LONGEST_LANE

ENCODE_BLOCKS_PER_SM = 4
SHORTEST_SPLIT = 512
SPARE_BLOCKS = 2
"""Blocks beyond one per item, so that a small GEMM has somewhere to go from a quarantined SM."""

MOST_STAGES = 4

_LAYOUT_DIGEST = zlib.crc32(repr([x for x in vars(layout).items() if x[0].isupper()]).encode())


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


def set_words(sm_ids: int) -> int:
    """KernelConfig.words for SM ids below ``sm_ids``."""
    return 1 << (cdiv(sm_ids, 32) - 1).bit_length()


class GemmPlan:
    """``transposed`` says that ``gemm`` is the transpose of the product that was asked for."""

    def __init__(self, gemm: Gemm, tiling: Tiling, hardware: Hardware, transposed: bool) -> None:
        groups, m, n, k = self.shape = gemm.shape
        a, b, out = gemm.a, gemm.b, gemm.out
        self.tiling, self.transposed = tiling, transposed
        addend = out if gemm.addend is None else gemm.addend
        self.strides = tuple(map(_strides, (a, b, out, addend)))
        self.tiles_m = slots(m, tiling.block_m, groups, gemm.ragged == "rows")
        width = cdiv(n, tiling.block_n)
        self.tiles = self.tiles_m * width

        a_order, b_order = tma_order(a), tma_order(b)
        has_tma = hardware.capability >= 90 or not hardware.capability
        tma = has_tma and groups == 1 and gemm.ragged == "none" and a_order and b_order
        panels, self.expect_stages = _expect_shape(gemm, tiling, width, hardware.shared_memory)
        self.config = KernelConfig(
            BLOCK_M=tiling.block_m,
            BLOCK_N=tiling.block_n,
            BLOCK_K=tiling.block_k,
            fused=tiling.fused,
            precision=gemm.precision,
            error_per_term=ERROR_PER_TERM[gemm.precision],
            ragged=gemm.ragged,
            scaled=gemm.alpha != 1,
            has_addend=gemm.addend is not None,
            a_tma=a_order if tma else "",
            b_tma=b_order if tma else "",
            dependent_launch=hardware.capability >= 90,
            panels=panels,
            words=hardware.words,
            layout=_LAYOUT_DIGEST,
        )

        blocks = tiling.resident * hardware.sms
        chunks = slots(k, CHUNK.value, groups, gemm.ragged == "depth")
        self.encode_grid = _grid(chunks * width, ENCODE_BLOCKS_PER_SM * hardware.sms)
        unsplit = self.tiles_m * cdiv(width, panels)
        self.splits = _splits(unsplit, k, blocks)
        self.expect_grid = _grid(unsplit * self.splits, blocks)
        working = tiling.resident * max(1, hardware.sms - hardware.quarantined)
        lanes = min(self.tiles, working * cdiv(self.tiles, working * LONGEST_LANE))
        self.product_grid = _grid(self.tiles if tiling.fused else lanes, blocks)
        self.replay_grid = Grid(hardware.sms, self.tiles)

        # The parts of Scratch, in its order: elements, and their dtype.
        panels, fused, general = groups * width, tiling.fused, not tiling.fused
        self.zeroed_parts = (
            (layout.COUNTERS, torch.int32),
            (panels * hardware.words, torch.int32),
            (self.tiles_m * hardware.words, torch.int32),
            (hardware.words, torch.int32),
            (panels * general, torch.float32),
            (self.tiles_m * tiling.block_m * general, torch.float32),
            (self.tiles * (8 if fused else tiling.block_m), torch.float32),
            ((self.tiles_m + width) * fused, torch.int32),
        )
        encodings = width if gemm.ragged == "depth" else panels
        length = cdiv(k, CHUNK.value) * CHUNK.value
        if fused:
            encodings, length = 2 * (self.tiles_m + width), cdiv(k, tiling.block_k) * tiling.block_k
        self.other_parts = (
            (encodings * length, torch.float32),
            (self.tiles * tiling.block_m // 4 * fused, torch.float32),
            (self.tiles * layout.RECORD.value, torch.int64),
            (self.tiles, torch.int32),
            (hardware.sms * tiling.block_m * tiling.block_n, out.dtype),
            (blocks * tiling.block_m * tiling.block_n, torch.float32),
        )


def _expect_shape(gemm: Gemm, tiling: Tiling, width: int, shared_memory: int) -> tuple[int, int]:
    """The panels that one read of A serves, and how many stages of that fit in shared memory."""
    if gemm.precision != "bf16":
        return 16, 2  # its dots take A from registers, which must not be pipelined

    def stages(panels: int) -> int:
        stage, parts = (STRIDE.value * x for x in (2 * tiling.block_m + 4 * panels, 4 * panels))
        return min(MOST_STAGES, (shared_memory // tiling.resident - parts - 2048) // stage + 1)

    wider = [panels for panels in (32, 64) if width > panels // 2 and stages(panels) >= 3]
    panels = max([16, *wider])
    return panels, max(2, stages(panels))


def _splits(items: int, k: int, blocks: int) -> int:
    """Into how many parts to cut K, so that the last wave of items ends soonest."""
    choices = range(1, max(1, min(k // SHORTEST_SPLIT, blocks)) + 1)
    return min(choices, key=lambda n: cdiv(items * n, blocks) * (cdiv(k, n) + SHORTEST_SPLIT))


def _grid(items: int, most_blocks: int) -> Grid:
    return Grid(min(items + SPARE_BLOCKS, most_blocks), items)


def _strides(x: torch.Tensor) -> tuple[int, ...]:
    groups, rows, columns = x.stride()
    # The stride of a lone group is arbitrary, and would only multiply the compiled variants.
    return groups if len(x) > 1 else 0, rows, columns
