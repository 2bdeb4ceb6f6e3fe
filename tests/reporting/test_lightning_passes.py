"""Reruns in Lightning's real Trainer."""

import contextlib
import csv

import pytest
import pytorch_lightning
import torch
import torchmetrics
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.plugins import MixedPrecision
from lightning.pytorch.strategies import ModelParallelStrategy
from torch import nn
from torch.distributed.fsdp import fully_shard

from corechecker import CorruptionError
from corechecker.faults import Fault, inject
from corechecker.integrations.lightning import CoreCheckerCallback
from corechecker.integrations.lightning_passes import _is_inside_a_pass
from tests import parallel
from tests.support import FAULT

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:Step . (had|met)")

NAN = Fault(op="silu", kind="nan", strikes=1)
HUGE = Fault(op="silu_backward", kind="offset", size=1e4, strikes=1)
EXACT = {"every": 4, "gemm": "vendor"}  # checked steps then round as the others do


class Noisy(LightningModule):
    def __init__(self, faults):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Linear(8, 8), nn.SiLU(), nn.Dropout(0.2), nn.Linear(8, 8))
        self.metric = torchmetrics.MeanSquaredError()
        self.faults, self.stack, self.weight, self.losses = faults, contextlib.ExitStack(), 1, []

    def on_train_batch_start(self, batch, batch_idx):
        self.weight *= 0.9
        if batch_idx == 4 and self.faults:
            self.stack.enter_context(inject(*self.faults))

    def training_step(self, batch):
        x = batch.pop("x")
        loss = ((y := self.net(x)) - x).square().mean() * self.weight
        self.metric.update(y.detach(), x)
        self.losses.append(loss.item())
        self.log("loss", loss, on_step=True, on_epoch=True, batch_size=1)
        self.log("error", self.metric, on_step=False, on_epoch=True, batch_size=1)
        return loss

    def on_before_optimizer_step(self, optimizer):
        self.stack.close()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.1)


class Masking(Callback):
    """It has a part in the passes."""

    def __init__(self):
        self.backwards = 0

    def on_after_backward(self, trainer, pl_module):
        self.backwards += 1
        if (gradient := pl_module.net[0].bias.grad) is not None:
            gradient.data.zero_()


def fit(callback, *faults, bad=1.0, module=Noisy, **options):
    """All that the job can tell of its run. Its loader draws random numbers."""

    def batches():
        for number in range(8):
            yield {"x": torch.randn(16, 8) * (bad if number == 4 else 1)}

    class Watching(Callback):
        def on_train_batch_end(self, trainer, pl_module, outputs, batch, batch_idx):
            ends.append(batch_idx)
            logged.append(float(trainer.callback_metrics["loss"]) if batch_idx % 2 else 0.0)
            logged.append(float(outputs["loss"]) if batch_idx % 2 else 0.0)

    model, masking, ends, logged = module(faults), Masking(), [], []
    quiet = "logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=1,
        callbacks=[masking, Watching(), *filter(None, [callback])],
        **dict.fromkeys(quiet, False) | {"accumulate_grad_batches": 2} | options,
    )
    with model.stack:
        trainer.fit(model, batches())
    progress = trainer.fit_loop.epoch_loop.automatic_optimization.optim_progress.state_dict()
    weights = [parallel.local(x) for x in model.parameters()]
    return (
        weights,
        model.losses,
        masking.backwards,
        ends,
        logged,
        trainer.callback_metrics,
        progress,
    )


def assert_same(run, healthy):
    torch.testing.assert_close(run, healthy, rtol=0, atol=0)


def counts(callback):
    report = callback.checker.report()
    return report.steps_rerun, report.steps_recovered, report.findings


@pytest.mark.parametrize("fault", [NAN, HUGE], ids=["nan", "huge"])
def test_a_one_off_error_ends_in_the_healthy_run_and_is_seen_once(fault):
    healthy, callback = fit(None, gradient_clip_val=0.5), CoreCheckerCallback(**EXACT)
    assert_same(fit(callback, fault, gradient_clip_val=0.5), healthy)
    assert counts(callback) == (1, 1, [])
    off = fit(CoreCheckerCallback(**EXACT, rerun=False, twins=0), fault, gradient_clip_val=0.5)
    assert not torch.equal(off[0][0], healthy[0][0])


