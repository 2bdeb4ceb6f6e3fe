"""Measures on a GPU what protection adds to a training step, with random weights.

DIR gets overhead.json, and a copy of eval/results/overhead.csv with the new rows merged in. Both
are written after every mode. The exit status is 1 if a model or a mode failed.
"""

import argparse
import contextlib
import gc
import json
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from corechecker.formats import Format
from eval import provenance, tables, timing
from eval.arguments import at_least, run
from eval.errors import UsageError
from eval.files import claimed, replace_file
from eval.models import MODELS, checkpointing, random_model, usual_attention
from eval.split import splits
from eval.timing import ADDITIONS, MODES, Meter, Workload, compare

FORMAT = Format("corechecker-overhead")

DEFAULT_MODELS = ("llama3.2-1b", "gemma3-1b", "qwen3-1.7b", "gemma2-2b")
BATCH, TOKENS = 8, 1024
REHEARSAL_SIZES = 1, 16
FEWEST_SECONDS = 10
"""With less left, a model could be built and warmed up but not measured."""


SETUPS = PLAIN, ORIGINAL, COMPILED = "plain", "original", "compiled"
"""How the model trains, in the unprotected blocks too."""


def measure_model(model: Any, deadline: float) -> dict[str, Any]:
    """Trains ``model`` until ``deadline`` on the monotonic clock, for a campaign's report."""
    workload = warm_workload(model, BATCH, TOKENS, MODES["every=1"])
    parts = splits(workload, MODES["every=1"])
    return compare(workload, MODES, Meter(model.device), deadline) | {"split_s": parts}


def warm_workload(
    model: Any, batch: int, tokens: int, checked: timing.Mode, accumulation: int = 1
) -> Workload:
    """After a ``checked`` step, and in as few micro-batches as the memory allows."""
    model.set_attn_implementation(usual_attention(model))
    workload = Workload(model, accumulation * batch, tokens)
    workload.micro_batches = accumulation
    while True:
        try:
            workload.step(contextlib.nullcontext())
            # The second step is the first to run beside the optimizer's state.
            with contextlib.suppress(timing.UnmeasurableError), checked.open(model) as guard:
                workload.step(guard.step())
            return workload
        except torch.OutOfMemoryError:
            if workload.micro_batches >= len(workload.ids):
                raise
        workload.micro_batches *= 2
        release_memory()


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def describe(name: str, measured: dict[str, Any]) -> str:
    lines = [
        f"{name}: {measured['unprotected_step_s']['median'] * 1000:.1f} ms unprotected, "
        f"{measured['batch']} x {measured['tokens']} tokens in {measured['micro_batches']} "
        f"micro-batch(es), {measured['attention']} attention"
    ]
    for mode, result in measured["modes"].items():
        lines.append(
            "  {mode:16} {median:+.2%} ({lowest:+.2%} to {highest:+.2%} in {blocks} block(s)), "
            "{memory:+.0f} MiB".format(
                mode=mode, memory=result["extra_peak_bytes"] / 2**20, **result["overhead"]
            )
        )
    medians = {mode: 1 + each["overhead"]["median"] for mode, each in measured["modes"].items()}
    lines += [
        f"  {what} adds {medians[having] / medians[lacking] - 1:+.2%}"
        for what, (having, lacking) in ADDITIONS.items()
        if {having, lacking} <= medians.keys()
    ]
    lines += [f"  {mode:16} skipped: {reason}" for mode, reason in measured["skipped"].items()]
    return "\n".join(lines)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m eval.overhead", description=__doc__)
    add = parser.add_argument
    add("--out", required=True, type=Path, metavar="DIR")
    add("--models", nargs="+", choices=MODELS, default=DEFAULT_MODELS)
    add("--modes", nargs="+", choices=MODES, default=list(MODES))
    add("--setup", choices=SETUPS, default=PLAIN, help="how the models train")
    add("--rounds", type=at_least(1), default=timing.ROUNDS, help="the most blocks of each mode")
    add("--seconds", type=at_least(1), default=120, help="for all models together")
    add("--rehearse", action="store_true", help="tiny and simulated: it measures nothing")
    return run(parser, arguments, lambda options: _Run(options).measure_all())


