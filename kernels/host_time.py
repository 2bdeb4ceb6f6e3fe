"""The host's time for each checked GEMM, with the launches stubbed. Needs no GPU.

    python kernels/host_time.py

It times the forward and backward pass of a decoder layer's seven linears on CPU tensors. All of
corechecker's host code and Triton's launcher run; only the driver below them does nothing. A real
driver adds its own time to each launch.
"""

import argparse
import ctypes
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path

import torch
import triton
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from scripts.offline import OfflineDevice, checking_on
from scripts.stub_cuda import StubDriver

TOKENS, WIDTH, LINEARS = 1024, 1024, 7  # large enough for the GEMMs to share encodings
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def layer(tokens: int, width: int) -> tuple[nn.Module, Callable[[], float]]:
    """The linears, and a function that runs both passes and returns the µs for each GEMM."""
    linears = (nn.Linear(width, width, bias=False, dtype=torch.bfloat16) for _ in range(LINEARS))
    model = nn.Sequential(*linears)
    x = torch.zeros(tokens, width, dtype=torch.bfloat16, requires_grad=True)
    inputs = [x, *model.parameters()]

    def passes() -> float:
        started = time.perf_counter()
        torch.autograd.grad(model(x), inputs, x)
        return 1e6 * (time.perf_counter() - started) / (3 * LINEARS)

    return model, passes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--rounds", type=int, default=1000)
    rounds = parser.parse_args().rounds
    torch.set_num_threads(1)
    # Keep freed memory, as CUDA's allocator does.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
    _, trivial_passes = layer(2, 2)
    alone = statistics.median(trivial_passes() for _ in range(rounds))

    device = OfflineDevice(90, StubDriver())
    model, passes = layer(TOKENS, WIDTH)
    with device.current(), checking_on(device, model):
        passes()  # compiles
        first = device.launcher.launches
        low, median, high = statistics.quantiles([passes() for _ in range(rounds)], n=4)
    launches = (device.launcher.launches - first) / (3 * LINEARS * rounds)
    print(f"torch {torch.__version__}, Triton {triton.__version__}; µs for each GEMM:")
    print(f"{median:6.1f} checked, in {launches:.2f} launches (quartiles {low:.1f} and {high:.1f})")
    print(f"{alone:6.1f} unprotected, with 2 x 2 matrices: torch's modules, autograd and dispatch")
    print(f"{median - alone:6.1f} added")


if __name__ == "__main__":
    main()
