"""Loops of many shapes. Each runs in a fork of one process, which imports the libraries once.

A loop calls ``done`` after each of its steps. The arguments are the names of those to run, each
with the first faulty step, if any. What happened goes to ``NAME/outcome.json``.
"""

import atexit
import gc
import json
import os
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
import torch._dynamo
import torch._inductor.compile_fx
from torch import nn

import corechecker.checker
from corechecker.record import journal
from corechecker.supervisor import settings
from tests.supervisor.jobs import scenarios

STEPS = 4
weights = []


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(16, 16), nn.Linear(16, 16)

    def forward(self, x):
        return self.second(self.first(x)).square().mean()


class Teacher(Net):
    pass


def batch():
    return torch.randn(1056, 16)


def make(kind=torch.optim.SGD, **options):
    model = Net()
    weights.append(model.second.weight)
    return model, kind(model.parameters(), lr=0.1, **options)


def update(optimizer):
    optimizer.step()
    optimizer.zero_grad()
    done()


def accumulation():
    model, optimizer = make()
    for _ in range(STEPS):
        for _ in range(3):
            model(batch()).backward()
        update(optimizer)


def scaler():
    model, optimizer = make()
    scaler = torch.amp.GradScaler("cpu")
    for step in range(STEPS):
        scaler.scale(model(batch()) * (1e38 if step in (1, 3) else 1)).backward()
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        done()
    assert scaler.get_scale() == 2**14


def two_optimizers():
    model, optimizer = make()
    other, alpha = make(), nn.Parameter(torch.ones(()))
    tuner = torch.optim.SGD([alpha], lr=0.1)
    for _ in range(STEPS):
        (model(batch()) + other[0](batch())).backward()
        other[1].step()
        optimizer.step()
        alpha.square().backward()  # as SAC does: there is nothing to check in it
        update(tuner)


def two_backwards():
    (one, first), (other, second) = make(), make()
    for _ in range(STEPS // 2):
        losses = one(batch()), other(batch())
        for loss, optimizer in zip(losses, (first, second), strict=True):
            loss.backward()
            update(optimizer)


def teacher():
    model, optimizer = make()
    frozen = Teacher()
    for _ in range(STEPS):
        with torch.no_grad():
            target = frozen(batch())
        (model(batch()) - target).backward()
        update(optimizer)


def actor():
    (model, optimizer), frozen = make(), Net()
    with ThreadPoolExecutor(1) as thread:
        for _ in range(STEPS):
            model(batch()).backward()
            update(optimizer)
            thread.submit(torch.no_grad()(frozen), batch()).result()
            frozen.load_state_dict(model.state_dict())


def closure():
    model, optimizer = make(torch.optim.LBFGS, max_iter=1)

    def loss():
        optimizer.zero_grad()
        (value := model(batch())).backward()
        return value

    for step in range(STEPS):
        optimizer.step(loss) if step % 2 else optimizer.step(closure=loss)
        done()


def evaluation(prepare=lambda model: model):
    model, optimizer = make()
    forward = prepare(model)
    for _ in range(STEPS):
        forward(batch()).backward()
        assert not nn.modules.module._global_forward_pre_hooks
        update(optimizer)
        with torch.no_grad():
            forward(batch())


def compiled(prepare):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    evaluation(lambda model: prepare(model, backend=backend, fullgraph=True))
    assert len(graphs) == 2  # one with gradients and one without, as without corechecker


def compiled_module():
    compiled(torch.compile)


def compiled_in_place():
    compiled(lambda model, **options: model.compile(**options) or model)


def compiled_function():
    compiled(lambda model, **options: torch.compile(lambda x: model(x), **options))


def compiled_step():
    model, optimizer = make()

    @torch.compile(backend="eager")
    def step(x):
        model(x).backward()
        optimizer.step()
        optimizer.zero_grad()

    for _ in range(STEPS):
        step(batch())
        done()


def ends_inside_a_step():
    model, optimizer = make()
    for _ in range(STEPS):
        model(batch()).backward()
        update(optimizer)
    model(batch()).backward()


def own_checker():
    model, optimizer = make()
    model(batch())
    with corechecker.protect(model) as checker:
        for _ in range(STEPS):
            with checker.step():
                model(batch()).backward()
            update(make()[1] and optimizer)
    model(batch()).backward()
    optimizer.step()


def nothing_to_check():
    model = nn.LayerNorm(16)
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(STEPS):
        model(batch()).sum().backward()
        update(optimizer)


def frozen_backbone():
    model, optimizer = make()
    for _ in range(STEPS):
        with torch.no_grad():
            features = model.first(batch())
        model.second(features).square().mean().backward()
        update(optimizer)


def serves_afterwards():
    from corechecker.supervisor import inference

    model, optimizer = make()
    model(batch()).backward()
    update(optimizer)
    inference.MOST_CALLS = 6  # a pass has three
    with torch.no_grad():
        for _ in range(7):
            model(batch())


def odd_modules():
    class Listing(nn.Sequential):
        def parameters(self):
            return list(super().parameters())

    model = Listing(nn.LazyLinear(16), Net())
    weights.append(model[1].second.weight)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(STEPS):
        model(batch()).backward()
        update(optimizer)
    torch.export.export(model, (batch(),), strict=True)


def trains_in_a_fork():
    accumulation()
    if not (child := os.fork()):
        accumulation()
        atexit._run_exitfuncs()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def our_hook_fails():
    from corechecker.supervisor import loop

    model, optimizer = make()
    for _ in range(STEPS):
        model(batch()).backward()
        update(optimizer)
        loop.begin_step = None


def lightning(own=False):
    import lightning

    from corechecker.integrations.lightning import CoreCheckerCallback

    class Module(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net, self.optimizer = make()

        def training_step(self, x):
            return self.net(x)

        def on_train_batch_end(self, *args):
            done()

        def configure_optimizers(self):
            return self.optimizer

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    callbacks = [CoreCheckerCallback()] * own
    trainer = lightning.Trainer(max_steps=STEPS, accelerator="cpu", callbacks=callbacks, **quiet)
    trainer.fit(Module(), torch.utils.data.DataLoader([batch()] * STEPS, batch_size=None))


def lightning_fails():
    import corechecker.integrations.lightning as ours

    ours.begin_step = None
    lightning()


def trl_fails():
    from corechecker.hf_patches import callback

    callback.end_step = None
    trl()


def lightning_with_our_callback():
    lightning(own=True)


def trl(own=False, evaluates=False):
    import datasets
    import tokenizers
    import transformers
    import trl

    from corechecker.hf_patches import CoreCheckerCallback
    from tests.models import tiny, tokens

    class Done(transformers.TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            done()

    model = tiny(layers=1)
    weights.append(model.lm_head.weight)
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"pad": 0, "end": 1}, "pad"))
    plain = {"use_cpu": True, "bf16": False, "report_to": [], "save_strategy": "no"}
    trainer = trl.SFTTrainer(
        model,
        trl.SFTConfig("out", max_steps=STEPS, **plain),
        train_dataset=datasets.Dataset.from_dict({"input_ids": tokens(shape=(32, 32)).tolist()}),
        processing_class=transformers.PreTrainedTokenizerFast(
            tokenizer_object=words, pad_token="pad", eos_token="end"
        ),
        callbacks=[Done(), *[CoreCheckerCallback()] * own],
    )
    trainer.train()
    if evaluates:
        trainer.evaluate(trainer.train_dataset)


