"""What the three parts need of Gluon."""

from typing import Any

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

# The first was renamed after Triton 3.6, and the others after 3.7.
sync_warps = getattr(gl, "barrier", None) or gl.thread_barrier
tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared
tma_store = getattr(tma, "async_store", None) or tma.async_copy_shared_to_global
reinterpret = getattr(gl.shared_memory_descriptor, "reinterpret", None) or (
    gl.shared_memory_descriptor._reinterpret
)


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
def unseen_zero() -> gl.tensor:
    """What this is added to, the compiler cannot work out ahead of a loop and hold in registers."""
    return gl.inline_asm_elementwise("mov.u32 $0, 0;", "=r", [], gl.int32, False, 1)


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


@gluon.constexpr_function
def in_memory(rows: int, columns: int, order: str) -> list[int]:
    return [rows, columns] if order == "rows" else [columns, rows]


@gluon.constexpr_function
def swizzled(columns: int) -> Any:
    return gl.NVMMASharedLayout(min(2 * columns, 128), element_bitwidth=16, rank=2)


@gluon.constexpr_function
def accumulator_layout(warps: int, columns: int) -> Any:
    return gl.NVMMADistributedLayout([3, 0], [warps, 1], [16, columns, 16])
