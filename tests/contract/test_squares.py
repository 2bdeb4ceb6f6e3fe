"""The sum of squares behind our own gradient norm."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import corechecker
from corechecker.devices import open_device, squares
from corechecker.devices.simulated.device import SimulatedDevice
from corechecker.faults import Fault, inject

DTYPES = [torch.bfloat16, torch.float16, torch.float32]


def total(tensors):
    return sum(x.item() for x in squares.sums_of_squares(tensors))


def exact(tensors):
    return sum(x.abs().double().square().sum().item() for x in tensors)


@pytest.fixture
def tolerance(torch_device, monkeypatch):
    """Where there are kernels, torch must not stand in for them. It rounds to the dtype."""
    if isinstance(open_device(torch_device), SimulatedDevice):
        return 0.02
    monkeypatch.delattr(squares, "_by_torch")
    return 1e-5


@pytest.mark.other_tritons
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@given(
    parts=st.lists(
        st.tuples(st.integers(1, 9), st.sampled_from([0, 1, 7, 4089, 4096, 4097, 8192, 21000])),
        min_size=1,
        max_size=6,
    )
)
def test_each_element_counts_once_and_its_neighbours_do_not(torch_device, tolerance, dtype, parts):
    bucket = torch.full((len(parts), 21016), math.nan, dtype=dtype, device=torch_device)
    views = [row[start : start + n] for row, (start, n) in zip(bucket, parts, strict=True)]
    for view in views:
        view.uniform_(1, 2)
    assert total(views) == pytest.approx(exact(views), rel=tolerance)


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("at", [0, 5000, -1])
@pytest.mark.parametrize("wrong", [math.nan, -math.inf, 6e4])
def test_one_wrong_element_shows(torch_device, tolerance, dtype, at, wrong):
    tensors = [torch.zeros(n, dtype=dtype, device=torch_device) for n in (5, 9001, 64)]
    assert total(tensors) == 0
    tensors[1][at] = wrong
    assert total(tensors) == pytest.approx(exact(tensors), rel=tolerance, nan_ok=True)


def test_gradients_that_autograd_gives_no_memory_count_as_zeros(torch_device, tolerance):
    p, q = (torch.ones(5, device=torch_device, requires_grad=True) for _ in range(2))
    torch.cat([p, q]).sgn().sum().backward()
    assert (p.grad.data_ptr(), q.grad.data_ptr()) == (0, 20)
    assert total([p.grad, q.grad, p.detach()]) == pytest.approx(5)


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("sparse", [torch.Tensor.to_sparse, torch.Tensor.to_sparse_csr])
def test_any_mix_of_tensors(torch_device, sparse):
    x = torch.arange(24.0, device=torch_device).view(4, 6)
    dense = [x, x.T, x[:, ::2], x[0, 1].expand(9000), x.half(), x.double(), x * 1j, x.cpu()]
    dense.append(torch.nn.Parameter(x))
    assert total(dense[:-1]) == pytest.approx(exact(dense[:-1]), rel=1e-3)
    assert total([*dense, sparse(x), x.to("meta")]) == pytest.approx(exact(dense), rel=1e-3)
    assert squares.sums_of_squares([sparse(x)]) == squares.sums_of_squares([]) == []


@pytest.mark.parametrize(
    ("flawed", "complaint"),
    [
        (lambda tensors: tensors[0].double().square().sum(), "a wrong sum"),
        (lambda tensors: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_torch_stands_in_for_a_kernel_that_fails_its_selftest(
    torch_device, monkeypatch, caplog, request, flawed, complaint
):
    monkeypatch.setattr(squares, "_has_kernels", lambda device: True)
    monkeypatch.setattr(squares, "_compile", lambda device, dtype: flawed)
    squares._kernel.cache_clear()
    request.addfinalizer(squares._kernel.cache_clear)
    tensors = [torch.ones(n, device=torch_device) for n in (9, 16)]
    assert total(tensors) == total(tensors) == 25
    assert caplog.text.count(complaint) == 1


@pytest.mark.filterwarnings("ignore:Step .* had")
@pytest.mark.parametrize("set_to_none", [True, False])
def test_a_huge_gradient_is_recovered_and_no_fault_reaches_the_table(
    torch_device, tolerance, set_to_none
):
    model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.SiLU()).to(torch_device)
    x, gradients = torch.randn(4, 8, device=torch_device), []
    in_copies = Fault(op="_to_copy", kind="nan")
    huge = Fault(op="silu_backward", kind="offset", size=1e6, strikes=1)

    def work():
        (loss := model(x).sum()).backward()
        return loss

    with corechecker.protect(model, every=100, gemm="vendor") as checker:
        for faults in [], [in_copies], [huge]:
            model.zero_grad(set_to_none)
            with inject(*faults):
                checker.run(work)
            gradients.append(model[0].weight.grad.clone())
    assert checker.report().steps_rerun == checker.report().steps_recovered == 1
    assert torch.equal(gradients[0], gradients[2])