def trl_evaluating():
    trl(evaluates=True)


def trl_with_our_callback():
    trl(own=True)


def sweep():
    """Two seeds, and then a third that names a checkpoint of the second's."""
    from tests.supervisor.jobs import trainer

    for folder, start in ("one", None), ("two", None), ("two", "two/checkpoint-2"):
        run = trainer.make(folder, 12)
        run.args.max_steps = STEPS
        run.train(start)


def evaluates_first():
    """With an optimizer of the script's, so that we are waiting for a loop of its own."""
    from tests.supervisor.jobs import trainer

    run = trainer.make("out", 12)
    run.optimizer = torch.optim.SGD(run.model.parameters(), 0.1)
    run.can_return_loss = True
    run.evaluate(run.train_dataset[:8])


def done():
    outcome["steps"] += 1
    outcome["weights"] = [weight.detach().clone() for weight in weights]


def run(name):
    loop, _, faulty = name.partition("@")
    fields = json.loads(os.environ[journal.LAUNCHED])
    fields["journal"] = str(journal.create(folder := Path(name).absolute()))
    fields["run_dir"] = str(folder)
    fault = {"fields": {"sm": 17, "bit": 28}, "device": None, "from_step": int(faulty or 0)}
    os.environ[journal.LAUNCHED] = json.dumps(fields | {"planted": [fault] * bool(faulty)})
    settings.given.cache_clear()
    os.chdir(folder)
    torch.manual_seed(0)
    with warnings.catch_warnings(record=True) as warned:
        try:
            (scenarios.ALL.get(loop) or globals()[loop])()
        except corechecker.CorruptionError as error:
            outcome["layers"] = sorted({str(finding.layer) for finding in error.findings})
            outcome["untouched"] = all(map(torch.equal, weights, outcome.get("weights", ())))
    outcome["warnings"] = [str(each.message) for each in warned]
    Path("outcome.json").write_text(json.dumps(outcome | {"weights": None}))


if __name__ == "__main__":
    outcome = {"steps": 0}
    libraries = {"lightning": "lightning", "trl": "trl.trainer.sft_trainer"}
    for library in (libraries | {"fit": "pytorch_lightning"}).items():
        if any(name.startswith(library[0]) for name in sys.argv[1:]):
            __import__(library[1])
    gc.freeze()
    for name in sys.argv[1:]:
        if not (child := os.fork()):
            run(name)
            atexit._run_exitfuncs()
            os._exit(0)  # the rest of Python's exit takes longer than the loop
        Path(name, "status").write_text(str(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])))
