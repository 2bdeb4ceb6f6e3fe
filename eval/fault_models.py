"""The faults that campaigns plant, and the controls that must name no SM."""

import random
from collections.abc import Sequence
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
        }
        return tuple(Fault(sm=sm, seed=chance.getrandbits(31), **fields) for sm in planted)


_ORIGINAL = {
    "kind": "stuck_at_1",
    "site": "output",
    "bit": range(12, 15),
    "rows": 2,
    "columns": 32,
    "run": 2,
}
_HIGH_BIT = {"bit": range(22, 32)}

RELATIVE = {
    f"relative-{size}": FaultModel(
        f"One element of each tile times 1 + {size}", {"kind": "relative", "size": float(size)}
    )
    for size in ("1e-6", "1e-5", "1e-4", "1e-3", "1e-2", "1e-1", "1")
}

FAULTS = {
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
        "Every element times 1 + 1e-5, which is below the limit",
        {"kind": "relative", "size": 1e-5, "rows": 256, "columns": 256},
    ),
    "store": FaultModel("The last bit of one stored element flips", {"site": "output", "bit": 0}),
    "one-in-10": FaultModel("A high bit flips in one tile in 10", _HIGH_BIT | {"rate": 0.1}),
    "one-in-1000": FaultModel("A high bit flips in one tile in 1,000", _HIGH_BIT | {"rate": 1e-3}),
    "once": FaultModel(
        "A high bit flips in one tile of the run",
        _HIGH_BIT | {"rate": 0.05, "strikes": 1},
        steps=range(1),
    ),
    "burst": FaultModel("The original's pattern in steps 1 to 5", _ORIGINAL, steps=range(1, 6)),
    "value-range": FaultModel(
        "A high bit flips only in values from 1 to 2", _HIGH_BIT | {"magnitudes": (1.0, 2.0)}
    ),
    "bf16-only": FaultModel(
        "A high bit flips only in bf16 GEMMs", _HIGH_BIT | {"dtype": torch.bfloat16}
    ),
    "fp32-only": FaultModel(
        "A high bit flips only in fp32 GEMMs", _HIGH_BIT | {"dtype": torch.float32}
    ),
    "backward-only": FaultModel(
        "A high bit flips only in the backward pass", _HIGH_BIT | {"phase": "backward"}
    ),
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
