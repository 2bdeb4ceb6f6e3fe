"""Fingerprints of whole tensors."""

import functools
import os
import zlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
import torch

from corechecker.devices import INTERPRET

if TYPE_CHECKING:
    from corechecker.launch.fingerprint import Fingerprinter


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A hash of a dense tensor's bits in the order of their indices, whatever its strides.

    The result is an int64 scalar on the tensor's device. On a GPU it is computed in place, on the
    current stream and with no host sync. Compare it only with that of a tensor of the same shape
    and dtype, on the same kind of device. Every change of one bit changes it.
    """
    if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
        raise ValueError("Only a dense tensor has a fingerprint. Take those of this one's parts.")
    if not tensor.numel():
        return torch.zeros((), dtype=torch.int64, device=tensor.device)
    if not _has_memory(tensor):
        raise ValueError(
            f"This {type(tensor).__name__} on {tensor.device} has no memory of its own to "
            "fingerprint. Pass the plain tensor that holds its values."
        )
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.detach().resolve_conj())
    if tensor.is_neg():
        tensor = tensor.detach().resolve_neg()
    if tensor.is_cuda:
        index = tensor.get_device()
        if index == torch.cuda.current_device():
            return _kernels(index)(tensor, capturing=torch.cuda.is_current_stream_capturing())
        with torch.cuda.device(index):
            return fingerprint(tensor)
    if os.environ.get(INTERPRET) == "1":
        return _kernels(None)(tensor)
    return torch.tensor(_crc(tensor), dtype=torch.int64, device=tensor.device)


def values_of(fingerprints: Sequence[torch.Tensor]) -> list[int]:
    """Waits once for each device."""
    devices = [x.device for x in fingerprints]
    if len(set(devices)) == 1:
        return torch.stack(tuple(fingerprints)).tolist()
    read = {at: iter(values_of([x for x in fingerprints if x.device == at])) for at in set(devices)}
    return [next(read[at]) for at in devices]


def _has_memory(tensor: torch.Tensor) -> bool:
    """A wrapper such as a DTensor has none, nor has a parameter that FSDP has freed."""
    try:
        return tensor.untyped_storage().data_ptr() != 0
    except RuntimeError:
        return False


def _crc(tensor: torch.Tensor) -> int:
    """Several times quicker on a CPU than the kernels' sum, and as sure of a single bit."""
    dense = tensor.detach().contiguous()
    # Not view(-1), which may leave a lone element with a stride that the next view refuses.
    raw = dense.as_strided((dense.numel(),), (1,)).view(torch.uint8)
    # Not Tensor.numpy(), after which the storage cannot be resized, as Megatron and FSDP do.
    return zlib.crc32(np.from_dlpack(raw.cpu()).data)


@functools.cache
def _kernels(gpu: int | None) -> "Fingerprinter":
    from corechecker.launch.fingerprint import Fingerprinter
    from corechecker.launch.runners import CompiledRunner, KernelRunner

    if gpu is None:
        return Fingerprinter(KernelRunner(), torch.device("cpu"), 1)
    sms = torch.cuda.get_device_properties(gpu).multi_processor_count
    return Fingerprinter(CompiledRunner(gpu), torch.device("cuda", gpu), sms)
