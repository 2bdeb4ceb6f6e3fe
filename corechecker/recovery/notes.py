"""The note that a finding leaves beside the checkpoints. It outlasts their pruning."""

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from corechecker.recovery import stored

FORMAT = "corechecker-finding-note"
VERSION = 1
PATTERN = "corechecker-finding-*.json"


@dataclass(frozen=True, kw_only=True)
class Note:
    devices: dict[str, list[int]]
    """Each GPU that a finding names, and its convicted SMs."""

    suspect_after: int | None
    """A checkpoint of a later step is suspect if a crash left it with no manifest."""

    def write(self, path: Path) -> None:
        stored.write(path, FORMAT, VERSION, dataclasses.asdict(self))

    @classmethod
    def read(cls, path: Path) -> "Note":
        try:
            return cls(**stored.read(path, FORMAT, VERSION))
        except TypeError as error:
            raise ValueError(f"{path} is damaged: {error}") from error
