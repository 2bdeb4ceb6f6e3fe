"""The host's time that checking adds, to whole steps and to each GEMM. Needs no GPU.

    python kernels/host_time.py [--json]

The models have their real layers at widths of 16, so that an op costs about what its dispatch and
launch would. All of corechecker's host code runs, with the kernels of a full-size
model. Only the driver does nothing, so a real one adds its own time to each launch. Times are this
thread's CPU time, and each checked step is compared with an unprotected one just before it.
"""

import argparse
import contextlib
import ctypes
import gc
import json
import logging
import os
import statistics
import sys
import warnings
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from time import thread_time
from typing import Any
from unittest import mock

import torch
import transformers
import triton
from torch import nn

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

import corechecker
from corechecker.checker import profile_next
from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.ledger import Ledger
from corechecker.datatypes.tiling import Tiling
from corechecker.devices import INTERPRET, fingerprints
from corechecker.kernels import layout
from corechecker.launch import gemm
from corechecker.launch.fingerprint import Fingerprinter
from corechecker.runtime import device_registry
from corechecker.runtime.inventory import Inventory
from corechecker.runtime.router import ROUTER
from corechecker.runtime.step_rerun import INVENTORY_EVERY
from eval.arguments import at_least
from eval.models import MODELS, checkpointing, usual_attention
from scripts.recompute_bytes import recompute_bytes
from scripts.shapes import MODEL_NAMES
from tools.offline import OfflineDevice, checking_on
from tools.stub_cuda import StubDriver

WIDTHS = {
    "hidden_size": 16,
    "intermediate_size": 32,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "vocab_size": 32,
}
TOKENS, WARM_STEPS, PROFILING_STEPS, SWAPS = 16, 3, 3, 21
LINEARS, LINEAR_WIDTH = 7, 1024
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD = -1, -3


def seconds(run: Callable[[], object]) -> float:
    started = thread_time()
    run()
    return thread_time() - started


def python_calls(run: Callable[[], object]) -> int:
    """Unlike a time, this does not depend on the machine."""
    events: list[str] = []
    sys.setprofile(lambda frame, event, _: events.append(event))
    try:
        run()
    finally:
        sys.setprofile(None)
    return events.count("call")


def one_gemm(driver: StubDriver, rounds: int) -> dict[str, float]:
    """Both passes through a stack of linears, less the same through unprotected 2 x 2 ones."""

    def stack(width: int) -> tuple[nn.Module, Callable[[], object]]:
        linears = (nn.Linear(width, width, False, dtype=torch.bfloat16) for _ in range(LINEARS))
        model = nn.Sequential(*linears)
        x = torch.zeros(width, width, dtype=torch.bfloat16, requires_grad=True)
        inputs = [x, *model.parameters()]
        return model, lambda: torch.autograd.grad(model(x), inputs, x)

    def microseconds(passes: Callable[[], object]) -> float:
        passes()  # compiles
        return 1e6 * statistics.median(seconds(passes) for _ in range(rounds)) / (3 * LINEARS)

    unprotected = microseconds(stack(2)[1])
    model, passes = stack(LINEAR_WIDTH)
    with checking_on(OfflineDevice(90, driver), model):
        checked = microseconds(passes)
    return {"added": checked - unprotected, "checked": checked, "unprotected": unprotected}


class _FullSizeDevice(OfflineDevice):
    def tiling_for(self, gemm: Gemm) -> Tiling:
        fused = self.fused_tilings(gemm.precision)
        return fused["large"] if fused and gemm.is_fusable else super().tiling_for(gemm)

    def drain(self) -> Ledger:
        self._buffers.totals[layout.COMPUTED.value] = self.launcher.tiles_queued
        return super().drain()


@contextlib.contextmanager
def as_at_full_size(driver: StubDriver) -> Iterator[None]:
    """Has ``protect`` launch its GEMMs and fingerprints for CPU tensors, as it would on a GPU."""
    device = _FullSizeDevice(90, driver)
    kernels = Fingerprinter(device.launcher.runner, device.torch_device, len(device.sms))
    with (
        mock.patch.object(device_registry, "open_device", return_value=device),
        mock.patch.object(gemm, "NARROW", 0),
        mock.patch.object(fingerprints, "_kernels", {None: kernels}.get),
        mock.patch.dict(os.environ, {INTERPRET: "1"}),  # which sends CPU tensors to those kernels
    ):
        yield


