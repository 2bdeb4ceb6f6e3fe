"""Lists the arguments of a GEMM's kernels, and what they are compiled for."""

import importlib
import struct
from types import ModuleType
from typing import Any, NamedTuple

import torch
import triton.language as tl

from corechecker.datatypes.gemm import Gemm
from corechecker.kernels.checksum import encode_kernel, expect_kernel
from corechecker.kernels.layout import (
    TRANSPOSED,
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
from corechecker.launch.plan import MOST_STAGES, GemmPlan, Grid
from corechecker.launch.runners import (
    DESCRIPTORS,
    SLOTS,
    KernelVariant,
    Pointer,
    Slot,
    hash_in_order,
    resolved,
)

# The slots: what every GEMM brings, what only some do, and last the scratch.
A, B, OUT, WIPE, CALL, AUDIT_STRIDE, AUDIT_PHASE, AUDIT_END, OPENING = range(9)
ADDEND, OFFSETS, TILE_FAULTS, CHECKSUM_FAULTS, LAUNCH, ALPHA, BETA = range(9, 16)
SCRATCH = DESCRIPTORS - len(Scratch._fields)
USUAL_SLOTS = struct.Struct(f"{ADDEND}q {8 * (SCRATCH - ADDEND)}x {8 * (SLOTS - SCRATCH)}s")
EXTRA_SLOTS = struct.Struct("5q f4x f4x")
"""They lie in the gap that USUAL_SLOTS clears, and so are written after those."""

ANY_INT32, ANY_INT64 = 17, 2**31 + 1
"""Triton compiles for these as for any number of their type."""

hash_in_order(encode_kernel, expect_kernel, product_kernel, replay_kernel)


class GemmKernel(NamedTuple):
    """One of a GEMM's launches, before it is compiled and bound."""

    variant: KernelVariant
    blocks: int
    arguments: tuple[Any, ...]


def kernels_of(
    gemm: Gemm, plan: GemmPlan, buffers: DeviceBuffers, check: bool = True
) -> list[GemmKernel]:
    """In the order in which they run. The last two of a checked GEMM are product and replay."""
    problem, tiling, config = _problem_of(gemm, plan), plan.tiling, plan.config._replace(panels=0)
    dtypes = [dtype for _, dtype in (*plan.zeroed_parts, *plan.other_parts)] + [torch.int32]
    scratch = Scratch._make(_pointer(SCRATCH + i, dtype) for i, dtype in enumerate(dtypes))
    tables = Slot(TILE_FAULTS, ANY_INT64), Slot(CHECKSUM_FAULTS, ANY_INT64)
    faults = Injection(*tables, Slot(LAUNCH, ANY_INT32))
    audit = Audit._make(Slot(index, ANY_INT32) for index in range(AUDIT_STRIDE, OPENING + 1))

    def of(
        kernel: Any, grid: Grid, *own: Any, config: KernelConfig = config, **options: Any
    ) -> GemmKernel:
        constants = KernelConfig._make(map(tl.constexpr, config))
        arguments = problem, scratch, buffers, constants, faults, grid.items, *own
        example, *rest = resolved(arguments, lambda slot: slot.example)
        usual = {
            "num_warps": tiling.warps,
            "num_stages": tiling.stages,
            # A multiply in the epilogue might be fused in the product and not in the replay.
            "enable_fp_fusion": not (config.scaled or config.has_addend),
            "launch_pdl": config.dependent_launch,
        }
        variant = KernelVariant(kernel, (_of_any_size(example, config), *rest), usual | options)
        return GemmKernel(variant, grid.blocks, arguments)

    if tiling.fused:
        fused, replay_stages = _fused(), min(tiling.stages, MOST_STAGES)
        options: dict[str, Any] = {"enable_fp_fusion": True, "maxnreg": fused.REGISTERS}
        kernels = [of(fused.fused_kernel, plan.product_grid, audit, tiling.stages, **options)]
        config = config._replace(a_tma="any", b_tma="any")
    else:
        bare = config._replace(scaled=False, has_addend=False, a_tma="", b_tma="")
        wide, replay_stages = bare._replace(panels=plan.config.panels), tiling.stages
        depth = plan.expect_stages
        kernels = [
            of(encode_kernel, plan.encode_grid, config=bare, num_stages=2),
            of(expect_kernel, plan.expect_grid, plan.splits, config=wide, num_stages=depth),
            of(product_kernel, plan.product_grid, plan.tiles, audit, check),
        ]
    own = Slot(CALL, 0), TRANSPOSED.value * plan.transposed, Slot(WIPE, 0)
    replay = of(replay_kernel, plan.replay_grid, *own, config=config, num_stages=replay_stages)
    return [*kernels, replay] if check else kernels[-1:]


def _fused() -> ModuleType:
    """Not imported earlier: Gluon is experimental, and the general path must work without it."""
    return importlib.import_module("corechecker.kernels.fused.kernel")


def _problem_of(gemm: Gemm, plan: GemmPlan) -> Problem:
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


def _of_any_size(problem: Problem, config: KernelConfig) -> Problem:
    """With stand-in sizes and strides to compile for, so that a new length rarely compiles anew."""

    def stand_in(number: int) -> int:
        """Triton types and specialises it as it would this number, but it is never 1.

        TMA gains nothing from a multiple of 16, so there one binary serves all sizes.
        """
        is_round = number % 16 == 0 and not config.fused
        return (2**31 if number >= 2**31 else 0) + (16 if is_round else 17)

    def size(number: int, *strides: int) -> int:
        """A multiple of 16 lets loads and stores be wide, but only along the order of memory."""
        return stand_in(number if 1 in strides else number | 1)

    def matrix(x: Matrix, keeps_order: bool = True) -> Matrix:
        return Matrix(x.data, *(1 if n == 1 and keeps_order else stand_in(n) for n in x[1:]))

    a, b, out = problem[:3]
    return problem._replace(
        a=matrix(a, config.a_tma != "any"),
        b=matrix(b, config.b_tma != "any"),
        out=matrix(out),
        addend=matrix(problem.addend),
        groups=size(problem.groups),
        m=size(problem.m, a.row_stride, out.row_stride),
        n=size(problem.n, b.column_stride, out.column_stride),
        k=size(problem.k, a.column_stride, b.row_stride),
    )


def _pointer(index: int, dtype: torch.dtype, address: int = 0) -> Slot:
    return Slot(index, Pointer(dtype, address % 16))
