"""A GPU is used only once its kernels have passed the self-test."""

import pytest
import torch

from corechecker import CheckError
from corechecker.datatypes.fault import Fault, arm
from corechecker.devices import open_device
from corechecker.devices.simulated import arithmetic
from corechecker.devices.simulated import device as simulated
from corechecker.diagnostics import selftest


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without a GPU")
def test_a_cuda_tensor_never_falls_back_to_the_simulator():
    with pytest.raises(CheckError, match="cannot start on cuda:0"):
        open_device(torch.device("cuda", 0))


def now_and_then_an_ulp_more(acc, gemm, region, finish=arithmetic.finish):
    return finish(acc, gemm, region) * (1 + 2**-23 * (torch.rand_like(acc) < 0.01))


@pytest.mark.parametrize(
    ("sabotage", "complaint"),
    [
        ((arithmetic, "finish", lambda acc, gemm, torch_device: acc * 2), "products match torch"),
        ((arithmetic, "finish", now_and_then_an_ulp_more), "agree bit for bit"),
        ((simulated, "fingerprint", lambda tile: 0), "planted fault"),
    ],
)
def test_a_gpu_that_fails_on_every_sm_is_never_used(monkeypatch, sabotage, complaint):
    """The simulated device stands in for the GPU, with one part broken."""
    device = open_device(torch.device("cpu"))
    ((variant,),) = selftest.suites(device, "fp32")
    selftest._failures.cache_clear()
    with monkeypatch.context() as broken:
        broken.setattr(*sabotage)
        broken.setattr(selftest, "ROUNDS", 2)
        with pytest.raises(CheckError, match=complaint):
            selftest.require(device, variant)
    with pytest.raises(CheckError, match=complaint):
        selftest.require(device, variant)
    selftest._failures.cache_clear()


@pytest.mark.parametrize(
    "fault", [{"bit": 0}, {"site": "output", "bit": 3}, {"bit": 28, "rate": 0.7}]
)
def test_a_failure_that_one_sm_explains_names_it(fault):
    cpu = torch.device("cpu")
    variant = selftest.suites(open_device(cpu), "bf16")[1][-1]
    results = selftest.run(cpu, [variant], arm(Fault(sm=41, **fault)))
    assert {result.faulty_sms for result in results if result.failure} == {(41,)}
