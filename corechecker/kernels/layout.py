"""The kernels' arguments, and where things sit in their buffers.

The fields hold torch tensors and Python numbers on the host, and Triton values in a kernel.
"""

from typing import Any, NamedTuple

import triton.language as tl

from corechecker.datatypes import ledger
from corechecker.datatypes.gemm import DTYPES
from corechecker.datatypes.ledger import SmStatus


class Matrix(NamedTuple):
    data: Any
    group_stride: Any
    row_stride: Any
    column_stride: Any


class Problem(NamedTuple):
    """A Gemm. Fields that the config does not read hold a placeholder."""

    a: Matrix
    b: Matrix
    out: Matrix
    addend: Matrix
    offsets: Any
    alpha: Any
    beta: Any
    groups: Any
    m: Any
    n: Any
    k: Any
    # Triton makes a constant of 1. Without a last constant here, 3.6 forgets those in the matrices.
    one: Any = 1


class Scratch(NamedTuple):
    """One call's buffers. A panel is the part of B under one column of a group's tiles."""

    counters: Any  # int32, zeroed: see ENCODE_QUEUE and below
    b_sms: Any  # int32 [panel, word], zeroed: a bit for each SM that encoded it
    a_sms: Any  # int32 [tile_m, word], zeroed: a bit for each SM that formed its expected sums
    owner_sms: Any  # int32 [word], zeroed: a bit for each SM that has had an opening audit
    b_squares: Any  # general: fp32 [panel], zeroed
    a_squares: Any  # general: fp32 [tile_m, row], zeroed
    expected: Any  # fp32, zeroed. General: [tile, row]. Fused: [tile, quarter, sum and scale]
    lines: Any  # fused: int32 [tile_m, then tile_n], zeroed: FAILED and TAINTED
    encoded: Any  # fp32. General: [panel, k]. Fused: [half of a tile-row, then of a panel, k]
    observed: Any  # fused: fp32 [tile, warp, left or right, sum and squares]
    suspects: Any  # int64 [tile, RECORD]
    filed: Any  # int32: the tiles to replay
    replay_tiles: Any  # [block, row, column]: where a witness puts its result
    accumulators: Any  # fp32 [block, row, column]: a witness's, or one that a fault is to strike
    next_zeroed: Any  # int32: the next call's zeroed buffers, for the replay to wipe


class Audit(NamedTuple):
    """The tiles to replay whatever their grade: ``range(phase, end, stride)``, and each SM's first
    until its status has all the bits of ``opening``.
    """

    stride: Any
    phase: Any
    end: Any
    opening: Any


class Injection(NamedTuple):
    """The addresses of two tables of faults, or 0, and a number that varies their draws."""

    tiles: Any
    checksums: Any
    launch: Any


class DeviceBuffers(NamedTuple):
    """One device's buffers, which outlive a call."""

    weights: Any  # fp32 [column]
    sm_status: Any  # int32 [SM]: its SmStatus, and above that the bits of OPENING_BITS
    totals: Any  # int64: see LOGGED and below
    ballots: Any  # int64 [ballot, RECORD + word]
    alarm: Any  # int32 in the host's memory: set to 1 with each ballot
    capacity: Any
    most_barred: Any


class KernelConfig(NamedTuple):
    """What a kernel is compiled for."""

    BLOCK_M: int
    BLOCK_N: int
    BLOCK_K: int
    fused: bool
    precision: str
    error_per_term: float
    ragged: str
    scaled: bool  # alpha is not 1
    has_addend: bool
    a_tma: str  # TMA reads A by "rows", by "columns" or in "any" order; empty for pointers
    b_tma: str
    dependent_launch: bool
    panels: int  # that one item of the expected sums covers
    words: int  # 32-bit words in a set of SMs; a power of two
    layout: int  # a digest of the constants below. Triton's cache key leaves out ``layout.NAME``


# Scratch.counters. A queue is two cells: items taken, and blocks that declined to work.
ENCODE_QUEUE = tl.constexpr(0)
EXPECT_QUEUE = tl.constexpr(2)
PRODUCT_QUEUE = tl.constexpr(4)
FILED = tl.constexpr(6)
CLOSED = tl.constexpr(7)
# Of the fused path alone
VERIFIED = tl.constexpr(8)  # items
WANTED = tl.constexpr(9)  # 1 if there is a tile to replay
READY = tl.constexpr(10)  # 1 once those are filed
MOVED = tl.constexpr(11)  # 1 if a block of the product changed its SM
COUNTERS = 12

