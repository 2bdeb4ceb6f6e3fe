"""What the launcher tells the job's processes, through their environment."""

import dataclasses
import functools
import json
import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from corechecker.record.journal import LAUNCHED

SITE = Path(__file__).with_name("site")
_OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"


@dataclass(frozen=True, kw_only=True)
class Planted:
    """A fault that stays with its device."""

    fields: dict[str, Any]
    """Those of a Fault."""

    device: str | None
    """None where the launcher knows no devices, and then it is on every rank."""

    from_step: int


@dataclass(frozen=True, kw_only=True)
class Settings:
    run_dir: str
    options: dict[str, Any]
    """Those of ``protect`` that were given as flags."""

    planted: list[Planted]
    resume: bool
    """A Trainer may take checkpoints that no journal knows of."""

    restart_anyway: bool = False
    check_evaluation: bool = True
    prometheus_dir: str | None = None
    journal: str = ""
    pipe: str = ""
    left_out: Sequence[str] = ()
    most_ranks: int | None = None
    """On this node, if we have left out GPUs or made them up."""

    def environment(self) -> dict[str, str]:
        path = filter(None, [str(SITE), os.environ.get("PYTHONPATH")])
        return {
            LAUNCHED: json.dumps(dataclasses.asdict(self)),
            "PYTHONPATH": os.pathsep.join(path),
            "CORECHECKER_SITE": str(SITE),  # for corechecker.pth, should a script reset PYTHONPATH
            # Workers that torchrun restarts would find their forerunners' addresses in its store.
            _OWN_STORE: os.environ.get(_OWN_STORE, "1"),
        }


@functools.cache
def given() -> Settings:
    """In a process of the job."""
    fields = json.loads(os.environ[LAUNCHED])
    return Settings(**fields | {"planted": [Planted(**each) for each in fields["planted"]]})
