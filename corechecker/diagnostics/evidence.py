"""Evidence: the operands of one failing tile, in a file that a vendor can replay."""

import json
import logging
import os
import threading
from collections.abc import Mapping
from pathlib import Path

import torch

from corechecker import identity
from corechecker.datatypes.gemm import DTYPES, Gemm
from corechecker.datatypes.ledger import Ballot
from corechecker.datatypes.limit import WIDEST_TILE
from corechecker.datatypes.probes import TileProbe
from corechecker.devices import Device
from corechecker.distributed import this_rank
from corechecker.files import write_atomically
from corechecker.formats import EVIDENCE, stamp
from corechecker.voting import rule_on

MOST_BYTES = 32 << 20
HEADER_BYTES = 1 << 16
LONGEST_TEXT = 500

PATIENCE = 4096
"""GEMMs to wait for after an alarm. Each syncs the host, and a one-off fault never comes again."""

NOTICE = "This file holds a slice of a model's weights, activations or gradients."


class Collector:
    """Writes at most one file for each device. Without a ``run_dir`` it does nothing."""

    def __init__(self, run_dir: str | os.PathLike[str] | None) -> None:
        self.folder = None if run_dir is None else Path(run_dir)
        self._patience: dict[str, int] = {}
        self._done: set[str] = set()
        self._lock = threading.Lock()

    def wants(self, device: Device) -> bool:
        """Whether to pass the GEMM just launched to ``capture``. This never syncs the host."""
        if self.folder is None or device.id in self._done:
            return False
        if device.take_alarm():
            self._patience[device.id] = PATIENCE
        if (left := self._patience.get(device.id, 0)) > 0:
            self._patience[device.id] = left - 1
        return left > 0

    def capture(self, device: Device, gemm: Gemm, call: int, **origin: str | int | None) -> None:
        """Waits for the GEMM, and keeps a tile of it on which SMs differed, if there is one.

        ``origin`` goes into the metadata. A failure is only logged: the verdict matters more.
        """
        assert self.folder is not None
        try:
            ballot = next(filter(_sms_differed, device.ballots_of(call)), None)
            with self._lock:
                if ballot is None or device.id in self._done:
                    return
                self._done.add(device.id)
            tile, facts = cut(gemm, ballot), _facts(device, gemm, ballot) | origin
            path = write(self.folder, tile, facts)
        except Exception as error:
            self._done.add(device.id)
            message = f"could not keep the evidence from {device.id} in {self.folder}: {error}"
        else:
            message = (
                f"kept the operands of a failing tile in {path}, for `corechecker replay`. "
                f"{NOTICE} evidence=False turns this off."
            )
        logging.getLogger("corechecker").warning("corechecker %s", message)


def _sms_differed(ballot: Ballot) -> bool:
    """A tile that only changed in memory would show nothing when it is replayed."""
    return any(vote.result != ballot.owner_result for vote in ballot.votes)


def _facts(device: Device, gemm: Gemm, ballot: Ballot) -> dict[str, object]:
    losers = (ruling.loser for ruling in rule_on(ballot) if ruling.loser is not None)
    return {
        "device": device.id,
        "name": device.name,
        "simulated": device.simulated,
        "rank": this_rank(),
        "sm": next(losers, None),
        "error": ballot.error,
        "gemm": ballot.call,
        "shape": gemm.shape,
        "tile": ballot.tile,
        "transposed": ballot.transposed,
        **identity.host(),
        **identity.gpu(device.id),
    }


def cut(gemm: Gemm, ballot: Ballot) -> TileProbe:
    """The operands of a tile, as its SM multiplied them. Depth beyond the cap is left out."""
    gemm = gemm.grouped()
    (group, top, left), (height, width) = ballot.tile, ballot.extent
    a, b = gemm.a.detach()[group], gemm.b.detach()[group]
    if gemm.offsets is not None:
        start, end = [0, *gemm.offsets.clamp(min=0).tolist()][group : group + 2]
        a, b = (a[:end], b) if gemm.ragged == "rows" else (a[:, start:end], b[start:end])
    a, b = a[top : top + height], b[:, left : left + width]
    depth = (MOST_BYTES - HEADER_BYTES) // ((len(a) + b.shape[1]) * a.element_size())
    a, b = (b[:depth].T, a[:, :depth].T) if ballot.transposed else (a[:, :depth], b[:depth])
    if not len(b):  # an empty group's tile is all zeros, and so is this product
        a, b = a.new_zeros(len(a), 1), b.new_zeros(1, b.shape[1])
    a, b = (torch.empty(x.shape, dtype=x.dtype, device="cpu").copy_(x) for x in (a, b))
    return TileProbe(unit=gemm.precision, a=a, b=b)


def write(folder: Path, tile: TileProbe, facts: Mapping[str, object]) -> Path:
    """The file appears whole or not at all, and only its owner may read it."""
    import safetensors.torch

    named = {**EVIDENCE.header, "notice": NOTICE, "precision": tile.unit}
    metadata = {
        name: (value if isinstance(value, str) else json.dumps(value))[:LONGEST_TEXT]
        for name, value in {**facts, **named}.items()
        if value is not None
    }
    content = safetensors.torch.save({"a": tile.a, "b": tile.b}, metadata)
    path = folder / f"evidence-{stamp(f'rank{this_rank()}')}.safetensors"
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(path, content, mode=0o600)
    return path


def read(path: Path) -> tuple[TileProbe, dict[str, str]]:
    """The tile, and the file's metadata. Raises ValueError for anything but whole evidence."""
    import safetensors

    name = repr(str(path))
    if not path.is_file():
        raise ValueError(f"{name} is not a file. Name an evidence-*.safetensors from a run_dir.")
    if path.stat().st_size > MOST_BYTES:
        raise ValueError(f"{name} is not evidence: it is over the limit of {MOST_BYTES >> 20} MiB.")
    try:
        with safetensors.safe_open(path, "pt") as file:
            metadata = file.metadata() or {}
            EVIDENCE.check(metadata, name)
            if sorted(file.keys()) != ["a", "b"]:
                raise ValueError(f"{name} is damaged: it must hold one tile's a and b, no more.")
            a, b = file.get_tensor("a").clone(), file.get_tensor("b").clone()
    except (OSError, safetensors.SafetensorError) as error:
        raise ValueError(
            f"{name} cannot be read as a safetensors file: {error}. If it was copied, copy it "
            "again, whole and as binary."
        ) from error
    fitting = (unit for unit, dtype in DTYPES.items() if dtype == a.dtype == b.dtype)
    unit = next((unit for unit in fitting if unit == metadata.get("precision")), None)
    matrices = a.dim() == b.dim() == 2 and a.numel() and b.numel() and a.shape[1] == len(b)
    if unit is None or not matrices or max(len(a), b.shape[1]) > WIDEST_TILE:
        raise ValueError(
            f"{name} is damaged: {a.dtype} {list(a.shape)} and {b.dtype} {list(b.shape)} are not "
            f"the operands of a tile in the precision {metadata.get('precision')!r}."
        )
    return TileProbe(unit=unit, a=a, b=b), metadata