# Scratch.lines
FAILED = tl.constexpr(1)  # one of its tiles did
TAINTED = tl.constexpr(2)  # a watched SM encoded for it

# DeviceBuffers.totals
LOGGED = tl.constexpr(0)
REPLAYED = tl.constexpr(1)
UNWITNESSED = tl.constexpr(2)
COMPUTED = tl.constexpr(3)
NON_FINITE = tl.constexpr(4)  # 1 if any of the bits below is set
BARRED_SMS = tl.constexpr(5)  # the only one that outlasts a step
CALL_BITS = tl.constexpr(6)  # from here, 32 bits to a cell: the calls that met NaN or infinity
MOST_CALLS = tl.constexpr(1 << 20)  # later ones have no bit
TOTALS = CALL_BITS.value + MOST_CALLS.value // 32

# A suspect's record. A ballot is a copy of it, followed by the set of its checksum's SMs.
INDEX = tl.constexpr(0)
STATE = tl.constexpr(1)
CALL = tl.constexpr(2)
GROUP = tl.constexpr(3)
ROW = tl.constexpr(4)
COLUMN = tl.constexpr(5)
OWNER = tl.constexpr(6)
OWNER_RESULT = tl.constexpr(7)
OWNER_GRADE = tl.constexpr(8)
ADDEND = tl.constexpr(9)  # the fingerprint of the addend that the owner saw
EXTENT = tl.constexpr(10)  # only in a ballot: the tiling's rows << 16 | its columns
# Until then, two cells bring the fused product's other warps what injection.choose gave its loader.
TILE_STRIKES, CHECKSUM_STRIKES = CALL, EXTENT
FIRST_SLOT = tl.constexpr(11)
RECORD = tl.constexpr(32)

# A slot in that record
SLOT_TPC = tl.constexpr(0)
SLOT_SM = tl.constexpr(1)
SLOT_RESULT = tl.constexpr(2)
SLOT_STORED = tl.constexpr(3)
SLOT_GRADE = tl.constexpr(4)  # above its GRADE_BITS, the fingerprint of the fp32 accumulator
SLOT_STORED_ERROR = tl.constexpr(5)  # these two hold an fp32's bits, if the vote is a dissent
SLOT_OWN_ERROR = tl.constexpr(6)
SLOT = tl.constexpr(7)
GRADE_BITS = tl.constexpr(2)
GRADE_MASK = tl.constexpr(2**GRADE_BITS.value - 1)
VOTE_SLOTS = tl.constexpr(ledger.VOTE_SLOTS)

# A record's STATE. Below these is a bit for each slot that has voted.
OWED = tl.constexpr(8)  # it is more than an audit
DECIDED = tl.constexpr(16)
REWRITTEN = tl.constexpr(32)
READ_BACK = tl.constexpr(64)  # by its owner, so it has OWNER_RESULT and ADDEND
TRANSPOSED = tl.constexpr(128)
CONFIRMED = tl.constexpr(256)  # a witness has computed the owner's tile
DOUBTED = tl.constexpr(512)  # a witness has seen something wrong
LATE = tl.constexpr(1024)  # shifted by the slot: it voted after the other two had decided
MISROUNDED = tl.constexpr(1 << 15)  # as its owner found, in the fused product
CONTESTED = tl.constexpr(8192)  # these two are Ballot's
OPERAND_IN_DOUBT = tl.constexpr(16384)

NOBODY = tl.constexpr(-1)
WATCHED = tl.constexpr(int(SmStatus.WATCHED))
BARRED = tl.constexpr(int(SmStatus.BARRED))
OUTVOTED = tl.constexpr(int(SmStatus.OUTVOTED))
QUARANTINED = tl.constexpr(int(SmStatus.QUARANTINED))

STATUS_BITS = len(SmStatus)
OPENING_BITS = {
    precision: (1 << ledger.OPENING_AUDITS) - 1 << STATUS_BITS + i * ledger.OPENING_AUDITS
    for i, precision in enumerate(DTYPES)
}
"""An SM gets one more of a precision's bits with each opening audit, until the step ends."""
