"""Sweeps the general path's tilings for bf16 and fp16 on this GPU, and writes the tile table.

    python kernels/tune.py [--table FILE]

For each class of shape it keeps the tiling with the least time for the full check, over the class's
heaviest GEMMs. A candidate must give right results and, on sm_90, pass the compile report.
"""

import argparse
import copy
import functools
import json
import multiprocessing
import os
import re
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
import triton

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from corechecker.datatypes.tiling import NARROW, TABLE, TABLE_FILE, Tiling, shape_class, tilings_for
from corechecker.devices import Device
from eval.files import replace_file
from scripts import shapes, timing
from tools.machine_code import flaws
from tools.offline import OfflineDevice

SECONDS = 420
CASES_PER_CLASS = 9

# 256 x 256 is absent because its accumulator alone needs more registers than a thread has.
CANDIDATES = {
    "large": [
        Tiling(128, 256, 64, 8, 4, 1),
        Tiling(128, 256, 64, 8, 3, 1),
        Tiling(256, 128, 64, 8, 4, 1),
        Tiling(128, 128, 64, 4, 3, 2),
        Tiling(128, 128, 128, 8, 3, 1),
        Tiling(64, 256, 64, 4, 2, 2),
    ],
    "square": [
        Tiling(128, 128, 64, 8, 5, 1),
        Tiling(128, 128, 64, 8, 4, 1),
        Tiling(128, 128, 128, 8, 3, 1),
        Tiling(128, 256, 64, 8, 4, 1),
    ],
    "medium": [
        Tiling(64, 128, 64, 4, 4, 2),
        Tiling(64, 128, 128, 4, 4, 1),
        Tiling(128, 128, 64, 8, 4, 1),
        Tiling(128, 128, 64, 4, 3, 2),
    ],
    "small": [
        Tiling(64, 64, 64, 4, 4, 2),
        Tiling(64, 64, 128, 4, 3, 2),
        Tiling(64, 32, 128, 4, 4, 2),
    ],
    "narrow": [
        Tiling(64, 16, 128, 4, 4, 2),
        Tiling(64, 32, 128, 4, 4, 2),
        Tiling(64, 16, 256, 4, 4, 1),
    ],
}

Workload = Sequence[tuple[shapes.Case, int]]
"""Cases, and how often each is called."""


def workloads(uses: Sequence[shapes.Use], sms: int) -> dict[str, Workload]:
    calls: dict[str, Counter[shapes.Case]] = defaultdict(Counter)
    for use in uses:
        case = use.case
        if case.groups == 1 and case.m > NARROW:  # fewer rows are computed transposed, as "narrow"
            calls[shape_class(1, case.m, case.n, sms)][case] += use.calls
    return {
        name: sorted(own.items(), key=lambda pair: -pair[0].flops * pair[1])[:CASES_PER_CLASS]
        for name, own in calls.items()
    }


def objection(capability: int, tiling: Tiling, layout: str) -> str:
    """Why a tiling cannot be used, if so. This also puts its kernels in Triton's cache."""
    device = OfflineDevice(capability)
    try:
        timing.checked_product(
            device, shapes.LAYOUTS[layout].gemm(device.torch_device, fill=False), tiling
        )
    except triton.OutOfResources:
        return "exceeds shared memory"
    return ", ".join(flaws(device.launched[2], tiling)) if capability == 90 else ""


def usable_candidates(capability: int, deadline: float) -> dict[str, list[Tiling]]:
    """Compiles on all cores. The table's own tiling is always tried first."""
    current = tilings_for(capability, "bf16")
    usable = {name: [current.get(name, current["small"])] for name in CANDIDATES}
    with multiprocessing.get_context("spawn").Pool(min(16, os.cpu_count() or 1)) as pool:
        pending = {
            (name, tiling): pool.starmap_async(
                objection, [(capability, tiling, x) for x in shapes.LAYOUTS]
            )
            for name, tilings in CANDIDATES.items()
            for tiling in tilings
            if tiling not in usable[name]
        }
        for (name, tiling), result in pending.items():
            try:
                reason = max(result.get(max(0, deadline - time.monotonic())))
            except multiprocessing.TimeoutError:
                reason = "no time to compile it"
            except RuntimeError as error:
                reason = f"does not compile: {error}"
            if reason:
                print(f"{name} {tiling}: rejected, {reason}")
            else:
                usable[name].append(tiling)
    return usable


def cost(device: Device, tiling: Tiling, workload: Workload, timer: timing.Timer) -> float | None:
    """Microseconds for the workload, or None if a result is wrong."""
    total = 0.0
    for case, calls in workload:
        gemm = case.gemm(device.torch_device)
        total += calls * timer(functools.partial(timing.checked_product, device, gemm, tiling))
        if not timing.is_right(device, gemm):
            return None
    return total


def sweep(
    candidates: Mapping[str, Sequence[Tiling]],
    cost_of: Callable[[str, Tiling], float | None],
    deadline: float,
) -> dict[str, Tiling]:
    """The cheapest of each class. A class with no right result in time is left out."""
    best = {}
    for name, tilings in candidates.items():
        costs = {}
        for tiling in tilings:
            if time.monotonic() >= deadline:
                print(f"{name} {tiling}: no time to try it")
            elif (microseconds := cost_of(name, tiling)) is None:
                print(f"{name} {tiling}: WRONG RESULTS")
            else:
                print(f"{name} {tiling}: {microseconds:.0f} µs")
                costs[tiling] = microseconds
        if costs:
            best[name] = min(costs, key=costs.__getitem__)
    return best


def write_table(path: Path, capability: int, gpu: str, best: Mapping[str, Tiling]) -> None:
    """Changes this architecture's 16-bit tilings, and keeps all else."""
    table: dict[str, Any] = copy.deepcopy(TABLE)
    entry = table.setdefault(f"sm_{capability}", copy.deepcopy(table["other"]))
    entry["tuned_on"] = f"{gpu}, Triton {triton.__version__}"
    entry["half"].update((name, tiling[:-1]) for name, tiling in best.items())
    lines = json.dumps(table, indent=1)
    replace_file(path, re.sub(r"\[[^]]*]", lambda m: json.dumps(json.loads(m[0])), lines) + "\n")


def main() -> int:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--table", type=Path, default=TABLE_FILE, help="where to write the table")
    path = parser.parse_args().table
    if not path.parent.is_dir():
        parser.error(f"there is no folder {path.parent}")
    device = timing.open_gpu()
    major, minor = torch.cuda.get_device_capability(0)
    capability = 10 * major + minor
    loads = workloads(shapes.uses(shapes.MODEL_NAMES[:4]) + shapes.skinny_uses(), len(device.sms))
    candidates = usable_candidates(capability, started + SECONDS / 2)
    best = sweep(
        {name: candidates[name] for name in loads},
        lambda name, tiling: cost(device, tiling, loads[name], timing.gpu_microseconds),
        started + SECONDS,
    )
    if best:
        write_table(path, capability, device.name, best)
        print(f"Wrote {path}.")
    return 0 if best.keys() == loads.keys() else 1


if __name__ == "__main__":
    sys.exit(main())
