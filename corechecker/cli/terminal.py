"""What the commands share: the choice of device, and the terminal."""

import errno
import os
import re
from collections.abc import Collection, Sequence
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TimeElapsedColumn
from rich.text import Text

from corechecker.cli.usage import UsageError
from corechecker.devices import INTERPRET
from corechecker.text import printable

MAP_WIDTH = 12

DeviceOption = Annotated[
    str,
    typer.Option(
        help="auto (a GPU if there is one, else simulated), cuda, cuda:N, simulated, or "
        "interpreter (the real kernels, slowly, on the CPU)."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print only JSON on standard output.")]


class _Console(Console):
    def on_broken_pipe(self) -> None:
        """rich would exit with 1, which means corruption."""
        raise BrokenPipeError(errno.EPIPE, os.strerror(errno.EPIPE))


def console(*, stderr: bool = False) -> Console:
    """With markup off, so that names and paths from the user stay text."""
    return _Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def say(text: str = "", style: str | None = None, *, stderr: bool = False) -> None:
    """Unwrapped, so that a command can be copied. The terminal may not have a name's letters."""
    out = console(stderr=stderr)
    text = printable(text).encode(out.encoding, "backslashreplace").decode(out.encoding)
    out.print(text, style=style, soft_wrap=True)


def progress_bar() -> Progress:
    description, bar, *_ = Progress.get_default_columns()
    return Progress(
        description, bar, MofNCompleteColumn(), TimeElapsedColumn(), console=console(stderr=True)
    )


def choose_devices(name: str) -> list[torch.device]:
    """The torch devices that ``--device`` stands for."""
    gpus = [torch.device("cuda", index) for index in range(torch.cuda.device_count())]
    if name == "interpreter":
        os.environ.update({INTERPRET: "1", "TRITON_INTERPRET": "1"})
    if name in ("simulated", "interpreter") or (name == "auto" and not gpus):
        return [torch.device("cpu")]
    if not re.fullmatch(r"auto|cuda(:\d+)?", name):
        raise UsageError(f"--device is auto, cuda, cuda:N, simulated or interpreter, not {name!r}.")
    if chosen := [gpu for gpu in gpus if name in ("auto", "cuda", str(gpu))]:
        return chosen
    raise UsageError(f"There is no {name}: torch sees {len(gpus)} GPUs. Try --device simulated.")


def sm_map(sms: Sequence[int], convicted: Collection[int], unreached: Collection[int] = ()) -> Text:
    """The SMs' ids in rows, the convicted in brackets so that they show without colour too."""
    text = Text()
    for position, sm in enumerate(sms, start=1):
        if sm in convicted:
            text.append(f"[{sm}]".rjust(5), style="bold white on red")
        elif sm in unreached:
            text.append(f"{sm:4}?", style="bold yellow")
        else:
            text.append(f"{sm:4} ", style="green")
        if position % MAP_WIDTH == 0 and position < len(sms):
            text.append("\n")
    return text
