"""Which calls are checked, listed or left to torch, on which thread and device."""

import multiprocessing
import sys
import threading
import types

import pytest
import torch
from torch import nn

import corechecker
from corechecker.datatypes.ops import OpKind
from corechecker.devices.simulated import arithmetic
from corechecker.devices.simulated import device as simulated
from corechecker.faults import Fault, inject
from corechecker.intercept import table
from corechecker.intercept.hooks import Check, Hook
from corechecker.intercept.kernel_call import ExtensionCall
from corechecker.runtime.device_registry import DeviceRegistry
from tests.support import FAULT, one_gemm


def test_gemms_on_other_threads_are_checked():
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        threads = [threading.Thread(target=one_gemm) for _ in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert checker.report().gemms_checked == 4


def test_a_worker_forked_inside_a_step_runs_torchs_kernels(monkeypatch):
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        one_gemm()
        monkeypatch.setattr(arithmetic, "accumulate", None)
        worker = multiprocessing.get_context("fork").Process(
            target=lambda: torch.eye(2) @ torch.eye(2)
        )
        worker.start()
        worker.join()
    assert worker.exitcode == 0


def fp8_product():
    x, one = torch.ones(16, 16).to(torch.float8_e4m3fn), torch.ones(())
    return torch._scaled_mm(x, x.T, one, one, out_dtype=torch.float32)


UNCHECKED = {
    "mm": lambda: torch.ones(4, 4).double() @ torch.ones(4, 4).double(),
    "_int_mm": lambda: torch._int_mm(*[torch.ones(32, 32, dtype=torch.int8)] * 2),
    "_scaled_mm": fp8_product,
    "mv": lambda: torch.ones(4, 4) @ torch.ones(4),
    "addbmm": lambda: torch.addbmm(torch.ones(4, 4), torch.ones(2, 4, 4), torch.ones(2, 4, 4)),
    "convolution": lambda: nn.functional.conv1d(torch.ones(1, 2, 8), torch.ones(2, 2, 3)),
    "_scaled_dot_product_flash_attention_for_cpu": lambda: (
        nn.functional.scaled_dot_product_attention(*[torch.ones(1, 2, 8, 8)] * 3)
    ),
}


@pytest.mark.parametrize("op", UNCHECKED)
def test_what_cannot_be_checked_runs_as_before_and_is_listed(op):
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        one_gemm()
        result = UNCHECKED[op]()
    assert torch.equal(result, UNCHECKED[op]())
    assert (checker.report().gemms_checked, checker.report().unchecked) == (1, {op: 1})


def test_an_extensions_op_is_listed_once_it_is_defined():
    with corechecker.protect(nn.Identity()) as checker:
        with checker.step():
            one_gemm()

        @torch.library.custom_op("flash_attn::_flash_attn_forward", mutates_args=())
        def attention(q: torch.Tensor) -> torch.Tensor:
            return q + 1

        with checker.step():
            attention(one_gemm())
    assert checker.report().unchecked == {"_flash_attn_forward": 1}


def test_products_of_nothing_are_neither_checked_nor_listed():
    with corechecker.protect(nn.Identity()) as checker, checker.step():
        one_gemm()
        assert (torch.ones(0, 3) @ torch.ones(3, 2)).shape == (0, 2)
        assert torch.equal(torch.ones(2, 0) @ torch.ones(0, 2), torch.zeros(2, 2))
    assert (checker.report().gemms_checked, checker.report().unchecked) == (1, {})


@pytest.mark.parametrize(
    "call",
    [
        lambda x: torch.mm(x, x[:3]),
        lambda x: torch.mm(x, x.bfloat16()),
        lambda x: torch.mm(x, x[0]),
        lambda x: torch.mm(x, x, out=x.bfloat16()),
        lambda x: torch.bmm(x.expand(2, 4, 4), x.expand(3, 4, 4)),
        lambda x: torch.addmm(x[:3], x, x),
        lambda x: torch.addmm(x.bfloat16(), x, x),
        lambda x: x[:1].clone().addmm_(x, x),
        lambda x: torch._grouped_mm(x, x.expand(2, 4, 4)),
    ],
)
def test_an_invalid_call_gets_torchs_own_error(call):
    with pytest.raises(RuntimeError) as expected:
        call(torch.ones(4, 4))
    checker = corechecker.protect(nn.Identity())
    with pytest.raises(RuntimeError) as caught, checker.step():
        call(torch.ones(4, 4))
    assert str(caught.value) == str(expected.value)


def test_one_process_over_two_devices(monkeypatch):
    """Two simulated GPUs stand in: the one with the narrow layers is sound."""
    gpus = {torch.device("cuda", n): simulated.SimulatedDevice(n) for n in range(2)}
    sound, faulty = gpus.values()
    checked_gemm = sound.checked_gemm
    monkeypatch.setattr(sound, "checked_gemm", lambda gemm, call, _: checked_gemm(gemm, call))

    def ready_for(devices, gemm, faults):
        devices.update(gpus)
        return faulty if 48 in gemm.shape else sound

    monkeypatch.setattr(DeviceRegistry, "ready_for", ready_for)
    model = nn.Sequential(nn.Linear(16, 16), nn.Linear(16, 48))
    checker = corechecker.protect(model, on_fault="continue")
    with checker, inject(FAULT), checker.step():
        model(torch.randn(1056, 16)).sum().backward()
    report = checker.report()
    assert {(f.device, f.sm, f.layer) for f in report.findings} == {("simulated-1", 17, "1")}
    assert (report.faulty_sms, report.gemms_checked) == ({"simulated-1": [17]}, 5)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_one_process_over_two_gpus():
    model = nn.ModuleList(nn.Linear(4096, 4096, device=f"cuda:{n}") for n in range(2))
    checker = corechecker.protect(model, on_fault="continue")
    with checker, inject(FAULT), checker.step():
        model[1](model[0](torch.randn(4096, 4096, device="cuda:0")).to("cuda:1")).sum().backward()
    assert len({(f.device, f.layer) for f in checker.report().findings if f.layer}) == 2


@pytest.mark.parametrize(("twins", "outcomes"), [(1.0, ["repaired"]), (0, [])])
def test_a_librarys_hook_gives_a_twin_to_a_kernel_that_is_no_matrix_op(
    twins, outcomes, monkeypatch
):
    def wrapper(router, scale):
        return lambda x: router.run_extension(
            ExtensionCall("library::scale", lambda: scale(x), x.device, kind=OpKind.REPEATABLE)
        )

    library = types.SimpleNamespace(scale=lambda x: x * 2)
    monkeypatch.setitem(sys.modules, "library", library)
    monkeypatch.setattr(table, "OTHERS", [Hook(Check("scaling"), "library", "scale", wrapper)])
    x, native = torch.ones(4, 4), library.scale
    checker = corechecker.protect(nn.Identity(), twins=twins, on_fault="continue")
    with checker, inject(Fault(op="library::scale", strikes=1)), checker.step():
        y = library.scale(x @ x)
    report = checker.report()
    assert [f.outcome for f in report.findings if f.check == "twin"] == outcomes
    assert torch.equal(y, x * 8) == bool(outcomes)
    assert (report.gemms_checked, report.unchecked) == (1, {})
    assert library.scale is native


@pytest.mark.parametrize("shape", [(), (5,), (1, 10), (10, 5)])
@pytest.mark.parametrize("twins", [0, 1.0])
def test_in_place_products_keep_torchs_errors(shape, twins):
    def errors():
        u, v, a, b = torch.ones(5), torch.ones(10), torch.ones(5, 3), torch.ones(3, 10)
        calls = {"addr_": (u, v), "addmm_": (a, b), "addbmm_": (a[None], b[None])}
        for name, operands in (calls | {"addmv_": (a.T, u)}).items():
            x = torch.ones(shape)
            try:
                getattr(x, name)(*operands)
            except RuntimeError as error:
                yield str(error)
            yield x.shape

    expected = list(errors())
    with corechecker.protect(torch.nn.Identity(), twins=twins) as checker, checker.step():
        torch.eye(64) @ torch.eye(64)
        assert list(errors()) == expected
