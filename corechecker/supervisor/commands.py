"""Fits the user's command to the number of GPUs."""

import contextlib
import os
import re
from collections.abc import Sequence

from corechecker.reporting.launchers import GPUS, RANKS, launcher_of

PLACEHOLDER = "{gpus}"

# These look at a launcher's options, each of which ends with a NUL.
_COUNT = re.compile(rf"({RANKS.pattern}[=\0])(\d+)\0")
_MACHINES = re.compile(r"--num[-_]machines[=\0](\d+)\0")
_OF_ALL_MACHINES = re.compile(r"(--num[-_]processes[=\0])\{gpus\}\0")
_DEEPSPEED_COUNT = re.compile(r"--num_(?:gpus|accelerators)[=\0](\d+)\0")
_OWN_CHOICE = re.compile(r"\0(--gpu[-_]ids|--include|--exclude)[=\0](?!all\0)")


def fitted(command: Sequence[str], gpus: int, *, lower: bool, ranks: int = 0) -> list[str]:
    """With ``lower``, torchrun, accelerate and DeepSpeed start no more ranks than there are GPUs.

    Args:
        ranks: How many the command started before, on this node alone.
    """
    launcher, options, script = _parts(command)
    machines = int(match[1]) if (match := _MACHINES.search(options)) else 1
    options = _OF_ALL_MACHINES.sub(lambda flag: f"{flag[1]}{gpus * machines}\0", options)
    options = options.replace(PLACEHOLDER, str(gpus))
    if lower and launcher == "deepspeed":  # given a count, it ignores which GPUs are visible
        options = _DEEPSPEED_COUNT.sub(lambda flag: flag[0] * (int(flag[1]) < gpus), options)
    elif lower and machines == 1:  # or else all nodes would have to agree
        if launcher == "accelerate" and ranks > gpus and not RANKS.search(options):
            # Its configuration file has the count.
            options = options.replace("launch\0", f"launch\0--num_processes={gpus}\0", 1)
        options = _COUNT.sub(lambda flag: f"{flag[1]}{min(int(flag[2]), gpus)}\0", options, count=1)
        if gpus == 1:  # this refuses one process
            options = re.sub(r"--multi[-_]gpu\0", "", options)
    return options.split("\0")[:-1] + [word.replace(PLACEHOLDER, str(gpus)) for word in script]


def obstacle(command: Sequence[str]) -> str | None:
    """Why a command that starts several ranks may not get through the loss of a GPU."""
    launcher, options, _ = _parts(command)
    if flag := _OWN_CHOICE.search(options):
        return f"{flag[1]} overrules which GPUs the job is given. Use CUDA_VISIBLE_DEVICES instead."
    if launcher or any(PLACEHOLDER in word or GPUS in word for word in command):
        return None
    for path in filter(os.path.isfile, command[:3]):
        with contextlib.suppress(OSError), open(path, "rb") as script:
            if GPUS.encode() in script.read(1 << 20):
                return None
    return (
        "its number of ranks cannot be lowered from here. The script must take that from the "
        f"visible GPUs, or from ${GPUS}."
    )


def _parts(command: Sequence[str]) -> tuple[str | None, str, Sequence[str]]:
    """The launcher, its words, and the rest. What follows the script is the script's."""
    launcher = launcher_of(command)
    scripts = (at for at, word in enumerate(command) if word.endswith(".py"))
    end = next(scripts, len(command)) if launcher else 0
    return launcher, "".join(f"{word}\0" for word in command[:end]), command[end:]
