"""A rank's side of the evaluation: the single-GPU campaign and timing, on a Megatron model."""

import contextlib
import dataclasses
import importlib.util
import random
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

import corechecker
from corechecker.faults import Fault
from corechecker.integrations import megatron
from eval import overhead, split, subject, timing
from eval.campaign import Campaign, deterministic
from eval.errors import UsageError
from eval.megatron import convert, gpt, prepare
from eval.plan import ALONE, Key, Plan
from eval.trial import Trial

MOST_TOKENS = 1_000_000


@dataclasses.dataclass(frozen=True, kw_only=True)
class Subject(subject.Subject):
    """Whatever a trial decides by is gathered, so that all ranks take the same course."""

    training: gpt.Training
    sm_ids: int
    """Of one rank."""

    def loss(self, index: int, *, held_out: bool = False) -> torch.Tensor:
        return self._pass(self.ids(index, held_out=held_out), forward_only=True)

    def backward(self, index: int) -> torch.Tensor:
        return self._pass(self.ids(index), forward_only=False)

    def protect(self) -> corechecker.Checker:
        return megatron.protect(self.training.model, on_fault="continue")

    def place(self, faults: tuple[Fault, ...], chance: random.Random) -> tuple[Fault, ...]:
        rank = chance.randrange(dist.get_world_size())
        return tuple(dataclasses.replace(fault, rank=rank) for fault in faults)

    def sm_id(self, rank: int | None, sm: int) -> int:
        assert rank is not None
        return rank * self.sm_ids + sm

    def gradients(self) -> list[int]:
        return _gathered(subject.digest(p.main_grad for p in self.model.parameters()))

    def weights(self) -> list[int]:
        return _gathered(super().weights())

    @contextlib.contextmanager
    def fine_tuning(self) -> Iterator[Callable[[], float]]:
        optimizer = self.training.optimizer
        optimizer.reload_model_params()
        try:
            with subject.restored(self.model):
                yield lambda: float(optimizer.step()[1])
        finally:
            for each in optimizer.chained_optimizers:
                each.optimizer.state.clear()
            for group in optimizer.param_groups:
                group.pop("step", None)  # where the fused Adams count

    def _pass(self, ids: torch.Tensor, *, forward_only: bool) -> torch.Tensor:
        loss = self.training.forward_backward(ids.split(1), forward_only=forward_only)
        return torch.tensor(gpt.global_loss(loss), dtype=torch.float64)


def _gathered(numbers: list[int]) -> list[int]:
    of_each: list[Any] = [None] * dist.get_world_size()
    dist.all_gather_object(of_each, numbers)
    return [number for each in of_each for number in each]


_campaigns: list[tuple[Subject, Campaign]] = []
"""This rank's one, which lasts from call to call."""


def load(
    config: Any, layout: gpt.Layout, source: bytes | Path, plan: Plan, seed: int, sm_ids: int
) -> None:
    """``source`` is the prepared folder, or for random weights a text's bytes."""
    # Entered before the first GEMM, because cuBLAS reads its setting then.
    with deterministic():
        training = gpt.Training(config, layout, lr=subject.LEARNING_RATE, seed=seed)
        if isinstance(source, bytes):
            tokens = torch.tensor(list(source[:MOST_TOKENS]))
        else:
            convert.load_checkpoint(training.chunks, source / prepare.CHECKPOINT)
            tokens = convert.read_tokens(source / prepare.TOKENS, MOST_TOKENS)
        model = nn.ModuleList(training.model)
        drawn = {"batch": plan.batch, "length": plan.tokens + 1, "seed": seed}  # with a last label
        loaded = Subject(model, training.device, tokens, training=training, sm_ids=sm_ids, **drawn)
        _campaigns[:] = [(loaded, Campaign(loaded, plan))]


def run(key: Key) -> Trial:
    """All ranks run whole steps together, and one alone runs the GEMMs that it captured."""
    ((loaded, campaign),) = _campaigns
    with deterministic():
        trial = campaign.run(key)
    if key.experiment in ALONE:
        for sms in (trial.planted, trial.named, trial.convicted):
            sms[:] = [loaded.sm_id(dist.get_rank(), sm) for sm in sms]
    return trial


class Meter(timing.Meter):
    """The latest clock and the highest peak of all ranks, so that they all time the same steps."""

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._hosts = dist.new_group(backend="gloo")  # NCCL would wait for the GPU

    def clock(self) -> float:
        return self._highest(super().clock())

    def peak(self) -> int:
        return int(self._highest(super().peak()))

    def _highest(self, value: float) -> float:
        highest = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(highest, dist.ReduceOp.MAX, self._hosts)
        return float(highest)


class Workload(timing.Workload):
    """Optimizer steps of Megatron's own, with one sequence in each micro-batch."""

    def __init__(self, training: gpt.Training, vocabulary: int, attention: str) -> None:
        self.model, self.micro_batches = nn.ModuleList(training.model), overhead.BATCH
        self.model.device, self.attention, self._training = training.device, attention, training
        shape, alike = (overhead.BATCH, overhead.TOKENS + 1), torch.Generator().manual_seed(0)
        ids = torch.randint(vocabulary, shape, generator=alike).to(training.device)
        self.ids, self._batches = ids[:, :-1], ids.split(1)  # the last token is only a label

    def step(self, protection: contextlib.AbstractContextManager[object]) -> None:
        try:
            with protection:
                self._training.forward_backward(self._batches)
            self._training.optimizer.step()
        except torch.OutOfMemoryError as error:
            # One rank cannot skip a mode and go on, as a single GPU does.
            raise UsageError(
                "A GPU ran out of memory while overhead was measured. The trials are saved. Give "
                "--overhead-seconds 0 for the report without it."
            ) from error


def measure(config: Any, layout: gpt.Layout, seconds: float) -> dict[str, Any]:
    """Overhead with the layers that people train with, timed for ``seconds`` once warm."""
    on_gpu = dist.get_backend() != "gloo"
    engine = on_gpu and importlib.util.find_spec("transformer_engine") is not None
    fused = on_gpu and importlib.util.find_spec("fused_weight_gradient_mlp_cuda") is not None
    training = gpt.Training(
        config,
        layout,
        lr=1e-6,
        transformer_engine=engine,
        gradient_accumulation_fusion=fused,
    )

    def protect(model: nn.ModuleList, **options: Any) -> corechecker.Checker:
        return megatron.protect(list(model), optimizer=training.optimizer, **options)

    attention = "Transformer Engine's" if engine else "unfused"
    workload = Workload(training, config.vocab_size, attention)
    modes, meter = timing.modes_of(protect, gpt.recomputing), Meter(training.device)
    del modes["sdcguard"]
    parts = split.splits(workload, modes["every=1"])
    compared = timing.compare(workload, modes, meter, meter.now() + seconds)
    compared["skipped"]["sdcguard"] = "it wraps nn.Linear, which Megatron does not use"
    return compared | {"split_s": parts}
