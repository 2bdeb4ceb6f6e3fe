"""The fused product for Hopper, in Gluon: its checksums come from the operands in shared memory.

A block has three parts, which meet at a ring of stages, each one K-step of A and of B:

- the loader, one warp, takes tiles from the queue and fills the ring;
- the multiplier, four warps for each 64 rows, stores ``C`` and sums ``u·C·w`` for each quarter;
- the encoder, two warps, forms ``u·A`` and ``B·w``. The tiles of a tile-row take turns at A's
  steps, and those of a tile-column at B's.

The replay kernel compares the two sides (quarters.py). It must give the same bits as this one.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from corechecker.kernels import layout as at
from corechecker.kernels.blocks import allowance, await_previous_kernel, sign, status_of, take
from corechecker.kernels.checksum import PASS
from corechecker.kernels.fingerprint import fingerprint_by
from corechecker.kernels.geometry import Tile, count_tiles_n, extent, position_of, tile_at, tile_in
from corechecker.kernels.injection import (
    ACCUMULATOR,
    OUTPUT,
    Target,
    choose,
    rms_of,
    strike,
    strike_in_memory,
)
from corechecker.kernels.layout import Audit, DeviceBuffers, Injection, Matrix, Problem, Scratch
from corechecker.kernels.numerics import (
    FP16_TINY,
    larger_or_nan,
    narrow_tile,
    rounding_excess,
    widen_tile,
)
from corechecker.kernels.product import is_audited, open_record, room_in
from corechecker.kernels.quarters import (
    column_weight,
    count_steps,
    count_tiles_m,
    lane_weight,
    row_weight,
    weight,
)

REGISTERS = 168
"""For each thread at the launch. The multiplier gets those that the other warps give up."""

WORKER_REGISTERS = gl.constexpr(72)

ROUNDING_STEPS = gl.constexpr("prmt.b32 $1, $3, $4, 0x7632; sub.s32 $0, $2, $1;")
"""Two bf16 values in one word, less the upper halves of two fp32 values."""

# The first was renamed after Triton 3.6, and the others after 3.7.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or (
    gl.shared_memory_descriptor._reinterpret
)

# A ticket goes with a tile's first step. Its PLACE is the tile's position in the scratch, above two
# flags, or -1 after the last tile.
ROW, COLUMN, PLACE, TICKET = map(gl.constexpr, range(4))
STRUCK, TO_READ_BACK = gl.constexpr(1), gl.constexpr(2)


class Ring(NamedTuple):
    """In shared memory, with one of each for every stage."""

    a: Any
    b: Any
    tickets: Any
    full: Any  # an mbarrier: the stage has arrived
    empty: Any  # an mbarrier: the multiplier and the encoder have done with it


class Work(NamedTuple):
    """What the multiplier knows of its tile: the ticket, and the table of faults."""

    row: Any
    column: Any
    place: Any
    table: Any


@gluon.jit
def tile_of(p: Problem, work: Work, CFG: gl.constexpr) -> Tile:
    return tile_in(p, work.row // CFG.BLOCK_M, work.column // CFG.BLOCK_N, CFG)


@gluon.jit
def record_at(records: gl.tensor, place: gl.tensor) -> gl.tensor:
    return records + (place & ~3).to(gl.uint32).to(gl.int64) * (at.RECORD // 4)


@gluon.constexpr_function
def only_axis(layout: tma.tensor_descriptor, rank: int, axis: int) -> Any:
    for other in reversed(range(rank)):
        layout = layout if other == axis else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def index_along(x: gl.tensor, AXIS: gl.constexpr) -> gl.tensor:
    """Each element's index along AXIS, in a shape that broadcasts against ``x``."""
    index = gl.arange(0, x.shape[AXIS], only_axis(x.type.layout, len(x.shape), AXIS))
    for other in gl.static_range(len(x.shape)):
        if other != AXIS:
            index = gl.expand_dims(index, other)
    return index


@gluon.jit
def this_sm() -> gl.tensor:
    return gl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], gl.int32, False, 1)


