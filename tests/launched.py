"""A script for ``accelerate launch``. In the third step, an SM of rank 1 turns faulty."""

import contextlib
import sys
from pathlib import Path

import torch
from accelerate import Accelerator, PartialState

import corechecker
from corechecker.checker import listen
from corechecker.faults import Fault, inject

FAULT = Fault(sm=17, bit=28, rank=1)


def plain(folder, faults):
    accelerator = Accelerator(cpu=True)
    model = torch.nn.Linear(16, 16)
    optimizer = torch.optim.AdamW(model.parameters())
    model, optimizer = accelerator.prepare(model, optimizer)
    batches = data(faults)
    with corechecker.protect(model, replicas_every=1) as checker:
        for batch in batches:
            with checker.step():
                accelerator.backward(model(batch).square().mean())
            optimizer.step()
            optimizer.zero_grad()


def data(faults):
    for step in range(5):
        if step == 2:
            faults.enter_context(inject(FAULT))
        yield torch.randn(1056, 16)


def trainer(folder, faults):
    import transformers

    from corechecker.hf_patches import CoreCheckerCallback
    from tests.models import tiny, tokens

    class Strike(transformers.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if state.global_step == 2:
                faults.enter_context(inject(FAULT))

    arguments = transformers.TrainingArguments(
        folder, max_steps=5, gradient_accumulation_steps=2, use_cpu=True, save_strategy="no"
    )
    rows = [{"input_ids": row, "labels": row} for row in tokens(shape=(64, 32))]
    callback = CoreCheckerCallback(replicas_every=1)

    class WithTeacher(transformers.Trainer):
        def compute_loss(self, *args, **kwargs):
            torch.eye(2) @ torch.eye(2)  # the step's first GEMM is outside DDP
            return super().compute_loss(*args, **kwargs)

    run = WithTeacher(tiny(), arguments, None, rows, callbacks=[callback, Strike()])
    run.train()


class Keeper:
    def step_ended(self, verdict):
        pass

    def closed(self, report):
        self.report = report


if __name__ == "__main__":
    loop, folder = sys.argv[1:]
    listen(keeper := Keeper())
    with contextlib.ExitStack() as faults, contextlib.suppress(corechecker.CorruptionError):
        {"plain": plain, "trainer": trainer}[loop](folder, faults)
    Path(folder, f"{PartialState().process_index}.json").write_text(keeper.report.to_json())
    PartialState().destroy_process_group()
