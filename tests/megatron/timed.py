"""The overhead measurement on a CPU rank, with stand-ins for a GPU's clock, events and memory."""

import itertools
from unittest import mock

import torch.distributed as dist

from eval import overhead, split, timing
from eval.megatron import worker
from tests.eval.events import event_on
from tests.megatron.tiny import layout_of, tiny_config


def measure(seconds):
    """A step takes one second, or two if it is protected. No two ranks' clocks agree."""
    clock, ticks, step = [0.0], itertools.count(), worker.Workload.step

    def timed_step(self, protection):
        step(self, protection)
        clock[0] += 1 if type(protection).__name__ == "nullcontext" else 2

    def once_each(workload, modes, meter, deadline, compare=timing.compare):
        del modes["budget=0.01"]  # it goes by the real clock
        return compare(workload, modes, meter, deadline, rounds=1)

    meter = {
        "clock": lambda self: clock[0] * (1 + dist.get_rank()) / 4,
        "peak": lambda self: dist.get_rank(),
    }
    with (
        mock.patch.multiple(timing.Meter, **meter),
        mock.patch.multiple(timing, BLOCK=1, compare=once_each, CONVICTION_ROWS=512),
        mock.patch.multiple(split, BLOCK=1),
        mock.patch("torch.cuda.Event", event_on(lambda: next(ticks))),
        mock.patch.multiple(overhead, BATCH=1, TOKENS=8),
        mock.patch.object(worker.Workload, "step", timed_step),
    ):
        return worker.measure(tiny_config(), layout_of({"tp": 2, "pp": 2}), seconds)
