"""Fingerprints of whole tensors."""

import itertools

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from corechecker.devices import open_device
from corechecker.devices.fingerprints import fingerprint
from corechecker.devices.simulated.device import SimulatedDevice
from corechecker.diagnostics import selftest

DTYPES = [
    torch.bool,
    torch.float8_e4m3fn,
    torch.bfloat16,
    torch.float32,
    torch.int64,
    torch.complex128,
]


def noise(torch_device, dtype, count):
    top = 2 if dtype == torch.bool else 256
    return (
        torch.randint(top, (count * dtype.itemsize,), dtype=torch.uint8)
        .to(torch_device)
        .view(dtype)
    )


def by_the_formula(tensor):
    """The kernels' sum, in numpy."""
    tensor = (torch.view_as_real(tensor) if tensor.is_complex() else tensor).cpu().squeeze()
    rows = torch.empty(tensor.shape or (1,), dtype=tensor.dtype).copy_(tensor).view(torch.uint8)
    x = torch.nn.functional.pad(rows, (0, -rows.shape[-1] % 8)).numpy().view(np.uint64).ravel()
    x = x + np.arange(len(x), dtype=np.uint64) * np.uint64(0x9E3779B97F4A7C15)
    for shift, factor in (30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1):
        x = (x ^ (x >> np.uint64(shift))) * np.uint64(factor)
    return int(x.view(np.int64).sum())


def check(tensor):
    result = fingerprint(tensor)
    assert (result.shape, result.dtype, result.device) == ((), torch.int64, tensor.device)
    assert result == fingerprint(tensor.clone(memory_format=torch.contiguous_format))
    if tensor.numel() and not isinstance(open_device(tensor.device), SimulatedDevice):
        assert result == by_the_formula(tensor)


@given(
    dtype=st.sampled_from(DTYPES),
    axes=st.lists(
        st.tuples(st.sampled_from([1, 2, 3, 8, 9]), st.sampled_from([0, 1, 2, 8, 24, 77])),
        max_size=3,
    ),
    offset=st.sampled_from([0, 1, 4]),
)
def test_any_strides_give_the_fingerprint_of_a_copy(torch_device, dtype, axes, offset):
    check(
        noise(torch_device, dtype, 2048).as_strided(
            [n for n, _ in axes], [s for _, s in axes], offset
        )
    )


VIEWS = {
    "flat, with more tiles than blocks": lambda x: x,
    "odd length": lambda x: x[:9001],
    "misaligned": lambda x: x[1:9001],
    "transposed": lambda x: x[: 68 * 150].view(68, 150).T,
    "heads": lambda x: x[: 2 * 70 * 3 * 64].view(2, 70, 3, 64).transpose(1, 2),
    "odd rows": lambda x: x[: 3 * 4099].view(3, 4099),
    "five axes": lambda x: x[:96].view(2, 2, 2, 3, 4).permute(4, 2, 0, 3, 1),
    "broadcast": lambda x: x[:8].expand(300, 8),
    "scalar": lambda x: x[5],
    "empty": lambda x: x[:0].view(3, 0),
}


@pytest.mark.parametrize("view", VIEWS)
def test_layouts(torch_device, view):
    check(VIEWS[view](noise(torch_device, torch.bfloat16, 150000)))


def test_every_flip_of_one_bit_gives_another_fingerprint(torch_device):
    x = noise(torch_device, torch.uint8, 10)
    seen = {int(fingerprint(x.view(torch.bfloat16)))}
    for byte, bit in itertools.product(range(10), range(8)):
        flipped = x.clone()
        flipped[byte] ^= 1 << bit
        seen.add(int(fingerprint(flipped.view(torch.bfloat16))))
    assert len(seen) == 81


def test_errors_that_a_plain_sum_would_miss(torch_device):
    x = torch.arange(1, 9, dtype=torch.float64, device=torch_device)
    opposite = x + torch.tensor([1, -1, 0, 0, 0, 0, 0, 0], device=torch_device)
    others = [x, x.flip(0), x.roll(1), -x, opposite, x * 0, x * -0.0]
    assert len({int(fingerprint(other)) for other in others}) == len(others)


def test_lazy_negation_and_conjugation_count(torch_device):
    z = torch.randn(6, dtype=torch.complex64, device=torch_device, requires_grad=True)
    assert fingerprint(z.conj()) == fingerprint(z.conj().resolve_conj()) != fingerprint(z)
    assert fingerprint(z.conj().imag) == fingerprint(-z.imag)


def test_a_tensor_without_plain_memory_is_refused(torch_device):
    freed = torch.ones(8, device=torch_device)[4:]
    freed.untyped_storage().resize_(0)
    for tensor in (
        freed,
        torch.ones(2, device="meta"),
        torch.eye(2, device=torch_device).to_sparse(),
    ):
        with pytest.raises(ValueError, match="fingerprint"):
            fingerprint(tensor)


@pytest.mark.parametrize(
    ("stand_in", "complaint"),
    [
        (fingerprint, None),
        (lambda x: 0, "a flipped bit"),
        (lambda x: x.stride(0) + x.sum(), "equal"),
    ],
)
def test_the_selftest(torch_device, monkeypatch, stand_in, complaint):
    monkeypatch.setattr(selftest, "fingerprint", stand_in)
    (result,) = selftest.run(torch_device, [])
    assert result.failure.startswith(complaint) if complaint else result.failure is None


def test_offsets_beyond_32_bits(torch_device, tmp_path):
    size = 2**32 + 64
    if torch_device.type == "cuda":
        x = torch.empty(size, dtype=torch.uint8, device=torch_device)
    else:  # a sparse file takes no memory
        x = torch.from_file(str(tmp_path / "x"), shared=True, size=size, dtype=torch.uint8)
    for width in 8, 5:
        check(x.as_strided((3, width), (2**31 + 8, 1)).copy_(torch.randint(256, (3, width))))
