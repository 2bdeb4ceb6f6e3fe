"""An Accelerate script that knows nothing of corechecker, and loads its newest checkpoint."""

import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from accelerate.utils import ProjectConfiguration

from tests.supervisor.jobs.lit import STEPS, note, rows


class Progress:
    step = 0

    def state_dict(self):
        return vars(self)

    def load_state_dict(self, state):
        vars(self).update(state)


def train(batch, saves="rotated", loads=True):
    """Either way of saving destroys the last sound checkpoint."""
    rotated = saves == "rotated"
    project = ProjectConfiguration("out", automatic_checkpoint_naming=rotated, total_limit=1)
    accelerator = Accelerator(cpu=True, project_config=project)
    torch.manual_seed(0)
    net = torch.nn.Linear(16, 16)
    optimizer = torch.optim.SGD(net.parameters(), 0.1, momentum=0.9)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.9**step)
    loader = torch.utils.data.DataLoader(rows(), batch)
    model, optimizer, loader, scheduler = accelerator.prepare(net, optimizer, loader, scheduler)
    accelerator.register_for_checkpointing(progress := Progress())
    if loads and any(Path().glob("out/checkpoints/*" if rotated else f"{saves}/*")):
        accelerator.load_state(None if rotated else saves)
        project.iteration = progress.step // 2
    while progress.step < STEPS:
        for data, samples in accelerator.skip_first_batches(loader, progress.step % len(loader)):
            note(accelerator.num_processes, progress.step, samples)
            accelerator.backward(model(data).square().mean())
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            progress.step += 1
            if progress.step % 2 == 0:
                accelerator.wait_for_everyone()
                accelerator.save_state(saves)
            if progress.step == STEPS:
                break
    if accelerator.is_main_process:
        torch.save(net.state_dict(), "weights.pt")
    accelerator.end_training()


if __name__ == "__main__":
    train(2, *sys.argv[1:])
