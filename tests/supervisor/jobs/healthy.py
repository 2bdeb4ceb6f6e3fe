"""Healthy jobs of several shapes. With SIGNAL set, one waits for that in its second step.

Each rank leaves its steps, its weights and the signals that it got in ``result-RANK.pt``.
"""

import os
import signal
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.optim.optimizer import register_optimizer_step_post_hook

RANK = int(os.environ.get("RANK", 0))
result = {"steps": 0, "signals": 0, "weights": []}


def stepped(weights):
    result["steps"] += 1
    result["weights"] = [each.detach().clone() for each in weights]
    if "SIGNAL" in os.environ and result["steps"] == 2:
        before = signal.signal(number := int(os.environ["SIGNAL"]), lambda *_: got.append(1))
        Path(f"ready-{RANK}").touch()
        while not got:
            time.sleep(0.01)
        time.sleep(1)  # a copy of the signal would come by now
        signal.signal(number, before)
        result["signals"] = len(got)


def make():
    torch.manual_seed(0)
    model = nn.Sequential(nn.LazyLinear(16), nn.Dropout(0.1), nn.Linear(16, 4))
    model(torch.zeros(1, 16))
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
    torch.manual_seed(RANK)
    return model, torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)


def train(model, optimizer, steps):
    for batch in torch.randn(steps, 2, 8, 16):
        for micro_batch in batch:
            model(micro_batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        with torch.no_grad():
            model(batch[0])


def plain():
    train(*make(), 4)


def uneven():
    model, optimizer = make()
    with model.join() if dist.is_initialized() else torch.enable_grad():
        for _ in range(3 + RANK):
            model(torch.randn(8, 16)).square().mean().backward()
            optimizer.step()
            optimizer.zero_grad()
    if RANK == 0:
        train(probe := nn.Linear(16, 2), torch.optim.SGD(probe.parameters(), 0.1), 2)


def inference():
    torch.manual_seed(0)
    model = nn.Linear(16, 16)
    for _ in range(3):
        stepped([model(torch.randn(8, 16))])


def trainer():
    from tests.supervisor.jobs import trainer

    trainer.make("out", 4).train()


def lightning():
    from tests.supervisor.jobs import lit

    devices = int(os.environ.get("WORLD_SIZE", 1))
    torch.manual_seed(0)
    lit.train("pytorch_lightning", 2, max_steps=4, devices=devices)


def accelerate():
    from tests.supervisor.jobs import accelerated

    accelerated.train(2)


if __name__ == "__main__":
    got = []
    register_optimizer_step_post_hook(lambda each, *_: stepped(each.param_groups[0]["params"]))
    globals()[sys.argv[1]]()
    torch.save(result, f"result-{RANK}.pt")
    if dist.is_initialized():
        dist.barrier()
        dist.destroy_process_group()
    sys.exit(int(sys.argv[2]))
