"""The general product. The replay uses its dot routine and epilogue, so that the bits agree."""

import triton
import triton.language as tl

from corechecker.kernels import layout as at
from corechecker.kernels.blocks import (
    await_previous_kernel,
    current_sm,
    may_work,
    sign,
    status_of,
    take,
)
from corechecker.kernels.checksum import DOUBT, INFINITY, PASS, grade, limits_of, worst
from corechecker.kernels.fingerprint import PIECE, fingerprint
from corechecker.kernels.geometry import Tile, addresses, extent, part_of, position_of, tile_at
from corechecker.kernels.injection import (
    ACCUMULATOR,
    OUTPUT,
    Target,
    choose,
    rms_of,
    strike_in_memory,
)
from corechecker.kernels.layout import Audit, DeviceBuffers, Injection, Matrix, Problem, Scratch
from corechecker.kernels.numerics import (
    BF16_TINY,
    FP16_TINY,
    dot,
    load_operand,
    narrow_tile,
    rounding_excess,
    row_maxima,
    widen,
)

WIDEST_PIECE = tl.constexpr(64)

LONGEST_LANE = 8
"""In tiles. A longer one pauses less often, but holds up the GEMM more if its block starts late."""


@triton.jit
def describe(
    x: Matrix,
    rows: tl.tensor,
    columns: tl.tensor,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    TMA: tl.constexpr,
) -> tl.tensor:
    """A TMA descriptor for blocks of ROWS by COLUMNS, or a placeholder on the pointer path."""
    if TMA == "rows":
        described = tl.make_tensor_descriptor(
            x.data, [rows, columns], [x.row_stride, 1], [ROWS, COLUMNS]
        )
    elif TMA == "columns":
        described = tl.make_tensor_descriptor(
            x.data, [columns, rows], [x.column_stride, 1], [COLUMNS, ROWS]
        )
    else:
        described = x.data
    return described


