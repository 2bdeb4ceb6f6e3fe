"""The two ways to check a simulated product, as the general and the fused kernels do."""

import itertools
import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.limit import LIMIT_FLOOR, SAME_SUMS, Grade
from corechecker.datatypes.tiling import cdiv
from corechecker.devices.simulated import arithmetic, quarters
from corechecker.devices.simulated.arithmetic import Checksum
from corechecker.devices.simulated.injection import corrupt, strike, strikes_on
from corechecker.devices.simulated.parts import Part

Faults = Sequence[ArmedFault]
Checker = Callable[[int], int]
"""The SM that takes an item of a checksum's own kernel."""


class ByRows:
    """The general path: expected row sums, formed before the product."""

    contested: Collection[int] = ()

    def __init__(self, part: Part, faults: Faults, checker: Checker, launch: int) -> None:
        self._part, self._checker = part, checker
        gemm, (groups, tiles_m, tiles_n), width = part.gemm, part.grid, part.tiling.block_n
        a, b = (arithmetic.operand(x, gemm.precision) for x in (gemm.a, gemm.b))
        encoded, b_squares = arithmetic.row_sums(b, width)
        for group, tile_n in itertools.product(range(groups), range(tiles_n)) if faults else ():
            index, sums = part.index(group, 0, tile_n), encoded[group, :, tile_n : tile_n + 1]
            corrupt(sums, faults, checker(index), "accumulator", (launch, "encode", index))
        expected = torch.bmm(a, encoded)
        for group, tile_m in itertools.product(range(groups), range(tiles_m)) if faults else ():
            index = part.index(group, tile_m, 0)
            sums = expected[part.region(index)[:2]]
            corrupt(sums, faults, checker(index + 1), "accumulator", (launch, "expect", index))
        a_squares, b_squares = torch.linalg.vecdot(a, a)[:, :, None], b_squares.sum(1, keepdim=True)
        self._sums = Checksum(expected, a_squares, b_squares, a.shape[2], width, gemm.precision)

    def grades(self, acc: Tensor) -> Tensor:
        """Of every tile."""
        return self._part.worst(self._sums.grades(acc))

    owners_grades = grades

    def grade(self, acc: Tensor, index: int) -> Grade:
        """Of a witness's accumulator."""
        (group, rows, _), tile_n = self._part.region(index), self._part.coordinates(index)[2]
        return Grade(int(self._sums.of_tile(group, rows, tile_n).grades(acc[None]).max()))

    def sms(self, index: int) -> frozenset[int]:
        """Those that had a hand in a tile's checksum."""
        group, tile_m, tile_n = self._part.coordinates(index)
        items = self._part.index(group, 0, tile_n), self._part.index(group, tile_m, 0) + 1
        return frozenset(map(self._checker, items))


class ByQuarters:
    """The fused path: the tiles' owners encode the operands while they multiply them."""

    def __init__(
        self,
        part: Part,
        faults: Faults,
        checker: Checker,
        launch: int,
        owners: Sequence[int],
        watched: Collection[int],
    ) -> None:
        self._part, self._checker, self._owners, self._watched = part, checker, owners, watched
        tiling, (_, tiles_m, tiles_n) = part.tiling, part.grid
        self._depth = part.gemm.shape[3]
        codes = quarters.encode(part.gemm.a[0].float(), part.gemm.b[0].float(), tiling)
        faulty = {armed.fault.sm for armed in faults}
        for index in (index for index, sm in enumerate(owners) if sm in faulty):
            lines, occasion = divmod(index, tiles_n), (launch, "encode", index)
            for armed, draw in strikes_on(faults, owners[index], "accumulator", occasion):
                for of_operand, line, step in zip(codes, lines, lines[::-1], strict=True):
                    steps = of_operand[2 * line : 2 * line + 2].split(tiling.block_k, 1)
                    if step < len(steps):
                        strike(steps[step], armed, draw)
        self.expected, self.scale = quarters.expect(*codes)
        for item in range(cdiv(tiles_m, 2) * cdiv(tiles_n, 2)) if faults else ():
            top, left = (4 * i for i in divmod(item, cdiv(tiles_n, 2)))
            sums = self.expected[top : top + 4, left : left + 4]
            corrupt(sums, faults, checker(item), "accumulator", (launch, "verify", item))

    def grades(self, acc: Tensor) -> Tensor:
        return self._grades(*quarters.observe(acc[0], self._part.tiling))

    def _grades(self, seen: Tensor, squares: Tensor) -> Tensor:
        grades = quarters.grades(seen, squares, self.expected, self.scale, self._depth)
        return grades.reshape(len(grades) // 2, 2, -1, 2).amax((1, 3)).flatten()

    def owners_grades(self, acc: Tensor) -> Tensor:
        """It also finds the ``contested`` tiles: those in the row or column of one that failed."""
        self.seen, squares = quarters.observe(acc[0], self._part.tiling)
        grades = self._grades(self.seen, squares)
        self._failed = grades.view(self._part.grid[1:]) == Grade.FAIL
        contested = (self._failed.any(1, keepdim=True) | self._failed.any(0)).flatten()
        self.contested = set(contested.nonzero().flatten().tolist())
        return grades.maximum(contested * Grade.DOUBT)

    def grade(self, acc: Tensor, index: int) -> Grade:
        (seen, squares), here = quarters.observe(acc, self._part.tiling), self._quarters(index)
        expected = self.expected[here]
        grades = quarters.grades(seen, squares, expected, self.scale[here], self._depth)
        if grades.max() < Grade.FAIL or self.is_tainted(index):
            return Grade(int(grades.max()))
        residual = (seen - expected).abs()[grades == Grade.FAIL].nan_to_num(math.inf).max()
        gemm, (_, rows, columns) = self._part.gemm, self._part.region(index)
        is_gross = quarters.is_gross(float(residual), gemm.a[0, rows], gemm.b[0, :, columns])
        return Grade.GROSS if is_gross else Grade.FAIL

    def owner_had_other_sums(self, acc: Tensor, index: int) -> bool:
        theirs = self.seen[self._quarters(index)]
        seen, squares = quarters.observe(acc, self._part.tiling)
        alike = (theirs - seen).abs() <= SAME_SUMS * squares.sqrt() + LIMIT_FLOOR
        return not (alike | ~(theirs.isfinite() | seen.isfinite())).all()

    def is_tainted(self, index: int) -> bool:
        """Whether a watched SM encoded for a tile."""
        return not self._encoders(index).isdisjoint(self._watched)

    def sms(self, index: int) -> frozenset[int]:
        tile_m, across = self._part.coordinates(index)[1], cdiv(self._part.grid[2], 2)
        failed = self._failed[tile_m].nonzero().flatten().tolist()
        verifiers = (self._checker(tile_m // 2 * across + tile_n // 2) for tile_n in failed)
        return self._encoders(index).union(verifiers)

    def _encoders(self, index: int) -> frozenset[int]:
        tiles_n = self._part.grid[2]
        row = self._owners[index - index % tiles_n :][:tiles_n]
        return frozenset(row).union(self._owners[index % tiles_n :: tiles_n])

    def _quarters(self, index: int) -> tuple[slice, slice]:
        _, tile_m, tile_n = self._part.coordinates(index)
        return slice(2 * tile_m, 2 * tile_m + 2), slice(2 * tile_n, 2 * tile_n + 2)
