"""A GPU of 132 SMs, simulated on the CPU. It follows the kernels' protocol in torch ops."""

import contextlib
import itertools
import random
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import torch

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm, Precision
from corechecker.datatypes.ledger import (
    ISOLATED,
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
from corechecker.datatypes.limit import Grade
from corechecker.datatypes.tiling import Tiling, cdiv
from corechecker.devices.base import LEDGER_CAPACITY, Device
from corechecker.devices.simulated import arithmetic
from corechecker.devices.simulated.arithmetic import error_of, fingerprint
from corechecker.devices.simulated.checksums import ByQuarters, ByRows
from corechecker.devices.simulated.injection import corrupt
from corechecker.devices.simulated.parts import Part, split
from corechecker.identity import simulated_id

FEWEST_ROWS = 8


class SimulatedDevice(Device):
    name = "simulated GPU"
    simulated = True
    torch_device = torch.device("cpu")
    sms = tuple(range(132))
    capability = 90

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

    @contextlib.contextmanager
    def stages(self, gemm: Gemm, tiling: Tiling | None = None) -> Iterator["_Stages"]:
        with self._lock, arithmetic.true_fp32():
            yield _Stages(self, gemm.grouped(), tiling or self.tiling_for(gemm))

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

    def tiling_for(self, gemm: Gemm) -> Tiling:
        """An H100's tiling, with fewer rows where that spreads a small GEMM over more SMs.

        Only on the general path, whose rows are checked one by one, so that it loses nothing.
        """
        tiling = super().tiling_for(gemm)
        if tiling.fused:
            return tiling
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
    grade: Grade
    owed: bool
    misrounded: bool
    result: int | None  # these two only if its owner read it back
    addend: int | None


class _Stages:
    def __init__(self, device: SimulatedDevice, gemm: Gemm, tiling: Tiling) -> None:
        self._device, self.tiling, self._precision = device, tiling, gemm.precision
        self._parts = split(gemm, tiling)
        self.tiles = self._parts[-1].end if self._parts else 0
        self._owners = device._deal(self.tiles, tiling)
        # As on a GPU, the checksum of a small GEMM lands on the same few SMs as its product.
        self._checkers = (
            device._without(SmStatus.BARRED, self._owners[: len(device.sms) * tiling.resident])
            or device._without(SmStatus.BARRED, device.sms)
            or self._owners
        )
        self._launch = next(device._launches)
        self.accumulator: torch.Tensor | None = None
        self.checksums: dict[Part, ByRows | ByQuarters] = {}
        self._suspects: dict[Part, list[_Suspect]] = {}

    def checksum(self, faults: Sequence[ArmedFault]) -> None:
        self._checksum_arguments = faults, self._checker, self._launch
        if not self.tiling.fused:
            self.checksums = {part: ByRows(part, *self._checksum_arguments) for part in self._parts}

    def product(
        self, faults: Sequence[ArmedFault], *, check: bool, audit: range | None = None
    ) -> None:
        audited: set[int] = set()
        if audit is not None:
            audited = {*audit, *self._device._opening_audits(self._owners, self._precision)}
        watched = {sm for sm, its in self._device._sm_status.items() if its & SmStatus.WATCHED}
        for part in self._parts:
            acc = self.accumulator = arithmetic.accumulate(part.gemm)
            hit = [(sm, i) for sm in {f.fault.sm for f in faults} for i in self._owned(part, sm)]
            for sm, index in hit:
                corrupt(acc[part.region(index)], faults, sm, "accumulator", (self._launch, index))
            out, exact = part.gemm.out, arithmetic.finish(acc, part.gemm, ())
            out.copy_(exact)
            for sm, index in hit:
                corrupt(out[part.region(index)], faults, sm, "output", (self._launch, index))
            if check and self.tiling.fused:
                given = self._checksum_arguments
                self.checksums[part] = ByQuarters(part, *given, self._owners, watched)
            if check:
                self._suspects[part] = list(self._file(part, acc, exact, audited, watched))

    def replay(self, faults: Sequence[ArmedFault], call: int) -> None:
        for part, suspects in self._suspects.items():
            if suspects:
                self._replay(faults, part, suspects, call)

    def _checker(self, item: int) -> int:
        return self._checkers[item % len(self._checkers)]

    def _owned(self, part: Part, sm: int | None) -> list[int]:
        return [index for index in range(part.first, part.end) if self._owners[index] == sm]

    def _file(
        self,
        part: Part,
        acc: torch.Tensor,
        exact: torch.Tensor,
        audited: Collection[int],
        watched: Collection[int],
    ) -> Iterator[_Suspect]:
        out = part.gemm.out
        by_row = arithmetic.misrounded(out, exact, self.tiling)
        misrounded = part.worst(by_row)
        grades = self.checksums[part].owners_grades(acc).maximum(misrounded * Grade.DOUBT)
        for index, grade in enumerate(grades.tolist(), part.first):
            is_watched = self._owners[index] in watched
            if grade or is_watched or index in audited:
                read: tuple[int | None, int | None] = None, None
                if is_watched or index in audited or not self.tiling.fused:
                    read = fingerprint(out[part.region(index)]), part.addend_fingerprint(index)
                is_misrounded = bool(misrounded[index - part.first])
                yield _Suspect(index, Grade(grade), bool(grade) or is_watched, is_misrounded, *read)

    def _replay(
        self, faults: Sequence[ArmedFault], part: Part, suspects: Sequence[_Suspect], call: int
    ) -> None:
        acc, out, checksum = arithmetic.accumulate(part.gemm), part.gemm.out, self.checksums[part]
        # Most tiles are right, and healthy witnesses clear them. Their work is done once for all.
        healthy = arithmetic.finish(acc, part.gemm, ()).to(out.dtype)
        grades = checksum.grades(acc).tolist()
        if Grade.DOUBT in grades and not acc.isfinite().all():
            self._device._non_finite.add(call)
        faulty = {armed.fault.sm for armed in faults}
        owners = [self._owners[suspect.index] for suspect in suspects]
        dealt = zip(suspects, owners, self._device._witnesses(owners), strict=True)
        for suspect, owner, witnesses in dealt:
            index, region = suspect.index, part.region(suspect.index)
            is_void = isinstance(checksum, ByQuarters) and checksum.is_tainted(index)
            if (
                len(set(witnesses[:2]) - faulty) == 2
                and (grades[index - part.first] == Grade.PASS or is_void)
                and torch.equal(*(arithmetic.as_bits(x[region]) for x in (healthy, out)))
            ):
                self._device._replayed += 1
            else:
                self._vote(faults, part, suspect, owner, witnesses, acc, call)

    def _vote(
        self,
        faults: Sequence[ArmedFault],
        part: Part,
        suspect: _Suspect,
        owner: int,
        witnesses: Sequence[int],
        acc: torch.Tensor,
        call: int,
    ) -> None:
        """The counterpart of ``kernels.vote.cast_vote``, for all witnesses in turn."""
        device, index, checksum = self._device, suspect.index, self.checksums[part]
        group, rows, columns = region = part.region(index)
        found = part.gemm.out[region]
        stored = fingerprint(found)
        owner_result = stored if suspect.result is None else suspect.result
        votes: list[Vote] = []
        results, pair = {}, None
        for sm in witnesses:
            mine = acc[region].clone()
            corrupt(mine, faults, sm, "accumulator", (self._launch, "replay", index))
            tile = arithmetic.finish(mine, part.gemm, region).to(found.dtype, copy=True)
            corrupt(tile, faults, sm, "output", (self._launch, "replay", index))
            grade, result, errors = checksum.grade(mine, index), fingerprint(tile), (0.0, 0.0)
            if result != stored:
                errors = error_of(found, tile), error_of(tile, found)
            votes.append(Vote(sm, result, stored, grade, *errors, fingerprint(mine), bool(pair)))
            if pair is None:
                results[result] = tile, mine
            pair = agreeing_pair(votes)
            if pair and votes[0].sums == votes[1].sums:
                break
        sums = Counter(vote.sums for vote in votes)
        if pair is None and len(votes) < VOTE_SLOTS:
            doubted = any(not vote.result == stored == owner_result for vote in votes)
            confirmed = any(vote.grade < Grade.GROSS for vote in votes)
            device._unwitnessed += doubted or (suspect.owed and not confirmed)
            return
        device._replayed += 1
        is_unanimous = len(votes) < VOTE_SLOTS and len(sums) == 1
        if pair and is_unanimous and pair.result == stored and pair.grade < Grade.GROSS:
            return
        contested, operand_in_doubt = index in checksum.contested, False
        credible = pair is not None and (
            pair.grade < Grade.FAIL or suspect.grade >= Grade.FAIL or contested
        )
        credible &= suspect.result is None or part.addend_fingerprint(index) == suspect.addend
        truth = pair.result if pair else owner_result
        if rewritten := credible and truth != stored:
            tile, mine = results[truth]
            if isinstance(checksum, ByQuarters) and not suspect.misrounded:
                operand_in_doubt = int((~arithmetic.alike(tile, found)).sum()) > ISOLATED
                if suspect.result is None and not checksum.owner_had_other_sums(mine, index):
                    owner_result = truth
                    device._watch(owner, bar=False)
            found.copy_(tile)
        if owner_result != truth:
            device._watch(owner, bar=True)
        for vote in votes:
            if vote.result != truth or sums[vote.sums] < max(sums.values()):
                device._watch(vote.sm, bar=vote.result != truth)
        device._log(
            Ballot(
                call=call,
                tile=(part.origin[0] + group, part.origin[1] + rows.start, columns.start),
                owner=owner,
                owner_result=owner_result,
                owner_grade=suspect.grade,
                votes=tuple(votes),
                rewritten=rewritten,
                extent=(self.tiling.block_m, self.tiling.block_n),
                checksum_sms=checksum.sms(index),
                contested=contested,
                operand_in_doubt=operand_in_doubt,
            )
        )
