"""What only a GPU can show."""

import pytest
import torch
from torch import nn

import corechecker
from corechecker.devices import open_device
from corechecker.devices.fingerprints import fingerprint
from corechecker.faults import Fault, inject
from tests.contract.support import PRECISIONS, assert_accurate, judge, random_gemm

pytestmark = pytest.mark.gpu


@pytest.fixture
def x(torch_device):
    if torch_device.type != "cuda":
        pytest.skip("needs a GPU")
    return torch.randn(2048, 2048, dtype=torch.bfloat16, device=torch_device)


def test_gemm_checks_and_fingerprints_never_sync_the_host(x, tmp_path):
    with corechecker.protect(nn.Identity(), run_dir=tmp_path) as checker, checker.step():
        x @ x  # the self-test does
        torch.cuda.set_sync_debug_mode("error")
        try:
            fingerprint(x @ x), fingerprint(x.T)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert checker.report().gemms_checked == 2


def test_graph_capture_runs_as_before_and_is_listed(x):
    expected, graph = x @ x, torch.cuda.CUDAGraph()
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        x @ x
        with torch.cuda.graph(graph):
            y = x @ x
    graph.replay()
    assert torch.equal(y, expected)
    assert checker.report().unchecked == {"mm": 1}


def test_a_fingerprint_in_a_graph_starts_afresh_at_each_replay(x):
    expected, graph = fingerprint(x), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        captured = fingerprint(x)
    graph.replay()
    graph.replay()
    assert captured == expected


def test_gemms_on_several_streams(x):
    streams, results = [torch.cuda.Stream() for _ in range(3)], []
    torch.cuda.synchronize()
    with corechecker.protect(nn.Identity(), on_fault="continue") as checker:
        with checker.step():
            healthy = x @ x
        with inject(Fault(sm=open_device(x.device).sms[5], bit=30)), checker.step():
            for stream in streams * 4:
                with torch.cuda.stream(stream):
                    results.append(x @ x)
    assert checker.report().findings
    assert all(torch.equal(result, healthy) for result in results)


def test_out_dtype_overload(x):
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        y = torch.mm(x, x, out_dtype=torch.float32)
    torch.testing.assert_close(y, x.float() @ x.float(), rtol=1e-4, atol=1e-2)
    assert checker.report().gemms_checked == 1


def test_fp8_and_a_stray_cpu_gemm_are_listed(x):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("needs FP8")
    one, fp8 = torch.ones((), device=x.device), x.to(torch.float8_e4m3fn)
    with corechecker.protect(nn.Linear(1, 1, device=x.device)) as checker, checker.step():
        x @ x
        torch._scaled_mm(fp8, fp8.T, one, one, out_dtype=torch.bfloat16)
        torch.ones(2, 2) @ torch.ones(2, 2)
    assert checker.report().unchecked == {"_scaled_mm": 1, "mm": 1}
    assert not checker.report().simulated


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_deep_product_stays_within_the_truncation_bound(x, device, precision):
    gemm = random_gemm(device, precision, (1, 256, 256, 131072))
    gemm.a.abs_().mul_(2**-4)  # all terms of one sign: the worst case for truncation
    gemm.b.abs_().mul_(2**-4)
    device.checked_gemm(gemm, 0)
    assert_accurate(device, gemm)
    assert judge(device)[0] == []
