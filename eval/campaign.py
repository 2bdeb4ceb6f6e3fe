"""Runs trials. Each one's draws depend on the seed and its key alone, so order does not matter."""

import contextlib
import os
from collections.abc import Iterator

import torch

from corechecker.devices import open_device
from eval.capture import capture, tile_rows
from eval.live import Trainer
from eval.op_faults import OP_EXPERIMENTS
from eval.op_trials import OpTrials
from eval.plan import Key, Plan
from eval.replay import Replayer, ReplayTrials
from eval.subject import Subject
from eval.trial import Trial

CAPTURED_STEPS = 3
"""A GPU's steps are large, so it keeps the GEMMs of only one."""


@contextlib.contextmanager
def deterministic() -> Iterator[None]:
    """Runs are compared bit for bit, and a GPU's embedding gradient is not repeatable otherwise."""
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    before = torch.are_deterministic_algorithms_enabled()
    warn_only = torch.is_deterministic_algorithms_warn_only_enabled()
    torch.use_deterministic_algorithms(before or torch.cuda.is_available(), warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before, warn_only=warn_only)


class Campaign:
    def __init__(self, subject: Subject, plan: Plan) -> None:
        self._seed, self._op_trials = subject.seed, OpTrials(subject)
        device = open_device(subject.device)
        steps = [capture(subject, i) for i in range(CAPTURED_STEPS if device.simulated else 1)]
        rows = sum(tile_rows(device, each.gemm()) for each in steps[0])
        replays = ReplayTrials(Replayer(lambda: open_device(subject.device)), steps, plan)
        trainer = Trainer(subject, plan, device.sms, len(steps[0]), rows)
        self._experiments = {
            "replay": replays.replay,
            "onset": replays.onset,
            "element": replays.element,
            "interval": replays.interval,
            "onset-steps": trainer.onset,
            "steps": trainer.steps,
            "training": trainer.training,
        }

    def run(self, key: Key) -> Trial:
        if key.experiment in OP_EXPERIMENTS:
            return self._op_trials.run(*key)
        trial = Trial(**key._asdict())
        self._experiments[key.experiment](trial, key.chance(self._seed))
        return trial
