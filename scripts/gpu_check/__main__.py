"""Runs everything that needs a GPU, with no network and no install.

The exit status is 0 if every check passed, 1 if one failed or timed out, 2 without a GPU, and 3 if
nothing failed but something is unfinished.
"""

import argparse
import resource
import signal
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import torch

from eval.arguments import at_least, run
from eval.errors import UsageError
from eval.files import claimed
from scripts import timing
from scripts.gpu_check import digest, plan
from scripts.gpu_check.runner import run_phases
from scripts.gpu_check.summary import Summary

SECONDS = 540


def main(arguments: Sequence[str]) -> int:
    names = [check.name for phase in plan.phases(rehearse=False) for check in phase.checks]
    parser = argparse.ArgumentParser(prog="python -m scripts.gpu_check", description=__doc__)
    add = parser.add_argument
    add("out", type=Path, metavar="DIR")
    add("--only", nargs="+", choices=names, default=names, metavar="CHECK", help=" ".join(names))
    add("--seconds", type=at_least(1), default=SECONDS, help="for the chosen checks together")
    add("--rehearse", action="store_true", help=timing.REHEARSE)
    return run(parser, arguments, _run)


def _run(options: argparse.Namespace) -> int:
    deadline = time.monotonic() + options.seconds
    phases = plan.only(options.only, plan.phases(rehearse=options.rehearse))
    on_gpu = not options.rehearse and torch.cuda.is_available()
    with claimed(options.out):
        summary = Summary(
            options.out,
            [check.name for phase in phases for check in phase.checks],
            gpu=torch.cuda.get_device_name(0) if on_gpu else None,
            invocation=options.invocation,
        )
        if not (on_gpu or options.rehearse):
            raise UsageError("torch sees no GPU, so nothing was checked. --rehearse needs none.")
        run_phases(phases, summary, deadline, {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""})
    print("", *digest.lines(summary.record), sep="\n")
    return {"passed": 0, "partial": timing.PARTIAL}.get(summary.status, 1)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))  # stops the checks too
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # a check that runs too long is aborted
    sys.exit(main(sys.argv[1:]))
