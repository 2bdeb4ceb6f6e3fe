"""Which SM a block runs on, and how it takes work from a queue."""

import triton
import triton.language as tl

from corechecker.kernels.layout import DeviceBuffers
from corechecker.kernels.numerics import INTERPRETED

MOST_THREADS = tl.constexpr(256)

virtual_sms = list(range(12))
"""The interpreter has no SMs, so its blocks go to these in turn. Its device reorders them."""


@triton.jit
def await_previous_kernel(CFG: tl.constexpr) -> None:
    """Must come first. A dependent launch lets a kernel start before the last one has ended."""
    if CFG.dependent_launch:
        tl.extra.cuda.gdc_wait()


@triton.jit
def raw_sm() -> tl.tensor:
    """The SM's id as each thread reads it. Triton's smid() is pure: two reads would become one."""
    if INTERPRETED:
        sm = tl.full((), virtual_sms[tl.program_id(0) % len(virtual_sms)], tl.int32)
    else:
        sm = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, False, 1)
    return sm


@triton.jit
def current_sm() -> tl.tensor:
    """The block's SM, as one value for all its threads. Preemption can change it."""
    if INTERPRETED:
        sm = raw_sm()
    else:
        threads = tl.arange(0, MOST_THREADS)
        ids = tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r,r", [threads], tl.int32, False, 1)
        sm = tl.max(ids, 0)
    return sm


@triton.jit
def sm_ids_kernel(found: tl.tensor) -> None:
    """``found[0]`` is ``%nsmid``, the bound on SM ids, and ``found[1 + block]`` a block's SM."""
    bound = tl.inline_asm_elementwise(
        "mov.u32 $0, %nsmid;", "=r", [], dtype=tl.int32, is_pure=True, pack=1
    )
    tl.store(found, bound)
    tl.store(found + 1 + tl.program_id(0), current_sm())


@triton.jit
def status_of(buffers: DeviceBuffers, sm: tl.tensor) -> tl.tensor:
    # Atomic, because a replay on another stream may change it between two threads' reads.
    return tl.atomic_or(buffers.sm_status + sm, 0, sem="relaxed")


@triton.jit
def may_work(queue: tl.tensor, excluded: tl.tensor) -> tl.tensor:
    """Whether the block takes items: not on an excluded SM, unless no other block would."""
    working = ~excluded
    if excluded:
        working = tl.atomic_add(queue + 1, 1, sem="relaxed") + 1 == tl.num_programs(0)
    return working


@triton.jit
def take(queue: tl.tensor, working: tl.tensor, items: tl.tensor) -> tl.tensor:
    """The next item; ``items`` or more when none is left for this block."""
    if INTERPRETED:  # blocks run one after another there, and the first would empty the queue
        blocks = tl.minimum(tl.num_programs(0), len(virtual_sms))
        working &= tl.load(queue) * blocks < (tl.program_id(0) + 1) * items
    item = items
    if working:
        item = tl.atomic_add(queue, 1, sem="relaxed")
    return item


@triton.jit
def sign(sms: tl.tensor, sm: tl.tensor) -> tl.tensor:
    """Adds ``sm`` to a set of SMs. Returns whether it is new there."""
    bit = 1 << (sm & 31)
    return tl.atomic_or(sms + (sm >> 5), bit, sem="relaxed") & bit == 0