@gluon.jit
def unseen_zero() -> gl.tensor:
    """What this is added to, the compiler cannot work out ahead of a loop and hold in registers."""
    return gl.inline_asm_elementwise("mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)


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
def describe(
    x: Matrix,
    rows: gl.tensor,
    columns: gl.tensor,
    ROWS: gl.constexpr,
    COLUMNS: gl.constexpr,
    TMA: gl.constexpr,
) -> tma.tensor_descriptor:
    """A TMA descriptor for blocks of ROWS by COLUMNS, with its axes in the order of memory."""
    if TMA == "rows":
        sizes, stride = [rows, columns], x.row_stride
    else:
        sizes, stride = [columns, rows], x.column_stride
    BLOCK: gl.constexpr = in_memory(ROWS, COLUMNS, TMA)
    return tma.make_tensor_descriptor(x.data, sizes, [stride, 1], BLOCK, swizzled(BLOCK[1]))


@gluon.constexpr_function
def in_memory(rows: int, columns: int, order: str) -> list[int]:
    return [rows, columns] if order == "rows" else [columns, rows]


@gluon.constexpr_function
def accumulator_layout(warps: int, columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])


@gluon.constexpr_function
def swizzled(columns: int) -> Any:
    return gl.NVMMASharedLayout(min(2 * columns, 128), element_bitwidth=16, rank=2)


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
def view(
    blocks: gl.shared_memory_descriptor, stage: gl.tensor, TRANSPOSED: gl.constexpr
) -> gl.shared_memory_descriptor:
    block = blocks.index(stage)
    if TRANSPOSED:
        block = block.permute((1, 0))
    return block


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
    share = allowance(queue, tiles, status & at.QUARANTINED != 0)
    watched, opening = status & at.WATCHED != 0, audit.opening & ~status
    turn, done = 0, 0
    index = take(queue, share, tiles)
    while index < tiles:
        t = tile_at(p, index, tiles, CFG)
        read_back = is_audited(s, buffers, audit, index, sm, opening) | watched
        state = gl.where(read_back, at.READ_BACK, 0) | gl.where(watched, at.OWED, 0)
        fields = gl.arange(0, at.RECORD, gl.BlockedLayout([1], [32], [1], [0])) + unseen_zero()
        record = open_record(p, s, t, fields, index, state, sm, PASS, CFG)
        place = position_of(p, t, CFG).to(gl.int32) << 2 | gl.where(read_back, TO_READ_BACK, 0)
        on_tile = choose(faults.tiles, sm, faults.launch, index)
        on_checksum = choose(faults.checksums, sm, faults.launch, index)
        if on_tile | on_checksum != 0:
            sync_warps()
            gl.store(record + at.TILE_STRIKES, on_tile)
            gl.store(record + at.CHECKSUM_STRIKES, on_checksum)
            place |= STRUCK
        stage = await_empty(ring, turn)
        write_ticket(ring, stage, ROW, t.row)
        write_ticket(ring, stage, COLUMN, t.column)
        write_ticket(ring, stage, PLACE, place)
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
            gl.atomic_or(s.lines + count_tiles_m(p, CFG) + t.tile_n, at.TAINTED, sem="relaxed")
        index, opening, done = take(queue, share, tiles), 0, done + 1
    write_ticket(ring, await_empty(ring, turn), PLACE, -1)
    sync_warps()
    mbarrier.arrive(ring.full.index(turn >> 1))
    # The host compares this with what it queued: a tile that nobody took was not checked.
    gl.atomic_add(buffers.totals + at.COMPUTED, done.to(gl.int64), sem="relaxed")