def reasons(record: dict[str, Any]) -> list[str]:
    """Why models and modes in overhead.json lack a figure."""
    parts = [record, *record["models"].values()]
    return [reason for part in parts for reason in part["skipped"].values()]


class _Run:
    """One run of the command. Its files are up to date after every mode."""

    def __init__(self, options: argparse.Namespace) -> None:
        self._options, self._deadline = options, time.monotonic() + options.seconds
        self._device = torch.device("cpu") if options.rehearse else provenance.best_device()
        if self._device.type != "cuda" and not options.rehearse:
            raise UsageError("torch sees no GPU, and overhead is measured only on one.")
        self._models: dict[str, Any] = {}
        self._skipped = dict.fromkeys(options.models, timing.NOT_REACHED)
        gpu = provenance.hardware(self._device)
        self._record = {**FORMAT.header, "gpu": gpu, **options.invocation}
        self._record |= {"setup": options.setup, "models": self._models, "skipped": self._skipped}

    def measure_all(self) -> int:
        names = list(self._skipped)
        with claimed(self._options.out):
            for index, name in enumerate(names):
                sizes = [MODELS[each]["parameters"] for each in names[index:]]
                try:
                    if self._deadline - time.monotonic() >= FEWEST_SECONDS:
                        self._measure(name, share=sizes[0] / sum(sizes))
                    else:
                        self._skipped[name] = timing.OUT_OF_TIME
                except torch.OutOfMemoryError:
                    self._skipped[name] = "out of memory"
                except UsageError:
                    raise
                except Exception as error:
                    self._skipped[name] = timing.failure(error)
                self._save()
                if name in self._models:
                    print(describe(name, self._models[name]), flush=True)
                if name in self._skipped:
                    print(f"{name}: skipped, {self._skipped[name]}", flush=True)
        if self._options.rehearse:
            print("This was a rehearsal. Its figures say nothing about a GPU.")
        if any(reason.startswith(timing.FAILED) for reason in reasons(self._record)):
            return 1
        if not any(measured["modes"] for measured in self._models.values()):
            raise UsageError(
                "Nothing was measured. Give more --seconds, or fewer or smaller --models."
            )
        return 0

    def _measure(self, name: str, share: float) -> None:
        """Once the model's kernels are compiled, it takes ``share`` of the time that is left."""
        release_memory()
        options, device = self._options, self._device
        sizes = REHEARSAL_SIZES if options.rehearse else (BATCH, TOKENS)
        model, meter = random_model(name, device, tiny=options.rehearse), Meter(device)
        if options.setup == COMPILED:
            torch.compiler.reset()  # or the last model's graphs would count against torch's limit
            model.compile()
        modes = {mode: timing.tolerant(MODES[mode]) for mode in options.modes}

        def keep(compared: dict[str, Any]) -> None:
            self._models[name] = compared | {"split_s": {}}
            self._skipped.pop(name, None)
            self._save()

        # The original CoreChecker accumulated two batches, with gradient checkpointing.
        is_original = options.setup == ORIGINAL
        with checkpointing(model) if is_original else contextlib.nullcontext():
            checked = timing.tolerant(MODES["every=1"])
            workload = warm_workload(model, *sizes, checked, accumulation=2 if is_original else 1)
            now = meter.now()
            until = now + share * (self._deadline - now)
            keep(compare(workload, modes, meter, until, options.rounds, keep))

    def _save(self) -> None:
        out, setup = self._options.out, self._options.setup
        replace_file(out / "overhead.json", json.dumps(self._record, indent=1) + "\n")
        made = self._record["gpu"], self._record["commit"]
        suffix = "" if setup == PLAIN else f" ({setup})"
        rows = [
            (*made, name, mode + suffix, f"{each['overhead']['median']:.4f}")
            for name, measured in self._models.items()
            for mode, each in measured["modes"].items()
        ]
        if rows and not self._options.rehearse:
            tables.OVERHEAD.merge(rows, out)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
