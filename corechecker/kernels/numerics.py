"""Casts and dots that mean the same on a GPU and in Triton's interpreter.

The interpreter multiplies bf16 as if it were an integer and truncates when it casts to bf16, so
there the bits are handled directly.
"""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(bool(triton.knobs.runtime.interpret))
BF16_PAIR = tl.constexpr("cvt.rn.bf16x2.f32 $0, $2, $1;")  # its first operand goes to the high half
FP16_PAIR = tl.constexpr("cvt.rn.f16x2.f32 $0, $2, $1;")
BF16_UNPAIR = tl.constexpr("shl.b32 $0, $2, 16; and.b32 $1, $2, 0xFFFF0000;")
FP16_UNPAIR = tl.constexpr(
    "{ .reg .b16 low, high; mov.b32 {low, high}, $2; cvt.f32.f16 $0, low; cvt.f32.f16 $1, high; }"
)
QUIET_NAN = tl.constexpr(0x7FC00000)
BF16_TINY, FP16_TINY = tl.constexpr(2.0**-126), tl.constexpr(2.0**-25)


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.int16, bitcast=True).to(tl.int32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def bits_of(x: tl.tensor) -> tl.tensor:
    """The bits of fp32 values, with all NaNs made alike."""
    return tl.where(x != x, QUIET_NAN, x.to(tl.int32, bitcast=True))


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Rounds fp32 to the nearest value of DTYPE, ties to even."""
    if INTERPRETED and DTYPE.is_bf16():
        bits = bits_of(x)
        y = ((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16).to(tl.int16).to(DTYPE, bitcast=True)
    else:
        y = x.to(DTYPE)
    return y


@triton.jit
def narrow_tile(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """``narrow``, two values at a time.

    Left to the compiler, a tile that is also read back is converted one slow value at a time, and
    in fp16 its dots no longer overlap.
    """
    if INTERPRETED or DTYPE.is_fp32():
        y = narrow(x, DTYPE)
    elif DTYPE.is_bf16():
        y = tl.inline_asm_elementwise(BF16_PAIR, "=r,f,f", [x], tl.bfloat16, is_pure=True, pack=2)
    else:
        y = tl.inline_asm_elementwise(FP16_PAIR, "=r,f,f", [x], tl.float16, is_pure=True, pack=2)
    return y


@triton.jit
def widen_tile(x: tl.tensor) -> tl.tensor:
    """``widen``, straight from the pairs that ``narrow_tile`` made, which saves registers."""
    if INTERPRETED:
        wide = widen(x)
    else:
        UNPAIR: tl.constexpr = BF16_UNPAIR if x.dtype == tl.bfloat16 else FP16_UNPAIR
        wide = tl.inline_asm_elementwise(UNPAIR, "=r,=r,r", [x], tl.float32, is_pure=True, pack=2)
    return wide


@triton.jit
def rounding_excess(result: tl.tensor, exact: tl.tensor) -> tl.tensor:
    """How far a 16-bit result is off, beyond half an ulp. Up to its TINY, that may be underflow."""
    HALF_ULP: tl.constexpr = 2.0**-8 if result.dtype == tl.bfloat16 else 2.0**-11
    return tl.fma(tl.abs(exact), -HALF_ULP, tl.abs(widen_tile(result) - exact))


@triton.jit
def larger_or_nan(x: tl.tensor, y: tl.tensor) -> tl.tensor:
    return tl.maximum(x, y, propagate_nan=tl.PropagateNan.ALL)


@triton.jit
def row_maxima(x: tl.tensor) -> tl.tensor:
    """Unlike ``tl.max``, this does not pass over a NaN."""
    if INTERPRETED:
        maxima = tl.max(tl.where(x != x, float("inf"), x), 1)  # it runs a custom reduction slowly
    else:
        maxima = tl.reduce(x, 1, larger_or_nan)
    return maxima


@triton.jit
def to_tf32(x: tl.tensor) -> tl.tensor:
    """Rounds to nearest. The tensor cores would truncate, which shrinks every product."""
    return ((bits_of(x) + 0x1000) & -0x2000).to(tl.float32, bitcast=True)


@triton.jit
def load_operand(pointers: tl.tensor, mask: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """A block of A or B, as the tensor cores are to see it."""
    x = tl.load(pointers, mask=mask, other=0.0)
    if PRECISION == "tf32":
        x = to_tf32(x)
    return x


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, acc: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    if INTERPRETED:
        # In fp32, numpy's rounding would depend on where in the tile an element lies.
        exact = tl.dot(widen(a).to(tl.float64), widen(b).to(tl.float64), out_dtype=tl.float64)
        acc = (exact + acc).to(tl.float32)
    elif PRECISION == "fp32":
        acc = tl.dot(a, b, acc, input_precision="ieee")
    else:
        acc = tl.dot(a, b, acc, input_precision="tf32")
    return acc


@triton.jit
def mix(word: tl.tensor) -> tl.tensor:
    """A bijection of uint64 in which every bit affects every other (SplitMix64's finaliser)."""
    word = (word ^ (word >> 30)) * 0xBF58476D1CE4E5B9
    word = (word ^ (word >> 27)) * 0x94D049BB133111EB
    return word ^ (word >> 31)
