"""The probes' operands, and their right results. All in numpy, on the CPU."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt
import torch

from corechecker.datatypes.probes import (
    LAPS,
    OPERATIONS,
    RANGES,
    SIDE,
    STIR,
    TENSOR_CORE_UNITS,
    Probe,
    TileProbe,
    UnitProbe,
)
from corechecker.devices.simulated.arithmetic import operand

Array = npt.NDArray[Any]
SHAPE = (3, SIDE, SIDE)


class FloatFormat(NamedTuple):
    fraction_bits: int
    lowest: int  # the exponents of normal numbers
    highest: int
    reach: int  # exponents within this of 0 give results that neither overflow nor underflow
    whole: int  # sums of SIDE products of whole numbers up to this are exact


FORMATS = {
    "bf16": FloatFormat(7, -126, 127, 56, 127),
    "fp16": FloatFormat(10, -14, 15, 14, 127),
    "tf32": FloatFormat(10, -126, 127, 56, 127),
    "fp8": FloatFormat(3, -6, 7, 6, 4),
    "fp32": FloatFormat(23, -126, 127, 60, 127),
    "special": FloatFormat(23, -126, 127, 60, 127),
    "fp64": FloatFormat(20, -1022, 1023, 480, 127),
}

ERROR_PER_TERM = 2.0**-22
FP8_ERROR_PER_TERM = 2.0**-12
"""Of the sum of the terms' magnitudes. Tensor cores cut each term to 23 or more bits below the
largest, and Hopper's in FP8 to 13. These are worst cases, doubled: the SMs' vote is the fine test.
"""


class Special(NamedTuple):
    """The errors allowed are at least four times those that the PTX manual gives."""

    function: Callable[[Array], Array]
    domain: Callable[[Array], Array]
    relative: float = 2.0**-18
    absolute: float = 0.0


SPECIALS = {
    "exp2": Special(np.exp2, lambda x: np.fmod(x, 100.1)),
    "log2": Special(np.log2, np.abs, absolute=2.0**-18),
    "rsqrt": Special(lambda x: x**-0.5, np.abs),
    "sqrt": Special(np.sqrt, np.abs),
    "reciprocal": Special(np.reciprocal, np.positive),
    "sin": Special(np.sin, lambda x: np.fmod(x, 3.1), absolute=2.0**-18),
    "cos": Special(np.cos, lambda x: np.fmod(x, 3.1), absolute=2.0**-18),
    "tanh": Special(np.tanh, np.positive, relative=2.0**-9, absolute=2.0**-18),
}


@np.errstate(all="ignore")
def draw(unit: str, operation: str, values: str, seed: int) -> UnitProbe:
    """The same arguments always give the same probe."""
    indices = list(OPERATIONS).index(unit), OPERATIONS[unit].index(operation), RANGES.index(values)
    random = np.random.default_rng([seed, *indices])
    if unit not in FORMATS:
        words = _integers(random, values)
    elif unit == "fp64":
        words = _floats(random, FORMATS[unit], values).view(np.int64) >> 32
    else:
        floats = _floats(random, FORMATS[unit], values)
        if unit == "special" and values != "edges":
            floats = SPECIALS[operation].domain(floats)
        words = floats.astype(np.float32).view(np.int32)
    tensor = torch.from_numpy(words.astype(np.int32))
    return UnitProbe(unit=unit, operation=operation, values=values, words=tensor)


def _integers(random: np.random.Generator, values: str) -> Array:
    if values == "edges":
        return random.choice([0, -1, 1, 2**31 - 1, -(2**31), 0x55555555, -0x55555556], SHAPE)
    shifts = {"near one": 29, "small": 22, "whole numbers": 12, "large": 0}
    shift = shifts.get(values, random.integers(32, size=SHAPE))
    return np.asarray(random.integers(-(2**31), 2**31, SHAPE) >> shift)


def _floats(random: np.random.Generator, dtype: FloatFormat, values: str) -> Array:
    signs = random.choice([-1.0, 1.0], SHAPE)
    if values == "whole numbers":
        return np.asarray(signs * random.integers(1, dtype.whole + 1, SHAPE))
    if values == "mixed":
        exponents = random.integers(-dtype.reach, dtype.reach + 1, SHAPE)
    else:
        # One size for each row of a and each column of b, or a sum would show only the largest.
        centres = {
            "near one": [1],
            "small": list(range(2 - dtype.reach, 1)),
            "large": list(range(2, dtype.reach + 1)),
            "edges": [dtype.lowest - dtype.fraction_bits + 2, dtype.lowest, 0, dtype.highest],
        }[values]
        exponents = random.choice(centres, (3, SIDE, 1)) - random.integers(3, size=SHAPE)
        exponents[1] = exponents[1].T.copy()
    steps = 2**dtype.fraction_bits
    floats: Array = np.ldexp(signs * (1 + random.integers(steps, size=SHAPE) / steps), exponents)
    if values == "edges":
        indices = random.integers(floats.size, size=30)
        floats.flat[indices] = [0.0, -0.0, np.inf, -np.inf, np.nan] * 6
    return floats


class Reference(NamedTuple):
    """A probe's result, by the CPU."""

    values: Array  # float64; or, if ``allowed`` is None, the int32 words themselves
    allowed: Array | None  # the error of each; inf or NaN where the CPU cannot judge

    @np.errstate(all="ignore")
    def words(self) -> torch.Tensor:
        """As a healthy SM might give them."""
        rounded = self.values if self.allowed is None else self.values.astype(np.float32)
        return torch.from_numpy(np.ascontiguousarray(rounded).view(np.int32))

    @np.errstate(all="ignore")
    def refutes(self, words: torch.Tensor) -> bool:
        if self.allowed is None:
            return bool((words.numpy() != self.values).any())
        close = np.abs(words.numpy().view(np.float32) - self.values) <= self.allowed
        return bool((np.isfinite(self.allowed) & ~close).any())

    @np.errstate(all="ignore")
    def error(self, words: torch.Tensor) -> float | None:
        """The largest, as a share of the largest right value. None if there is no such measure."""
        if self.allowed is None or not (judged := np.isfinite(self.allowed)).any():
            return None
        gaps = np.abs(words.numpy().view(np.float32) - self.values)[judged]
        gap = np.where(np.isnan(gaps), np.inf, gaps).max()
        return float(gap and gap / np.abs(self.values[judged]).max())