@triton.jit
def describe_operands(
    p: Problem, A_TMA: tl.constexpr, B_TMA: tl.constexpr, CFG: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    a = describe(p.a, p.m, p.k, CFG.BLOCK_M, CFG.BLOCK_K, A_TMA)
    return a, describe(p.b, p.k, p.n, CFG.BLOCK_K, CFG.BLOCK_N, B_TMA)


@triton.jit
def fetch(described: tl.tensor, row: tl.tensor, column: tl.tensor, TMA: tl.constexpr) -> tl.tensor:
    if TMA == "rows":
        block = described.load([row, column])
    else:
        block = described.load([column, row]).T
    return block


@triton.jit
def accumulate(
    p: Problem,
    a_described: tl.tensor,
    b_described: tl.tensor,
    t: Tile,
    A_TMA: tl.constexpr,
    B_TMA: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:
    """One tile of ``A·B`` in fp32. Padding is zero."""
    acc = tl.full((CFG.BLOCK_M, CFG.BLOCK_N), 0, tl.float32)
    if A_TMA != "":
        for k in range(0, p.k, CFG.BLOCK_K):
            a = fetch(a_described, t.row, k, A_TMA)
            acc = dot(a, fetch(b_described, k, t.column, B_TMA), acc, CFG.precision)
    else:
        rows = t.row + tl.arange(0, CFG.BLOCK_M)
        columns = t.column + tl.arange(0, CFG.BLOCK_N)
        ks = tl.arange(0, CFG.BLOCK_K)
        a_block = addresses(p.a, t.group, rows, t.k_start + ks)
        b_block = addresses(p.b, t.group, t.k_start + ks, columns)
        step = tl.full((), CFG.BLOCK_K, tl.int64)
        for k in range(t.k_start, t.k_end, CFG.BLOCK_K):
            left = ks < t.k_end - k
            a = load_operand(a_block, (rows < t.row_end)[:, None] & left[None, :], CFG.precision)
            b = load_operand(b_block, left[:, None] & (columns < p.n)[None, :], CFG.precision)
            acc = dot(a, b, acc, CFG.precision)
            a_block += step * p.a.column_stride
            b_block += step * p.b.row_stride
    return acc


@triton.jit
def finish(
    acc: tl.tensor, p: Problem, t: Tile, top: tl.tensor, LEFT: tl.constexpr, CFG: tl.constexpr
) -> tl.tensor:
    """``alpha·acc + beta·addend`` in fp32, where ``acc`` starts at the tile's ``top`` and LEFT."""
    if CFG.scaled:
        acc *= p.alpha
    if CFG.has_addend:
        pointers, inside = part_of(p.addend, p, t, top, LEFT, acc.shape[0], acc.shape[1])
        acc += widen(tl.load(pointers, mask=inside, other=0.0)) * p.beta
    return acc


@triton.jit
def grade_rounding(result: tl.tensor, exact: tl.tensor, CFG: tl.constexpr) -> tl.tensor:
    """DOUBT for rows with a 16-bit result over half an ulp off, which no checksum can tell."""
    if result.dtype == tl.float32:
        grades = tl.full((CFG.BLOCK_M,), PASS, tl.int32)
    else:
        TINY: tl.constexpr = BF16_TINY if result.dtype == tl.bfloat16 else FP16_TINY
        excess = rounding_excess(result, exact)
        if CFG.has_addend:
            excess = tl.where(tl.abs(exact) < INFINITY, excess, 0.0)  # an attention mask is -inf
        grades = tl.where(row_maxima(excess) <= TINY, PASS, DOUBT)
    return grades


@triton.jit
def room_in(s: Scratch, CFG: tl.constexpr) -> tl.tensor:
    """Where this block can lay out an accumulator."""
    return s.accumulators + tl.program_id(0).to(tl.int64) * (CFG.BLOCK_M * CFG.BLOCK_N)


@triton.jit
def strike_part(
    x: tl.tensor, room: tl.tensor, LEFT: tl.constexpr, target: Target, AT: tl.constexpr
) -> tl.tensor:
    # This adds zero. It keeps the compiler from working out every address ahead, in registers.
    room = (room + (target.strikes >> 63) * 4).to(tl.pointer_type(x.dtype))
    columns = tl.arange(0, x.shape[1])
    places = room + tl.arange(0, x.shape[0])[:, None] * x.shape[1] + columns[None, :]
    tl.debug_barrier()
    if x.shape[1] <= WIDEST_PIECE:
        tl.store(places, x)
        strike_in_memory(room, tl.arange(0, PIECE), columns, LEFT, target, AT)
        x = tl.load(places)
    else:  # Triton's own would change the whole accumulator's layout, and spill
        given = [x.to(tl.int32, bitcast=True), places.to(tl.int64)]
        tl.inline_asm_elementwise("st.global.b32 [$2], $1;", "=r,r,l", given, tl.int32, False, 1)
        strike_in_memory(room, tl.arange(0, PIECE), columns, LEFT, target, AT)
        x = tl.inline_asm_elementwise("ld.global.b32 $0, [$2];", "=r,r,l", given, x.dtype, False, 1)
    return x


@triton.jit
def write(
    acc: tl.tensor,
    p: Problem,
    t: Tile,
    room: tl.tensor,
    target: Target,
    LEFT: tl.constexpr,
    CFG: tl.constexpr,
) -> tl.tensor:
    """The epilogue, for the tile's columns from LEFT. Returns each row's grade for its rounding.

    It works in pieces, to keep a wide tile within its registers.
    """
    if acc.shape[1] > WIDEST_PIECE:
        HALF: tl.constexpr = acc.shape[1] // 2
        left, right = tl.split(tl.permute(tl.reshape(acc, (CFG.BLOCK_M, 2, HALF)), (0, 2, 1)))
        grades = write(left, p, t, room, target, LEFT, CFG)
        grades |= write(right, p, t, room, target, LEFT + HALF, CFG)
    else:
        exact = finish(acc, p, t, 0, LEFT, CFG)
        result = narrow_tile(exact, p.out.data.dtype.element_ty)
        if target.strikes != 0:
            result = strike_part(result, room, LEFT, target, OUTPUT)
        grades = grade_rounding(result, exact, CFG)
        pointers, inside = part_of(p.out, p, t, 0, LEFT, CFG.BLOCK_M, acc.shape[1])
        tl.store(pointers, result, mask=inside)
    return grades


@triton.jit
def open_record(
    p: Problem,
    s: Scratch,
    t: Tile,
    fields: tl.tensor,
    index: tl.tensor,
    state: tl.tensor,
    owner: tl.tensor,
    owner_grade: tl.tensor,
    CFG: tl.constexpr,
) -> tl.tensor:
    """With every slot free. ``fields`` is ``arange(RECORD)``, to which Gluon gives its layout."""
    cells = tl.where(fields == at.INDEX, index, at.NOBODY)
    cells = tl.where(fields == at.STATE, state, cells)
    cells = tl.where(fields == at.GROUP, t.group, cells)
    cells = tl.where(fields == at.ROW, t.row, cells)
    cells = tl.where(fields == at.COLUMN, t.column, cells)
    cells = tl.where(fields == at.OWNER, owner, cells)
    cells = tl.where(fields == at.OWNER_GRADE, owner_grade, cells)
    record = s.suspects + position_of(p, t, CFG) * at.RECORD
    tl.store(record + fields, cells.to(tl.int64))
    return record


@triton.jit
def file_suspect(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    t: Tile,
    index: tl.tensor,
    owner: tl.tensor,
    owner_grade: tl.tensor,
    owed: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    """For a tile that has just been stored."""
    state = at.READ_BACK | tl.where(owed, at.OWED, 0)
    record = open_record(p, s, t, tl.arange(0, at.RECORD), index, state, owner, owner_grade, CFG)
    # Reading the tile back now lets the vote tell a wrong result from a later change in memory.
    tl.store(record + at.OWNER_RESULT, fingerprint(p.out, p, t, CFG))
    if CFG.has_addend:  # no checksum covers it
        tl.store(record + at.ADDEND, fingerprint(p.addend, p, t, CFG))
    slot = tl.atomic_add(s.counters + at.FILED, 1, sem="relaxed")
    tl.store(s.filed + slot, position_of(p, t, CFG))
    tl.atomic_add(buffers.totals + at.UNWITNESSED, owed.to(tl.int64), sem="relaxed")


@triton.jit
def is_audited(
    s: Scratch,
    buffers: DeviceBuffers,
    audit: Audit,
    index: tl.tensor,
    sm: tl.tensor,
    due: tl.tensor,
) -> tl.tensor:
    """``due`` has the bits of the SM's opening audits to come. Its first block to ask sets one."""
    audited = (index % audit.stride == audit.phase) & (index < audit.end)
    if due != 0:
        first = sign(s.owner_sms, sm)
        tl.atomic_or(buffers.sm_status + sm, tl.where(first, due & -due, 0), sem="relaxed")
        audited |= first
    return audited


@triton.jit(do_not_specialize=["lanes", "tiles"])
def product_kernel(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    CFG: tl.constexpr,
    faults: Injection,
    lanes: tl.tensor,
    tiles: tl.tensor,
    audit: Audit,
    CHECK: tl.constexpr,
) -> None:
    """``out = alpha·A·B + beta·addend``. Each block takes lanes from a queue until it is empty.

    A lane is the tiles ``lane``, ``lane + lanes`` and so on. They follow each other with no word
    between the threads, each of which only keeps two bits of grade for its rows of each tile.

    With CHECK, the block then files a tile for replay if a grade is not PASS, if its SM is watched,
    or if it is audited.
    """
    await_previous_kernel(CFG)
    sm = current_sm()
    status = status_of(buffers, sm)
    queue = s.counters + at.PRODUCT_QUEUE
    working = may_work(queue, status & at.QUARANTINED != 0)
    opening = audit.opening & ~status
    a_described, b_described = describe_operands(p, CFG.a_tma, CFG.b_tma, CFG)
    lane = take(queue, working, lanes)
    while lane < lanes:
        grades, done = tl.full((CFG.BLOCK_M,), 0, tl.int32), 0
        for each in range(lane, tiles, lanes):
            index = tl.cast(each, tl.int32)  # the interpreter counts in Python's integers
            t = tile_at(p, index, tiles, CFG)
            if CFG.ragged != "rows" or t.row < t.row_end:
                acc = accumulate(p, a_described, b_described, t, CFG.a_tma, CFG.b_tma, CFG)
                strikes = choose(faults.tiles, sm, faults.launch, index)
                height, width = extent(p, t, CFG)
                rms = 0.0
                if strikes != 0:
                    rms = rms_of(acc, height, width)
                    struck = Target(height, width, rms, faults.tiles, strikes)
                    acc = strike_part(acc, room_in(s, CFG), 0, struck, ACCUMULATOR)
                target = Target(height, width, rms, faults.tiles, strikes)
                limits = limits_of(p, s, t, tl.arange(0, CFG.BLOCK_M), CFG)
                checked = grade(acc, limits, buffers) if CHECK else PASS
                rounded = write(acc, p, t, room_in(s, CFG), target, 0, CFG)
                grades |= tl.maximum(checked, rounded) << 2 * done
            done += 1
        # The host compares this with what it queued: a tile that nobody took was not checked.
        tl.atomic_add(buffers.totals + at.COMPUTED, tl.cast(done, tl.int64), sem="relaxed")
        if CHECK:
            owner = sm
            sm = current_sm()
            if sm != owner:
                owner = tl.full((), at.NOBODY, tl.int32)
                status |= status_of(buffers, sm)
            watched = status & at.WATCHED != 0
            if watched | ((worst(grades) | opening | audit.end) != 0):
                for each in range(lane, tiles, lanes):
                    index = tl.cast(each, tl.int32)
                    t = tile_at(p, index, tiles, CFG)
                    owner_grade = worst(grades & 3)
                    grades >>= 2
                    if t.row < t.row_end:
                        owed = watched | (owner_grade != PASS)
                        audited = is_audited(s, buffers, audit, index, sm, opening)
                        opening = 0
                        if owed | audited:
                            file_suspect(p, s, buffers, t, index, owner, owner_grade, owed, CFG)
        lane = take(queue, working, lanes)
