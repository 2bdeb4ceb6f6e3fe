"""Times GEMMs on a GPU, for the kernel benchmark and the tuner."""

import statistics
import sys
import time
from collections.abc import Callable

import torch

from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.tiling import Tiling, choose_tiling
from corechecker.devices import Device, open_device

REPEATS = 7

PARTIAL = 3
"""The exit status of a measurement that found nothing wrong, but could not be finished."""

REHEARSE = "a tiny run without a GPU, which measures nothing"

Timer = Callable[[Callable[[], object]], float]


def open_gpu(*, rehearse: bool = False) -> Device:
    """With audits off, which would make one call in many slow. Exits 2 if there is none.

    A rehearsal gets the CPU's device in its place.
    """
    if not (rehearse or torch.cuda.is_available()):
        print("torch sees no GPU, and nothing else can be timed.", file=sys.stderr)
        sys.exit(2)
    device = open_device(torch.device("cpu") if rehearse else torch.device("cuda", 0))
    device.audit_chance = 0
    return device


def gpu_microseconds(function: Callable[[], object]) -> float:
    """The median time on the GPU, with a cold L2 cache and the host's time hidden."""
    function()  # compiles
    # Overwriting this empties the cache, and lasts long enough for the host to queue the launches.
    blocker = torch.empty(2**30, dtype=torch.uint8, device="cuda")
    spans = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(REPEATS)]
    for start, end in spans:
        blocker.zero_()
        start.record()
        function()
        end.record()
    torch.cuda.synchronize()
    return 1000 * statistics.median(float(start.elapsed_time(end)) for start, end in spans)


def rehearsed_microseconds(function: Callable[[], object]) -> float:
    """One call on the host's clock, which says nothing about a GPU."""
    started = time.perf_counter()
    function()
    return 1e6 * (time.perf_counter() - started)


def vendor_product(gemm: Gemm) -> torch.Tensor:
    if gemm.ragged == "none":
        return gemm.a[0] @ gemm.b[0] if len(gemm.a) == 1 else gemm.a @ gemm.b
    b = gemm.b if gemm.ragged == "rows" else gemm.b[0]
    return torch.nn.functional.grouped_mm(gemm.a[0], b, offs=gemm.offsets)


def general(device: Device, gemm: Gemm) -> Tiling | None:
    """The tiling for ``checked_product`` that keeps a GEMM off the fused path."""
    if not device.tiling_for(gemm).fused:
        return None
    return choose_tiling(device.tilings(gemm.precision), gemm.shape, gemm.ragged, len(device.sms))


def checked_product(device: Device, gemm: Gemm, tiling: Tiling | None = None) -> None:
    with device.stages(gemm, tiling) as stages:
        stages.checksum(())
        stages.product((), check=True)
        stages.replay((), 0)


def is_right(device: Device, gemm: Gemm) -> bool:
    """Whether the last product matches the vendor's everywhere, and none needed a replay."""
    ledger, theirs = device.drain(), vendor_product(gemm)
    ours = gemm.out[0] if theirs.dim() == 2 else gemm.out
    allowed = theirs.abs().max() * 2**-6
    quiet = not (ledger.replayed or ledger.unwitnessed or ledger.miscounted)
    return quiet and bool((ours - theirs).abs_().max() <= allowed)
