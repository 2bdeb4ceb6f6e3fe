"""The description of an injected fault."""

from dataclasses import dataclass
from numbers import Integral, Real

KINDS = ("bit_flip",)


def is_whole(value: object, lowest: int) -> bool:
    """Whether ``value`` is an integer, and not a bool, of at least ``lowest``."""
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= lowest


@dataclass(frozen=True, kw_only=True)
class Fault:
    """A defect in one SM, for tests and evaluation.

    Args:
        sm: The SM's id.
        kind: ``"bit_flip"`` flips one bit of one element of a tile's fp32 accumulator.
        bit: From 0, the last bit of the fraction, to 31, the sign.
        rate: The chance for each tile that the SM computes, be it as owner, as witness or for
            a checksum.
        seed: Decides which tiles and elements are hit.
        rank: The ``torch.distributed`` rank that has the fault, or None for all.
    """

    sm: int
    kind: str = "bit_flip"
    bit: int = 22
    rate: float = 1.0
    seed: int = 0
    rank: int | None = None

    def __post_init__(self) -> None:
        is_chance = isinstance(self.rate, Real) and 0 <= self.rate <= 1
        for name, valid, wanted in (
            ("sm", is_whole(self.sm, 0), "an SM id, 0 or more"),
            ("kind", self.kind in KINDS, " or ".join(map(repr, KINDS))),
            ("bit", is_whole(self.bit, 0) and self.bit < 32, "an integer from 0 to 31"),
            ("rate", is_chance, "a chance from 0 to 1"),
            ("seed", is_whole(self.seed, -(2**63)), "an integer"),
            ("rank", self.rank is None or is_whole(self.rank, 0), "None or a rank, 0 or more"),
        ):
            if not valid:
                raise ValueError(f"Fault's {name} must be {wanted}, not {getattr(self, name)!r}.")
