"""The description of an injected fault."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral, Real
from typing import TYPE_CHECKING, Any, NamedTuple

from corechecker.datatypes.ops import FULL_NAMES, INDUCTOR

if TYPE_CHECKING:  # `corechecker run` checks its flags without torch, which is slow to import
    import torch

BIT_KINDS = ("bit_flip", "stuck_at_1")
KINDS = (*BIT_KINDS, "relative", "offset", "zero", "sign", "inf", "nan")
SITES = ("accumulator", "output")
UNITS = ("bf16", "fp16", "tf32", "fp8", "fp32", "fp64", "integer", "special", "shuffle", "shared")

SAVED = "saved"
"""As a Fault's ``op``: the activation that a checkpoint keeps for its recomputation."""

ATTENTION_FORWARD, ATTENTION_BACKWARD = "attention", "attention_backward"
"""As a Fault's ``op``: fused attention, whichever back end runs it."""


def is_whole(value: object, lowest: int) -> bool:
    """Whether ``value`` is an integer, and not a bool, of at least ``lowest``."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= lowest


def is_between(value: object, low: float, high: float) -> bool:
    """Whether ``value`` is a number, and not a bool, from ``low`` to ``high``."""
    return isinstance(value, Real) and not isinstance(value, bool) and low <= float(value) <= high


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A defect in one SM, for tests and evaluation. By default it hits one element of a tile.

    Args:
        sm: The SM's id. A fault with an ``op`` needs none.
        kind: What becomes of an element. ``"bit_flip"`` and ``"stuck_at_1"`` change bits.
            ``"relative"`` multiplies it by ``1 + size``, and ``"offset"`` adds ``size`` times the
            tile's RMS. ``"zero"``, ``"sign"``, ``"inf"`` and ``"nan"`` do what they say.
        bit: The lowest bit changed. In fp32, 0 is the fraction's last and 31 the sign.
        bits: How many adjacent bits are changed.
        size: For ``"relative"`` and ``"offset"``.
        site: ``"accumulator"`` hits the fp32 sums. ``"output"`` hits the rounded tile on its way to
            memory; ``bit`` then counts in the output's dtype, and bits that it lacks do nothing.
        rows: How many rows of the tile are hit, evenly spaced.
        columns: How many places in each of those rows, evenly spaced.
        run: How many adjacent elements at each place.
        period: Elements from one place to the next, in place of the even spacing.
        rate: The chance for each tile that the SM computes, be it as owner, as witness or for
            a checksum.
        strikes: The most tiles to hit in one ``inject`` block, or None for no limit.
        onset: How many GEMMs pass in the ``inject`` block before it begins.
        magnitudes: Only elements whose absolute value lies in ``(low, high)``, ends included.
        dtype: Only GEMMs with operands of this dtype.
        phase: Only the ``"forward"`` or the ``"backward"`` pass.
        seed: Decides which tiles and elements are hit.
        rank: Only this ``torch.distributed`` rank.
        unit: Only this unit of the SM: its probes in a scan, and GEMMs of that precision.
        op: Hit one tile of this op's result, such as ``"silu"``, in place of our GEMMs. Also
            ``"attention"``, ``"attention_backward"``, ``"triton::KERNEL"``, ``"inductor"``, and
            ``"saved"`` for the input that a checkpoint keeps.
            ``rate`` is then the chance for each run of the op.
        call: Only this call of ``op``, counted from 0 in the ``inject`` block.
        repeats: Every run of one call of ``op`` goes wrong in the very same way.
    """

    sm: int | None = None
    kind: str = "bit_flip"
    bit: int = 22
    bits: int = 1
    size: float = 1e-3
    site: str = "accumulator"
    rows: int = 1
    columns: int = 1
    run: int = 1
    period: int | None = None
    rate: float = 1.0
    strikes: int | None = None
    onset: int = 0
    magnitudes: tuple[float, float] | None = None
    dtype: torch.dtype | None = None
    phase: str | None = None
    seed: int = 0
    rank: int | None = None
    unit: str | None = None
    op: str | None = None
    call: int | None = None
    repeats: bool = False

    def __post_init__(self) -> None:
        def need(name: str, valid: bool, wanted: str) -> None:
            if not valid:
                raise ValueError(f"Fault's {name} must be {wanted}, not {getattr(self, name)!r}.")

        anywhere = self.sm is None and self.op is not None and self.unit is None
        need("sm", anywhere or is_whole(self.sm, 0), "an SM id, 0 or more")
        need("kind", self.kind in KINDS, f"one of {KINDS}")
        need("bit", is_whole(self.bit, 0) and self.bit < 32, "an integer from 0 to 31")
        need("bits", is_whole(self.bits, 1) and self.bit + self.bits <= 32, "from 1 to 32 - bit")
        need("size", is_between(self.size, -1e38, 1e38), "a finite number")
        need("site", self.site in SITES, f"one of {SITES}")
        for name in ("rows", "columns", "run"):
            count = getattr(self, name)
            need(name, is_whole(count, 1) and count <= 2**16, "an integer from 1 to 65536")
        spaced = is_whole(self.period, self.run) and is_between(self.period, 1, 2**12)
        need("period", self.period is None or spaced, "None, or an integer from run to 4096")
        begins = is_whole(self.onset, 0) and (self.op is None or not self.onset)
        need("onset", begins, "0, or with no op a number of GEMMs")
        need("rate", is_between(self.rate, 0, 1), "a chance from 0 to 1")
        need("strikes", self.strikes is None or is_whole(self.strikes, 1), "None, or 1 or more")
        need("magnitudes", _is_range(self.magnitudes), "None or (low, high), with 0 <= low <= high")
        if self.dtype is not None:
            import torch

            dtypes = (None, torch.bfloat16, torch.float16, torch.float32)
            need("dtype", self.dtype in dtypes, f"one of {dtypes}")
        need("phase", self.phase in (None, "forward", "backward"), 'None, "forward" or "backward"')
        need("seed", is_whole(self.seed, -(2**63)), "an integer")
        need("rank", self.rank is None or is_whole(self.rank, 0), "None or a rank, 0 or more")
        need("unit", self.unit in (None, *UNITS), f"None or one of {UNITS}")
        need("op", self.op is None or _is_op(self.op), 'None or a known op, such as "silu"')
        counted = self.op is not None and is_whole(self.call, 0)
        need("call", self.call is None or counted, "None, or with an op 0 or more")
        repeating = self.op is not None and self.repeats is True
        need("repeats", self.repeats is False or repeating, "False, or with an op True")


