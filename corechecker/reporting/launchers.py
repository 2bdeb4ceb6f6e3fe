"""What is known of the programs that start a job's ranks. It needs no torch."""

import os
import re
from collections.abc import Sequence

RANKS = re.compile(r"--(?:nproc[-_]per[-_]node|num[-_]processes)")
"""torchrun's flag for the ranks of one node, and accelerate's for those of all."""

GPUS = "CORECHECKER_GPUS"
"""The variable in which `corechecker run` gives the number of GPUs in use on this node."""

_NAMES = {
    "torchrun": re.compile(r"torchrun|torch\.distributed\.run"),
    "accelerate": re.compile(r"accelerate|accelerate\.commands\..*"),
    "deepspeed": re.compile(r"deepspeed|deepspeed\.launcher\.runner"),
}
_LOCAL_SIZES = "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"  # DeepSpeed's second


def launcher_of(command: Sequence[str]) -> str | None:
    """Its name, if the command is one of them."""
    programs = [os.path.basename(word) for word in command[:3]]
    return next((name for name, its in _NAMES.items() if any(map(its.fullmatch, programs))), None)


def local_ranks(ranks: int) -> int:
    """How many of a job's ranks are on this node. Lightning does not say, and has one to a GPU."""
    told = (os.environ.get(name, "") for name in (*_LOCAL_SIZES, GPUS))
    return min(ranks, next((int(n) for n in told if n.isdecimal() and int(n)), ranks))
