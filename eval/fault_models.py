"""The faults that campaigns plant, and the controls that must name no SM."""

import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

from corechecker.faults import Fault


@dataclass(frozen=True)
class FaultModel:
    description: str
    fields: dict[str, Any] = field(default_factory=dict)
    """Those of ``Fault``. A range is drawn from for each trial."""

    sms: Literal["none", "one", "two", "tpc"] = "one"
    steps: range | None = None
    """The steps in which it is active, by default all."""

    rare: bool = False
    """It would seldom strike a few captured GEMMs, so such a trial begins with its first strike."""

    whole_steps: bool = False
    """A few captured GEMMs cannot show it."""

    vary: Callable[[random.Random], dict[str, Any]] = lambda chance: {}
    """Draws further fields."""

    @property
    def persistent(self) -> bool:
        return self.sms != "none" and self.steps is None

    def draw(self, sms: Sequence[int], chance: random.Random) -> tuple[Fault, ...]:
        first, second = chance.sample(sms, 2)
        planted = {
            "none": [],
            "one": [first],
            "two": [first, second],
            "tpc": [sm for sm in sms if sm // 2 == first // 2],
        }[self.sms]
        fields: dict[str, Any] = {
            name: chance.choice(value) if isinstance(value, range) else value
            for name, value in self.fields.items()
        } | self.vary(chance)
        return tuple(Fault(sm=sm, seed=chance.getrandbits(31), **fields) for sm in planted)


def _realistic(chance: random.Random) -> dict[str, Any]:
    """docs/evaluation.md says which shares are from the gate-level study, and which are ours."""
    site, width = chance.choice([("accumulator", 32), ("output", 16)])
    (kind,) = chance.choices(("zero", "bit_flip", "nan", "inf"), (50.68, 48.31, 0.505, 0.505))
    (bits,) = chance.choices((1, 2, 3, 4), (3, 2, 2, 1))
    places = width - bits + 1
    (bit,) = chance.choices(range(places), range(places, 0, -1))
    period = chance.choice((2, 4, 8, 16))
    flipped = {"bit": bit, "bits": bits} if kind == "bit_flip" else {}
    return {"kind": kind, "site": site, "period": period, "columns": 32 // period, **flipped}


MIX = "mix"

_ORIGINAL = {
    "kind": "stuck_at_1",
    "site": "output",
    "bit": range(12, 15),
    "rows": 2,
    "columns": 32,
    "run": 2,
}
_HIGH_BIT = {"bit": range(22, 32)}
_BELOW_LIMIT = {"kind": "relative", "size": 1e-5, "rows": 256, "columns": 256}


def _once(description: str, fields: dict[str, Any], **more: Any) -> FaultModel:
    single = {"rate": 0.05, "strikes": 1}
    return FaultModel(description, fields | single, steps=range(1), rare=True, **more)


def _high_bit(where: str, *, rare: bool = False, **condition: Any) -> FaultModel:
    return FaultModel(f"A high bit flips {where}", _HIGH_BIT | condition, rare=rare)


RELATIVE = {
    f"relative-{size}": FaultModel(
        f"One element of each tile times 1 + {size}", {"kind": "relative", "size": float(size)}
    )
    for size in ("1e-6", "1e-5", "1e-4", "1e-3", "1e-2", "1e-1", "1")
}

FAULTS = {
    MIX: FaultModel(
        "The realistic mix: zeros, flips or rarely NaN, at periodic places in each tile",
        vary=_realistic,
    ),
    "mix-once": _once("The realistic mix, in one tile of the run", {}, vary=_realistic),
    "original": FaultModel(
        "The original CoreChecker's: bit 12, 13 or 14 stuck at 1 in 128 stored elements", _ORIGINAL
    ),
    "bit-flip": FaultModel("One of the accumulator's bits 16 to 31 flips", {"bit": range(16, 32)}),
    "low-bit-flip": FaultModel("One of its bits 0 to 15, which bf16 drops", {"bit": range(16)}),
    "multi-bit": FaultModel(
        "Two to four adjacent bits flip", {"bit": range(16, 29), "bits": range(2, 5)}
    ),
    "runs-of-four": FaultModel(
        "Periodic runs of four elements, each off by 1%",
        {"kind": "relative", "size": 0.01, "columns": 4, "run": 4},
    ),
    **RELATIVE,
    "zero": FaultModel("One element of each tile becomes zero", {"kind": "zero"}),
    "sign": FaultModel("One element changes its sign", {"kind": "sign"}),
    "inf": FaultModel("One element becomes infinite", {"kind": "inf"}),
    "nan": FaultModel("One element becomes NaN", {"kind": "nan"}),
    "below-limit": FaultModel(
        "Every element times 1 + 1e-5, which is below the general path's limit", _BELOW_LIMIT
    ),
    "below-limit-backward": FaultModel(
        "Every element times 1 + 1e-5, only in the backward pass",
        _BELOW_LIMIT | {"phase": "backward"},
        whole_steps=True,
    ),
    "store": FaultModel("The last bit of one stored element flips", {"site": "output", "bit": 0}),
    "one-in-10": _high_bit("in one tile in 10", rate=0.1, rare=True),
    "one-in-1000": _high_bit("in one tile in 1,000", rate=1e-3, rare=True),
    "once": _once("A high bit flips in one tile of the run", _HIGH_BIT),
    "once-faint": _once(
        "One element of the run is off by 0.2% of its tile's RMS", {"kind": "offset", "size": 2e-3}
    ),
    "once-small": _once(
        "One element of the run is off by 0.5% of its tile's RMS", {"kind": "offset", "size": 5e-3}
    ),
    "burst": FaultModel(
        "The original's pattern in steps 1 to 5", _ORIGINAL, steps=range(1, 6), whole_steps=True
    ),
    "value-range": _high_bit("only in values from 1 to 2", magnitudes=(1.0, 2.0)),
    "bf16-only": _high_bit("only in bf16 GEMMs", dtype=torch.bfloat16),
    "fp32-only": _high_bit("only in fp32 GEMMs", dtype=torch.float32),
    "backward-only": _high_bit("only in the backward pass", phase="backward"),
    "two-sms": FaultModel("A high bit flips on two SMs", _HIGH_BIT, sms="two"),
    "tpc": FaultModel("A high bit flips on both SMs of a TPC", _HIGH_BIT, sms="tpc"),
}

CONTROLS = {
    "no-fault": FaultModel("Control: nothing is wrong", sms="none"),
    "operand-flip": FaultModel(
        "Control: a bit of an operand flips in memory, after its checksum", sms="none"
    ),
    "output-flip": FaultModel("Control: a bit of a stored product flips in memory", sms="none"),
    "nan-data": FaultModel("Control: an operand holds a NaN", sms="none"),
}

CATALOGUE = FAULTS | CONTROLS


def describe(faults: Sequence[Fault]) -> str | None:
    """What was drawn: the fields that differ from their defaults, but for place and seed."""
    if not faults:
        return None
    usual = vars(Fault(sm=0))
    chosen = ((k, v) for k, v in vars(faults[0]).items() if k not in ("sm", "seed", "rank"))
    return " ".join(f"{name}={value}" for name, value in chosen if value != usual[name])
