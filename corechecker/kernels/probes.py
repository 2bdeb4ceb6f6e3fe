"""The probes: every block does the same work, and reports its SM and a digest of its results.

diagnostics/probe_values.py has each operation's twin.
"""

import triton
import triton.language as tl

from corechecker.datatypes import probes
from corechecker.kernels.blocks import current_sm, raw_sm
from corechecker.kernels.geometry import part_of, tile_in
from corechecker.kernels.injection import ACCUMULATOR, OUTPUT, choose, strike_small
from corechecker.kernels.layout import Matrix, Problem
from corechecker.kernels.numerics import INTERPRETED, dot, mix, narrow_tile, widen
from corechecker.kernels.product import accumulate

SIDE, LAPS, STIR = map(tl.constexpr, (probes.SIDE, probes.LAPS, probes.STIR))

# A block's reading
FIRST_SM, LAST_SM, DIGEST, CELLS = map(tl.constexpr, range(4))


@triton.jit
def stir(words: tl.tensor) -> tl.tensor:
    """A bijection of uint32. The shift keeps two errors in the top bit from cancelling."""
    words *= STIR
    return words ^ (words >> 15)


@triton.jit
def words_of(x: tl.tensor) -> tl.tensor:
    return x.to(tl.uint32, bitcast=True)


@triton.jit
def floats_of(words: tl.tensor) -> tl.tensor:
    return words.to(tl.float32, bitcast=True)


@triton.jit
def square(ROWS: tl.constexpr, COLUMNS: tl.constexpr) -> tl.tensor:
    return tl.arange(0, ROWS)[:, None] * COLUMNS + tl.arange(0, COLUMNS)[None, :]


