"""A Lightning script that knows nothing of corechecker. It notes the samples of each step."""

import importlib
import json
import os
import sys

import torch

STEPS, SAMPLES = 8, 24  # with a global batch of 4, the seventh step begins the second epoch


def rows():
    data = torch.randn(SAMPLES, 2112, 16, generator=torch.Generator().manual_seed(0))
    return torch.utils.data.TensorDataset(data, torch.arange(SAMPLES))


def note(ranks, step, samples):
    with open("samples.jsonl", "a") as notes:
        notes.write(json.dumps([ranks, step, samples.tolist()]) + "\n")


def train(package, batch, start=None, **options):
    pl = importlib.import_module(package)

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            torch.manual_seed(0)
            self.layer = torch.nn.Linear(16, 16)

        def training_step(self, batch):
            note(self.trainer.world_size, self.global_step, batch[1])
            return self.layer(batch[0]).square().mean()

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)
            steps = self.trainer.estimated_stepping_batches
            scheduler = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.1, steps)
            return [optimizer], [{"scheduler": scheduler, "interval": "step"}]

    saves = pl.callbacks.ModelCheckpoint("out", every_n_train_steps=2, save_last=True)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = pl.Trainer(accelerator="cpu", callbacks=[saves], **quiet, **options)
    trainer.fit(model := Module(), torch.utils.data.DataLoader(rows(), batch), ckpt_path=start)
    if trainer.is_global_zero:
        torch.save(model.state_dict(), "weights.pt")


if __name__ == "__main__":
    devices = int(os.environ.get("CORECHECKER_GPUS", 2))
    train(sys.argv[1], 2, max_epochs=2, strategy="ddp", devices=devices)
