"""Encodings that one GEMM leaves for another, so that a shared operand is read once.

Forming the expected sums reads all of A, so A's own weighted row sums come almost free. They are
the encoding that a later GEMM needs when that matrix is its B. In a linear layer, the forward pass
thus encodes X for the weight gradient, and the weight gradient encodes dY for the input gradient,
which is computed transposed to make dY its B.

An encoding is dropped when its tensor is changed or freed, and when the step ends. One that is
stale all the same, because torch was not told of a change, fails the tiles that the change reaches.
They are replayed, so it can neither hide a fault nor blame an SM.
"""

import functools
import weakref

import torch

from corechecker import torch_private
from corechecker.kernels.checksum import GRAIN
from corechecker.launch.plan import Layout
from corechecker.records.tiling import cdiv

FEWEST_ELEMENTS = 1 << 20
"""A smaller operand is not worth the host's time."""

MOST_BYTES = 112 << 20

Place = tuple[int, Layout]
"""A stream, and how a matrix lies in memory."""

Key = tuple[int, int, Place]
"""With the matrix's address and version."""

Encoding = tuple[int, int, torch.Tensor | None, object]
"""Its address, the ``tiles_m`` of the GEMM that made it, its sums, and a watch on the matrix."""

NO_ENCODING: Encoding = 0, 0, None, None


def encoding_floats(layout: Layout) -> int:
    """As ``kernels.checksum.published_at`` lays it out, or 0 if the matrix is not worth one."""
    _, rows, columns, _, _ = layout
    is_worth_it = rows * columns >= FEWEST_ELEMENTS
    return cdiv(columns, GRAIN.value) * cdiv(rows, 256) * 272 * is_worth_it


class Encodings:
    def __init__(self, device: torch.device) -> None:
        self.live: dict[Key, Encoding] = {}
        self.enabled = True
        self._room = 0  # in floats; what has been freed is added only when this runs out
        self._empty, self._discard = torch_private.allocator(device), self.live.pop

    @property
    def bytes(self) -> int:
        return sum(sums.nbytes for _, _, sums, _ in list(self.live.values()) if sums is not None)

    def publish(self, key: Key, source: torch.Tensor, floats: int, tiles_m: int) -> Encoding:
        """Makes room for the encoding of ``source``, or gives NO_ENCODING if there is none."""
        if floats > self._room:
            self._room = (MOST_BYTES - self.bytes) // 4
            if floats > self._room:
                return NO_ENCODING
        self._room -= floats
        sums = self._empty((floats,), (1,), torch.float32)
        watch = weakref.ref(source.untyped_storage(), functools.partial(self._discard, key))
        self.live[key] = encoding = sums.data_ptr(), tiles_m, sums, watch
        return encoding

    def clear(self) -> None:
        self.live.clear()
        self._room = 0
