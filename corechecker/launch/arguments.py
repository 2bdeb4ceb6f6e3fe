"""Lists the arguments of a GEMM's kernels, and what they are compiled for."""

import importlib
import struct
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton.language as tl

from corechecker.kernels import layout
from corechecker.kernels.checksum import encode_kernel, expect_kernel
from corechecker.kernels.layout import (
    Audit,
    DeviceBuffers,
    Injection,
    KernelConfig,
    Matrix,
    Problem,
    Scratch,
)
from corechecker.kernels.product import product_kernel
from corechecker.kernels.replay import replay_kernel
from corechecker.launch.plan import MOST_STAGES, Grid, Plan
from corechecker.launch.runners import DESCRIPTORS, SLOTS, Job, Pointer, Slot, resolved
from corechecker.records.gemm import Gemm

# The slots: what every GEMM brings, what only some do, and last the scratch.
A, B, OUT, WIPE, CALL, AUDIT_STRIDE, AUDIT_PHASE, AUDIT_END, OPENING = range(9)
ADDEND, OFFSETS, TILE_FAULTS, CHECKSUM_FAULTS, LAUNCH, ALPHA, BETA = range(9, 16)
SCRATCH = DESCRIPTORS - len(Scratch._fields)
USUAL_SLOTS = struct.Struct(f"{ADDEND}q {8 * (SCRATCH - ADDEND)}x {8 * (SLOTS - SCRATCH)}s")
EXTRA_SLOTS = struct.Struct("5q f4x f4x")
"""They lie in the gap that USUAL_SLOTS clears, and so are written after those."""

ANY_INT32, ANY_INT64 = 17, 2**31 + 1
"""Triton compiles for these as for any number of their type."""


class Stage(NamedTuple):
    """One kernel's launch, with the arguments that follow those which all kernels take."""

    kernel: Any
    grid: Grid
    own: tuple[Any, ...]


def stages_of(plan: Plan, check: bool) -> list[Stage]:
    """In the order in which they run. The last two of a checked GEMM are product and replay."""
    audit = Audit._make(Slot(index, ANY_INT32) for index in range(AUDIT_STRIDE, OPENING + 1))
    flags = layout.TRANSPOSED.value * plan.transposed
    replay = Stage(replay_kernel, plan.replay_grid, (Slot(CALL, 0), flags, Slot(WIPE, 0)))
    if plan.tiling.fused:
        product = Stage(_fused().fused_kernel, plan.product_grid, (audit, plan.tiling.stages))
        return [product, replay] if check else [product]
    product = Stage(product_kernel, plan.product_grid, (plan.tiles, audit, check))
    encode = Stage(encode_kernel, plan.encode_grid, ())
    expect = Stage(expect_kernel, plan.expect_grid, (plan.splits,))
    return [encode, expect, product, replay] if check else [product]


def _fused() -> ModuleType:
    """Not imported earlier: Gluon is experimental, and the general path must work without it."""
    return importlib.import_module("corechecker.kernels.fused.kernel")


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
    stage: Stage, problem: Problem, plan: Plan, buffers: DeviceBuffers
) -> tuple[Any, ...]:
    config = plan.config
    if stage.kernel is not expect_kernel:
        config = config._replace(panels=0)
    if stage.kernel in (encode_kernel, expect_kernel):
        config = config._replace(scaled=False, has_addend=False, a_tma="", b_tma="")
    tables = Slot(TILE_FAULTS, ANY_INT64), Slot(CHECKSUM_FAULTS, ANY_INT64)
    dtypes = [dtype for _, dtype in (*plan.zeroed_parts, *plan.other_parts)] + [torch.int32]
    return (
        problem,
        Scratch._make(_pointer(SCRATCH + i, dtype) for i, dtype in enumerate(dtypes)),
        buffers,
        KernelConfig._make(map(tl.constexpr, config)),
        stage.grid.placement,
        Injection(*tables, Slot(LAUNCH, ANY_INT32)),
        stage.grid.items,
        stage.grid.share,
        *stage.own,
    )


def job_of(stage: Stage, arguments: tuple[Any, ...], plan: Plan) -> Job:
    """Compiles for stand-in sizes and strides, so that a new length rarely compiles anew."""
    problem, *rest = resolved(arguments, lambda slot: slot.specimen)

    def stand_in(number: int) -> int:
        """Triton types and specialises it as it would this number, but it is never 1.

        TMA gains nothing from a multiple of 16, so there one binary serves all sizes.
        """
        is_round = number % 16 == 0 and not plan.tiling.fused
        return (2**31 if number >= 2**31 else 0) + (16 if is_round else 17)

    def size(number: int, *strides: int) -> int:
        """A multiple of 16 lets loads and stores be wide, but only along the order of memory."""
        return stand_in(number if 1 in strides else number | 1)

    a, b, out, addend = (
        Matrix(data, *(1 if stride == 1 else stand_in(stride) for stride in strides))
        for data, *strides in problem[:4]
    )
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
    if stage.kernel is replay_kernel and plan.tiling.fused:
        options["num_stages"] = min(plan.tiling.stages, MOST_STAGES)
    elif plan.tiling.fused:
        options |= {"enable_fp_fusion": True, "maxnreg": _fused().REGISTERS}
    return Job(stage.kernel, (problem, *rest), options)


def _pointer(index: int, dtype: torch.dtype, address: int = 0) -> Slot:
    return Slot(index, Pointer(dtype, address % 16))
