"""What only a GPU can show of the libraries around us."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import CPUOffloadPolicy, fully_shard
from torch.utils.checkpoint import checkpoint

import corechecker
from corechecker.faults import Fault, inject
from corechecker.runtime import checks
from tests.intercept.test_tf32 import fp32_precision

pytestmark = pytest.mark.gpu


@pytest.fixture
def gpu(torch_device):
    if torch_device.type != "cuda":
        pytest.skip("needs a GPU")
    return torch_device


@pytest.fixture
def nccl(gpu):
    dist.init_process_group("nccl", store=dist.HashStore(), rank=0, world_size=1, device_id=gpu)
    yield
    dist.destroy_process_group()


@pytest.mark.parametrize(("m", "n", "k"), [(32, 8192, 1), (1, 512, 512), (512, 1, 512)])
def test_under_tf32_a_thin_product_is_exact_to_fp32(gpu, m, n, k):
    a, b = torch.randn(m, k, device=gpu), torch.randn(k, n, device=gpu)
    exact = a.double() @ b.double()
    with fp32_precision("tf32"), corechecker.protect(nn.Identity()) as checker, checker.step():
        ours = a @ b
    assert (ours - exact).abs().max() < 1e-5 * exact.abs().max()


def test_checked_steps_run_without_inductors_graph_and_the_others_with_it(gpu):
    model = nn.Sequential(*(nn.Linear(256, 256, bias=False) for _ in range(2))).to(gpu)
    x = torch.randn(256, 256, device=gpu)
    graphed, expected = torch.compile(model, mode="reduce-overhead"), model(x)
    with corechecker.protect(model, every=4) as checker:
        for _ in range(9):  # between two checked steps it warms up, records and replays
            model.zero_grad()
            with checker.step():
                (y := graphed(x)).sum().backward()
            torch.testing.assert_close(y, expected, rtol=0.01, atol=0.01)
    assert (checker.report().gemms_checked, checker.report().findings) == (3 * 5, [])
    assert "cuda_graph" not in checker.report().unchecked
    assert torch._inductor.cudagraph_trees.get_manager(gpu.index).roots


def test_an_offloaded_model_gets_twins_on_its_gpu(gpu, nccl):
    model = nn.Sequential(nn.Linear(64, 64), nn.SiLU())
    fully_shard(model, offload_policy=CPUOffloadPolicy())
    with corechecker.protect(model, twins=1.0, on_fault="continue") as checker:
        assert not checker.report().simulated
        with inject(Fault(op="silu", kind="sign", strikes=1)), checker.step():
            model(torch.randn(64, 64, device=gpu)).sum().backward()
    assert [(f.check, f.op) for f in checker.report().findings] == [("twin", "silu")]


def test_nccls_all_reduce_is_seen_inside_a_checkpoint(gpu, nccl, monkeypatch):
    monkeypatch.setattr(checks, "reductions_repeat", lambda gpu: False)
    model, offsets = nn.Linear(64, 64, device=gpu), iter([0.0, 1.0])

    def layer(x):
        dist.all_reduce(offset := torch.full((1,), next(offsets), device=gpu))
        return model(x + offset)

    with corechecker.protect(model) as checker, checker.step():
        x = torch.randn(64, 64, device=gpu, requires_grad=True)
        checkpoint(layer, x * 1, use_reentrant=True).sum().backward()
    assert checker.report().unchecked == {"recompute (allreduce_ does not repeat)": 1}