@functools.lru_cache(maxsize=1)  # a probe is put to each GPU in turn, and often again
@np.errstate(all="ignore")
def reference(probe: Probe) -> Reference:
    if isinstance(probe, TileProbe):
        a, b = (operand(x, probe.unit).double().numpy() for x in (probe.a, probe.b))
        return _product(a, b, torch.finfo(probe.a.dtype).smallest_normal, ERROR_PER_TERM)
    words = probe.words.numpy()
    if probe.unit not in FORMATS:
        return Reference(_of_integers(probe.operation, words.view(np.uint32)).view(np.int32), None)
    right = _of_fp64(probe.operation, words) if probe.unit == "fp64" else _of_fp32(probe, words)
    if probe.values == "edges":
        # What becomes of subnormals, overflows and NaNs differs between chips, but not between SMs.
        return Reference(right.words().numpy().view(np.float32), np.full(SHAPE[1:], np.inf))
    return right


def _product(a: Array, b: Array, smallest_normal: float, error_per_term: float) -> Reference:
    """A subnormal operand may be flushed to zero, or aligned as if it were the smallest normal."""
    a_size, b_size = (np.maximum(np.abs(x), smallest_normal) for x in (a, b))
    scale, depth = a_size @ b_size, len(b)
    flushed = 2.0**-126 * (depth + a_size.sum(1, keepdims=True) + b_size.sum(0, keepdims=True))
    allowed = (depth + 8) * error_per_term * scale + flushed
    return Reference(a @ b, np.where(scale < 2.0**126, allowed, np.inf))


def _of_fp32(probe: UnitProbe, words: Array) -> Reference:
    a, b, c = words.view(np.float32).astype(np.float64)
    exactly = np.zeros_like(a)
    if probe.unit in TENSOR_CORE_UNITS:
        if probe.values == "whole numbers":
            return Reference(a @ b, exactly)
        return _product(a, b, 0, FP8_ERROR_PER_TERM if probe.unit == "fp8" else ERROR_PER_TERM)
    if probe.unit == "special":
        special = SPECIALS[probe.operation]
        right = special.function(a)
        return Reference(right, special.relative * np.abs(right) + special.absolute)
    if probe.operation == "fma":  # the interpreter rounds twice
        return Reference(a * b + c, 2.0**-22 * (np.abs(a * b) + np.abs(c)) + 2.0**-126)
    right = a * b if probe.operation == "multiply" else a + b
    return Reference(right.astype(np.float32).astype(np.float64), exactly)


def _of_fp64(operation: str, words: Array) -> Reference:
    """IEEE 754 fixes every bit of these. The result's two halves are folded into one word."""
    high = words.view(np.uint32).astype(np.uint64) << np.uint64(32)
    a, b, c = (high | _stir(words.view(np.uint32))).view(np.float64)
    short_a, short_b, _ = high.view(np.float64)  # their product is exact, so fusing changes nothing
    right = {"multiply": a * b, "add": a + b, "fma": short_a * short_b + c, "divide": a / b}
    bits = right[operation].view(np.int64)
    return Reference((bits ^ (bits >> 32)).astype(np.int32), None)


def _of_integers(operation: str, words: Array) -> Array:
    a, b, c = words
    if operation == "round trip":
        folded: Array = np.zeros_like(a)
        for lap in range(LAPS):
            folded = _stir(folded ^ words[lap % 3])
        return folded
    results: dict[str, Callable[[], Array]] = {
        "multiply-add": lambda: a * b + c,
        "high product": lambda: (a.astype(np.uint64) * b) >> np.uint64(32),
        "shifts": lambda: (a << (b & 31)) ^ (c >> (a & 31)),
        "logic": lambda: ((a & b) | (~a & c)) - np.minimum(b, c),
        "prefix sum": lambda: a.cumsum(1),
        "suffix sum": lambda: a[:, ::-1].cumsum(1)[:, ::-1],
    }
    return results[operation]().astype(np.uint32)


def _stir(words: Array) -> Array:
    """The counterpart of ``kernels.probes.stir``."""
    words = words * np.uint32(STIR)
    return np.asarray(words ^ (words >> np.uint32(15)))
