"""A plain mm that has been seen takes a shorter path, which must do all that the first one did."""

import _thread
import ast
import gc
import inspect
import logging
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import triton
import triton.language as tl
from torch import nn

from corechecker.devices import base
from corechecker.diagnostics.evidence import Collector
from corechecker.launch import arguments, runners
from corechecker.runtime.router import ROUTER
from tools.offline import IdleRunner, OfflineDevice, checking_on


class Recorder(IdleRunner):
    """Notes each launch's kernel and grid, and its operands' addresses and call number."""

    def __init__(self):
        super().__init__()
        self.launched = []

    def bind(self, kernel, blocks, stream, values):
        def launch():
            slots = arguments.USUAL_SLOTS.unpack_from(self.slots)
            self.launched.append((kernel, blocks, stream, slots))
            return 0

        return launch


@pytest.fixture
def device():
    device = OfflineDevice(90)
    device.launcher.runner, device.audit_chance, device.short = Recorder(), 0, []
    checked_mm = device.checked_mm
    device.checked_mm = lambda *given: device.short.append(given[-1]) or checked_mm(*given)
    return device


def half(*shape):
    return torch.empty(shape, dtype=torch.bfloat16)


def test_both_paths_launch_the_same_and_name_the_same_layers(device):
    model = nn.Sequential(*(nn.Linear(2048, 2048, False, dtype=torch.bfloat16) for _ in range(2)))
    x, runs = half(1024, 2048).requires_grad_(), []
    for known_mm in (lambda a, b, bound=None: None, None):
        device.launcher.forget_bound()
        vars(device.launcher).pop("known_mm", None)
        if known_mm:
            device.launcher.known_mm = known_mm
        with checking_on(device, model):
            torch.autograd.grad(model(x), [x, *model.parameters()], x)
            calls = ROUTER._step.calls
        launched, device.launcher.runner.launched = device.launcher.runner.launched, []
        kept = arguments.CALL, arguments.OPENING
        runs.append((calls, [(*each[:3], [each[3][i] for i in kept]) for each in launched]))
    assert device.short == [1, 4, 5]
    assert runs[0] == runs[1]
    assert [call.module for call in calls] == [model[i] for i in (0, 1, 1, 1, 0, 0)]


def test_it_passes_the_tensors_of_this_call_and_keeps_its_evidence(device, monkeypatch, tmp_path):
    kept = []
    monkeypatch.setattr(Collector, "wants", lambda *_: True)
    monkeypatch.setattr(Collector, "capture", lambda _, device, *rest, **place: kept.append(rest))
    with checking_on(device, nn.Identity()):
        ROUTER._step._evidence.folder = tmp_path
        half(64, 32) @ half(32, 48)
        a, b = half(64, 32), half(32, 48)
        out = a @ b
    assert (out.shape, out.dtype, out.is_contiguous()) == ((64, 48), a.dtype, True)
    gemm, call = kept[-1]
    addresses = tuple(x.data_ptr() for x in (a, b, out))
    assert device.launcher.runner.launched[-1][3][:3] == addresses
    assert (tuple(x.data_ptr() for x in (gemm.a, gemm.b, gemm.out)), call) == (addresses, 1)
    assert device.short == [1]


def test_any_difference_in_the_operands_takes_the_long_path(device):
    with checking_on(device, nn.Identity()):
        b = half(32, 48)
        for a in half(64, 32), half(32, 64).T, half(2049)[1:].view(64, 32), half(65, 32):
            a @ b
        half(64, 32).half() @ b.half()
        with pytest.raises(RuntimeError, match="same dtype"):
            half(64, 32) @ b.half()
        device.launcher.runner.stream = lambda: 7
        half(64, 32) @ b
        assert len(ROUTER._step.gemms) == 6
    assert device.short == []


def test_inference_tensors_take_it_too(device):
    with checking_on(device, nn.Identity()):
        weight = half(2048, 2048).requires_grad_()
        with torch.inference_mode():
            x = half(1024, 2048)
            for _ in range(2):
                x @ weight
    assert device.short == [1]


def test_it_works_on_a_thread_with_no_python_frame_as_cudas_backward_is(device):
    with checking_on(device, nn.Identity()):
        a, b = half(64, 32), half(32, 48)
        a @ b
        _thread.start_new_thread(torch.mm, (a, b))
        for _ in range(3000):
            time.sleep(0 if device.short else 0.01)
    assert device.short == [1]


def test_a_long_compilation_is_announced_once(monkeypatch, caplog):
    monkeypatch.setattr(runners, "SECONDS_IN_SILENCE", 0)
    runners._announce.cache_clear()
    with caplog.at_level(logging.INFO, "corechecker"):
        for _ in range(2):
            with runners._announced():
                for _ in range(1000):
                    time.sleep(0 if runners._announce.cache_info().currsize else 0.01)
    assert caplog.text.count("is compiling its kernels") == 1


@triton.jit
def broken_kernel(x, FAILS: tl.constexpr):  # noqa: N803
    tl.static_assert(not FAILS)
    tl.store(x, 1)


def test_a_failed_compilation_spoils_no_later_one():
    device, x = OfflineDevice(90), runners.Pointer(torch.int32)
    compile_all = device.launcher.runner.compile
    with device.current():
        with pytest.raises(triton.CompilationError):
            compile_all(
                [runners.KernelVariant(broken_kernel, (x, fails), {}) for fails in (True, False)]
            )
        assert compile_all([runners.KernelVariant(broken_kernel, (x, False), {})])[0].asm["cubin"]
        broken_kernel[(1,)](torch.zeros(1), False)  # a user's own, in the usual way
    assert gc.isenabled()


def test_garbage_with_finalizers_does_not_break_the_threads_that_compile(monkeypatch):
    """In Python 3.11, a finalizer that runs within ``ast.parse`` lets in another that parses."""

    class Garbage:
        def __del__(self):
            time.sleep(1e-4)

    def parse_often(depth):
        if depth:
            return parse_often(depth - 1)
        for _ in range(100):
            cycle = []
            cycle += [cycle, Garbage()]
            del cycle
            ast.parse(inspect.getsource(runners))
        return None

    def compile_in_threads(variants):
        with ThreadPoolExecutor(3) as threads:
            list(threads.map(parse_often, range(3)))
        return []

    monkeypatch.setattr(runners, "_compile_in_threads", compile_in_threads)
    assert OfflineDevice(90).launcher.runner.compile([]) == []


def test_a_fused_kernel_that_does_not_compile_is_given_up(device, monkeypatch, caplog):
    def compile_all(variants):
        if any("fused" in variant.kernel.__name__ for variant in variants):
            raise TypeError("a newer Gluon")
        return [variant.kernel for variant in variants]

    monkeypatch.setattr(base, "_said", set())
    device.launcher.runner.compile = compile_all
    with checking_on(device, nn.Identity()):
        half(256, 64) @ half(64, 256), half(512, 64) @ half(64, 256)
    names = [kernel.__name__ for kernel, *_ in device.launcher.runner.launched]
    assert names == ["encode_kernel", "expect_kernel", "product_kernel", "replay_kernel"] * 2
    assert caplog.text.count("a newer Gluon") == 1
