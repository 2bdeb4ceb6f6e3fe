"""Trials with a fault outside our GEMMs, in whole steps of the model under ``protect``.

A recurring fault may take a hundred steps to find. So the faults of one experiment share a run
where they can: each is in other ops, and a finding counts only for the op that it names.
"""

import contextlib
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

import corechecker
from corechecker.datatypes.fault import ATTENTION_BACKWARD, ATTENTION_FORWARD
from corechecker.faults import Fault, inject
from corechecker.options import Keywords
from corechecker.runtime.peaks import last_norm
from corechecker.runtime.router import ROUTER
from eval.capture import calls_of
from eval.live import attempt, record_sms
from eval.models import checkpointing, usual_attention
from eval.op_faults import ADDED_KERNELS, OP_EXPERIMENTS, OP_FAULTS, RECURRING_STEPS, Setup
from eval.subject import Subject
from eval.trial import OURS, Trial

STORED_BITS, FRACTION_BITS = range(16), range(7)
"""A fault that may go unrepaired keeps to the fraction, or a NaN would hide the other faults."""

RUNS_OF_A_CALL = 8
"""More than any vote takes."""


class _Healthy(NamedTuple):
    sites: list[Fault]
    """A fault aimed at each call in a step."""

    gradients: list[int] | None
    """None if two healthy steps differ."""


