"""How large a campaign is, and the order of its trials."""

import random
from dataclasses import dataclass, replace
from typing import NamedTuple

from eval.fault_models import CATALOGUE, FAULTS, MIX, RELATIVE
from eval.op_faults import OP_EXPERIMENTS

ERROR_SIZES = (
    "1e-6",
    "1e-5",
    "1e-4",
    "3e-4",
    "1e-3",
    "2e-3",
    "5e-3",
    "1e-2",
    "3e-2",
    "1e-1",
    "3e-1",
    "1",
)
"""Of one wrong element, as a share of its tile's RMS."""

TARGETED = ("original", "below-limit", "store")
"""The faults whose targets are counted in whole steps."""

ONSET_FAULTS = (MIX, *TARGETED, "below-limit-backward", "low-bit-flip", "relative-1e-4")
"""Those that begin anywhere in whole steps too. Most are faint, and so depend on the audits."""

INTERVALS = {
    f"every={every} strikes={strikes}": (every, strikes)
    for every in (1, 4, 10, 100)
    for strikes in (10, 1, 0.1, 0.01)
}
"""How often a step is checked, and how often in a step the fault strikes."""

ALONE = ("replay", "onset", "element", "interval")
"""The experiments on captured GEMMs, which need no other rank."""

PAIRED = ("emulated", "simulated")
"""The experiments of ``eval.emulated``: the same trials on two devices."""

# So that the headline has a narrow interval, and so has the sensitivity in PAIRED.
_WEIGHTS = {MIX: 8}
_PAIRED_WEIGHTS = {MIX: 4, "once-faint": 4, "once-small": 12}

# In a tiny model these mostly change no stored bit, so their trials would run to the last step.
_FAINT = (*list(RELATIVE)[:3], "low-bit-flip", "fp32-only")


class Key(NamedTuple):
    """Names a trial, and with the campaign's seed decides all that it draws."""

    experiment: str
    fault: str
    number: int

    def chance(self, seed: int) -> random.Random:
        key = self._replace(experiment=PAIRED[0]) if self.experiment in PAIRED else self
        return random.Random(f"{seed} {list(key)}")


@dataclass(frozen=True, kw_only=True)
class Plan:
    """By default the full one, as the simulated device can afford it. See ``command.SIZES``."""

    batch: int = 1
    tokens: int = 128
    replay_gemms: int = 16
    most_steps: int = 20
    healthy_steps: int = 5
    training_steps: int = 6
    held_out_batches: int = 4

    replay_trials: int = 40
    onset_trials: int = 130
    paired_trials: int = 10
    interval_trials: int = 200
    element_trials: int = 300
    step_trials: int = 3
    training_trials: int = 3
    op_trials: int = 4
    recurring_trials: int = 0
    step_faults: tuple[str, ...] = tuple(FAULTS)
    training_faults: tuple[str, ...] = ("burst", "bit-flip", "nan", "runs-of-four")

    @property
    def shape(self) -> dict[str, int]:
        """The fields that change what a trial does. The others only say which trials there are."""
        return {k: v for k, v in vars(self).items() if not k.endswith(("_trials", "_faults"))}

    def trials(self) -> list[Key]:
        """All trials, dealt so that a campaign that stops early has some of every kind."""
        counts: dict[tuple[str, str], int] = {}
        captured = [name for name, model in CATALOGUE.items() if not model.whole_steps]
        for experiment, count, weights in (
            ("replay", self.replay_trials, _WEIGHTS),
            ("onset", self.onset_trials, _WEIGHTS),
            *((experiment, self.paired_trials, _PAIRED_WEIGHTS) for experiment in PAIRED),
        ):
            counts |= {(experiment, name): count * weights.get(name, 1) for name in captured}
        counts |= {("element", size): self.element_trials for size in ERROR_SIZES}
        counts |= {("interval", name): self.interval_trials for name in INTERVALS}
        counts["steps", "no-fault"] = min(self.step_trials, 3)
        for name in self.step_faults:
            counts["steps", name] = self.step_trials * (3 if name in TARGETED else 1)
            counts["onset-steps", name] = self.step_trials * 3 * (name in ONSET_FAULTS)
        counts |= {("training", name): self.training_trials for name in self.training_faults}
        for experiment, names in OP_EXPERIMENTS.items():
            count = self.recurring_trials if experiment == "recurring" else self.op_trials
            counts |= {(experiment, name): count for name in names}
        keys = [Key(*kind, number) for kind, count in counts.items() for number in range(count)]
        return sorted(keys, key=lambda key: (key.number + 0.5) / counts[key[:2]])


_SMALL = Plan(tokens=64, paired_trials=1, step_trials=1, training_trials=1)
PLANS = {
    "tiny": replace(
        _SMALL,
        batch=2,
        healthy_steps=20,
        training_steps=12,
        replay_trials=5,
        onset_trials=5,
        interval_trials=10,
        element_trials=50,
        op_trials=3,
        step_faults=tuple(name for name in FAULTS if name not in _FAINT),
    ),
    "short": replace(
        _SMALL,
        healthy_steps=2,
        training_steps=2,
        held_out_batches=2,
        replay_trials=2,
        onset_trials=2,
        interval_trials=5,
        element_trials=30,
        op_trials=0,
        step_faults=("original",),
        training_faults=("burst",),
    ),
    "full": Plan(),
}
_ON_A_GPU = {
    "tiny": PLANS["tiny"],
    "short": replace(
        PLANS["short"],
        tokens=1024,
        training_steps=6,
        replay_trials=5,
        onset_trials=5,
        element_trials=100,
        op_trials=1,
        step_faults=TARGETED,
    ),
    "full": Plan(
        batch=2,
        tokens=1024,
        healthy_steps=20,
        training_steps=50,
        held_out_batches=16,
        element_trials=1000,
        op_trials=40,
        recurring_trials=5,
        step_trials=10,
    ),
}


def plan_for(name: str, *, on_gpu: bool) -> Plan:
    return (_ON_A_GPU if on_gpu else PLANS)[name]
