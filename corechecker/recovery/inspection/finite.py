"""Names the weights that hold a NaN or an infinity, in a model or in a checkpoint's files."""

import contextlib
import io
import itertools
import math
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from corechecker.recovery.collective import World
from corechecker.recovery.inspection import external, pickles

_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")
_NOT_WEIGHTS = re.compile("optim|rng|scheduler|scaler|training_args|companions|_extra_state")
_LONGEST_TENSOR_PICKLE = 4096


def in_model(modules: Sequence[nn.Module]) -> list[str]:
    """The first such weight among this rank's shards, if there is one."""
    weights = [
        (name, tensor, tensor.requires_grad)
        for module in modules
        for name, tensor in (*module.named_parameters(), *module.named_buffers())
        # Other buffers may be masks, or caches that nothing has written yet.
        if isinstance(tensor, nn.Parameter) or "running_" in name
    ]
    return _first(name for name, tensor, trained in weights if _is_spoiled(tensor, trained))


def in_folder(folder: Path, world: World) -> list[str]:
    """Likewise for files, dealt out to the ranks. What torch cannot load safely is left out."""

    def dealt() -> list[list[tuple[Path, list[external.Span]]]]:
        paths = sorted(folder.rglob("*"))
        parts: dict[Path, list[external.Span]] = {p: [] for p in paths if p.suffix in _SUFFIXES}
        for path in paths:
            if path.name == ".metadata":
                with contextlib.suppress(ValueError):
                    parts |= external.shards(path.parent)
        found = [
            (path, spans)
            for path, spans in parts.items()
            if path.is_file() and not _NOT_WEIGHTS.search(str(path.relative_to(folder)))
        ]
        return [found[rank :: world.size] for rank in range(world.size)]

    mine = world.scatter(dealt)
    spoiled = (
        name
        for path, spans in mine
        for name, tensor in _stored(path, spans)
        if tensor.dim()
        and not _NOT_WEIGHTS.search(name)
        # A file does not say what is trained, and GPT-2 calls its mask a bias.
        and _is_spoiled(tensor, "weight" in name or ("bias" in name and tensor.dim() == 1))
    )
    return world.combine(lambda: _first(spoiled), max)


def _stored(path: Path, spans: list[external.Span]) -> Iterator[tuple[str, torch.Tensor]]:
    with contextlib.suppress(Exception):  # the digests and CRCs are what tell of damage
        if spans:
            weights = (span for span in spans if not _NOT_WEIGHTS.search(span[2]))
            for name, record in external.archives(path, weights):
                if _is_one_tensor(record):
                    record.seek(0)
                    yield from _leaves(name, torch.load(record, "cpu", weights_only=True))
        elif path.suffix == ".safetensors":
            import safetensors

            with safetensors.safe_open(path, "pt") as file:
                yield from ((name, file.get_tensor(name)) for name in file.keys())  # noqa: SIM118
        else:
            pickles.look(path)  # it refuses one that is past the limits
            yield from _leaves("", torch.load(path, "cpu", weights_only=True, mmap=True))


def _is_one_tensor(record: io.BytesIO) -> bool:
    """Going by the zip archive that torch.save makes of one."""
    with zipfile.ZipFile(record) as archive:
        sizes = {each.filename.partition("/")[2]: each.file_size for each in archive.infolist()}
    return "data/0" in sizes and sizes["data.pkl"] <= _LONGEST_TENSOR_PICKLE


def _leaves(name: str, value: object, depth: int = 4) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        yield name, value
    elif depth and isinstance(value, Mapping):
        for key, each in value.items():
            yield from _leaves(f"{name}.{key}".lstrip("."), each, depth - 1)


def _is_spoiled(tensor: torch.Tensor, trained: bool) -> bool:
    """A tensor that is not trained may hold infinities on purpose."""
    tensor = tensor.detach()
    tensor = tensor.to_local() if isinstance(tensor, DTensor) else tensor
    try:
        tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
        if not tensor.is_floating_point() or not tensor.numel():
            return False
        # aminmax passes a NaN on, and unlike isfinite it needs no memory. It takes no fp8.
        ends = torch.stack(torch.aminmax(tensor.bfloat16() if tensor.itemsize == 1 else tensor))
        return any(math.isnan(end) or (trained and math.isinf(end)) for end in ends.tolist())
    except (RuntimeError, TypeError):  # a sparse, meta or quantized tensor, which has no such op
        return False


def _first(names: Iterable[str]) -> list[str]:
    return list(itertools.islice(names, 1))
