"""Times every GEMM shape of the models on a GPU: cuBLAS, our product alone, and the full check.

    python kernels/bench.py --out DIR

It writes DIR/bench.csv after every GEMM, and then DIR/bench.png. It exits 1 if a GEMM was wrong or
failed, and otherwise 3 if time ran out. The full check is timed on the path that the GEMM takes,
and again on the general one, so that a run shows which should be the default.
"""

import argparse
import csv
import dataclasses
import io
import math
import sys
import time
import traceback
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from matplotlib.figure import Figure

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from corechecker.devices import Device
from eval.files import replace_file
from scripts import shapes, timing


class Timing(NamedTuple):
    cublas_us: float
    product_us: float
    checked_us: float
    general_us: float
    right: bool


FAILED = Timing(math.nan, math.nan, math.nan, math.nan, right=False)

Row = tuple[shapes.Use, Timing]


def time_case(device: Device, case: shapes.Case, timer: timing.Timer) -> Timing:
    gemm = case.gemm(device.torch_device)
    cublas = timer(lambda: timing.vendor_product(gemm))
    product = timer(lambda: device.unchecked_gemm(gemm))
    checked = timer(lambda: timing.checked_product(device, gemm))
    right = timing.is_right(device, gemm)
    general = timer(lambda: timing.checked_product(device, gemm, timing.general(device, gemm)))
    return Timing(cublas, product, checked, general, timing.is_right(device, gemm) and right)


def measure(
    device: Device, uses: Sequence[shapes.Use], timer: timing.Timer, deadline: float
) -> Iterator[Row]:
    """The uses that there is time for. Each distinct case is timed once."""
    timings: dict[shapes.Case, Timing] = {}
    for use in uses:
        if use.case not in timings and time.monotonic() < deadline:
            try:
                timings[use.case] = time_case(device, use.case, timer)
            except Exception:
                print(f"{use} failed:\n{traceback.format_exc()}", file=sys.stderr)
                timings[use.case] = FAILED
        if use.case in timings:
            yield use, timings[use.case]


def speed_ratios(rows: Sequence[Row]) -> list[float]:
    """Each of our three speeds against cuBLAS's, weighted by a step's FLOPs."""
    weighted = [(use.calls * use.case.flops, t) for use, t in rows]
    total = sum(flops for flops, _ in weighted)
    return [sum(flops * t.cublas_us / t[i] for flops, t in weighted) / total for i in (1, 2, 3)]


def write_csv(rows: Sequence[Row], gpu: str, path: Path) -> None:
    table = csv.writer(text := io.StringIO())
    table.writerow(["gpu", "model", "layer", "pass", "calls", *"gmnk", *Timing._fields])
    for use, (*times, right) in rows:
        sizes = use.case.groups, use.case.m, use.case.n, use.case.k
        table.writerow([gpu, *use[:4], *sizes, *(f"{t:.1f}" for t in times), right])
    replace_file(path, text.getvalue())


def plot(rows: Sequence[Row], gpu: str, path: Path) -> None:
    figure = Figure(figsize=(11, 4.5), layout="constrained")
    product, checked = figure.subplots(1, 2, sharey=True)
    for direction in ("forward", "dgrad", "wgrad"):
        own = [(use.case.flops, t) for use, t in rows if use.direction == direction]
        flops = [count for count, _ in own]
        product.scatter(flops, [t.cublas_us / t.product_us for _, t in own], s=14, label=direction)
        checked.scatter(flops, [t.cublas_us / t.checked_us for _, t in own], s=14)
    for axes, title in ((product, "Product alone"), (checked, "Full check")):
        axes.axhline(1, color="grey", linewidth=1)
        axes.set(title=title, xscale="log", xlabel="FLOPs of the GEMM", ylim=(0, None))
    product.set_ylabel("Speed against cuBLAS")
    product.legend()
    figure.suptitle(f"bf16 on {gpu}")
    figure.savefig(path, dpi=130)


def report(rows: Sequence[Row], gpu: str, out: Path) -> None:
    write_csv(rows, gpu, out / "bench.csv")
    rows = [(use, t) for use, t in rows if t is not FAILED]
    if rows:
        plot(rows, gpu, out / "bench.png")
    print(f"Speed against cuBLAS on {gpu}, weighted by FLOPs, without attention:")
    for model in dict.fromkeys(use.model for use, _ in rows):
        own = [(use, t) for use, t in rows if use.model == model and "attention" not in use.layer]
        if own:
            line = "{:14} product {:.3f}  full check {:.3f}  general path {:.3f}"
            print(line.format(model, *speed_ratios(own)))


def shrunk(use: shapes.Use) -> shapes.Use:
    tiny = dataclasses.replace(use.case, groups=min(use.case.groups, 2), m=72, n=72, k=32)
    return use._replace(case=tiny)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument(
        "--models", nargs="+", choices=shapes.MODEL_NAMES, default=shapes.MODEL_NAMES
    )
    parser.add_argument("--seconds", type=float, default=math.inf, help="start nothing after this")
    parser.add_argument("--rehearse", action="store_true", help=timing.REHEARSE)
    options = parser.parse_args()
    deadline = time.monotonic() + options.seconds
    device = timing.open_gpu(rehearse=options.rehearse)
    options.out.mkdir(parents=True, exist_ok=True)
    uses = shapes.uses(options.models) + shapes.skinny_uses()
    timer: timing.Timer = timing.gpu_microseconds
    if options.rehearse:
        uses, timer = list(map(shrunk, uses)), timing.rehearsed_microseconds
    rows = []
    for row in measure(device, uses, timer, deadline):
        rows.append(row)
        write_csv(rows, device.name, options.out / "bench.csv")
    report(rows, device.name, options.out)
    wrong = sum(not t.right for _, t in rows)
    print(f"{len(rows)} of {len(uses)} GEMMs timed; {wrong} were wrong, failed or needed a replay.")
    return 1 if wrong else timing.PARTIAL if len(rows) < len(uses) else 0


if __name__ == "__main__":
    sys.exit(main())
