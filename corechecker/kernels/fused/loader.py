"""The warp that takes tiles from the queue, and fills the ring by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from corechecker.kernels import layout as at
from corechecker.kernels.blocks import may_work, sign, status_of, take
from corechecker.kernels.checksum import PASS
from corechecker.kernels.fused.ring import (
    COLUMN,
    ROW,
    STRUCK,
    TAG,
    TO_READ_BACK,
    Ring,
    await_empty,
    next_turn,
    write_ticket,
)
from corechecker.kernels.fused.tools import sync_warps, tma_load, unseen_zero
from corechecker.kernels.geometry import position_of, tile_at
from corechecker.kernels.injection import choose
from corechecker.kernels.layout import Audit, DeviceBuffers, Injection, Problem, Scratch
from corechecker.kernels.product import is_audited, open_record


@gluon.jit
def fetch(
    described: tma.tensor_descriptor,
    row: gl.tensor,
    column: gl.tensor,
    full: gl.shared_memory_descriptor,
    block: gl.shared_memory_descriptor,
    TMA: gl.constexpr,
) -> None:
    if TMA == "rows":
        tma_load(described, [row, column], full, block)
    else:
        tma_load(described, [column, row], full, block)


@gluon.jit
def load(
    ring: Ring,
    a: tma.tensor_descriptor,
    b: tma.tensor_descriptor,
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    faults: Injection,
    audit: Audit,
    sm: gl.tensor,
    tiles: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Also keeps the books, while the loads are in flight."""
    status, queue = status_of(buffers, sm), s.counters + at.PRODUCT_QUEUE
    working = may_work(queue, status & at.QUARANTINED != 0)
    watched, opening = status & at.WATCHED != 0, audit.opening & ~status
    turn, done = 0, 0
    index = take(queue, working, tiles)
    while index < tiles:
        t = tile_at(p, index, tiles, CFG)
        read_back = is_audited(s, buffers, audit, index, sm, opening) | watched
        state = gl.where(read_back, at.READ_BACK, 0) | gl.where(watched, at.OWED, 0)
        fields = gl.arange(0, at.RECORD, gl.BlockedLayout([1], [32], [1], [0])) + unseen_zero()
        record = open_record(p, s, t, fields, index, state, sm, PASS, CFG)
        tag = position_of(p, t, CFG).to(gl.int32) << 2 | gl.where(read_back, TO_READ_BACK, 0)
        on_tile = choose(faults.tiles, sm, faults.launch, index)
        on_checksum = choose(faults.checksums, sm, faults.launch, index)
        if on_tile | on_checksum != 0:
            sync_warps()
            gl.store(record + at.TILE_STRIKES, on_tile)
            gl.store(record + at.CHECKSUM_STRIKES, on_checksum)
            tag |= STRUCK
        stage = await_empty(ring, turn)
        write_ticket(ring, stage, ROW, t.row)
        write_ticket(ring, stage, COLUMN, t.column)
        write_ticket(ring, stage, TAG, tag)
        sync_warps()
        for k in range(0, p.k, CFG.BLOCK_K):
            stage = await_empty(ring, turn)
            full = ring.full.index(stage)
            mbarrier.expect(full, 2 * (CFG.BLOCK_M + CFG.BLOCK_N) * CFG.BLOCK_K)
            fetch(a, t.row, k, full, ring.a.index(stage), CFG.a_tma)
            fetch(b, k, t.column, full, ring.b.index(stage), CFG.b_tma)
            turn = next_turn(turn, ring)
        sign(s.a_sms + t.tile_m * CFG.words, sm)
        sign(s.b_sms + t.tile_n * CFG.words, sm)
        if watched:
            gl.atomic_or(s.lines + t.tile_m, at.TAINTED, sem="relaxed")
            of_columns = s.lines + gl.cdiv(p.m, CFG.BLOCK_M)
            gl.atomic_or(of_columns + t.tile_n, at.TAINTED, sem="relaxed")
        index, opening, done = take(queue, working, tiles), 0, done + 1
    write_ticket(ring, await_empty(ring, turn), TAG, -1)
    sync_warps()
    mbarrier.arrive(ring.full.index(turn >> 1))
    # The host compares this with what it queued: a tile that nobody took was not checked.
    gl.atomic_add(buffers.totals + at.COMPUTED, gl.cast(done, gl.int64), sem="relaxed")