@triton.jit
def digest_of(words: tl.tensor, item: tl.tensor) -> tl.tensor:
    positions = square(words.shape[0], words.shape[1]) + item * words.shape[0] * words.shape[1]
    mixed = mix((positions.to(tl.uint64) << 32) | words.to(tl.uint64))
    return tl.sum(tl.reshape(tl.sum(mixed, 1), (2, words.shape[0] // 2)))  # as checksum.worst does


@triton.jit
def report(readings: tl.tensor, first: tl.tensor, digest: tl.tensor) -> None:
    """Stores the block's reading twice, far apart, so that a change in memory shows as such.

    Its SMs come from ``raw_sm``: ``current_sm`` would pass them through the units under test.
    """
    last = raw_sm()
    for copy in tl.static_range(2):
        cells = readings + (tl.num_programs(0) * copy + tl.program_id(0)) * CELLS
        tl.store(cells + FIRST_SM, first.to(tl.int64))
        tl.store(cells + LAST_SM, last.to(tl.int64))
        tl.store(cells + DIGEST, digest.to(tl.int64, bitcast=True))


@triton.jit
def on_tensor_cores(a: tl.tensor, b: tl.tensor, UNIT: tl.constexpr) -> tl.tensor:
    x, y = floats_of(a), floats_of(b)
    if not INTERPRETED and UNIT != "tf32":  # the first round's operands lose nothing by this
        if UNIT == "bf16":
            x, y = x.to(tl.bfloat16), y.to(tl.bfloat16)
        elif UNIT == "fp16":
            x, y = x.to(tl.float16), y.to(tl.float16)
        else:
            x, y = x.to(tl.float8e4nv), y.to(tl.float8e4nv)
    return words_of(dot(x, y, tl.full((SIDE, SIDE), 0, tl.float32), UNIT))


@triton.jit
def in_fp32(a: tl.tensor, b: tl.tensor, c: tl.tensor, operation: tl.tensor) -> tl.tensor:
    x, y = floats_of(a), floats_of(b)
    if operation == 0:
        z = x * y
    elif operation == 1:
        z = x + y
    else:
        z = tl.fma(x, y, floats_of(c))
    return words_of(z)


@triton.jit
def double(high: tl.tensor, FULL: tl.constexpr) -> tl.tensor:
    bits = high.to(tl.uint64) << 32
    if FULL:
        bits |= stir(high).to(tl.uint64)
    return bits.to(tl.float64, bitcast=True)


@triton.jit
def in_fp64(a: tl.tensor, b: tl.tensor, c: tl.tensor, operation: tl.tensor) -> tl.tensor:
    if operation == 0:
        z = double(a, True) * double(b, True)
    elif operation == 1:
        z = double(a, True) + double(b, True)
    elif operation == 2:
        z = tl.fma(double(a, False), double(b, False), double(c, True))
    else:
        z = double(a, True) / double(b, True)
    bits = z.to(tl.uint64, bitcast=True)
    return (bits ^ (bits >> 32)).to(tl.uint32)


@triton.jit
def in_integers(a: tl.tensor, b: tl.tensor, c: tl.tensor, operation: tl.tensor) -> tl.tensor:
    if operation == 0:
        z = a * b + c
    elif operation == 1:
        z = tl.umulhi(a, b)
    elif operation == 2:
        z = (a << (b & 31)) ^ (c >> (a & 31))
    else:
        z = (c ^ (a & (b ^ c))) - tl.minimum(b, c)
    return z


@triton.jit
def approximate(x: tl.tensor, NAME: tl.constexpr) -> tl.tensor:
    """One instruction of the special function unit. Triton's own functions are often longer."""
    if not INTERPRETED:
        y = tl.inline_asm_elementwise(NAME + ".approx.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    elif NAME == "rcp":
        y = 1 / x
    elif NAME == "tanh":
        y = (1 - 2 / (tl.exp(x.to(tl.float64) * 2) + 1)).to(tl.float32)
    else:
        y = getattr(tl, NAME.replace("ex2", "exp2").replace("lg2", "log2"))(x)
    return y


@triton.jit
def in_special(a: tl.tensor, operation: tl.tensor) -> tl.tensor:
    x = floats_of(a)
    if operation == 0:
        y = approximate(x, "ex2")
    elif operation == 1:
        y = approximate(x, "lg2")
    elif operation == 2:
        y = approximate(x, "rsqrt")
    elif operation == 3:
        y = approximate(x, "sqrt")
    elif operation == 4:
        y = approximate(x, "rcp")
    elif operation == 5:
        y = approximate(x, "sin")
    elif operation == 6:
        y = approximate(x, "cos")
    else:
        y = approximate(x, "tanh")
    return words_of(y)


@triton.jit
def by_shuffles(a: tl.tensor, operation: tl.tensor) -> tl.tensor:
    """A row lies within one warp, whose lanes pass on their sums."""
    if operation == 0:
        z = tl.cumsum(a, 1)
    else:
        z = tl.cumsum(a, 1, reverse=True)
    return z


@triton.jit
def through_shared(operands: tl.tensor, turn: tl.tensor, STAGES: tl.constexpr) -> tl.tensor:
    """The pipelined loads pass through a ring of ``STAGES - 1`` squares in shared memory."""
    folded = tl.full((SIDE, SIDE), 0, tl.uint32)
    for lap in tl.range(turn, turn + LAPS, num_stages=STAGES):
        words = tl.load(operands + lap % 3 * SIDE * SIDE + square(SIDE, SIDE))
        folded = stir(folded ^ words_of(words))
    return folded


@triton.jit(do_not_specialize=["faults", "launch", "operation", "rounds"])
def unit_kernel(
    operands: tl.tensor,
    results: tl.tensor,
    readings: tl.tensor,
    faults: tl.int64,
    launch: tl.tensor,
    operation: tl.tensor,
    rounds: tl.tensor,
    UNIT: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """Each block does one operation ``rounds`` times, and stores its first result.

    Later rounds flip low bits of the operands, so that they meet new values and none is optimised
    away. Each word of each result is stirred into a word of its own, so one error always shows.
    """
    first = raw_sm()
    places = square(SIDE, SIDE)
    first_a = words_of(tl.load(operands + places))
    first_b = words_of(tl.load(operands + SIDE * SIDE + places))
    c = words_of(tl.load(operands + 2 * SIDE * SIDE + places))
    folded = tl.full((SIDE, SIDE), 0, tl.uint32)
    for turn in tl.range(rounds, num_stages=1):
        salt = stir(tl.cast(turn, tl.uint32))
        SHIFT: tl.constexpr = 12 if UNIT == "fp64" else 9  # it leaves the sign and the exponent
        a, b = first_a ^ (salt >> SHIFT), first_b ^ (stir(salt) >> SHIFT)
        if UNIT == "fp32":
            z = in_fp32(a, b, c, operation)
        elif UNIT == "fp64":
            z = in_fp64(a, b, c, operation)
        elif UNIT == "integer":
            z = in_integers(a, b, c, operation)
        elif UNIT == "special":
            z = in_special(a, operation)
        elif UNIT == "shuffle":
            z = by_shuffles(a, operation)
        elif UNIT == "shared":
            z = through_shared(operands, turn, STAGES)
        else:
            z = on_tensor_cores(a, b, UNIT)
        if faults != 0:
            sm, item = current_sm(), tl.program_id(0) * rounds + turn
            side = tl.full((), SIDE, tl.int32)
            strikes = choose(faults, sm, launch, item)
            x = strike_small(floats_of(z), side, side, faults, strikes, ACCUMULATOR)
            z = words_of(strike_small(x, side, side, faults, strikes, OUTPUT))
        if turn == 0:
            tl.store(results + tl.program_id(0) * SIDE * SIDE + places, z.to(tl.int32))
        folded = stir(folded ^ z)
    report(readings, first, digest_of(folded, 0))


@triton.jit(do_not_specialize=["faults", "launch", "rows", "columns"])
def tile_kernel(
    p: Problem,
    readings: tl.tensor,
    faults: tl.int64,
    launch: tl.tensor,
    rows: tl.tensor,
    columns: tl.tensor,
    CFG: tl.constexpr,
) -> None:
    """Each block computes ``A·B`` with the product's routine, and stores it in fp32 as its group.

    The digest also covers the rounding. Beyond ``rows`` and ``columns``, the operands are padding.
    """
    first = raw_sm()
    sm = current_sm()
    block = tl.program_id(0)
    mine = Matrix(p.out.data + block.to(tl.int64) * p.out.group_stride, 0, p.out.row_stride, 1)
    digest = tl.full((), 0, tl.uint64)
    tile_n = p.n // CFG.BLOCK_N
    tiles = p.m // CFG.BLOCK_M * tile_n
    for index in range(tiles):
        t = tile_in(p, index // tile_n, index % tile_n, CFG)
        height, width, item = rows - t.row, columns - t.column, block * tiles + index
        acc = accumulate(p, p.a.data, p.b.data, t, "", "", CFG)
        strikes = choose(faults, sm, launch, item)
        acc = strike_small(acc, height, width, faults, strikes, ACCUMULATOR)
        rounded = narrow_tile(acc, p.a.data.dtype.element_ty)
        rounded = strike_small(rounded, height, width, faults, strikes, OUTPUT)
        pointers, inside = part_of(mine, p, t, 0, 0, CFG.BLOCK_M, CFG.BLOCK_N)
        tl.store(pointers, acc, mask=inside)
        digest += digest_of(stir(words_of(acc)) ^ words_of(widen(rounded)), index)
    report(readings, first, digest)
