"""The CPU's reference passes all that healthy hardware may give, and little else."""

import numpy as np
import pytest
import torch

from corechecker.datatypes.fault import UNITS
from corechecker.datatypes.gemm import DTYPES
from corechecker.datatypes.probes import OPERATIONS, RANGES, TENSOR_CORE_UNITS, TileProbe
from corechecker.diagnostics.probe_values import draw, reference

JUDGED = [values for values in RANGES if values != "edges"]
STORED = {**DTYPES, "fp8": torch.float8_e4m3fn}

# The PTX manual's largest errors, relative and absolute.
APPROXIMATIONS = {
    "exp2": (2**-22, 0),
    "log2": (2**-22, 2**-22),
    "rsqrt": (2**-22.9, 0),
    "sqrt": (2**-23, 0),
    "reciprocal": (2**-23, 0),
    "sin": (0, 2**-20.5),
    "cos": (0, 2**-20.5),
    "tanh": (2**-11, 0),
}


def words_of(values):
    return torch.from_numpy(values.astype(np.float32).view(np.int32))


def truncated_product(a, b, bits, chunk):
    """A tensor core with no guard bit: it cuts each term ``bits`` below the largest of a chunk."""

    def cut(x, largest):
        unit = np.ldexp(1.0, np.frexp(largest)[1] - 1 - bits)
        return np.trunc(x / unit) * unit

    total = np.zeros((len(a), 1, b.shape[1]))
    for k in range(0, len(b), chunk):
        terms = np.concatenate([total, a[:, k : k + chunk, None] * b[k : k + chunk]], 1)
        total = cut(terms, np.abs(terms).max(1, keepdims=True)).sum(1, keepdims=True)
        total = cut(total, total)
    return total[:, 0]


def test_every_unit_has_probes():
    assert tuple(OPERATIONS) == UNITS


@pytest.mark.parametrize("unit", TENSOR_CORE_UNITS)
def test_truncating_tensor_cores_pass_and_the_casts_lose_nothing(unit):
    for values in JUDGED:
        probe = draw(unit, "product", values, 1)
        floats = probe.words.view(torch.float32)
        assert torch.equal(floats.to(STORED[unit]).float(), floats)
        assert not (probe.words & 0x1FFF).any()  # nor does TF32
        a, b, _ = floats.double().numpy()
        result = truncated_product(a, b, *((13, 32) if unit == "fp8" else (23, 4)))
        assert not reference(probe).refutes(words_of(result)), values


@pytest.mark.parametrize("operation", OPERATIONS["special"])
def test_approximate_functions_pass(operation):
    relative, absolute = APPROXIMATIONS[operation]
    for values in JUDGED:
        right = reference(draw("special", operation, values, 1))
        off = 2 * (relative * np.abs(right.values) + absolute)
        assert not any(right.refutes(words_of(right.values + sign * off)) for sign in (1, -1))


@pytest.mark.parametrize("unit", UNITS)
def test_every_element_is_judged_and_none_is_subnormal(unit):
    for operation in OPERATIONS[unit]:
        for values in JUDGED:
            right = reference(draw(unit, operation, values, 2))
            if right.allowed is not None:
                size = np.abs(right.values)
                assert ((size == 0) | ((size >= 2.0**-126) & (size < 2.0**127))).all()
                assert np.isfinite(right.allowed).all()
            spoiled = right.words().clone()
            spoiled[9, 9] = 0x7FC00001
            assert right.refutes(spoiled)
            assert not right.refutes(right.words())


@pytest.mark.parametrize("unit", TENSOR_CORE_UNITS)
def test_products_of_whole_numbers_must_be_exact(unit):
    right = reference(draw(unit, "product", "whole numbers", 0))
    assert right.refutes(right.words() ^ 1)


def test_a_captured_tile_may_be_deep_tiny_or_not_finite():
    a, b = torch.rand(4, 4096).bfloat16(), torch.rand(4096, 4).bfloat16()
    a[0] *= 1e-39
    result = truncated_product(a.double().numpy(), b.double().numpy(), 23, 16)
    a[1, 0], a[2] = torch.inf, 3e38
    result[0], result[1:3] = 0, np.nan  # flushed, and anything at all
    right = reference(TileProbe(unit="bf16", a=a, b=b))
    assert not right.refutes(words_of(result))
    assert right.refutes(words_of(result * 1.01))
