"""The scratch of one stream. Its GEMMs run in order, so each can reuse what the last one used."""

import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from corechecker.datatypes.tiling import cdiv
from corechecker.kernels.layout import Scratch
from corechecker.launch.plan import GemmPlan

ALIGNMENT = 128
DESCRIPTOR_BYTES = 1 << 19
MOST_CARVED = 2048

Parts = Sequence[tuple[int, torch.dtype]]


class CarvedScratch(NamedTuple):
    tensors: Scratch
    addresses: bytes  # of those, and then of the descriptors
    zeroed_words: int


class Workspace:
    """What must start as zeros has two halves. Each replay wipes the half that the next GEMM gets,
    which saves a launch.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.descriptors = self._bytes(DESCRIPTOR_BYTES)
        """Where blocks build their TMA descriptors."""
        self._halves = [self._bytes(ALIGNMENT).zero_() for _ in range(2)]
        self._rest = self._bytes(ALIGNMENT)
        self._turn = self._used = 0  # the last GEMM's half, and the words that it used
        self._carved: tuple[dict[GemmPlan, CarvedScratch], ...] = {}, {}
        self.to_wipe = 0
        """Words of the other half. Whoever launches the replay that wipes them sets this to 0."""

    @property
    def bytes(self) -> int:
        return sum(map(len, (self.descriptors, self._rest, *self._halves)))

    def scratch_for(self, plan: GemmPlan) -> CarvedScratch:
        """Gives a GEMM its scratch."""
        turn = 1 - self._turn
        scratch = self._carved[turn].get(plan) or self._carve(plan, turn)
        if self.to_wipe:  # the last GEMM had no replay
            self._halves[turn][: 4 * self.to_wipe].zero_()
        self._turn, self.to_wipe, self._used = turn, self._used, scratch.zeroed_words
        return scratch

    def _carve(self, plan: GemmPlan, turn: int) -> CarvedScratch:
        zeroed, rest = (sum(_sizes(parts)) for parts in (plan.zeroed_parts, plan.other_parts))
        if len(self._carved[turn]) >= MOST_CARVED:
            self._carved = {}, {}
        if zeroed > len(self._halves[0]):
            self._carved = {}, {}
            self._halves = [self._bytes(zeroed).zero_() for _ in range(2)]
            self.to_wipe = self._used = 0
        if rest > len(self._rest):
            self._carved = {}, {}
            self._rest = self._bytes(rest)
        tensors = Scratch._make(
            itertools.chain(
                _views(self._halves[turn], plan.zeroed_parts),
                _views(self._rest, plan.other_parts),
                [self._halves[1 - turn].view(torch.int32)],
            )
        )
        addresses = [tensor.data_ptr() for tensor in (*tensors, self.descriptors)]
        scratch = CarvedScratch(tensors, struct.pack(f"{len(addresses)}q", *addresses), zeroed // 4)
        self._carved[turn][plan] = scratch
        return scratch

    def _bytes(self, count: int) -> torch.Tensor:
        with torch.inference_mode(False):  # it is zeroed outside inference mode too
            return torch.empty(count, dtype=torch.uint8, device=self._device)


def _sizes(parts: Parts) -> list[int]:
    return [cdiv(count * dtype.itemsize or 1, ALIGNMENT) * ALIGNMENT for count, dtype in parts]


def _views(buffer: torch.Tensor, parts: Parts) -> Iterator[torch.Tensor]:
    sizes = _sizes(parts)
    for piece, (_, dtype) in zip(buffer[: sum(sizes)].split(sizes), parts, strict=True):
        yield piece.view(dtype)
