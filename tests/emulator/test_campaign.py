"""The trials of eval.emulated, on a layer that is small enough for a test."""

import pytest
import torch

from eval.capture import Captured
from eval.emulated import PairedTrials
from eval.errors import UsageError
from eval.plan import PAIRED, Key
from tools.emulator import device

pytestmark = pytest.mark.usefixtures("emulator")


@pytest.fixture
def step():
    x, weight, dy = (
        torch.randn(1, *size).bfloat16() for size in ((256, 192), (192, 192), (256, 192))
    )
    products = (x, weight.mT, "forward"), (dy.mT, x, "backward"), (dy, weight, "backward")
    attention = Captured(*torch.randn(2, 3, 64, 64).bfloat16(), "forward")
    return [*(Captured(*each) for each in products), attention]


def test_both_devices_get_the_same_trial_on_both_paths(step):
    trials = PairedTrials(step, seed=0)
    emulated, simulated = (trials.run(Key(name, "bit-flip", 0)) for name in PAIRED)
    assert emulated.paths == simulated.paths == ["fused", "fused", "fused", "general"] * 2
    assert (emulated.drawn, emulated.onset) == (simulated.drawn, simulated.onset)
    assert emulated.named == emulated.planted == simulated.planted == simulated.named
    assert (emulated.changed, emulated.exact, emulated.problem) == (True, True, None)
    assert trials.run(emulated.key) == emulated


def test_a_campaign_that_would_miss_the_fused_path_is_refused(step, monkeypatch):
    monkeypatch.setattr(device.EmulatedDevice, "fused_tilings", lambda *_: {})
    with pytest.raises(UsageError, match="No linear layer takes"):
        PairedTrials(step, seed=0)