@gluon.jit
def encode_block(
    block: gl.shared_memory_descriptor,
    codes: gl.tensor,
    depth: gl.tensor,
    weights_of: gl.constexpr,
    ALONG_K: gl.constexpr,
) -> None:
    """Each warp sums half of the rows. A lane has two whole k's, so its weights are immediates."""
    HALF: gl.constexpr = block.shape[0] // 2
    if ALONG_K:
        LAYOUT: gl.constexpr = gl.BlockedLayout([HALF, 2], [1, 32], [2, 1], [1, 0])
    else:
        LAYOUT: gl.constexpr = gl.BlockedLayout([HALF, 1], [1, 32], [2, 1], [0, 1])  # type: ignore[no-redef]
    x = widen_tile(block.load(LAYOUT)).reshape((2, HALF, block.shape[1]))
    sums = gl.sum(x * weights_of(index_along(x, 1)), 1)
    gl.store(codes + index_along(sums, 0) * depth + index_along(sums, 1), sums)


@gluon.jit
def strike_encoding(
    codes: gl.tensor, depth: gl.tensor, table: gl.tensor, strikes: gl.tensor, STEP: gl.constexpr
) -> None:
    halves, ks = some_rows(STEP)
    places = codes + halves[:, None] * depth + ks[None, :]
    sync_warps()
    sums, height, width = gl.load(places), gl.to_tensor(2), gl.to_tensor(STEP)
    target = Target(height, width, rms_of(sums, height, width), table, strikes)
    gl.store(places, strike(sums, halves[:, None], ks[None, :], target, ACCUMULATOR))


