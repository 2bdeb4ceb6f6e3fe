"""Sets up the ring, and starts the three parts."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia import hopper
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from corechecker.kernels.blocks import await_previous_kernel, raw_sm
from corechecker.kernels.fused.encoder import encode
from corechecker.kernels.fused.loader import load
from corechecker.kernels.fused.multiplier import multiply
from corechecker.kernels.fused.ring import TICKET, Ring, allocate
from corechecker.kernels.fused.tools import in_memory, swizzled
from corechecker.kernels.layout import Audit, DeviceBuffers, Injection, Matrix, Problem, Scratch

REGISTERS = 168
"""For each thread at the launch. The multiplier gets those that the other warps give up."""

WORKER_REGISTERS = gl.constexpr(72)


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


@gluon.jit(do_not_specialize=["tiles"])
def fused_kernel(
    p: Problem,
    s: Scratch,
    buffers: DeviceBuffers,
    CFG: gl.constexpr,
    faults: Injection,
    tiles: gl.tensor,
    audit: Audit,
    STAGES: gl.constexpr,
) -> None:
    """``out = A·B + bias``."""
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
    tiles_m, tiles_n = gl.cdiv(p.m, CFG.BLOCK_M), gl.cdiv(p.n, CFG.BLOCK_N)
    sm, steps = raw_sm(), gl.cdiv(p.k, CFG.BLOCK_K)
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