@pytest.mark.parametrize("base", [Callback, pytorch_lightning.Callback])
def test_in_either_package_only_a_callbacks_own_hook_puts_it_inside_a_pass(base):
    class Watching(base):
        def on_after_backward(self, *args):
            pass

    assert (_is_inside_a_pass(base()), _is_inside_a_pass(Watching())) == (False, True)


def test_bad_data_gives_the_unprotected_run():
    assert_same(fit(callback := CoreCheckerCallback(**EXACT), bad=10), fit(None, bad=10))
    assert counts(callback) == (1, 0, [])


def test_a_scalers_overflow_is_no_trigger_and_a_huge_error_under_it_is():
    def scaled(*arguments):
        scaler = torch.amp.GradScaler("cpu", 2.0**20, backoff_factor=2.0**-16)
        return fit(*arguments, plugins=[MixedPrecision("16-mixed", "cpu", scaler)]), scaler

    healthy, scaler = scaled(None)
    assert scaler.get_scale() == 2.0**4  # it has skipped a step
    assert_same(scaled(callback := CoreCheckerCallback(**EXACT), HUGE)[0], healthy)
    assert counts(callback) == (1, 1, [])


def test_a_step_that_fetches_its_own_batches_is_not_run_again(caplog):
    class Fetching(Noisy):
        def training_step(self, dataloader_iter):
            return super().training_step(next(dataloader_iter)[0])

        def on_train_batch_start(self, batch, batch_idx):
            super().on_train_batch_start(batch, len(self.losses))

    callback = CoreCheckerCallback(**EXACT, twins=0)
    fit(callback, HUGE, module=Fetching, max_steps=6, accumulate_grad_batches=1)
    assert counts(callback) == (0, 0, [])
    assert caplog.text.count("cannot be run again: its training_step fetches") == 1


@pytest.mark.parametrize("habit", ["changes its batch", "has a batch that cannot be copied"])
def test_a_batch_that_cannot_be_had_again_leaves_the_job_alone(habit, caplog):
    class Handle:
        def __copy__(self):
            raise OSError

    class Odd(Noisy):
        def on_before_batch_transfer(self, batch, dataloader_idx):
            return batch if "changes" in habit else batch | {"file": Handle()}

        def training_step(self, batch):
            batch["x"] *= 2
            return super().training_step(batch)

    callback = CoreCheckerCallback(**EXACT)
    assert_same(fit(callback, bad=10, module=Odd), fit(None, bad=10, module=Odd))
    assert counts(callback) == (0, 0, [])
    assert ("their batch in place" if "changes" in habit else "(OSError)") in caplog.text


def test_the_logs_keep_a_finding_after_a_restart(tmp_path):
    def findings(*faults):
        logger, options = CSVLogger(tmp_path), {"run_dir": tmp_path / "run"}
        with inject(*faults), contextlib.suppress(CorruptionError):
            fit(CoreCheckerCallback(**options), logger=logger)
        with open(logger.experiment.metrics_file_path) as file:
            return {row["corechecker/findings"] for row in csv.DictReader(file)} - {""}

    assert findings(FAULT) == findings() != {"0"}


@pytest.mark.slow
@parallel.on_each_of(2)
def test_under_ddp_and_fsdp2_all_ranks_run_the_step_again():
    class Sharded(Noisy):
        def configure_model(self):
            for part in self.net[0], self.net[3], self.net:
                fully_shard(part, mesh=parallel.mesh(2))

    fault = Fault(op="silu", kind="nan", strikes=1, rank=1)
    for module, strategy in (Noisy, lambda: "ddp"), (Sharded, ModelParallelStrategy):
        job = {"module": module, "devices": 2}
        run = fit(callback := CoreCheckerCallback(**EXACT), fault, strategy=strategy(), **job)
        assert_same(run, fit(None, strategy=strategy(), **job))
        assert counts(callback) == (1, 1, [])
