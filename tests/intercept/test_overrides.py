"""Our kernels in the dispatcher leave torch's behaviour, other threads and memory as they are."""

import ctypes
import gc
import threading

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import corechecker
from tests.checks.support import twinning
from tests.models import tiny, train
from tests.processes import on_ranks


def test_numbers_keep_their_place_in_type_promotion(torch_device):
    half, whole = (
        torch.tensor(1.7, dtype=torch.bfloat16, device=torch_device),
        torch.arange(3).to(torch_device),
    )

    def results():
        return [
            *(half * 2.3, 2.3 / half, 1 - half, half.clone().add_(0.001), half + 1j),
            *(
                whole * 2.5,
                whole / 2,
                whole + True,
                whole.int() * 3,
                2 - whole,
                whole % 2,
                2**whole,
            ),
            *(torch.where(whole > 0, 1, 2.5), whole.clamp(max=1.5), torch.div(7, 2)),
        ]

    with twinning(torch_device):
        checked = results()
    for mine, theirs in zip(checked, results(), strict=True):
        torch.testing.assert_close(mine, theirs, rtol=0, atol=0)


def test_torchs_own_errors_pass_through(torch_device):
    x = torch.ones(4, device=torch_device)
    with twinning(torch_device), pytest.raises(RuntimeError, match="must match the size"):
        x + x[:3]


def test_other_threads_may_compute_while_ops_come_and_go():
    stop, failures = threading.Event(), []

    def compute():
        while not stop.is_set():
            failures.append((torch.ones(3) * 2 + 1).tolist() != [3] * 3)

    thread = threading.Thread(target=compute)
    thread.start()
    try:
        train(model := tiny(layers=1), checker := corechecker.protect(model, twins=0.5), steps=2)
    finally:
        stop.set()
        thread.join()
    assert failures
    assert not any(failures)
    assert not checker.report().findings


def bytes_for_each_checked_step():
    libc = ctypes.CDLL(None)
    fields = [("counts", ctypes.c_size_t * 10)]
    libc.mallinfo2.restype = type("Info", (ctypes.Structure,), {"_fields_": fields})
    model, x, used = torch.nn.Linear(8, 8), torch.randn(4, 8), []
    # Every other step swaps all kernels, and each checked one those that a checkpoint needs.
    with corechecker.protect(model, twins=0, every=2) as checker:
        for _ in range(2):
            for _ in range(200):
                with checker.step():
                    checkpoint(model, x, use_reentrant=False).sum().backward()
            gc.collect()
            counts = libc.mallinfo2().counts
            used.append(counts[4] + counts[7])  # mapped, and allocated from the heap
    return (used[1] - used[0]) / 100


def test_steps_leak_no_native_memory():
    """In a process of its own, where no table of an earlier test's can happen to grow."""
    if not hasattr(ctypes.CDLL(None), "mallinfo2"):
        pytest.skip("needs glibc 2.33")
    assert on_ranks(1, bytes_for_each_checked_step)[0] < 500
