"""Runs fault trials on the compiled sm_90 kernels in the emulator, and again in the simulator.

A trial takes the three GEMMs of one linear layer of a real step, and one of its batched products,
for two steps. DIR gets the same files as from ``python -m eval``. The emulator needs Triton and a
C++ compiler, and no GPU.
"""

import argparse
import contextlib
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch

from corechecker.devices import Device
from corechecker.devices.simulated.device import SimulatedDevice
from eval import command
from eval.arguments import run
from eval.capture import Captured, capture
from eval.errors import UsageError
from eval.plan import PAIRED, Key, Plan
from eval.replay import Replayer, Step
from eval.trial import Trial
from tools.emulator import device as emulator

MOST_WEIGHTS = 1 << 23
"""In a layer. The emulator would take minutes over a model's head."""

Layer = tuple[Captured, Captured, Captured]


def linear_layers(step: Sequence[Captured]) -> list[Layer]:
    """Each layer's forward pass, weight gradient and input gradient, as autograd gives them."""
    single = [each for each in step if len(each.a) == 1 and each.a.element_size() == 2]
    backward = {each.b.data_ptr(): each.a[0] for each in single if each.phase == "backward"}
    layers = []
    for each in single:
        x, weight, dy = each.a[0], each.b[0].T, backward.get(each.b.data_ptr())
        if each.phase == "forward" and dy is not None and weight.numel() <= MOST_WEIGHTS:
            gradients = Captured(dy.T, x, "backward"), Captured(dy, weight, "backward")
            layers.append((Captured(x, weight.T, "forward"), *gradients))
    return layers


class PairedTrials:
    def __init__(self, step: Sequence[Captured], seed: int) -> None:
        self._driver = emulator.install()
        self._seed = self._schedule = seed
        device, layers = self._open(), linear_layers(step)
        alike = type("FewSms", (SimulatedDevice,), {"sms": device.sms})
        replayers = (Replayer(opener, notes_paths=True) for opener in (self._open, alike))
        self._replayers = dict(zip(PAIRED, replayers, strict=True))
        self._layers, self._batched = layers, [each for each in step if len(each.a) > 1]
        if not any(device.tiling_for(each.gemm()).fused for layer in layers for each in layer):
            raise UsageError(
                "No linear layer takes the fused path at this size. Use --model smollm2-135m, or "
                "raise --tokens."
            )

    def run(self, key: Key) -> Trial:
        """The fault begins at any GEMM of the first step. As in ``onset``, that gets no audit."""
        trial, chance = Trial(**key._asdict()), key.chance(self._seed)
        trial.onset = chance.random()
        layers = [
            (*layer, *chance.sample(self._batched, min(1, len(self._batched))))
            for layer in chance.choices(self._layers, k=2)
        ]
        self._schedule = chance.getrandbits(31)
        first = Step(layers[0], audited=False, healthy=int(trial.onset * len(layers[0])))
        self._replayers[key.experiment].run(trial, chance, [first, Step(layers[1])])
        return trial

    def _open(self) -> Device:
        self._driver.schedule(self._schedule)
        return emulator.EmulatedDevice()


class _Rig(command.Rig):
    def __init__(self, options: argparse.Namespace) -> None:
        if torch.cuda.is_available():
            raise UsageError("The emulator replaces the CUDA driver. Set CUDA_VISIBLE_DEVICES=''.")
        super().__init__(options)

    def settings(self) -> dict[str, Any]:
        name, sms = emulator.EmulatedDevice.name, emulator.SMS
        return super().settings() | {"hardware": name, "emulated": True, "sm_ids": sms}

    @contextlib.contextmanager
    def loaded(self, plan: Plan) -> Iterator[Callable[[Key], Trial]]:
        subject = self.load(plan)
        step = capture(subject)  # first: after it, the emulator takes all CPU tensors
        yield PairedTrials(step, subject.seed).run


def main(arguments: Sequence[str]) -> int:
    lacks = command.SIZES.keys() - {"batch", "tokens", "paired_trials"}
    parser = command.parser_for("eval.emulated", __doc__, lacks)
    return run(parser, arguments, lambda options: command.evaluate(_Rig(options)))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
