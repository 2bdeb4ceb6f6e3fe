"""Twins: an op runs again, the results are compared, and a third run votes.

The comparison is made on the device. A healthy twin waits for it once: the next op must get a
repaired result, and only the host can start the third run.
"""

import contextlib
from collections.abc import Sequence
from itertools import zip_longest
from typing import Any, Literal

import torch
from torch import Tensor

from corechecker.checks.runs import Runs, UnjudgedError, in_pieces, write_where
from corechecker.datatypes.op_call import RerunSpec, bits_of
from corechecker.devices.fingerprints import fingerprint, values_of

Tensors = Sequence[Tensor]
Outcome = Literal["cleared", "repaired", "outvoted", "unresolved", "unjudged", "immovable"]
"""The last two say nothing of the hardware. "unjudged": no comparison could be made.
"immovable": another placement rounds differently, so this op must stay where it is."""


def twin(spec: RerunSpec) -> tuple[Any, Outcome]:
    """Runs the op. Its arguments and the generator end as one run would leave them."""
    runs, ended = None, None
    with contextlib.suppress(torch.OutOfMemoryError):
        ended = _compare(runs := Runs(spec))
    if runs is None:
        return spec.run(0), "unjudged"
    if ended is not None:
        return runs.deliver(ended[0]), ended[1]
    outcome: Outcome = "unresolved" if runs.disputed else "unjudged"
    if runs.standing:
        return runs.standing[0], outcome
    runs.rewind()
    del runs  # the op may need the memory of its copies
    return spec.run(0), outcome


def _compare(runs: Runs) -> tuple[Any, Outcome] | None:
    """None if the op must yet run on the program's own tensors."""
    spec = runs.spec
    keeps_both = spec.placements > 1 or spec.slack or spec.may_repeat
    try:
        ended = _side_by_side(runs) if keeps_both else _by_fingerprint(runs)
    except UnjudgedError as stopped:
        ended = stopped.args[0], "unjudged"
    return ended if runs.are_current() else None


def _by_fingerprint(runs: Runs) -> tuple[Any, Outcome]:
    """The first result is gone before the second is made, which lowers the peak of memory."""
    first = _fingerprints(runs.next()[1])
    result, outputs = runs.next()
    if _same(first, second := _fingerprints(outputs)):
        return result, "cleared"
    runs.dispute(result)
    kept = runs.keep(outputs)
    result, outputs = runs.next()
    if _same(third := _fingerprints(outputs), first):
        return result, "outvoted"
    if _same(third, second):
        return result, "repaired"
    # All three differ, but perhaps not in the same elements. The first is gone, so run a fourth.
    votes = kept, runs.keep(outputs)
    result, outputs = runs.next()
    if _vote(outputs, outputs, *votes) == "unresolved":
        return result, "unresolved"
    return result, "outvoted" if _same(_fingerprints(outputs), first) else "repaired"


def _side_by_side(runs: Runs) -> tuple[Any, Outcome]:
    spec = runs.spec
    slack = () if spec.slack is None else spec.slack()
    result, outputs = runs.next()
    if spec.may_repeat is not None:
        runs.standing.append(result)
        if not spec.may_repeat():
            return result, "unjudged"
    first = runs.keep(outputs)
    second = runs.keep(runs.next(1 % spec.placements)[1])
    bounds = [x.isfinite().all() for x in slack]
    if _all_true([*bounds, *_verdicts(first, second, slack)]):
        return result, "cleared"
    if not _all_true(bounds):
        return result, "unjudged"
    runs.dispute(result)
    third = runs.keep(runs.next()[1])
    if spec.placements > 1:
        if _all_agree(first, third, slack) and _all_agree(second, runs.next(1)[1], slack):
            # Each placement repeats itself: a fault that does so too, or another order of sums.
            if _all_agree(first, second, [_rounding(x) for x in first]):
                return result, "immovable"
            if spec.placements == 2:
                return result, "unresolved"
        if spec.placements > 2:
            third = runs.next(2)[1]
    return result, _vote(outputs, first, second, third, slack)


def _vote(outputs: Tensors, a: Tensors, b: Tensors, c: Tensors, slack: Tensors = ()) -> Outcome:
    """Writes each element's majority of three runs into ``outputs``, and says how ``a`` fared."""
    outvoted = resolved = True
    for out, first, second, third, room in zip_longest(outputs, a, b, c, slack):
        stands = _agree(first, second, room) | _agree(first, third, room)
        outvoted &= bool(stands.all())
        resolved &= bool((stands | _agree(second, third, room)).all())
        if out is not first:
            out.data.copy_(first)
        write_where(out, second, ~stands)
    return "outvoted" if outvoted else "repaired" if resolved else "unresolved"


def _agree(a: Tensor, b: Tensor, slack: Tensor | None) -> Tensor:
    same = bits_of(a) == bits_of(b)
    if slack is not None and a.numel():
        for verdicts, *values in in_pieces(same, a, b, slack.expand_as(a)):
            verdicts |= _are_close(*values)
    return same


def _are_close(a: Tensor, b: Tensor, slack: Tensor) -> Tensor:
    limits = torch.finfo(a.dtype)
    # A sum on the brink of overflow may fall either way.
    a, b = (x.double().clamp(limits.min, limits.max) for x in (a, b))
    last_place = limits.eps * torch.minimum(a.abs(), b.abs()).clamp(min=limits.tiny)
    return ((a - b).abs() <= slack + last_place) | (a.isnan() & b.isnan())


def _verdicts(one: Tensors, other: Tensors, slack: Tensors) -> list[Tensor]:
    return [_agree(*each).all() for each in zip_longest(one, other, slack)]


def _all_agree(one: Tensors, other: Tensors, slack: Tensors) -> bool:
    return _all_true(_verdicts(one, other, slack))


def _all_true(verdicts: list[Tensor]) -> bool:
    return not verdicts or all(torch.stack(verdicts).tolist())


def _rounding(x: Tensor) -> Tensor:
    largest = x.nan_to_num(0, 0, 0).abs_().max().double()
    return largest * max(torch.finfo(x.dtype).eps, 2.0**-18)


def _fingerprints(outputs: list[Tensor]) -> list[Tensor]:
    return [fingerprint(x) for x in outputs]


def _same(one: list[Tensor], other: list[Tensor]) -> bool:
    """With one wait, however many outputs there are."""
    values = values_of(one + other)
    return values[: len(one)] == values[len(one) :]
