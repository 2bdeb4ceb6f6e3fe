"""What the compiler makes of every tiling in the table for sm_90. Needs no GPU.

    python kernels/compile_report.py [--json] [--first-step]

It exits 1 if a bf16 or fp16 product kernel spills, lacks HGMMA, has lost its pipelining or exceeds
the shared memory; if the fused one runs too many instructions or barriers between tiles; if a bf16
kernel for the expected sums spills or has lost its pipelining; or if any kernel leaves a wgmma with
a register operand in flight. It also gives what the checks add to a step of each model. The kernels
around the product are compiled for the forward layout only.
"""

import argparse
import dataclasses
import json
import multiprocessing
import os
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import torch
import triton

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from corechecker.datatypes.gemm import DTYPES, Precision
from corechecker.datatypes.tiling import Tiling, fused_tilings_for, tilings_for
from eval.models import MODELS
from scripts.added_work import added_work, first_step_compilation
from scripts.recompute_bytes import recompute_bytes
from scripts.shapes import LAYOUTS, MODEL_NAMES
from tools.machine_code import Binary, expect_flaws, flaws
from tools.offline import OfflineDevice

HOPPER = 90

Row = dict[str, Any]


def examine(precision: Precision, name: str, tiling: Tiling, layout: str) -> list[Row]:
    """A row for each kernel of one variant. The layout "bias" is the forward one with a bias."""
    device, has_bias = OfflineDevice(HOPPER), layout == "bias"
    gemm = LAYOUTS["forward" if has_bias else layout].gemm(torch.device("cpu"), fill=False)
    a, b, out = (torch.empty_like(x, dtype=DTYPES[precision]) for x in (gemm.a, gemm.b, gemm.out))
    bias = out[0, 0].expand_as(out) if has_bias else None
    gemm = dataclasses.replace(gemm, a=a, b=b, out=out, addend=bias, precision=precision)
    variant = {"precision": precision, "class": name, "tile": tiling[:3], "layout": layout}
    with device.current():
        variants = device.launcher.variants(gemm, tiling)
        try:
            kernels = device.launcher.runner.compile(
                variants if layout == "forward" else variants[-2:-1]
            )
        except triton.OutOfResources as error:
            return [variant | {"kernel": "product", "flaws": [str(error)]}]
    rows = []
    for each in kernels:
        binary = Binary(each.name, each.metadata.shared, each.asm["cubin"])
        kernel, found = each.name.removesuffix("_kernel"), []
        if kernel in ("product", "fused") and a.element_size() == 2:
            found = flaws(binary, tiling, has_bias=has_bias)
        if kernel == "expect" and precision == "bf16":
            found = expect_flaws(binary)
        if binary.leaves_register_operand_in_flight():
            found.append("leaves a register operand of a wgmma in flight")
        registers, spills = binary.registers_and_stack()
        row = {"kernel": kernel, "registers": registers, "spills": spills}
        row["shared"] = binary.shared_memory
        row["dots"] = sorted(set(re.findall(r"HGMMA\.\d+x\d+x\d+|HMMA\.\d+|UTMALDG", binary.sass)))
        if kernel == "fused":
            row["between_tiles"], row["barriers"] = binary.between_tiles()
        rows.append(variant | row | {"flaws": found})
    return rows


def examine_all() -> list[Row]:
    """Single 16-bit products reach the general path only if the fused one is given up."""
    fused = {"bf16": ["forward", "dgrad", "wgrad", "bias"], "fp16": ["dgrad"]}
    general = {"bf16": ["forward", "batched"], "fp16": ["batched"]}
    variants = [
        (precision, name, tiling, layout)
        for tilings, layouts in ((fused_tilings_for, fused), (tilings_for, general))
        for precision in DTYPES
        for name, tiling in tilings(HOPPER, precision).items()
        for layout in layouts.get(precision, ["forward"])
    ]
    workers = min(8, os.cpu_count() or 1)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        return [row for rows in pool.map(examine, *zip(*variants, strict=True)) for row in rows]


def step_of(model: str, first_step: bool) -> Row:
    work, is_dense = added_work(model), "num_experts" not in MODELS[model]["config"]
    row: Row = {
        "gemms": work.gemms,
        "added_launches": work.launches,
        "added_gb": round(work.bytes / 1e9, 2),
        "with_rereads_gb": round((work.bytes + work.bytes_reread) / 1e9, 2),
        "held_mib": round(work.memory / 2**20),
        "fingerprints_gb": round(recompute_bytes(model).later_steps / 1e9, 2) if is_dense else None,
    }
    if first_step:
        row["kernels"], row["compile_seconds"] = first_step_compilation(model)
    return row


def show(kernels: list[Row], models: dict[str, Row]) -> None:
    print(f"Compiled for sm_{HOPPER} by Triton {triton.__version__}. Spills and shared are bytes.")
    print(f"{'tiling':22} {'layout':7} {'kernel':7} regs spills  shared  instructions")
    for row in kernels:
        line = "{precision} {class:6} {:10} {layout:7} {kernel:7}".format(
            "x".join(map(str, row["tile"])), **row
        )
        if "registers" in row:
            line += " {registers:4} {spills:6} {shared:7}  {}".format(" ".join(row["dots"]), **row)
        if "between_tiles" in row:
            line += "  between tiles: {between_tiles}, with {barriers} barriers".format(**row)
        print(f"{line}  FAILED: {', '.join(row['flaws'])}" if row["flaws"] else line.rstrip())
    print("\nAdded to a step of 8 x 1,024 tokens in bf16. Computed, but for compile_seconds.")
    print("With gradient checkpointing, the recompute check reads the fingerprints' GB as well.")
    print(f"{'model':14}", *next(iter(models.values())))
    for model, row in models.items():
        print(f"{model:14}", *(str(x or "").rjust(len(name)) for name, x in row.items()))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--json", action="store_true", help="print one JSON object")
    parser.add_argument(
        "--first-step", action="store_true", help="time each model's compilation, with no cache"
    )
    options = parser.parse_args()
    kernels = examine_all()
    models = {model: step_of(model, options.first_step) for model in MODEL_NAMES}
    if options.json:
        print(json.dumps({"triton": triton.__version__, "kernels": kernels, "models": models}))
    else:
        show(kernels, models)
    return int(any(row["flaws"] for row in kernels))


if __name__ == "__main__":
    sys.exit(main())