def fault_of(fields: Mapping[str, Any]) -> Fault:
    """From what JSON and ``--inject`` can hold: a dtype's name, and magnitudes as ``low:high``."""
    given = dict(fields)
    if "magnitudes" in given:
        given["magnitudes"] = tuple(map(float, given["magnitudes"].split(":")))
    if "dtype" in given:
        import torch

        given["dtype"] = getattr(torch, given["dtype"])
    return Fault(**given)


class Planting:
    has_begun = False
    """``inject`` has given this process a fault, so no later finding is a verdict on its GPU."""


def _is_op(name: object) -> bool:
    # An op that bypasses the dispatcher is called after its library: "library::op".
    others = INDUCTOR, SAVED, ATTENTION_FORWARD, ATTENTION_BACKWARD
    return isinstance(name, str) and (name in FULL_NAMES or name in others or "::" in name)


def _is_range(ends: object) -> bool:
    if not isinstance(ends, tuple) or len(ends) != 2:
        return ends is None
    return is_between(ends[0], 0, math.inf) and is_between(ends[1], ends[0], math.inf)


class Effect(NamedTuple):
    """Any kind, as ``(bits & ~clear) ^ flip``, or as ``x * scale + shift + rms * rms_shift``."""

    clear: int = 0
    flip: int = 0
    scale: float = 1.0
    shift: float = 0.0
    rms_shift: float = 0.0


class ArmedFault:
    """A Fault while it is injected."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault
        mask = (2 ** int(fault.bits) - 1) << int(fault.bit)
        self.effect = {
            "bit_flip": Effect(flip=mask),
            "stuck_at_1": Effect(clear=mask, flip=mask),
            "relative": Effect(scale=1 + fault.size),
            "offset": Effect(rms_shift=fault.size),
            "zero": Effect(scale=0),
            "sign": Effect(scale=-1),
            "inf": Effect(shift=math.inf),
            "nan": Effect(shift=math.nan),
        }[fault.kind]
        self._strikes_left: dict[torch.device, torch.Tensor] = {}
        self.calls, self._gemms = itertools.count(), itertools.count()

    def applies(self, dtype: torch.dtype, phase: str) -> bool:
        return self.fault.dtype in (None, dtype) and self.fault.phase in (None, phase)

    def hits_gemm(self, precision: str) -> bool:
        """To be asked once for each GEMM, since it counts them."""
        fault = self.fault
        has_begun = fault.op is None and next(self._gemms) >= fault.onset
        return has_begun and fault.unit in (None, precision)

    def strikes_left(self, device: torch.device) -> torch.Tensor:
        """A counter that the device itself counts down."""
        if device not in self._strikes_left:
            import torch

            with torch.inference_mode(False):
                left = min(self.fault.strikes or 2**62, 2**62)
                self._strikes_left[device] = torch.tensor(left, dtype=torch.int64, device=device)
        return self._strikes_left[device]


def arm(*faults: Fault) -> tuple[ArmedFault, ...]:
    return tuple(map(ArmedFault, faults))
