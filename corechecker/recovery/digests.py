"""Takes the digests of files, as they are written or read."""

import contextlib
import hashlib
import io
import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from torch.distributed.checkpoint.filesystem import FileSystem

from corechecker.files import write_atomically
from corechecker.record.manifest import Digest, Digests
from corechecker.recovery.collective import World
from corechecker.recovery.errors import SaveError

_MOST_NAMED = 3


def _hasher(data: bytes = b"") -> Any:
    import xxhash

    return xxhash.xxh3_128(data)


class _DigestingWriter(io.BufferedWriter):
    def __init__(self, path: str | os.PathLike[str]) -> None:
        super().__init__(io.FileIO(path, "wb"))
        self.hasher, self.size = _hasher(), 0
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        try:
            written = super().write(data)
        except OSError as error:
            self.error = error  # torch.save replaces it by one that does not say what happened
            raise
        self.hasher.update(data)
        self.size += written
        return written


class DigestingFileSystem(FileSystem):
    """Digests what it writes into one folder. Nothing is read back, so the disk has no say."""

    def __init__(self) -> None:
        self.digests: Digests = {}

    @contextlib.contextmanager
    def create_stream(self, path: str | os.PathLike[str], mode: str) -> Iterator[io.IOBase]:
        assert mode == "wb"
        stream = None
        try:
            with _DigestingWriter(path) as stream:
                yield stream
        except Exception as error:
            cause = stream.error if stream is not None and stream.error else error
            if isinstance(cause, OSError):
                raise unwritable(path, cause) from error
            raise
        self.digests[Path(path).name] = Digest(stream.size, stream.hasher.hexdigest())

    def rename(self, path: str | os.PathLike[str], new_path: str | os.PathLike[str]) -> None:
        super().rename(path, new_path)
        self.digests[Path(new_path).name] = self.digests.pop(Path(path).name)


def unwritable(path: str | os.PathLike[str], error: OSError) -> SaveError:
    return SaveError(f"{path} could not be written: {error.strerror or error}.")


def write(path: Path, data: bytes) -> Digests:
    """The file appears whole or not at all, and is on the disk when this returns."""
    try:
        write_atomically(path, data)
    except OSError as error:
        raise unwritable(path, error) from error
    return {path.name: Digest(len(data), _hasher(data).hexdigest())}


def digest(path: Path) -> Digest:
    with path.open("rb", buffering=0) as file:
        hasher = hashlib.file_digest(file, _hasher)
        return Digest(file.tell(), hasher.hexdigest())


def digest_folder(folder: Path, world: World, *, but: str | tuple[str, ...]) -> Digests:
    """Of files that others wrote, except those whose names start with ``but``."""

    def sizes() -> dict[str, int]:
        paths = (p for p in folder.rglob("*") if p.is_file() and not p.name.startswith(but))
        return {path.relative_to(folder).as_posix(): path.stat().st_size for path in paths}

    mine = world.scatter(lambda: _dealt(sizes(), world.size))
    return world.combine(lambda: {name: digest(folder / name) for name in mine}, merged)


def merged(parts: list[Digests]) -> Digests:
    return {name: found for part in parts for name, found in part.items()}


def damage(folder: Path, expected: Mapping[str, Digest], world: World, *, read: bool) -> str | None:
    """What is wrong with the files, if anything. Without ``read`` only their sizes count."""
    mine = _dealt({name: each.bytes for name, each in expected.items()}, world.size)[world.rank]
    return world.combine(
        lambda: [flaw(folder / name, expected[name], read=read) for name in mine],
        lambda parts: listed([text for part in parts for text in part if text]),
    )


def flaw(path: Path, expected: Digest, *, read: bool) -> str | None:
    try:
        if not path.is_file():
            return f"{path} is missing"
        with path.open("rb") as file:  # opening makes a network file system ask its server
            size = os.fstat(file.fileno()).st_size
        if size != expected.bytes:
            word = "short" if size < expected.bytes else "long"
            return f"{path} is too {word}: it has {size} bytes, not {expected.bytes}"
        if read and digest(path) != expected:
            return f"{path} has changed since it was saved: its digest differs"
    except OSError as error:
        return f"{path} cannot be read: {error.strerror}"
    return None


def listed(texts: list[str]) -> str | None:
    more = len(texts) - _MOST_NAMED
    return "; ".join(sorted(texts)[:_MOST_NAMED] + [f"and {more} more"] * (more > 0)) or None


def _dealt(sizes: Mapping[str, int], ranks: int) -> list[list[str]]:
    """Deals the files out, the largest first, so that the ranks read about as much."""
    names = sorted(sizes, key=lambda name: (-sizes[name], name))
    return [names[rank::ranks] for rank in range(ranks)]
