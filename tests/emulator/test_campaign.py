"""The trials of eval.emulated, on a layer that is small enough for a test."""

import pytest
import torch

from corechecker.launch import sharing
from corechecker.records.tiling import tilings_for
from eval.capture import Captured
from eval.emulated import PairedTrials
from eval.errors import UsageError
from eval.plan import PAIRED, Key
from eval.trial import PATHS
from tests.emulator import device

pytestmark = pytest.mark.usefixtures("emulator")


@pytest.fixture
def step(monkeypatch):
    tiling = {"small": tilings_for(90, "bf16")["medium"]}
    monkeypatch.setattr(device.EmulatedDevice, "tilings", lambda *_: tiling)
    x, weight, dy = (
        torch.randn(1, *size).bfloat16() for size in ((384, 256), (256, 256), (384, 256))
    )
    products = (x, weight.mT, "forward"), (dy.mT, x, "backward"), (dy, weight, "backward")
    return [Captured(*each) for each in products]


def test_both_devices_get_the_same_trial_and_the_kernels_take_all_paths(step, monkeypatch):
    monkeypatch.setattr(sharing, "FEWEST_ELEMENTS", 0)
    trials = PairedTrials(step, device, seed=0)
    emulated, simulated = (trials.run(Key(name, "bit-flip", 0)) for name in PAIRED)
    assert (emulated.paths, simulated.paths) == ([*PATHS] * 2, ["plain"] * 6)
    assert (emulated.drawn, emulated.onset) == (simulated.drawn, simulated.onset)
    assert emulated.named == emulated.planted == simulated.planted == simulated.named
    assert (emulated.changed, emulated.exact, emulated.problem) == (True, True, None)
    assert trials.run(emulated.key) == emulated


def test_a_campaign_that_would_miss_those_paths_is_refused(step):
    with pytest.raises(UsageError, match="No linear layer takes"):
        PairedTrials(step, device, seed=0)
