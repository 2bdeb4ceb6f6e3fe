"""Fault injection on the simulated device: the counterpart of ``kernels.injection``."""

import random
from collections.abc import Iterator, Sequence

import torch

from corechecker.datatypes.fault import ArmedFault

_CPU = torch.device("cpu")


def strikes_on(
    faults: Sequence[ArmedFault], sm: int | None, site: str, occasion: object
) -> Iterator[tuple[ArmedFault, random.Random]]:
    """The faults of ``sm`` at ``site`` that strike now, with draws that ``occasion`` seeds."""
    for i, armed in enumerate(faults):
        fault = armed.fault
        if fault.sm == sm and fault.site == site:
            draw = random.Random(f"{fault.seed} {i} {sm} {occasion}")
            if draw.random() < fault.rate and armed.strikes_left(_CPU).sub_(1) >= 0:
                yield armed, draw


def corrupt(
    tile: torch.Tensor, faults: Sequence[ArmedFault], sm: int | None, site: str, occasion: object
) -> None:
    """Applies those in place."""
    for armed, draw in strikes_on(faults if tile.numel() else (), sm, site, occasion):
        strike(tile, armed, draw)


def _spaced(
    size: int, count: int, run: int, given: int | None, draw: random.Random
) -> torch.Tensor:
    period = given or max(size // count, run)
    slack = max(size - (count - 1) * period - run, 0) if given else period - run
    offset = torch.arange(size, device="cpu") - draw.randrange(slack + 1)
    return (offset >= 0) & (offset % period < run) & (offset // period < count)


def strike(tile: torch.Tensor, armed: ArmedFault, draw: random.Random) -> None:
    fault, effect, wide = armed.fault, armed.effect, tile.float()
    down = _spaced(tile.shape[0], fault.rows, 1, None, draw)
    hit = down[:, None] & _spaced(tile.shape[1], fault.columns, fault.run, fault.period, draw)
    if fault.magnitudes:
        hit &= ~((wide.abs() < fault.magnitudes[0]) | (wide.abs() > fault.magnitudes[1]))
    if effect.flip:
        bits = tile.view(torch.int32 if tile.dtype == torch.float32 else torch.int16)
        changed = ((bits.long() & ~effect.clear) ^ effect.flip).to(bits.dtype).view(tile.dtype)
    else:
        shift = wide.square().mean().sqrt() * effect.rms_shift if effect.rms_shift else effect.shift
        changed = (wide * effect.scale + shift).to(tile.dtype)
    tile.copy_(torch.where(hit, changed, tile))
