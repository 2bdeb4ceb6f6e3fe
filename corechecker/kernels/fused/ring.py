"""The ring of stages in shared memory, and the tickets that say which tile a stage begins."""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from corechecker.kernels import layout as at
from corechecker.kernels.fused.tools import in_memory, swizzled, sync_warps

# A ticket goes with a tile's first step. Its TAG is the tile's position in the scratch, above two
# flags, or -1 after the last tile.
ROW, COLUMN, TAG, TICKET = map(gl.constexpr, range(4))
STRUCK, TO_READ_BACK = gl.constexpr(1), gl.constexpr(2)


class Ring(NamedTuple):
    """In shared memory, with one of each for every stage."""

    a: Any
    b: Any
    tickets: Any
    full: Any  # an mbarrier: the stage has arrived
    empty: Any  # an mbarrier: the multiplier and the encoder have done with it


@gluon.jit
def allocate(
    dtype: gl.constexpr,
    COUNT: gl.constexpr,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    TMA: gl.constexpr,
) -> gl.shared_memory_descriptor:
    BLOCK: gl.constexpr = in_memory(ROWS, COLUMNS, TMA)
    return gl.allocate_shared_memory(dtype, [COUNT, BLOCK[0], BLOCK[1]], swizzled(BLOCK[1]))


@gluon.jit
def next_turn(turn: gl.tensor, ring: Ring) -> gl.tensor:
    """A turn is a stage, doubled, plus the parity of the lap."""
    return gl.where(turn >= 2 * ring.a.shape[0] - 2, ~turn & 1, turn + 2)


@gluon.jit
def await_empty(ring: Ring, turn: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.empty.index(turn >> 1), ~turn & 1)
    return turn >> 1


@gluon.jit
def await_full(ring: Ring, turn: gl.tensor) -> gl.tensor:
    mbarrier.wait(ring.full.index(turn >> 1), turn & 1)
    return turn >> 1


@gluon.jit
def release(ring: Ring, stage: gl.tensor) -> None:
    sync_warps()  # one thread arrives for all of its part
    mbarrier.arrive(ring.empty.index(stage))


@gluon.jit
def write_ticket(ring: Ring, stage: gl.tensor, CELL: gl.constexpr, value: gl.tensor) -> None:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [1], [0])
    ring.tickets.index(stage * TICKET + CELL).store(gl.full([1], value, gl.int32, LAYOUT))


@gluon.jit
def read_ticket(ring: Ring, stage: gl.tensor, CELL: gl.constexpr) -> gl.tensor:
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    return gl.sum(ring.tickets.index(stage * TICKET + CELL).load(LAYOUT), 0)


@gluon.jit
def record_at(records: gl.tensor, tag: gl.tensor) -> gl.tensor:
    return records + (tag & ~3).to(gl.uint32).to(gl.int64) * (at.RECORD // 4)


@gluon.jit
def view(
    blocks: gl.shared_memory_descriptor, stage: gl.tensor, TRANSPOSED: gl.constexpr
) -> gl.shared_memory_descriptor:
    block = blocks.index(stage)
    if TRANSPOSED:
        block = block.permute((1, 0))
    return block