class OpTrials:
    def __init__(self, subject: Subject) -> None:
        self._subject = subject
        self._healthy: dict[Setup, _Healthy] = {}
        self._scored: dict[tuple[str, str, int], Trial] = {}

    def run(self, experiment: str, fault: str, number: int) -> Trial:
        if (experiment, fault, number) not in self._scored:
            trials = [
                Trial(experiment=experiment, fault=name, number=number, detected={OURS: False})
                for name in _company(experiment, fault)
            ]
            with self._set_up(setup := OP_FAULTS[fault].setup):
                self._run_together(trials, experiment, setup)
            self._scored.update((trial.key, trial) for trial in trials)
        return self._scored.pop((experiment, fault, number))

    def _run_together(self, trials: Sequence[Trial], experiment: str, setup: Setup) -> None:
        healthy = self._healthy[setup] = self._healthy.get(setup) or self._survey(setup)
        planted = {t.fault: fault for t in trials if (fault := self._draw(t, healthy))}
        options = _options(setup)
        if setup in ("default", *ADDED_KERNELS) and experiment != "recurring":
            options["twins"] = 1.0
        with corechecker.protect(self._subject.model, **options) as checker:
            for index in range(RECURRING_STEPS if experiment == "recurring" else 1):
                # A fault leaves once it is found, and otherwise strikes another element each step.
                waiting = [t for t in trials if t.fault in planted and not t.found]
                if not waiting:
                    break
                faults = [planted[trial.fault] for trial in waiting]
                faults = [dataclasses.replace(f, seed=f.seed + index) for f in faults]
                with inject(*faults):
                    problem = attempt(self._subject, checker, index).problem
                    struck = [
                        int(armed.strikes_left(torch.device("cpu"))) != armed.fault.strikes
                        for armed in ROUTER.faults
                    ]
                report = checker.report()
                findings = [finding for finding in report.findings if finding.step == index]
                ops = {fault.op for fault in faults}
                for trial, fault, changed in zip(waiting, faults, struck, strict=True):
                    trial.steps, trial.problem = index + 1, problem or trial.problem
                    trial.changed |= changed
                    trial.stray_findings += sum(not _in(f, ops, setup) for f in findings)
                    record_sms(self._subject, trial, report)
                    if own := [finding for finding in findings if _in(finding, {fault.op}, setup)]:
                        trial.detected[OURS], trial.steps_to_detection = True, index + 1
                        trial.first_check = own[0].check
                        trial.repaired = sum(finding.outcome == "repaired" for finding in own)
        if experiment == "one-off" and planted and healthy.gradients is not None:
            exact = self._subject.gradients() == healthy.gradients
            for trial in trials:
                trial.exact = exact

    @property
    def _attention(self) -> str:
        """Asked only once a trial runs: Megatron's models have no such trials, and no config."""
        return usual_attention(self._subject.model)

    def _ops(self, name: str) -> tuple[str, ...]:
        fault = OP_FAULTS[name]
        return fault.eager_ops if fault.eager_ops and self._attention == "eager" else fault.ops

    def _draw(self, trial: Trial, healthy: _Healthy) -> Fault | None:
        """None if the model has no such op."""
        chance = trial.key.chance(self._subject.seed)
        sites = [site for op in self._ops(trial.fault) for site in healthy.sites if site.op == op]
        if not sites:
            return None
        site, once = chance.choice(sites), trial.experiment == "one-off"
        trial.site = f"{site.op} {str(site.dtype).removeprefix('torch.')} {site.call}"
        return dataclasses.replace(
            site,
            rate=1.0,
            bit=chance.choice(STORED_BITS if once else FRACTION_BITS),
            strikes=1 if once else RUNS_OF_A_CALL,
            repeats=trial.experiment == "repeating",
            seed=chance.getrandbits(31),
        )

    def _survey(self, setup: Setup) -> _Healthy:
        names = [name for name, fault in OP_FAULTS.items() if fault.setup == setup]
        ops = sorted({op for name in names for op in self._ops(name)})
        probes = [
            Fault(op=op, dtype=dtype, site="output")
            for op in ops
            for dtype in ((None,) if op == "saved" else (torch.bfloat16, torch.float32))
        ]
        with corechecker.protect(self._subject.model, **_options(setup)) as checker:
            sites = calls_of(probes, lambda: attempt(self._subject, checker, 0))
            gradients = self._subject.gradients()
            with inject():
                attempt(self._subject, checker, 0)
        return _Healthy(sites, gradients if gradients == self._subject.gradients() else None)

    @contextlib.contextmanager
    def _set_up(self, setup: Setup) -> Iterator[None]:
        model = self._subject.model
        with contextlib.ExitStack() as undo:
            if setup == "vendor" and self._subject.device.type == "cpu":
                for parameter in model.parameters():  # many CPUs take minutes for a step in bf16
                    undo.callback(setattr, parameter, "data", parameter.data)
                    parameter.data = parameter.data.float()
            undo.callback(model.zero_grad)
            model.set_attn_implementation(self._attention)
            undo.callback(model.set_attn_implementation, "eager")
            if setup == "checkpointed" and model.supports_gradient_checkpointing:
                undo.enter_context(checkpointing(model))
            if setup in ADDED_KERNELS and (norm := last_norm(model)) is not None:
                from eval.added_kernels import added_to  # it imports Triton

                undo.enter_context(added_to(norm, setup))
            yield


def _company(experiment: str, fault: str) -> list[str]:
    """The faults that share a run with this one."""

    def shares(name: str) -> bool:
        # One that cannot always be repaired would spoil the others' gradients, which are compared.
        harmless = OP_FAULTS[name].deterministic or experiment != "one-off"
        return OP_FAULTS[name].setup == "default" and harmless

    return list(filter(shares, OP_EXPERIMENTS[experiment])) if shares(fault) else [fault]


def _options(setup: Setup) -> Keywords:
    return {"on_fault": "continue", "gemm": "vendor" if setup == "vendor" else "checksum"}


def _in(finding: corechecker.Finding, ops: set[str | None], setup: Setup) -> bool:
    """Whether a finding is about one of ``ops``. The recompute check cannot tell the op."""
    op = finding.op
    if "attention" in op:
        op = ATTENTION_BACKWARD if op.endswith("backward") else ATTENTION_FORWARD
    return op in ops or (setup == "checkpointed" and finding.check == "recompute")
