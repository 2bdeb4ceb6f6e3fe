"""Fills Triton's cache on all cores, with the very kernels that later checks will ask for.

Their work goes through the real host code with no kernel run. Each kernel that would have been
compiled is handed to a pool of processes instead.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import json
import multiprocessing
import os
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future, ProcessPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from triton.backends.nvidia import driver as nvidia

from corechecker.datatypes.gemm import DTYPES
from corechecker.devices.kernel_device import CudaDevice, KernelDevice
from corechecker.diagnostics import selftest
from corechecker.launch import runners
from corechecker.launch.fingerprint import INTEGERS, variant_of
from corechecker.launch.runners import Pointer
from eval import overhead
from eval.files import replace_file
from eval.models import random_model
from eval.timing import CONVICTION_ROWS, Guard, Mode, Workload
from scripts import shapes, timing
from scripts.gpu_check import assumptions
from tools.offline import IdleRunner, OfflineDevice, OfflineDriver, checking_on

HOPPER = 90
MOST_OUTER_AXES = 2
"""Of the tensors that a step fingerprints, which have up to four dimensions."""


class NamedVariant(NamedTuple):
    module: str
    kernel: str
    arguments: tuple[Any, ...]
    options: Mapping[str, Any]


def _portable(value: Any) -> Any:
    if hasattr(value, "data_ptr"):
        return Pointer(value.dtype, value.data_ptr() % 16)
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(map(_portable, value))
    return value


class Lister(IdleRunner):
    """Tells ``found`` of each distinct kernel."""

    def __init__(self, found: Callable[[NamedVariant], None]) -> None:
        super().__init__()
        self._found = found
        self._seen: set[str] = set()

    def compile(self, variants: Sequence[runners.KernelVariant]) -> list[Any]:
        for kernel, examples, options in variants:
            arguments = tuple(
                0 if p.do_not_specialize and type(x) is int and abs(x) < 2**31 else _portable(x)
                for p, x in zip(kernel.params, examples, strict=True)
            )
            variant = NamedVariant(kernel.fn.__module__, kernel.fn.__name__, arguments, options)
            if repr(variant) not in self._seen:
                self._seen.add(repr(variant))
                self._found(variant)
        return super().compile(variants)


def compile_variant(variant: NamedVariant, capability: int, *, with_launcher: bool) -> None:
    """Leaves Triton on a driver that has no GPU, so it is for a process of its own."""
    triton.runtime.driver.set_active(OfflineDriver(capability))
    kernel = getattr(importlib.import_module(variant.module), variant.kernel)
    compiled = kernel.warmup(*variant.arguments, grid=(1,), **variant.options)
    if with_launcher and hasattr(nvidia, "make_launcher"):  # Triton 3.6 builds one in C for each
        nvidia.CudaLauncher(compiled.src, compiled.metadata)


def self_test(device: KernelDevice) -> None:
    """The self-test itself would stop at its first product, which nothing computes here."""
    for precision in DTYPES:
        for variant in itertools.chain(*selftest.suites(device, precision)):
            _compile_selftest(device, variant)


def _compile_selftest(device: KernelDevice, variant: selftest.Variant) -> None:
    device.compile_ahead([(variant.tiling, selftest.sample(device, variant))])


def fingerprints(device: KernelDevice) -> None:
    """All variants, or a twin that is due in a timed step would compile its own."""
    all_loads = None, *((size, axes) for size in INTEGERS for axes in range(MOST_OUTER_AXES + 1))
    device.launcher.runner.compile([variant_of(loads) for loads in all_loads])


@contextlib.contextmanager
def _checked_step(device: KernelDevice, model: torch.nn.Module) -> Iterator[None]:
    device.vet = lambda gemm, tiling: _compile_selftest(device, selftest.Variant.of(gemm, tiling))
    with checking_on(device, model):
        yield
    device.drain()


def training_step(device: KernelDevice, name: str) -> None:
    """As the overhead is measured, down to the micro-batches."""
    tiny = device.simulated
    mode = Mode(lambda model: contextlib.nullcontext(Guard(lambda: _checked_step(device, model))))
    sizes = overhead.REHEARSAL_SIZES if tiny else (overhead.BATCH, overhead.TOKENS)
    overhead.warm_workload(random_model(name, device.torch_device, tiny=tiny), *sizes, mode)


def campaign_steps(device: KernelDevice) -> None:
    """Those of faulty-step and of the campaign, and the product that earns a quarantine."""
    torch_device, tiny = device.torch_device, device.simulated
    model = random_model("llama3.2-1b", torch_device, tiny=tiny)
    for attention, batch in ("sdpa", 2), ("eager", 1):
        model.set_attn_implementation(attention)
        Workload(model, batch, 16 if tiny else overhead.TOKENS).step(_checked_step(device, model))
    x = torch.empty(CONVICTION_ROWS, 128, device=torch_device, dtype=torch.bfloat16)
    with _checked_step(device, model):
        torch.mm(x, x.T)


def bench(device: KernelDevice) -> None:
    for case in {use.case for use in shapes.uses(shapes.MODEL_NAMES) + shapes.skinny_uses()}:
        gemm = case.gemm(device.torch_device, fill=False)
        device.unchecked_gemm(gemm)
        timing.checked_product(device, gemm, timing.general(device, gemm))


GROUPS: dict[str, list[Callable[[KernelDevice], object]]] = {
    "first": [
        self_test,
        fingerprints,
        *(functools.partial(training_step, name=name) for name in overhead.DEFAULT_MODELS),
    ],
    "rest": [assumptions.residuals, assumptions.reach, campaign_steps, bench],
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("result", type=Path)
    parser.add_argument("group", choices=GROUPS)
    parser.add_argument("--rehearse", action="store_true", help="list all, and compile the first")
    options = parser.parse_args()
    workers = 1 if options.rehearse else len(os.sched_getaffinity(0))
    variants: list[NamedVariant] = []
    futures: dict[Future[None], NamedVariant] = {}
    result: dict[str, Any] = {"status": "passed", "kernels": 0, "compiled": 0, "errors": []}

    def record(error: BaseException | None, what: object) -> None:
        if error is not None:
            print(f"{what} failed:", *traceback.format_exception(error), file=sys.stderr)
            result["status"] = "failed"
            result["errors"].append(repr(error)[:200])
        replace_file(options.result, json.dumps(result | {"kernels": len(variants)}))

    with ProcessPoolExecutor(workers, multiprocessing.get_context("fork")) as pool:
        pool.submit(int).result()  # forks the workers while this process has not touched CUDA
        device = OfflineDevice(HOPPER) if options.rehearse else CudaDevice(0)
        capability = device.capability

        def submit(variant: NamedVariant) -> None:
            variants.append(variant)
            if not (options.rehearse and futures):
                future = pool.submit(
                    compile_variant, variant, capability, with_launcher=not options.rehearse
                )
                futures[future] = variant

        device.launcher.runner = Lister(submit)
        for work in GROUPS[options.group]:
            try:
                work(device)
                overhead.release_memory()
            except Exception as error:
                record(error, work)
        for future in as_completed(futures):
            result["compiled"] += future.exception() is None
            record(future.exception(), futures[future])
    return 1 if result["errors"] else 0


if __name__ == "__main__":
    sys.exit(main())
