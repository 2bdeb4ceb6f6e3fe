"""Small real runs, and made-up verdicts for what takes a cluster."""

import json

import torch
from torch import nn

import corechecker
from corechecker import Finding, Report
from corechecker.faults import Fault, inject
from corechecker.record.findings import count
from corechecker.runtime.verdict import Verdict

FAULT = Fault(sm=17, bit=28)


def small_model(name="proj"):
    torch.manual_seed(0)
    return nn.ModuleDict({name: nn.Linear(64, 64)})


def step(checker, model, *faults):
    """Each simulated SM gets a tile of each GEMM."""
    (layer,) = model.values()
    with inject(*faults), checker.step():
        layer(torch.randn(1056, 64, requires_grad=True)).sum().backward()


def run(folder, steps=3, faulty=(), fault=FAULT, name="proj", **options):
    model = small_model(name)
    with corechecker.protect(model, run_dir=folder, on_fault="continue", **options) as checker:
        for index in range(steps):
            step(checker, model, *[fault] * (index in faulty))
    return checker.report()


def log_in(folder):
    (file,) = folder.glob("events-*.jsonl")
    return file


def events(file, kind=None):
    every = [json.loads(line) for line in file.read_text().splitlines()]
    return [event for event in every if kind in (None, event["event"])]


def finding(**fields):
    usual = {"step": 7, "host": "node-3", "rank": 5, "device": "GPU-a1", "sm": None, "op": "mm"}
    usual |= {"layer": "mlp.up", "phase": "forward", "check": "checksum", "outcome": "repaired"}
    return Finding(**usual | fields)


COUNTS = {"steps": 1, "steps_checked": 1, "gemms_checked": 1, "tiles_replayed": 0}
REPORT = Report(findings=[], faulty_sms={}, unchecked={}, simulated=False, **COUNTS)


def verdict(*findings, **fields):
    usual = {"step": 7, "checked": True, "findings": findings, "own_findings": findings, "run": "r"}
    usual |= {"totals": count(findings), "total": len(findings), "report": REPORT}
    return Verdict(**usual | fields)
