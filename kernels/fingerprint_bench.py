"""Times the fingerprint of a tensor on a GPU, against a copy of as many bytes.

    python kernels/fingerprint_bench.py --out DIR

A copy's bandwidth counts what it reads and what it writes. It writes DIR/fingerprint.csv, and exits
1 if the fingerprint of the largest contiguous tensor reaches under 90% of that.
"""

import argparse
import csv
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import torch

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from corechecker.devices.fingerprints import fingerprint
from scripts import timing

TARGET = 0.9
MEBIBYTES: tuple[int, ...] = (4, 32, 256, 1024)
CALLS = 200
LAYOUTS: dict[str, Callable[[torch.Tensor], torch.Tensor]] = {
    "contiguous": lambda x: x,
    "attention heads": lambda x: x.view(-1, 256, 16, 128).transpose(1, 2),
    "half of each row": lambda x: x.view(-1, 4096)[:, :2048],
    "transposed": lambda x: x.view(-1, 2048).T,
    "odd rows": lambda x: x[: len(x) // 50257 * 50257].view(-1, 50257),
}


class Row(NamedTuple):
    layout: str
    bytes: int
    copy_us: float
    fingerprint_us: float

    @property
    def share(self) -> float:
        """Of the copy's bandwidth."""
        return self.copy_us / (2 * self.fingerprint_us)


def time_layout(layout: str, source: torch.Tensor, timer: timing.Timer) -> Row:
    view = LAYOUTS[layout](source)
    plain = source[: view.numel()]
    target = torch.empty_like(plain)
    copy_us = timer(lambda: target.copy_(plain))
    return Row(layout, plain.nbytes, copy_us, timer(lambda: fingerprint(view)))


def host_microseconds(tensor: torch.Tensor) -> float:
    fingerprint(tensor)
    started = time.perf_counter()
    for _ in range(CALLS):
        fingerprint(tensor)
    return (time.perf_counter() - started) / CALLS * 1e6


def report(rows: list[Row], gpu: str, out: Path) -> bool:
    """Returns whether the target is met."""
    with (out / "fingerprint.csv").open("w", newline="", encoding="utf-8") as file:
        table = csv.writer(file)
        table.writerow(["gpu", *Row._fields, "share_of_copy_bandwidth"])
        table.writerows([gpu, *row, f"{row.share:.3f}"] for row in rows)
    for row in rows:
        print(f"{row.layout:17} {row.bytes / 2**20:6.0f} MiB  {row.share:4.0%} of copy bandwidth")
    return max(row for row in rows if row.layout == "contiguous").share >= TARGET


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--out", type=Path, required=True, metavar="DIR")
    parser.add_argument("--rehearse", action="store_true", help=timing.REHEARSE)
    options = parser.parse_args()
    device, sizes = timing.open_gpu(rehearse=options.rehearse), MEBIBYTES
    timer: timing.Timer = timing.gpu_microseconds
    if options.rehearse:
        sizes, timer = sizes[:1], timing.rehearsed_microseconds
    options.out.mkdir(parents=True, exist_ok=True)
    source = torch.randn(max(sizes) << 19, dtype=torch.bfloat16, device=device.torch_device)
    rows = [time_layout(each, source[: size << 19], timer) for each in LAYOUTS for size in sizes]
    print(f"bf16 on {device.name}. A call takes the host {host_microseconds(source[:64]):.1f} µs.")
    return 0 if report(rows, device.name, options.out) or options.rehearse else 1


if __name__ == "__main__":
    sys.exit(main())
