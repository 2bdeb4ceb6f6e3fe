"""Lists the arguments of a GEMM's four kernels, and what they are compiled for."""

import struct
from typing import Any, NamedTuple

import torch
import triton.language as tl

from corechecker.kernels import layout
from corechecker.kernels.checksum import encode_kernel, expect_kernel
from corechecker.kernels.layout import DeviceBuffers, KernelConfig, Matrix, Problem, Scratch
from corechecker.kernels.product import product_kernel
from corechecker.kernels.replay import replay_kernel
from corechecker.launch.plan import Grid, Plan
from corechecker.launch.runners import DESCRIPTORS, SLOTS, Job, Pointer, Slot, resolved
from corechecker.records.gemm import Gemm

# The slots: what every GEMM brings, what only some do, and last the scratch.
A, B, OUT, REUSED, REUSED_TILES_M, PUBLISHED, WIPE = range(7)
CALL, AUDIT_STRIDE, AUDIT_PHASE, AUDIT_END, OPENING = range(7, 12)
ADDEND, OFFSETS, ALPHA, BETA, FAULTS, LAUNCH = range(12, 18)
SCRATCH = DESCRIPTORS - len(Scratch._fields)
USUAL_SLOTS = struct.Struct(f"{ADDEND}q {8 * (SCRATCH - ADDEND)}x {8 * (SLOTS - SCRATCH)}s")
EXTRA_SLOTS = struct.Struct("2q f4x f4x 2q")
"""They lie in the gap that USUAL_SLOTS clears, and so are written after those."""


class Flavour(NamedTuple):
    """What a call decides about its kernels, beyond the plan."""

    reuses: bool = False
    publishes: bool = False
    injects: bool = False
    checks: bool = True


class Stage(NamedTuple):
    """One kernel's launch, with the arguments that follow those which all four take."""

    kernel: Any
    grid: Grid
    own: tuple[Any, ...]


def stages_of(plan: Plan, flavour: Flavour) -> list[Stage]:
    """In the order in which they run."""
    audit = (Slot(index, 0) for index in (AUDIT_STRIDE, AUDIT_PHASE, AUDIT_END, OPENING))
    product = Stage(product_kernel, plan.product_grid, (plan.tiles, *audit, flavour.checks))
    if not flavour.checks:
        return [product]
    sharing = (
        _pointer(REUSED, torch.float32) if flavour.reuses else None,
        Slot(REUSED_TILES_M, 0),
        _pointer(PUBLISHED, torch.float32) if flavour.publishes else None,
    )
    flags = layout.TRANSPOSED.value * plan.transposed + layout.REUSED.value * flavour.reuses
    return [
        *([] if flavour.reuses else [Stage(encode_kernel, plan.encode_grid, ())]),
        Stage(expect_kernel, plan.expect_grid, (plan.splits, *sharing)),
        product,
        Stage(replay_kernel, plan.replay_grid, (Slot(CALL, 0), flags, Slot(WIPE, 0))),
    ]


def problem_of(gemm: Gemm, plan: Plan) -> Problem:
    operands = [(A, gemm.a), (B, gemm.b)][:: -1 if plan.transposed else 1]
    operands += [(OUT, gemm.out), (OUT, gemm.out) if gemm.addend is None else (ADDEND, gemm.addend)]
    matrices = (
        Matrix(_pointer(index, x.dtype, x.data_ptr()), *strides)
        for (index, x), strides in zip(operands, plan.strides, strict=True)
    )
    offsets = _pointer(OUT, torch.int32)  # never read
    if gemm.offsets is not None:
        offsets = _pointer(OFFSETS, torch.int32, gemm.offsets.data_ptr())
    return Problem._make((*matrices, offsets, Slot(ALPHA, 1.0), Slot(BETA, 1.0), *plan.shape, 1))


def arguments_of(
    stage: Stage, problem: Problem, plan: Plan, flavour: Flavour, buffers: DeviceBuffers
) -> tuple[Any, ...]:
    config = plan.config
    if stage.kernel is not expect_kernel:
        config = config._replace(panels=0)
    if stage.kernel is not product_kernel or flavour.injects:  # a fault needs its tile whole
        config = config._replace(out_tma="")
    if stage.kernel in (encode_kernel, expect_kernel):
        config = config._replace(scaled=False, has_addend=False, a_tma="", b_tma="")
    dtypes = [dtype for _, dtype in (*plan.zeroed_parts, *plan.other_parts)] + [torch.int32]
    return (
        problem,
        Scratch._make(_pointer(SCRATCH + i, dtype) for i, dtype in enumerate(dtypes)),
        buffers,
        KernelConfig._make(map(tl.constexpr, config)),
        stage.grid.placement,
        _pointer(FAULTS, torch.int64) if flavour.injects else None,
        Slot(LAUNCH, 0),
        stage.grid.items,
        stage.grid.share,
        *stage.own,
    )


def job_of(stage: Stage, arguments: tuple[Any, ...], plan: Plan) -> Job:
    """Compiles for stand-in sizes and strides, so that a new length rarely compiles anew."""
    problem, *rest = resolved(arguments, lambda slot: slot.specimen)
    a, b, out, addend = (
        Matrix(data, *(1 if stride == 1 else _stand_in(stride) for stride in strides))
        for data, *strides in problem[:4]
    )

    def size(number: int, *strides: int) -> int:
        """A multiple of 16 lets loads and stores be wide, but only along the order of memory."""
        return _stand_in(number if 1 in strides else number | 1)

    problem = problem._replace(
        a=a,
        b=b,
        out=out,
        addend=addend,
        groups=size(problem.groups),
        m=size(problem.m, a.row_stride, out.row_stride),
        n=size(problem.n, b.column_stride, out.column_stride),
        k=size(problem.k, a.column_stride, b.row_stride),
    )
    config = rest[2]
    stages = {encode_kernel: 2, expect_kernel: plan.expect_stages}
    options = {
        "num_warps": plan.tiling.warps,
        "num_stages": stages.get(stage.kernel, plan.tiling.stages),
        # A multiply in the epilogue might be fused in the product and not in the replay.
        "enable_fp_fusion": not (config.scaled.value or config.has_addend.value),
        "launch_pdl": plan.config.dependent_launch,
    }
    return Job(stage.kernel, (problem, *rest), options)


def _pointer(index: int, dtype: torch.dtype, address: int = 0) -> Slot:
    return Slot(index, Pointer(dtype, address % 16))


def _stand_in(number: int) -> int:
    """A number that Triton types and specialises as it would this one, but that is never 1."""
    return (2**31 if number >= 2**31 else 0) + (16 if number % 16 == 0 else 17)
