"""Launches the kernel that sums the squares of many tensors."""

import struct
import threading
from collections.abc import Sequence

import torch
import triton.language as tl
from torch import Tensor

from corechecker.kernels.squares import squares_kernel
from corechecker.launch.runners import KernelRunner, KernelVariant, Launch, Pointer, Slot

WARPS, BLOCKS_PER_SM = 8, 4  # one wave, since every block goes through the whole table
DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}
_SLOTS = struct.Struct("2q")


class SquareSummer:
    """For one dtype on one device, which must be the current one. Safe on any thread."""

    def __init__(
        self, runner: KernelRunner, device: torch.device, sms: int, dtype: torch.dtype
    ) -> None:
        self._runner, self._device, self._blocks = runner, device, BLOCKS_PER_SM * sms
        table, count, element = examples = Pointer(torch.int64), 0, DTYPES[dtype]
        self._arguments = Slot(0, table), Slot(1, count), element
        variant = KernelVariant(squares_kernel, examples, {"num_warps": WARPS})
        (self._kernel,) = runner.compile([variant])
        self._launches: dict[int, Launch] = {}
        self._lock = threading.Lock()

    def __call__(self, tensors: Sequence[Tensor]) -> Tensor:
        """Of contiguous tensors, as a float64 scalar."""
        runner, table, stream = self._runner, self._table(tensors), self._runner.stream()
        with self._lock:
            if (launch := self._launches.get(stream)) is None:
                launch = runner.bind(self._kernel, self._blocks, stream, self._arguments)
                self._launches[stream] = launch
            _SLOTS.pack_into(runner.slots, 0, table.data_ptr(), len(tensors))
            if error := launch():
                runner.retry(launch, error)
        return table[0]

    def _table(self, tensors: Sequence[Tensor]) -> Tensor:
        numbers: list[int] = [0]
        for column in Tensor.data_ptr, Tensor.storage_offset, Tensor.numel:
            numbers += map(column, tensors)  # type: ignore[arg-type]
        cells = bytearray(struct.pack(f"{len(numbers)}q", *numbers))
        on_host = torch.frombuffer(cells, dtype=torch.float64)
        # Pageable memory has been read by the time that this returns.
        return on_host.to(self._device, non_blocking=True, copy=True)
