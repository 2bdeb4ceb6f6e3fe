"""Fingerprints of whole tensors."""

import hashlib

import torch


def fingerprint(tensor: torch.Tensor) -> torch.Tensor:
    """A 64-bit hash of a dense tensor's bits in the order of their indices, whatever its strides.

    The result is an int64 scalar on the tensor's device.
    """
    raw = tensor.detach().contiguous().view(-1).view(torch.uint8).cpu().numpy()
    digest = hashlib.blake2b(raw.data, digest_size=8).digest()
    return torch.tensor(int.from_bytes(digest, "little", signed=True), device=tensor.device)
