"""``corechecker demo``: one fine-tuning job, run three times."""

import contextlib
import copy
import hashlib
import json
import logging
import math
import os
import warnings
from collections.abc import Iterable
from typing import Annotated, NamedTuple

import torch
import typer
from rich.table import Table
from torch import nn

from corechecker.checker import protect
from corechecker.cli import terminal
from corechecker.devices import Device, open_device
from corechecker.errors import CorruptionError
from corechecker.faults import Fault, inject
from corechecker.formats import DEMO
from corechecker.record import host_list
from corechecker.record.findings import Report
from corechecker.reporting.messages import CLEAN, CORRUPTION

MODEL = "HuggingFaceTB/SmolLM2-135M"
FAULTY_SM = 17
BIT = 25
LEARNING_RATE = 1e-4


class DemoRun(NamedTuple):
    losses: list[float]
    weights: str  # their SHA-256
    report: Report | None


def demo(
    model: Annotated[str, typer.Option(help="A hub id or a folder.")] = MODEL,
    steps: Annotated[int, typer.Option(min=1, help="Optimizer steps in each run.")] = 4,
    device: terminal.DeviceOption = "auto",
    as_json: terminal.JsonOption = False,
) -> str:
    """Fine-tune three times: healthy, with a faulty SM, and with that SM under protection."""
    torch_device = terminal.choose_devices(device)[0]
    from corechecker.cli import demo_model  # slow, and imports Triton, which --device configures

    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.use_deterministic_algorithms(True)
    gpu = open_device(torch_device)
    if device == "interpreter" and model == MODEL:
        subject, shape = demo_model.random_model(hidden=64, layers=1), (1, 32)
    else:
        subject = demo_model.load(model, is_default=model == MODEL)
        shape = (4, 512) if torch_device.type == "cuda" else (1, 128)
    positions = torch.arange(steps * math.prod(shape)) % len(subject.tokens)
    batches = subject.tokens[positions].view(steps, *shape).to(torch_device)
    fault = Fault(sm=gpu.sms[FAULTY_SM % len(gpu.sms)], bit=BIT)

    out = terminal.console(stderr=as_json)
    out.print(f"Fine-tuning {subject.name} on Python's manual.\nDevice: {gpu.name}.")
    out.print(f"When faulty, SM {fault.sm} flips bit {BIT} of one number in each tile it computes.")
    plan = {
        "healthy, protected": ((), True),
        "faulty, unprotected": ((fault,), False),
        "faulty, protected": ((fault,), True),
    }
    runs = {}
    with terminal.progress_bar() as bar:
        for name, (faults, protected) in plan.items():
            shown = bar.track(batches, description=name)
            with inject(*faults), host_list.set_aside():
                runs[name] = _train(subject.model, torch_device, shown, protected)

    healthy, _, repaired = runs.values()
    assert healthy.report is not None
    assert repaired.report is not None
    convicted = repaired.report.faulty_sms.get(gpu.id, [])
    equal = repaired.weights == healthy.weights
    passed = convicted == [fault.sm] and equal and not healthy.report.findings
    if as_json:
        losses = {
            name: [loss if math.isfinite(loss) else None for loss in run.losses]
            for name, run in runs.items()
        }
        fields = {"model": subject.name, "planted_sm": fault.sm, "weights_equal": equal}
        report = json.loads(repaired.report.to_json())
        print(DEMO.dumps(passed=passed, **fields, losses=losses, report=report))
    else:
        _show(runs, gpu, repaired.report)
    return CLEAN if passed else CORRUPTION


def _train(
    start: nn.Module, device: torch.device, batches: Iterable[torch.Tensor], protected: bool
) -> DemoRun:
    torch.manual_seed(0)
    model = copy.deepcopy(start).to(device).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    losses = []
    with contextlib.ExitStack() as stack:
        log = logging.getLogger("corechecker")
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.ERROR)  # the demo gives its own account
        checker = stack.enter_context(protect(model, on_fault="continue")) if protected else None
        stack.enter_context(warnings.catch_warnings())
        warnings.filterwarnings("ignore", "Silent data corruption")  # the summary tells of it
        stack.enter_context(contextlib.suppress(CorruptionError))  # and of a run cut short
        for batch in batches:
            with checker.step() if checker else contextlib.nullcontext():
                with torch.autocast(device.type, torch.bfloat16, enabled=batch.is_cuda):
                    loss = model(input_ids=batch, labels=batch, use_cache=False).loss
                loss.backward()
            optimizer.step()
            optimizer.zero_grad()
            losses.append(loss.item())
    digest = hashlib.sha256()
    for parameter in model.parameters():
        digest.update(parameter.detach().cpu().contiguous().numpy().data)
    return DemoRun(losses, digest.hexdigest(), checker.report() if checker else None)


def _show(runs: dict[str, DemoRun], gpu: Device, report: Report) -> None:
    """``report`` is that of the repaired run."""
    healthy, faulty, repaired = runs.values()
    out, convicted = terminal.console(), report.faulty_sms.get(gpu.id, [])
    table = Table("step", *runs, title="Loss")
    for step in range(len(faulty.losses)):
        losses = (run.losses[step : step + 1] for run in runs.values())
        table.add_row(str(step), *(f"{loss[0]:.6f}" if loss else "stopped" for loss in losses))
    out.print(table)
    out.print(f"SMs of {gpu.id}, the convicted in brackets:")
    out.print(terminal.sm_map(gpu.sms, convicted))
    tiles = sum(counts.get("repaired", 0) for counts in report.totals.values())
    names = ", ".join(f"SM {sm}" for sm in convicted) or "no SM"
    out.print(f"Convicted: {names}. {tiles} tiles repaired in {report.gemms_checked} GEMMs.")
    if healthy.report and healthy.report.findings:
        out.print("The healthy run had findings too: this device may be faulty.", style="bold red")
    for name, run in (("unprotected", faulty), ("repaired", repaired)):
        if run.weights == healthy.weights:
            terminal.say(f"The {name} weights equal the healthy ones, bit for bit.", "bold green")
        else:
            terminal.say(f"The {name} weights differ from the healthy ones.", "red")