@gluon.jit
def encode(
    ring: Ring,
    encoded: gl.tensor,
    records: gl.tensor,
    table: gl.tensor,
    tiles_m: gl.tensor,
    tiles_n: gl.tensor,
    steps: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    turn, depth = 0, steps * CFG.BLOCK_K
    place = read_ticket(ring, await_full(ring, turn), PLACE)
    while place >= 0:
        tile_m = read_ticket(ring, turn >> 1, ROW) // CFG.BLOCK_M
        tile_n = read_ticket(ring, turn >> 1, COLUMN) // CFG.BLOCK_N
        a_due, b_due = tile_n, tile_m
        for step in range(steps):
            stage = await_full(ring, turn)
            if step == a_due:
                codes = encoded + (2 * tile_m).to(gl.int64) * depth + step * CFG.BLOCK_K
                a = view(ring.a, stage, CFG.a_tma != "rows")
                encode_block(a, codes, depth, row_weight, CFG.a_tma == "rows")
                a_due += tiles_n
            if step == b_due:
                codes = encoded + (2 * (tiles_m + tile_n)).to(gl.int64) * depth + step * CFG.BLOCK_K
                b = view(ring.b, stage, CFG.b_tma == "rows")
                encode_block(b, codes, depth, column_weight, CFG.b_tma != "rows")
                b_due += tiles_m
            release(ring, stage)
            turn = next_turn(turn, ring)
        if place & STRUCK != 0:  # in the first step that it encoded of each operand
            strikes = gl.load(record_at(records, place) + at.CHECKSUM_STRIKES)
            for of_b in range(2):
                line = gl.where(of_b == 1, tiles_m + tile_n, tile_m).to(gl.int64)
                first = gl.where(of_b == 1, tile_m, tile_n)
                if first < steps:
                    struck = encoded + 2 * line * depth + first * CFG.BLOCK_K
                    strike_encoding(struck, depth, table, strikes, CFG.BLOCK_K)
        place = read_ticket(ring, await_full(ring, turn), PLACE)


@gluon.jit
def by_lane(x: gl.tensor) -> gl.tensor:
    """Part of an accumulator as [row, run of 8 columns, lane, neighbour].

    The second and last axes lie in one thread's registers, so their indices are immediates.
    """
    return x.reshape((x.shape[0], x.shape[1] // 8, 4, 2))


@gluon.jit
def some_rows(COLUMNS: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """The indices for walking over a tile in memory, with a row for each warp."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    rows = gl.arange(0, gl.num_warps(), gl.SliceLayout(1, LAYOUT))
    return rows + unseen_zero(), gl.arange(0, COLUMNS, gl.SliceLayout(0, LAYOUT)) + unseen_zero()


@gluon.jit
def target_of(p: Problem, s: Scratch, work: Work, rms: gl.tensor, CFG: gl.constexpr) -> Target:
    height, width = extent(p, tile_of(p, work, CFG), CFG)
    strikes = gl.load(record_at(s.suspects, work.place) + at.TILE_STRIKES)
    return Target(height, width, rms, work.table, strikes)


@gluon.jit
def strike_accumulator(acc: gl.tensor, room: gl.tensor, target: Target) -> gl.tensor:
    room += unseen_zero() * 4
    x = by_lane(acc)
    of_thread = room + index_along(x, 0) * acc.shape[1] + 2 * index_along(x, 2)
    places = of_thread + (8 * index_along(x, 1) + index_along(x, 3))
    gl.store(places, x)
    rows, columns = some_rows(acc.shape[1])
    strike_in_memory(room, rows, columns, 0, target, ACCUMULATOR)
    return gl.convert_layout(gl.load(places).reshape(acc.shape), acc.type.layout, True)


@gluon.jit
def strike_output(staging: gl.shared_memory_descriptor, LEFT: gl.constexpr, target: Target) -> None:
    """In place, eight rows of one swizzled block of columns at a time."""
    WIDTH: gl.constexpr = min(staging.shape[1], 64)
    DOWN: gl.constexpr = staging.shape[0] // 8
    PIECES: gl.constexpr = DOWN * staging.shape[1] // WIDTH
    LAYOUT: gl.constexpr = gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])
    pieces = reinterpret(staging, staging.dtype, [PIECES, 8, WIDTH], swizzled(WIDTH))
    sync_warps()
    for i in range(PIECES):
        x = pieces.index(i).load(LAYOUT)
        rows, columns = i % DOWN * 8 + index_along(x, 0), i // DOWN * WIDTH + index_along(x, 1)
        pieces.index(i).store(strike(x, rows, LEFT + columns, target, OUTPUT))


@gluon.jit
def misrounded(stored: gl.tensor, exact: gl.tensor) -> gl.tensor:
    """For each row and lane. It does not convert again, which would repeat the converter's fault.

    A bf16 value must be the upper half of its fp32 value, or the next one.
    """
    if stored.dtype == gl.bfloat16:
        given = [stored, exact]
        steps = gl.inline_asm_elementwise(ROUNDING_STEPS, "=r,=r,r,r,r", given, gl.int32, False, 2)
        wrong = gl.reduce_or(gl.split(by_lane(steps))[0], 1) & ~0x10001
    else:
        low, high = gl.split(by_lane(rounding_excess(stored, exact)))
        wrong = gl.where(gl.reduce(larger_or_nan(low, high), 1, larger_or_nan) <= FP16_TINY, 0, 1)
    return wrong


@gluon.jit
def write_half(
    acc: gl.tensor,
    LEFT: gl.constexpr,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    p: Problem,
    s: Scratch,
    work: Work,
    rms: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Stores half of a tile's columns, and notes in its record if they are ``misrounded``.

    It looks at what has arrived in shared memory, while the TMA takes that on.
    """
    LAYOUT: gl.constexpr = accumulator_layout(gl.num_warps(), acc.shape[1])
    exact = gl.convert_layout(acc, LAYOUT, assert_trivial=True)
    if CFG.has_addend:
        x = by_lane(exact)
        run, first = 8 * index_along(x, 1), work.column + LEFT
        of_thread = p.addend.data + gl.multiple_of(first, 8) + 2 * index_along(x, 2)
        bias = gl.load(of_thread + (run + index_along(x, 3)), run < p.n - first, 0.0)
        exact = gl.convert_layout((x + widen_tile(bias)).reshape(acc.shape), LAYOUT, True)
    result = narrow_tile(exact, staging.dtype)
    tma.store_wait(0)
    sync_warps()
    staging.store(result)
    if work.place & STRUCK != 0:
        strike_output(staging, LEFT, target_of(p, s, work, rms, CFG))
    hopper.fence_async_shared()
    sync_warps()
    tma_store(out, [work.row, work.column + LEFT], staging)
    wrong = misrounded(staging.load(LAYOUT), exact).reshape((gl.num_warps(), 2, 32))
    wrong = gl.reduce_or(wrong, 1)
    state = record_at(s.suspects, work.place) + at.STATE + 0 * wrong
    gl.atomic_or(state, gl.full_like(wrong, at.MISROUNDED), wrong != 0, sem="relaxed")


@gluon.jit
def share_lanes(one: gl.tensor, other: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """Sums two values over pairs of lanes with one shuffle. The lane with BIT set gets ``other``."""
    upper = index_along(one, 2) & BIT != 0
    given = [gl.where(upper, one, other), gl.full(one.shape, BIT, gl.int32, one.type.layout)]
    SHUFFLE: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    theirs = gl.inline_asm_elementwise(SHUFFLE, "=f,f,r", given, gl.float32, False, 1)
    return gl.where(upper, other, one) + theirs


@gluon.jit
def sum_half(acc: gl.tensor) -> gl.tensor:
    """By warp, row and lane: shares of ``u·C·w``, and in the odd lanes of its terms' squares."""
    x = by_lane(acc)
    terms = x * weight(8 * index_along(x, 1) + index_along(x, 3))
    sums = gl.sum(terms.permute((0, 2, 1, 3)).reshape((x.shape[0], 4, 2 * x.shape[1])), 2)
    rows, lanes = index_along(sums, 0) % (x.shape[0] // 2), index_along(sums, 1)
    sums = (sums * (row_weight(rows) * lane_weight(2 * lanes))).reshape((gl.num_warps(), 2, 8, 4))
    return share_lanes(gl.sum(sums, 1), gl.sum(sums * sums, 1), 1)


@gluon.jit
def observe(left: gl.tensor, right: gl.tensor, s: Scratch, work: Work) -> None:
    shares = gl.sum(share_lanes(sum_half(left), sum_half(right), 2), 1)
    of_warp = (work.place >> 2) * gl.num_warps() + index_along(shares, 0)
    gl.store(s.observed + (4 * of_warp + index_along(shares, 1)).to(gl.uint32), shares)


@gluon.jit
def read_back(p: Problem, s: Scratch, work: Work, CFG: gl.constexpr) -> None:
    """So that the vote can tell a wrong result from a later change in memory."""
    # Triton only waits until a TMA store has left shared memory, not until it has arrived.
    ARRIVED: gl.constexpr = "cp.async.bulk.wait_group 0; fence.proxy.async.global; mov.u32 $0, 0;"
    gl.inline_asm_elementwise(ARRIVED, "=r", [], gl.int32, False, 1)
    sync_warps()
    rows, columns = some_rows(CFG.BLOCK_N)
    t, record = tile_of(p, work, CFG), record_at(s.suspects, work.place)
    gl.store(record + at.OWNER_RESULT, fingerprint_by(p.out, p, t, rows, columns, CFG))
    if CFG.has_addend:
        gl.store(record + at.ADDEND, fingerprint_by(p.addend, p, t, rows, columns, CFG))


@gluon.jit
def start_step(
    ring: Ring, stage: gl.tensor, acc: gl.tensor, ADDS: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    a, b = view(ring.a, stage, CFG.a_tma != "rows"), view(ring.b, stage, CFG.b_tma != "rows")
    return hopper.warpgroup_mma(a, b, acc, use_acc=ADDS, is_async=True)


@gluon.jit
def multiply(
    ring: Ring,
    out: tma.tensor_descriptor,
    staging: gl.shared_memory_descriptor,
    p: Problem,
    s: Scratch,
    table: gl.tensor,
    sm: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    LAYOUT: gl.constexpr = accumulator_layout(gl.num_warps(), CFG.BLOCK_N)
    turn = 0
    place = read_ticket(ring, await_full(ring, turn), PLACE)
    while place >= 0:
        stage = turn >> 1
        work = Work(read_ticket(ring, stage, ROW), read_ticket(ring, stage, COLUMN), place, table)
        # The first step stands apart, so that the last tile's registers are free in its epilogue.
        zeros = gl.zeros((CFG.BLOCK_M, CFG.BLOCK_N), gl.float32, LAYOUT)
        pending, turn = start_step(ring, stage, zeros, False, CFG), next_turn(turn, ring)
        for _ in range(CFG.BLOCK_K, p.k, CFG.BLOCK_K):
            before, stage = stage, await_full(ring, turn)
            pending = start_step(ring, stage, pending, True, CFG)
            pending = hopper.warpgroup_mma_init(hopper.warpgroup_mma_wait(1, (pending,)))
            release(ring, before)
            turn = next_turn(turn, ring)
        acc = hopper.warpgroup_mma_wait(0, (pending,))
        release(ring, stage)

        rms = 0.0
        if place & STRUCK != 0:
            height, width = extent(p, tile_of(p, work, CFG), CFG)
            rms = rms_of(acc, height, width)
            acc = strike_accumulator(acc, room_in(s, CFG), target_of(p, s, work, rms, CFG))
        left, right = gl.split(acc.reshape((CFG.BLOCK_M, 2, CFG.BLOCK_N // 2)).permute((0, 2, 1)))
        observe(left, right, s, work)
        write_half(left, 0, out, staging, p, s, work, rms, CFG)
        write_half(right, CFG.BLOCK_N // 2, out, staging, p, s, work, rms, CFG)
        if place & TO_READ_BACK != 0:
            read_back(p, s, work, CFG)
        place = read_ticket(ring, await_full(ring, turn), PLACE)
    tma.store_wait(0)
    if this_sm() != sm:
        gl.atomic_or(s.counters + at.MOVED, 1, sem="relaxed")


@gluon.jit(do_not_specialize=["tiles", "share"])
def fused_kernel(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    CFG: gl.constexpr,
    placement: gl.constexpr,
    faults: Injection,
    tiles: gl.tensor,
    share: gl.tensor,
    audit: Audit,
    STAGES: gl.constexpr,
) -> None:
    """``out = A·B + bias``. ``placement`` and ``share`` are for the interpreter, and not used."""
    dtype: gl.constexpr = p.out.data.dtype.element_ty
    PLAIN: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    ring = Ring(
        allocate(dtype, STAGES, CFG.BLOCK_M, CFG.BLOCK_K, CFG.a_tma),
        allocate(dtype, STAGES, CFG.BLOCK_K, CFG.BLOCK_N, CFG.b_tma),
        gl.allocate_shared_memory(gl.int32, [STAGES * TICKET, 1], PLAIN),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
        gl.allocate_shared_memory(gl.int64, [STAGES, 1], mbarrier.MBarrierLayout()),
    )
    staging = allocate(dtype, 1, CFG.BLOCK_M, CFG.BLOCK_N // 2, "rows").index(0)
    for stage in gl.static_range(STAGES):
        mbarrier.init(ring.full.index(stage), 1)
        mbarrier.init(ring.empty.index(stage), 2)
    hopper.fence_async_shared()
    await_previous_kernel(CFG)
    a = describe(p.a, p.m, p.k, CFG.BLOCK_M, CFG.BLOCK_K, CFG.a_tma)
    b = describe(p.b, p.k, p.n, CFG.BLOCK_K, CFG.BLOCK_N, CFG.b_tma)
    out = describe(p.out, p.m, p.n, CFG.BLOCK_M, CFG.BLOCK_N // 2, "rows")
    sm, tiles_m, tiles_n = this_sm(), count_tiles_m(p, CFG), count_tiles_n(p, CFG)
    steps = count_steps(p, CFG)
    gl.warp_specialize(
        [
            (multiply, (ring, out, staging, p, s, faults.tiles, sm, CFG)),
            (
                encode,
                (ring, s.encoded, s.suspects, faults.checksums, tiles_m, tiles_n, steps, CFG),
            ),
            (load, (ring, a, b, p, s, buffers, faults, audit, sm, tiles, CFG)),
        ],
        [2, 1],
        [WORKER_REGISTERS, WORKER_REGISTERS],
    )