def narrow_model(name: str) -> Any:
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(**MODELS[name]["config"] | WIDTHS)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.set_attn_implementation(usual_attention(model))
    return model.train()


def whole_steps(model: Any, steps: int) -> dict[str, float]:
    """Of the default options. The mean includes the profiling step at its share."""
    ids = torch.randint(WIDTHS["vocab_size"], (1, TOKENS))

    def unprotected() -> None:
        model(input_ids=ids, labels=ids, use_cache=False).loss.backward()

    def checked() -> None:
        with checker.step():
            unprotected()

    def pair(measure: Callable[[Callable[[], None]], float]) -> tuple[float, float]:
        """What an unprotected step takes, and what a checked one adds."""
        ROUTER.hold(False)
        model.zero_grad()
        before = measure(unprotected)
        ROUTER.hold(True)  # as between two checked steps
        model.zero_grad()
        return before, measure(checked) - before

    with corechecker.protect(model) as checker:
        for _ in range(WARM_STEPS):
            pair(seconds)
        gemms = checker.report().gemms_checked / WARM_STEPS
        gc.collect()  # the set-up's garbage. Collections that the steps bring about are counted.
        usual = [pair(seconds) for _ in range(steps)]
        _, calls = pair(python_calls)
        profiling = []
        for _ in range(PROFILING_STEPS):
            cycle = profile_next(checker)
            profiling.append(pair(seconds))
    base, added = map(statistics.fmean, zip(*usual, strict=True))
    low, _, high = statistics.quantiles((extra / before for before, extra in usual), n=4)
    profiled = statistics.median(extra / before for before, extra in profiling)
    ratio = (added / base * (cycle - 1) + profiled) / cycle
    return {
        "added_over_unprotected": ratio,
        "lower_quartile": low,
        "upper_quartile": high,
        "profiling_step": profiled,
        "unprotected_ms": 1e3 * base,
        "gemms": gemms,
        "added_us_per_gemm": 1e6 * ratio * base / gemms,
        "added_python_calls": calls,
    }


def trigger(model: Any, steps: int) -> dict[str, float]:
    """What being ready for a rerun adds to a healthy step, which here is an unchecked one.

    That is too little for a difference of two steps, so each step's passes are taken out of it.
    The gradients' norm is the trainer's, or else our own. The inventory counts at its share.
    """
    ids, inside, norm = torch.randint(WIDTHS["vocab_size"], (1, TOKENS)), [0.0], torch.ones(())

    def work() -> Any:
        started = thread_time()
        (loss := model(input_ids=ids, labels=ids, use_cache=False).loss).backward()
        loss = loss.detach()  # the graph is freed here, as in an unprotected step
        inside[0] = thread_time() - started
        return loss

    def without(checker: corechecker.Checker) -> None:
        with checker.step():
            work()

    def added(step: Callable[[corechecker.Checker], object]) -> float:
        shares = []
        with corechecker.protect(model, every=10**6) as checker:
            without(checker)  # the first step is checked
            for _ in range(WARM_STEPS + steps):
                model.zero_grad()
                shares.append(seconds(lambda: step(checker)) / inside[0] - 1)
        assert not checker.report().steps_rerun
        return statistics.median(shares[WARM_STEPS:])

    def inventory() -> float:
        earlier = Inventory(model)
        work()
        return seconds(lambda: Inventory(model, earlier)) / inside[0]

    base = added(without)
    base -= statistics.median(inventory() for _ in range(PROFILING_STEPS)) / INVENTORY_EVERY
    return {
        "trigger_percent": 100 * (added(lambda each: each.run(work, clip=lambda: norm)) - base),
        "trigger_percent_own_norm": 100 * (added(lambda each: each.run(work)) - base),
    }


