"""The sum of the squares of many tensors, in one launch."""

import triton
import triton.language as tl

BLOCK = tl.constexpr(4096)


@triton.jit(do_not_specialize=["table", "count"])
def squares_kernel(table: tl.tensor, count: tl.tensor, DTYPE: tl.constexpr) -> None:
    """``table`` has a float64 to add to, then ``count`` addresses, storage offsets and lengths.

    Each tensor is cut into chunks that start at multiples of 16 bytes, and the blocks take turns
    at the chunks of all. Only a tensor's first and last chunk are masked, which keeps loads wide.
    """
    SIZE: tl.constexpr = DTYPE.primitive_bitwidth // 8
    places = tl.arange(0, BLOCK)
    sums = tl.full((BLOCK,), 0, tl.float32)
    first = tl.program_id(0).to(tl.int64) * BLOCK
    for i in range(count):
        address = tl.load(table + 1 + i)
        # Autograd's zeros, such as the gradient of sgn, have a storage at address 0.
        has_memory = address != tl.load(table + 1 + count + i) * SIZE
        start = (address & 15) // SIZE
        end = start + tl.where(has_memory, tl.load(table + 1 + 2 * count + i), 0)
        data = tl.multiple_of((address & -16).to(tl.pointer_type(DTYPE)), 16)
        while first < end:
            at = tl.multiple_of(first, BLOCK) + places
            if first >= start and first + BLOCK <= end:
                x = tl.load(data + at).to(tl.float32)
            else:
                x = tl.load(data + at, mask=(at >= start) & (at < end), other=0).to(tl.float32)
            sums += x * x
            first += tl.num_programs(0) * BLOCK
        first -= (end + BLOCK - 1) // BLOCK * BLOCK
    tl.atomic_add(table.to(tl.pointer_type(tl.float64)), tl.sum(sums).to(tl.float64), sem="relaxed")
