"""``corechecker run``."""

import os
import re
import shutil
import zlib
from typing import Annotated, Any, NoReturn, cast

import typer

from corechecker.cli.usage import UsageError, blaming_input, parse_fault
from corechecker.options import Keywords, Options
from corechecker.supervisor.commands import PLACEHOLDER
from corechecker.supervisor.gpus import Gpus
from corechecker.supervisor.launcher import Launcher
from corechecker.supervisor.notices import WEBHOOK, Notifier
from corechecker.supervisor.settings import Planted, Settings
from corechecker.text import count

_EXAMPLE = "corechecker run --run-dir run -- torchrun --nproc-per-node {gpus} train.py"
_FAULT = "sm=17,bit=28,device=1,from_step=5"
_SIMULATED_SMS = 132
_ARRAY_TASK = "SLURM_ARRAY_TASK_ID", "PBS_ARRAY_INDEX", "SGE_TASK_ID", "LSB_JOBINDEX"


def _checks(text: str, *names: str) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Checks", show_default=False)


def _telling(text: str, /, *names: str, **more: Any) -> Any:
    return typer.Option(*names, help=text, rich_help_panel="Telling someone", **more)


def run(
    command: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="-- COMMAND...",
            help="What starts the job. {gpus} in it becomes the number of GPUs in use.",
            show_default=False,
        ),
    ] = None,
    run_dir: Annotated[
        str | None,
        typer.Option(
            metavar="FOLDER",
            help="For the job's records. By default corechecker-run- and a digest of the command.",
        ),
    ] = None,
    max_restarts: Annotated[int, typer.Option(min=0, help="After findings.")] = 3,
    restart_anyway: Annotated[
        bool, typer.Option("--restart-anyway", help="Also restart a script that we cannot resume.")
    ] = False,
    resume: Annotated[
        bool, typer.Option("--resume", help="Resume a Trainer job that --run-dir does not know.")
    ] = False,
    exclude: Annotated[
        list[str] | None,
        typer.Option(metavar="GPU", help="Leave out the GPU with this id. May be repeated."),
    ] = None,
    check_evaluation: Annotated[
        bool, typer.Option(help="Check a trainer's evaluation too.")
    ] = True,
    simulated: Annotated[
        str | None,
        typer.Option(metavar="N", help="Use N simulated devices, or those of a range such as 4-7."),
    ] = None,
    inject: Annotated[
        list[str] | None,
        typer.Option(metavar="FAULT", help=f"Plant a fault: {_FAULT}. May be repeated."),
    ] = None,
    tell_command: Annotated[  # not on_finding, which would be taken for protect's option
        str | None,
        _telling(
            "A shell command that gets each finding, restart and given-up job as JSON on its "
            "standard input.",
            "--on-finding",
            metavar="COMMAND",
        ),
    ] = None,
    webhook: Annotated[
        str | None,
        _telling(
            "Post the same there, in a form that Slack accepts. The variable keeps it from `ps`.",
            metavar="URL",
            envvar=WEBHOOK,
        ),
    ] = None,
    prometheus_dir: Annotated[
        str | None,
        _telling("Write metrics for node_exporter's textfile collector.", metavar="FOLDER"),
    ] = None,
    every: Annotated[int | None, _checks("Check one step in this many.")] = None,
    budget: Annotated[float | None, _checks("The fraction that checks may add to the run.")] = None,
    on_fault: Annotated[str | None, _checks("raise, or continue on the same GPU.")] = None,
    twins: Annotated[
        float | None, _checks("The share of a step for running other ops twice.")
    ] = None,
    gemm: Annotated[str | None, _checks("checksum, or vendor to keep cuBLAS's bits.")] = None,
    replicas_every: Annotated[int | None, _checks("Steps between replica checks.")] = None,
    min_coverage: Annotated[float | None, _checks("Fail below this share of FLOPs.")] = None,
    twin_ops: Annotated[list[str] | None, _checks("A custom op to twin. May be repeated.")] = None,
    recompute: Annotated[bool | None, _checks("Compare recomputed activations.")] = None,
    evidence: Annotated[bool | None, _checks("Keep the operands of a failing tile.")] = None,
    rerun: Annotated[bool | None, _checks("Run a trainer's suspicious steps again.")] = None,
) -> NoReturn:
    """Protect an unedited job, and after a finding start it again without the faulty GPU."""
    flags = {name: value for name, value in locals().items() if name in Keywords.__annotations__}
    if not command:
        raise UsageError(f"There is no command to run. An example: {_EXAMPLE}")
    if shutil.which(command[0]) is None:
        raise UsageError(
            f"{command[0]!r} is not a program that can be run. Name one on the PATH, or an "
            "executable file, as in: corechecker run -- python train.py"
        )
    if run_dir is None:
        words = [*command, *filter(None, map(os.environ.get, _ARRAY_TASK))]
        flags["run_dir"] = f"corechecker-run-{zlib.crc32(os.fsencode(' '.join(words))):08x}"
    given = {name: value for name, value in flags.items() if value not in (None, [])}
    gpus = Gpus(None if simulated is None else _numbers(simulated))
    if not gpus.count and any(PLACEHOLDER in word for word in command):
        raise UsageError("There is no GPU for {gpus}. To try this without one, give --simulated N.")
    for device in exclude or ():
        if not re.fullmatch(r"GPU-[\w-]+|simulated-\d+", device):
            raise UsageError(f"--exclude takes an id from `corechecker devices`, not {device!r}.")
    planted = [_planted(text, gpus) for text in inject or ()]
    with blaming_input(ValueError):
        folder = Options.of(cast(Keywords, given)).run_dir
        del given["run_dir"]
        settings = Settings(
            run_dir=str(folder),
            options=given,
            planted=planted,
            resume=resume,
            restart_anyway=restart_anyway,
            check_evaluation=check_evaluation,
            prometheus_dir=prometheus_dir and os.path.abspath(os.path.expanduser(prometheus_dir)),
            left_out=exclude or (),
        )
        notifier = Notifier(settings, command=tell_command, webhook=webhook)
        launcher = Launcher(command, gpus, settings, notifier, max_restarts)
    raise typer.Exit(launcher.run())


def _numbers(text: str) -> range:
    if match := re.fullmatch(r"(?:(\d{1,4})-)?(\d{1,4})", text):
        first, last = match.groups()
        if numbers := range(int(last)) if first is None else range(int(first), int(last) + 1):
            return numbers
    raise UsageError(
        f"--simulated takes a number from 1 to 9999, or a range such as 4-7, not {text!r}."
    )


def _planted(text: str, gpus: Gpus) -> Planted:
    """A fault that can never strike would make a trial pass for the wrong reason."""
    fields = parse_fault(text, ("device", "from_step"), _FAULT)
    devices = dict(zip(gpus.simulated or range(gpus.count), gpus.names, strict=False))
    number = fields.pop("device", min(devices, default=0))
    if number not in (devices or [0]):
        have = f"devices {min(devices)} to {max(devices)}" if devices else "no --simulated devices"
        raise UsageError(f"--inject {text!r}: there is no device {number}. This node has {have}.")
    if (gpus.simulated or not devices) and fields.get("sm", 0) >= _SIMULATED_SMS:
        raise UsageError(f"--inject {text!r}: a simulated GPU has {count(_SIMULATED_SMS, 'SM')}.")
    return Planted(from_step=fields.pop("from_step", 0), fields=fields, device=devices.get(number))
