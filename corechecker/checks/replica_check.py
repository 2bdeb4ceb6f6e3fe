"""The replica check: ranks compare fingerprints of what they must hold alike.

All of it is said in the verdict's group. A replica group only tells who should agree with whom, so
no order of collectives across groups can go wrong.
"""

import contextlib
import hashlib
import json
import logging
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from corechecker.checks.replicas import PARAMETERS, ReplicaFinder, Replicated, local_parts
from corechecker.devices.fingerprints import fingerprint, values_of
from corechecker.distributed import Peers, this_rank

_LOG = logging.getLogger("corechecker")

MOST_TIED = 8
MOST_REFERENCES = 16
"""The ranks that send a fingerprint for each tensor, so that findings can name the tensor."""


class ReplicaDigest(NamedTuple):
    """What a rank sends about one set of tensors."""

    key: int
    """Equal on ranks that hold the same names and shapes for the same group. 0 pads."""

    digest: int
    origin: int
    """Differs between ranks that are known not to be exact copies."""


class SuspectRank(NamedTuple):
    group_rank: int
    key: int
    reference: int
    """In the group, a rank that holds something else."""

    tied_with: tuple[int, ...] | None


class Mismatch(NamedTuple):
    """A set of this rank's tensors that differs from its replicas."""

    kind: str
    tensor: str | None  # the first that differs
    device: torch.device
    tied_with: tuple[int, ...] | None


class ReplicaSet(NamedTuple):
    row: ReplicaDigest
    kind: str
    devices: dict[str, torch.device]
    fingerprints: list[int]


@dataclass
class Comparison:
    compared: bool = False
    mismatch: bool = False
    excused: bool = False
    own: list[Mismatch] = field(default_factory=list)


class ReplicaCheck:
    def __init__(self, every: int, first_step: int) -> None:
        self._every = every
        self._started, self._last = False, first_step
        self._has_said = False
        self.finder = ReplicaFinder()
        self._origins: dict[int, int] = {}

    @property
    def has_replicas(self) -> bool:
        return bool(self._origins)

    def prepare(
        self,
        step: int,
        model: nn.Module,
        callers: Iterable[nn.Module],
        peers: Peers,
        *,
        urgent: bool,
    ) -> list[ReplicaSet]:
        """Gives fingerprints if they are due. The first step's are only kept, as the origin."""
        if not self._every or peers.size == 1:
            return []
        self.finder.notice(callers)
        due = urgent or step - self._last >= self._every
        if self._started and not due:
            return []
        by_group: dict[tuple[int, ...], list[Replicated]] = {}
        for replicated in self.finder.find(model):
            ranks = set(dist.get_process_group_ranks(replicated.group)).intersection(peers.ranks)
            if len(ranks) > 1:
                by_group.setdefault(tuple(sorted(ranks)), []).append(replicated)
        held = [one for ranks, own in by_group.items() for one in self._hold(_digest(ranks), own)]
        self._started = True
        if due:
            self._last = step
        return held if due else []

    def compare(self, step: int, due: Sequence[ReplicaSet], peers: Peers, sets: int) -> Comparison:
        """All ranks call it together. ``sets`` is the most that are ``due`` on any of them."""
        held, self._last = {each.row.key: each for each in due}, step
        mine = [value for each in held.values() for value in each.row]
        width = len(ReplicaDigest._fields)
        table = peers.gather(mine + [0] * (sets * width - len(mine)))
        starts = range(0, sets * width, width)
        rows = [[ReplicaDigest(*flat[i : i + width]) for i in starts] for flat in table]
        comparison, suspects = judge(rows)
        if comparison.excused and not self._has_said and peers.group_rank == 0:
            self._has_said = True
            _LOG.warning(
                "corechecker cannot compare some replicas: they differed in the first step "
                "already, or are updated without synchronising. If that is not meant, check that "
                "all ranks load the same weights. replicas_every=0 turns the comparison off."
            )
        if not suspects:
            return comparison
        references = list(dict.fromkeys(s.reference for s in suspects))[:MOST_REFERENCES]
        said = json.dumps({key: each.fingerprints for key, each in held.items()}).encode()
        lengths = peers.gather([len(said)])
        heard = peers.all_gather_bytes(said, {rank: lengths[rank][0] for rank in references})
        for suspect in (each for each in suspects if each.group_rank == peers.group_rank):
            own, name = held[suspect.key], None
            with contextlib.suppress(KeyError, ValueError):  # the finding then only lacks the name
                theirs = json.loads(heard[suspect.reference])[str(suspect.key)]
                pairs = zip(own.devices, own.fingerprints, theirs, strict=False)
                name = next((each for each, mine, other in pairs if mine != other), None)
            tied = suspect.tied_with and tuple(peers.ranks[p] for p in suspect.tied_with)
            device = own.devices[name or next(iter(own.devices))]
            comparison.own.append(Mismatch(own.kind, name, device, tied))
        return comparison

    def _hold(self, group: int, sets: Sequence[Replicated]) -> Iterator[ReplicaSet]:
        parts = [local_parts(replicated.tensors) for replicated in sets]
        prints = [values_of(list(map(fingerprint, tensors.values()))) for tensors in parts]
        first = [own for each, own in zip(sets, prints, strict=True) if each.kind == PARAMETERS]
        origin = self._origins.setdefault(group, _digest(first))
        seen: Counter[int] = Counter()
        for replicated, tensors, own in zip(sets, parts, prints, strict=True):
            if not tensors:
                continue
            layout = [(name, tuple(t.shape), t.dtype) for name, t in tensors.items()]
            key = _digest((group, replicated.kind, layout))
            seen[key] += 1  # two models may be built alike
            row = ReplicaDigest(
                key=_digest((key, seen[key])) | 1,
                digest=_digest(own),
                origin=this_rank() if replicated.may_drift else origin,
            )
            yield ReplicaSet(row, replicated.kind, {n: t.device for n, t in tensors.items()}, own)


def judge(rows: Sequence[Sequence[ReplicaDigest]]) -> tuple[Comparison, list[SuspectRank]]:
    """From every rank's rows, in the order of the group, to the ranks that differ."""
    by_key: dict[int, dict[int, ReplicaDigest]] = {}
    for rank, own in enumerate(rows):
        for row in own:
            if row.key:
                by_key.setdefault(row.key, {})[rank] = row
    comparison, suspects = Comparison(), []
    for key, replicas in by_key.items():
        sides: dict[int, list[int]] = {}
        for rank, row in replicas.items():
            sides.setdefault(row.digest, []).append(rank)
        if len(sides) > 1 and len({row.origin for row in replicas.values()}) > 1:
            comparison.excused = True
        elif len(replicas) > 1:
            comparison.compared = True
            suspects += _suspects(key, sorted(sides.values(), key=len, reverse=True))
    comparison.mismatch = bool(suspects)
    return comparison, suspects


def _suspects(key: int, sides: Sequence[Sequence[int]]) -> list[SuspectRank]:
    """A rank is odd if it stands alone against the only ranks that agree.

    Two that share a wrong value got it from a collective, and a third may have computed that.
    """
    if len(sides[0]) > 1 and all(len(side) == 1 for side in sides[1:]):
        return [SuspectRank(side[0], key, sides[0][0], None) for side in sides[1:]]
    sides = [side[:MOST_TIED] for side in sides[:MOST_TIED]]
    suspects = []
    for side in sides:
        others = [rank for other in sides if other is not side for rank in other]
        suspects += [SuspectRank(p, key, others[0], tuple(others[:MOST_TIED])) for p in side]
    return suspects


def _digest(value: object) -> int:
    raw = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(raw, "little", signed=True)
