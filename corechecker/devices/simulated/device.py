"""A GPU of 132 SMs, simulated on the CPU. It follows the kernels' protocol in torch ops."""

import contextlib
import dataclasses
import itertools
import math
import random
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch

from corechecker.devices.base import LEDGER_CAPACITY, Device
from corechecker.devices.simulated import arithmetic
from corechecker.devices.simulated.arithmetic import Checksum, error_of, fingerprint
from corechecker.devices.simulated.injection import corrupt
from corechecker.identity import simulated_id
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm, Precision
from corechecker.records.ledger import (
    LATEST_BALLOTS,
    OPENING_AUDITS,
    VOTE_SLOTS,
    Ballot,
    Ledger,
    SmStatus,
    Vote,
    agreeing_pair,
    most_barred,
)
from corechecker.records.limit import Grade
from corechecker.records.tiling import Tiling, cdiv, choose_tiling, tilings_for

FEWEST_ROWS = 8


class SimulatedDevice(Device):
    name = "simulated GPU"
    simulated = True
    torch_device = torch.device("cpu")
    sms = tuple(range(132))

    def __init__(self, rank: int = 0, capacity: int = LEDGER_CAPACITY) -> None:
        super().__init__()
        self.id = simulated_id(rank)
        self._capacity = capacity
        self._sm_status: dict[int, SmStatus] = {}
        self._barred = 0
        self._next_owner = 0
        self._launches = itertools.count()
        self._witness_draws, self._racing = random.Random(0), random.Random(0)
        self._opened: Counter[tuple[int, Precision]] = Counter()
        self._ballots: list[Ballot] = []
        self._non_finite: set[int] = set()
        self._alarm = False
        self._replayed = self._unwitnessed = self._overflowed = 0

    def tilings(self, precision: Precision) -> Mapping[str, Tiling]:
        return tilings_for(90, precision)

    @contextlib.contextmanager
    def stages(self, gemm: Gemm, tiling: Tiling | None = None) -> Iterator["_Stages"]:
        with self._lock, arithmetic.true_fp32():
            yield _Stages(self, gemm.grouped(), tiling or self._choose_tiling(gemm))

    def drain(self) -> Ledger:
        with self._lock:
            ledger = Ledger(
                ballots=tuple(self._ballots),
                replayed=self._replayed,
                unwitnessed=self._unwitnessed,
                overflowed=self._overflowed,
                non_finite=tuple(sorted(self._non_finite)),
            )
            self._ballots, self._non_finite = [], set()
            self._opened.clear()
            self._replayed = self._unwitnessed = self._overflowed = 0
        return ledger

    def take_alarm(self) -> bool:
        alarm, self._alarm = self._alarm, False
        return alarm

    def ballots_of(self, call: int) -> list[Ballot]:
        with self._lock:
            return [ballot for ballot in self._ballots[-LATEST_BALLOTS:] if ballot.call == call]

    def synchronize(self) -> None:
        """A GEMM has finished when its call returns."""

    def _set_sm_status(self, sm_status: dict[int, SmStatus], *, barred: int) -> None:
        self._sm_status, self._barred = sm_status, barred

    def _choose_tiling(self, gemm: Gemm) -> Tiling:
        """An H100's tiling, with fewer rows where that spreads a small GEMM over more SMs.

        Rows are checked one by one, so this leaves the sensitivity as it is.
        """
        tiling = choose_tiling(self.tilings(gemm.precision), gemm.shape, gemm.ragged, len(self.sms))
        groups, m, n, _ = gemm.shape
        rows, width = tiling.block_m, cdiv(n, tiling.block_n)
        while rows > FEWEST_ROWS and groups * cdiv(m, rows) * width < len(self.sms):
            rows //= 2
        return tiling._replace(block_m=rows)

    def _without(self, status: SmStatus, sms: Sequence[int]) -> list[int]:
        excluded = {sm for sm, its in self._sm_status.items() if its & status}
        return [sm for sm in sms if sm not in excluded]

    def _deal(self, tiles: int, tiling: Tiling) -> list[int]:
        """The owner of each tile. The blocks, often several on an SM, race for each wave of tiles.

        Each call's blocks go on where the last one's stopped, so that small GEMMs reach every SM.
        """
        pool = self._without(SmStatus.QUARANTINED, self.sms) or list(self.sms)
        first = self._next_owner % len(pool)
        self._next_owner = first + tiles
        blocks = ((pool[first:] + pool[:first]) * tiling.resident)[:tiles]
        owners: list[int] = []
        while len(owners) < tiles:
            owners += self._racing.sample(blocks, min(len(blocks), tiles - len(owners)))
        return owners

    def _opening_audits(self, owners: Sequence[int], precision: Precision) -> list[int]:
        due = [sm for sm in set(owners) if self._opened[sm, precision] < OPENING_AUDITS]
        self._opened.update((sm, precision) for sm in due)
        return [owners.index(sm) for sm in due]

    def _witnesses(self, owners: Sequence[int]) -> Iterator[list[int]]:
        """For each suspect. As in the kernel, the blocks start evenly spread over the suspects, so
        that all SMs get about the same number of turns.
        """
        eligible = self._without(SmStatus.BARRED, self.sms)
        self._witness_draws.shuffle(eligible)
        for i, owner in enumerate(owners):
            by_tpc = {owner // 2: owner}
            for step in range(len(eligible)):
                sm = eligible[(i * len(eligible) // len(owners) + step) % len(eligible)]
                by_tpc.setdefault(sm // 2, sm)
                if len(by_tpc) > VOTE_SLOTS:
                    break
            yield list(by_tpc.values())[1:]

    def _watch(self, sm: int | None, *, bar: bool) -> None:
        if sm is not None:
            status = self._sm_status.get(sm, SmStatus.SOUND) | SmStatus.WATCHED
            if bar and SmStatus.OUTVOTED not in status:
                self._barred += 1
                room = self._barred <= most_barred(len(self.sms))
                status |= SmStatus.OUTVOTED | (SmStatus.BARRED if room else SmStatus.SOUND)
            self._sm_status[sm] = status

    def _log(self, ballot: Ballot) -> None:
        self._alarm = True
        if len(self._ballots) < self._capacity:
            self._ballots.append(ballot)
        else:
            self._overflowed += 1


@dataclass(frozen=True)
class _Suspect:
    index: int
    result: int
    grade: Grade
    owed: bool
    addend: int | None


class _Part:
    """A dense product: all of a batched GEMM, or one group of a ragged one."""

    def __init__(self, gemm: Gemm, tiling: Tiling, first: int, origin: tuple[int, int]) -> None:
        self.gemm, self.tiling, self.first, self.origin = gemm, tiling, first, origin
        groups, m, n, _ = gemm.shape
        self.grid = (groups, cdiv(m, tiling.block_m), cdiv(n, tiling.block_n))
        self.end = first + math.prod(self.grid)
        self.checksum: Checksum
        self.suspects: list[_Suspect] = []

    def place(self, index: int) -> tuple[int, int, int]:
        """A tile's group, and its indices along M and N."""
        rest, tile_n = divmod(index - self.first, self.grid[2])
        return *divmod(rest, self.grid[1]), tile_n

    def index(self, group: int, tile_m: int, tile_n: int) -> int:
        return self.first + (group * self.grid[1] + tile_m) * self.grid[2] + tile_n

    def worst(self, by_row: torch.Tensor) -> torch.Tensor:
        """For each tile, the highest value among its rows."""
        groups, tiles_m, tiles_n = self.grid
        padded = torch.nn.functional.pad(by_row, (0, 0, 0, -by_row.shape[1] % self.tiling.block_m))
        return padded.reshape(groups, tiles_m, -1, tiles_n).amax(2).flatten()

    def addend_fingerprint(self, index: int) -> int | None:
        addend = self.gemm.addend
        return None if addend is None else fingerprint(addend[self.region(index)])

    def region(self, index: int) -> tuple[int, slice, slice]:
        group, tile_m, tile_n = self.place(index)
        rows, columns = self.tiling.block_m, self.tiling.block_n
        return (
            group,
            slice(tile_m * rows, (tile_m + 1) * rows),
            slice(tile_n * columns, (tile_n + 1) * columns),
        )


def _split(gemm: Gemm, tiling: Tiling) -> list[_Part]:
    if gemm.offsets is None:
        return [_Part(gemm, tiling, 0, (0, 0))]
    _, m, _, k = gemm.shape
    size = m if gemm.ragged == "rows" else k
    bounds = [0, *gemm.offsets.clamp(0, size).tolist()]
    parts: list[_Part] = []
    for group, span in enumerate(itertools.starmap(slice, itertools.pairwise(bounds))):
        one = slice(group, group + 1)
        rows, depth = (span, slice(0, k)) if gemm.ragged == "rows" else (slice(0, m), span)
        dense = dataclasses.replace(
            gemm,
            a=gemm.a[one, rows, depth],
            b=gemm.b[one, depth],
            out=gemm.out[one, rows],
            addend=None if gemm.addend is None else gemm.addend[one, rows],
            ragged="none",
            offsets=None,
        )
        if dense.out.numel():
            parts.append(_Part(dense, tiling, parts[-1].end if parts else 0, (group, rows.start)))
    return parts


class _Stages:
    def __init__(self, device: SimulatedDevice, gemm: Gemm, tiling: Tiling) -> None:
        self._device, self._tiling, self._precision = device, tiling, gemm.precision
        self._parts = _split(gemm, tiling)
        self.tiles = self._parts[-1].end if self._parts else 0
        self._owners = device._deal(self.tiles, tiling)
        # As on a GPU, the checksum of a small GEMM lands on the same few SMs as its product.
        self._checkers = (
            device._without(SmStatus.BARRED, self._owners[: len(device.sms) * tiling.resident])
            or device._without(SmStatus.BARRED, device.sms)
            or self._owners
        )
        self._launch = next(device._launches)

    def checksum(self, faults: Sequence[ArmedFault]) -> None:
        for part in self._parts:
            gemm, (groups, tiles_m, tiles_n) = part.gemm, part.grid
            a = arithmetic.operand(gemm.a, gemm.precision)
            b = arithmetic.operand(gemm.b, gemm.precision)
            encoded, b_squares = arithmetic.row_sums(b, self._tiling.block_n)
            if faults:
                for group, tile_n in itertools.product(range(groups), range(tiles_n)):
                    index = part.index(group, 0, tile_n)
                    region = (group, slice(None), slice(tile_n, tile_n + 1))
                    occasion = self._launch, "encode", index
                    corrupt(encoded[region], faults, self._checker(index), "accumulator", occasion)
            expected = torch.bmm(a, encoded)
            if faults:
                for group, tile_m in itertools.product(range(groups), range(tiles_m)):
                    index = part.index(group, tile_m, 0)
                    rows = part.region(index)[:2]
                    sm, occasion = self._checker(index + 1), (self._launch, "expect", index)
                    corrupt(expected[rows], faults, sm, "accumulator", occasion)
            part.checksum = Checksum(
                expected,
                torch.linalg.vecdot(a, a)[:, :, None],
                b_squares.sum(1, keepdim=True),
                a.shape[2],
                self._tiling.block_n,
                gemm.precision,
            )

    def product(
        self, faults: Sequence[ArmedFault], *, check: bool, audit: range | None = None
    ) -> None:
        audited: set[int] = set()
        if audit is not None:
            audited = {*audit, *self._device._opening_audits(self._owners, self._precision)}
        for part in self._parts:
            acc = arithmetic.accumulate(part.gemm)
            hit = [(sm, i) for sm in {f.fault.sm for f in faults} for i in self._owned(part, sm)]
            for sm, index in hit:
                corrupt(acc[part.region(index)], faults, sm, "accumulator", (self._launch, index))
            out, exact = part.gemm.out, arithmetic.finish(acc, part.gemm, ())
            out.copy_(exact)
            for sm, index in hit:
                corrupt(out[part.region(index)], faults, sm, "output", (self._launch, index))
            if check:
                grades = part.checksum.grades(acc)
                if out.dtype != torch.float32:
                    misrounded = arithmetic.misrounded(out, exact, self._tiling.block_n)
                    grades = grades.maximum(misrounded * Grade.DOUBT)
                self._file_suspects(part, grades, audited)

    def replay(self, faults: Sequence[ArmedFault], call: int) -> None:
        for part in self._parts:
            if part.suspects:
                self._replay(faults, part, call)

    def _replay(self, faults: Sequence[ArmedFault], part: _Part, call: int) -> None:
        acc, out = arithmetic.accumulate(part.gemm), part.gemm.out
        # Most tiles are audits that healthy witnesses clear. Their work is done once for all.
        healthy = arithmetic.finish(acc, part.gemm, ()).to(out.dtype)
        grades = part.worst(part.checksum.grades(acc)).tolist()
        if Grade.DOUBT in grades and not acc.isfinite().all():
            self._device._non_finite.add(call)
        faulty = {armed.fault.sm for armed in faults}
        owners = [self._owners[suspect.index] for suspect in part.suspects]
        dealt = zip(part.suspects, owners, self._device._witnesses(owners), strict=True)
        for suspect, owner, witnesses in dealt:
            region = part.region(suspect.index)
            if (
                len(set(witnesses[:2]) - faulty) == 2
                and grades[suspect.index - part.first] == Grade.PASS
                and fingerprint(healthy[region]) == fingerprint(out[region])
            ):
                self._device._replayed += 1
            else:
                self._vote(faults, part, suspect, owner, witnesses, acc, call)

    def _checker(self, item: int) -> int:
        return self._checkers[item % len(self._checkers)]

    def _owned(self, part: _Part, sm: int | None) -> list[int]:
        return [index for index in range(part.first, part.end) if self._owners[index] == sm]

    def _file_suspects(self, part: _Part, by_row: torch.Tensor, audited: Collection[int]) -> None:
        grades = part.worst(by_row)
        owed = set((grades.nonzero().flatten() + part.first).tolist())
        watched = {sm for sm, its in self._device._sm_status.items() if its & SmStatus.WATCHED}
        indices = range(part.first, part.end)
        owed.update(index for index in indices if self._owners[index] in watched)
        for index in (index for index in indices if index in owed or index in audited):
            result = fingerprint(part.gemm.out[part.region(index)])
            grade = Grade(int(grades[index - part.first]))
            part.suspects.append(
                _Suspect(index, result, grade, index in owed, part.addend_fingerprint(index))
            )

    def _vote(
        self,
        faults: Sequence[ArmedFault],
        part: _Part,
        suspect: _Suspect,
        owner: int,
        witnesses: Sequence[int],
        acc: torch.Tensor,
        call: int,
    ) -> None:
        """The counterpart of ``kernels.replay.cast_vote``, for all witnesses in turn."""
        device, index = self._device, suspect.index
        group, _, tile_n = place = part.place(index)
        region = part.region(index)
        checksum = part.checksum.of_tile(group, region[1], tile_n)
        stored = fingerprint(part.gemm.out[region])
        votes: list[Vote] = []
        tiles, pair = {}, None
        for sm in witnesses:
            mine = acc[region].clone()
            corrupt(mine, faults, sm, "accumulator", (self._launch, "replay", index))
            tile = arithmetic.finish(mine, part.gemm, region).to(part.gemm.out.dtype, copy=True)
            corrupt(tile, faults, sm, "output", (self._launch, "replay", index))
            grade = Grade(int(checksum.grades(mine[None]).max()))
            result, found = fingerprint(tile), part.gemm.out[region]
            errors = 0.0, 0.0
            if result != stored:
                errors = error_of(found, tile), error_of(tile, found)
            votes.append(Vote(sm, result, stored, grade, *errors, fingerprint(mine), bool(pair)))
            tiles[result], pair = tile, agreeing_pair(votes)
            if pair and votes[0].sums == votes[1].sums:
                break
        sums = Counter(vote.sums for vote in votes)
        if pair is None and len(votes) < VOTE_SLOTS:
            doubted = any(not vote.result == stored == suspect.result for vote in votes)
            confirmed = any(vote.grade < Grade.GROSS for vote in votes)
            device._unwitnessed += doubted or (suspect.owed and not confirmed)
            return
        device._replayed += 1
        is_unanimous = len(votes) < VOTE_SLOTS and len(sums) == 1
        if pair and is_unanimous and pair.result == stored and pair.grade < Grade.GROSS:
            return
        credible = pair is not None and (pair.grade < Grade.FAIL or suspect.grade >= Grade.FAIL)
        credible &= part.addend_fingerprint(index) == suspect.addend
        truth = pair.result if pair else suspect.result
        if rewritten := credible and truth != stored:
            part.gemm.out[region] = tiles[truth]
        if suspect.result != truth:
            device._watch(owner, bar=True)
        for vote in votes:
            if vote.result != truth or sums[vote.sums] < max(sums.values()):
                device._watch(vote.sm, bar=vote.result != truth)
        encoder, summer = part.index(group, 0, tile_n), part.index(*place[:2], 0) + 1
        device._log(
            Ballot(
                call=call,
                tile=(part.origin[0] + group, part.origin[1] + region[1].start, region[2].start),
                owner=owner,
                owner_result=suspect.result,
                owner_grade=suspect.grade,
                votes=tuple(votes),
                rewritten=rewritten,
                extent=(self._tiling.block_m, self._tiling.block_n),
                checksum_sms=frozenset({self._checker(encoder), self._checker(summer)}),
            )
        )