def one_token(model: Any, steps: int) -> dict[str, float]:
    """``generate`` in ``checker.inference()``. Entering and leaving are shared among its tokens."""
    ids = torch.randint(WIDTHS["vocab_size"], (1, TOKENS))

    def unprotected() -> None:
        model.generate(ids, do_sample=False, min_new_tokens=TOKENS, max_new_tokens=TOKENS)

    def checked() -> None:
        with checker.inference():
            unprotected()

    with corechecker.protect(model.eval()) as checker:
        pairs = [(seconds(unprotected), seconds(checked)) for _ in range(WARM_STEPS + steps)]
    model.train()
    base, whole = map(statistics.median, zip(*pairs[WARM_STEPS:], strict=True))
    return {
        "token_unprotected_ms": 1e3 * base / TOKENS,
        "token_added_over_unprotected": whole / base - 1,
    }


def swap_ms() -> float:
    """Putting our kernels in and taking them out, as around a checked step among unchecked ones."""
    return 1e3 * statistics.median(
        seconds(lambda: ROUTER.hold(True)) + seconds(lambda: ROUTER.hold(False))
        for _ in range(SWAPS)
    )


def measure(models: list[str], steps: int, rounds: int) -> dict[str, Any]:
    """Each figure of whole steps is a table by model."""
    torch.set_num_threads(1)
    torch.backends.mkldnn.enabled = False  # type: ignore[assignment]  # it would pad the baseline
    torch.set_flush_denormal(True)  # the GEMMs leave their outputs unwritten
    warnings.filterwarnings("ignore", "The value of the smallest subnormal")
    logging.getLogger("corechecker").disabled = True
    # Keep freed memory, as CUDA's allocator does.
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, 2**30)
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**25)
    driver = StubDriver()
    triton.runtime.driver.set_active(driver)
    gemm_us = one_gemm(driver, rounds)  # first, before the models fill the heap
    figures: dict[str, Any] = {}
    checkpointed: dict[str, Any] = {}
    with as_at_full_size(driver):
        for name in models:
            model = narrow_model(name)
            for tables, setup in (figures, contextlib.nullcontext), (checkpointed, checkpointing):
                with setup(model):
                    for figure, value in whole_steps(model, steps).items():
                        tables.setdefault(figure, {})[name] = value
            others = trigger(model, steps) | one_token(model, max(1, steps // 6))
            for figure, value in others.items():
                figures.setdefault(figure, {})[name] = value
    read = {name: recompute_bytes(name) for name in models}
    checkpointed["recompute_gb"] = {name: read[name].later_steps / 1e9 for name in models}
    checkpointed["recompute_gb_first_step"] = {name: read[name].first_step / 1e9 for name in models}
    return figures | {
        "checkpointing": checkpointed,
        "gemm_us": gemm_us,
        "swap_ms": swap_ms(),
        "versions": {"torch": torch.__version__, "triton": triton.__version__},
    }


def describe(figures: Mapping[str, Any], indent: str = "") -> Iterator[str]:
    def text(value: object) -> str:
        return f"{value:.2f}".removesuffix(".00") if isinstance(value, float) else str(value)

    for name, value in figures.items():
        if not isinstance(value, dict):
            yield f"{indent + name:32}{text(value)}"
        elif any(isinstance(each, dict) for each in value.values()):
            yield from (name, *describe(value, "  "))
        else:
            yield f"{indent + name:32}" + "  ".join(f"{k} {text(v)}" for k, v in value.items())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    dense = [name for name in MODEL_NAMES if "num_experts" not in MODELS[name]["config"]]
    add = parser.add_argument
    add("--models", nargs="+", choices=dense, default=["llama3.2-1b", "gemma3-1b"])
    add("--steps", type=at_least(2), default=30, help="the pairs of steps for each figure")
    add("--rounds", type=at_least(1), default=1000, help="for the figure of one GEMM")
    add("--json", action="store_true", help="print the figures as one JSON object")
    options = parser.parse_args()
    figures = measure(options.models, options.steps, options.rounds)
    print(json.dumps(figures) if options.json else "\n".join(describe(figures)))


if __name__ == "__main__":
    main()
