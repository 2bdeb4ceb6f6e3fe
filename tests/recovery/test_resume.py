"""Saving and resuming in one process, with no checker."""

import json
import random
import shutil
from pathlib import Path

import hypothesis
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from hypothesis import strategies
from torch import nn

from corechecker import policy
from corechecker.record import manifest
from corechecker.record.manifest import Contents, Manifest
from corechecker.recovery import Checkpoints, ResumeError, Start, fit
from tests.recovery.support import BATCH, Job, assert_same, flip, network, trusts

FIXTURES = Path(__file__).parents[1] / "fixtures"
SHARD = "__0_0.distcp"


@pytest.fixture
def two(tmp_path):
    """Checkpoints of steps 9 and 10, and the state at each."""
    job, checkpoints, states = Job(), Checkpoints(tmp_path), {}
    for steps in (9, 1):
        job.train(steps)
        newest, states[job.step] = job.save(checkpoints, config={"lr": 0.03}), job.state()
    return newest, states


@pytest.mark.parametrize(
    "optimizer",
    [
        lambda model: torch.optim.AdamW(model.parameters(), lr=torch.tensor(0.03)),
        lambda model: torch.optim.SGD(model.parameters(), lr=0.1),
        lambda model: torch.optim.SGD(model.named_parameters(), lr=0.1, momentum=0.9),
        lambda model: torch.optim.Adafactor(model.parameters()),
        lambda model: torch.optim.Adam(
            [{"params": model[2].parameters(), "lr": 0.1}, {"params": [model[0].bias]}]
        ),
    ],
)
@pytest.mark.parametrize("steps", [0, 3])
def test_a_resumed_run_has_the_bits_of_an_uninterrupted_one(tmp_path, optimizer, steps):
    job, again = Job(optimizer=optimizer), Job(network(seed=1), optimizer)
    job.train(steps)
    before = job.state()
    job.save(Checkpoints(tmp_path))
    assert_same(job.state(), before)
    again.model(torch.ones(16)).sum().backward()  # makes torch's own helper drop Adam's state
    assert again.resume(Checkpoints(tmp_path)).step == steps
    assert_same(again.state(), before)
    again.model.zero_grad()
    assert again.train(5) == job.train(5)


class Mixed(torch.optim.SGD):
    """Keeps the kinds of state that other libraries' optimizers have."""

    epochs = 0

    def step(self):
        self.state["calls"] = self.state.get("calls", 0) + 1
        self.epochs += 1
        for parameter in self.param_groups[0]["params"]:
            self.state[parameter] = {
                "master": torch.randn(parameter.shape),
                "codes": torch.randint(-999, 999, parameter.shape),
                "factors": [torch.randn(3, 3).double(), {"mask": torch.rand(3) > 0.5}],
                "mode": "factored",
            }

    def state_dict(self):
        return super().state_dict() | {"epochs": self.epochs}

    def load_state_dict(self, state):
        super().load_state_dict(state)
        self.epochs = state["epochs"]


@pytest.mark.parametrize("kind", [Mixed, transformers.Adafactor, torch.optim.NAdam])
def test_optimizer_state_comes_back_as_it_was_whatever_the_parameters_dtype(tmp_path, kind):
    job, again = (Job(network(seed).bfloat16(), lambda m: kind(m.parameters())) for seed in (0, 1))
    job.model(torch.ones(16).bfloat16()).sum().backward()
    job.optimizer.step()
    job.save(Checkpoints(tmp_path))
    again.resume(Checkpoints(tmp_path))
    saved, loaded = job.optimizer.state_dict(), again.optimizer.state_dict()
    assert saved.pop("param_groups") == loaded.pop("param_groups")
    for index in range(4):
        assert loaded["state"][index].pop("mode", None) == saved["state"][index].pop("mode", None)
    assert_same(loaded, saved)


def test_tied_frozen_unused_and_wrapped_parameters_and_extra_state(tmp_path):
    class Odd(nn.Sequential):
        note = None

        def get_extra_state(self):
            return self.note

        def set_extra_state(self, state):
            self.note = state

    def build(seed):
        torch.manual_seed(seed)
        model = Odd(nn.Linear(16, 16), nn.BatchNorm1d(16), nn.Linear(16, 16))
        model[2].weight, model.unused = model[0].weight, nn.Parameter(torch.randn(()))
        model[0].bias.requires_grad = False
        return model

    job, again = Job(torch.compile(build(0), backend="eager")), Job(build(1))
    job.model.note = {"seen": {3: [1]}}
    with torch.compiler.set_stance("force_eager"):
        job.train(2)
    job.save(Checkpoints(tmp_path))
    again.resume(Checkpoints(tmp_path))
    assert_same(again.state(), job.state())
    assert_same(again.model[1].running_var, job.model._orig_mod[1].running_var)
    assert again.model.note == {"seen": {3: [1]}}


def test_scheduler_generators_position_and_config_go_along(tmp_path):
    def build():
        job = Job()
        scheduler = torch.optim.lr_scheduler.MultiStepLR(job.optimizer, [1, 3])
        return job, {"scheduler": scheduler, "extra": {"scaler": torch.amp.GradScaler("cpu")}}

    def draws():
        return random.random(), np.random.rand(), float(torch.rand(()))

    (job, small), (again, fresh) = build(), build()
    small["extra"]["scaler"].set_growth_interval(7)
    job.train(1)
    small["scheduler"].step()
    draws()
    config = {"name": "läuft", "sizes": [1, 2]}
    path = job.save(Checkpoints(tmp_path), samples=90, micro_batch=40, config=config, **small)
    expected = draws()
    start = again.resume(checkpoints := Checkpoints(tmp_path), **fresh)
    assert draws() == expected
    assert (start.samples, start.micro_batch, start.accumulation) == (90, 32, 3)
    assert start.config == json.loads((path / "config.json").read_text()) == config
    assert fresh["scheduler"].state_dict() == small["scheduler"].state_dict()
    assert fresh["extra"]["scaler"].get_growth_interval() == 7
    assert again.optimizer.param_groups[0]["lr"] == pytest.approx(0.003)
    with pytest.warns(RuntimeWarning, match="'scaler', 'scheduler'.* not restored"):
        again.resume(checkpoints)
    assert Manifest.read(again.save(checkpoints, step=3)).contents.samples == 90 + 2 * BATCH


def test_torch_alone_can_read_the_weights(two):
    newest, states = two
    model = network(seed=1)
    dcp.load({"model": model.state_dict()}, checkpoint_id=newest)
    assert_same(list(model.parameters()), states[10]["weights"])


def shorten(path):
    path.write_bytes(path.read_bytes()[:-1])


@pytest.mark.parametrize("harm", [flip, shorten, Path.unlink])
def test_harm_to_any_file_is_named_and_the_older_checkpoint_taken(two, tmp_path, caplog, harm):
    newest, states = two
    files = sorted(newest.iterdir())
    assert len(files) == 5
    for file in files:
        sound, job = file.read_bytes(), Job(network(seed=1))
        harm(file)
        caplog.clear()
        start = job.resume(Checkpoints(tmp_path))
        assert_same(job.state(), states[9])
        assert file.name in start.passed_over[newest]
        assert file.name in caplog.text
        assert f"resumes at step 9 from {start.path}" in caplog.text
        file.write_bytes(sound)


def test_a_changed_number_in_the_manifest_shows_but_another_layout_does_no_harm(two, tmp_path):
    path = two[0] / manifest.NAME
    text = path.read_text()
    path.write_bytes(json.dumps(json.loads(text), indent=8).replace("\n", "\r\n").encode("utf-16"))
    assert Job().resume(Checkpoints(tmp_path)).step == 10
    path.write_text(text.replace('"step": 10', '"step": 11'))
    assert Job().resume(Checkpoints(tmp_path)).step == 9


def test_discovery_goes_by_contents_and_the_order_of_saving(two, tmp_path):
    newest, _ = two
    (tmp_path / "step-99999999").mkdir()
    (tmp_path / "latest").symlink_to(moved := newest.rename(tmp_path / "a copy.tmp"))
    job, checkpoints = Job(), Checkpoints(tmp_path)
    assert job.resume(checkpoints).path == moved
    assert job.resume(Checkpoints(moved)).path == moved
    assert job.resume(checkpoints, path="step-00000009").step == 9
    first, second = job.save(checkpoints, step=5), job.save(checkpoints, step=5)
    assert (first.name, second.name) == ("step-00000005", "step-00000005.2")
    assert job.resume(checkpoints).path == second


def test_with_nothing_to_take_it_says_where_it_looked_and_what_it_found(two, tmp_path):
    job = Job()
    with pytest.raises(ResumeError, match=r"(?s)nowhere.*does not exist.*start_afresh=True"):
        job.resume(Checkpoints(tmp_path / "nowhere"))
    with pytest.raises(ResumeError, match="cannot be searched"):
        job.resume(Checkpoints(two[0] / SHARD), start_afresh=True)
    for folder in tmp_path.iterdir():
        flip(folder / SHARD)
    with pytest.raises(ResumeError) as caught:
        job.resume(Checkpoints(tmp_path))
    assert all(
        f"{folder / SHARD} has changed" in str(caught.value) for folder in tmp_path.iterdir()
    )
    start = job.resume(Checkpoints(tmp_path), start_afresh=True)
    assert (start.step, start.path, len(start.passed_over)) == (0, None, 2)
    assert_same(job.state(), Job().state())


def test_a_newer_format_is_neither_pruned_nor_taken_for_nothing(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path, keep=1)
    path = job.save(checkpoints) / manifest.NAME
    path.write_text(path.read_text().replace('"version": 2', '"version": 3'))
    with pytest.raises(ResumeError, match=r"version 3.*Upgrade corechecker\.$"):
        job.resume(checkpoints, start_afresh=True)
    job.save(checkpoints, step=1)
    assert path.exists()


def test_each_version_of_the_formats_opens(tmp_path):
    shutil.copy(FIXTURES / "manifest-v1.json", tmp_path / manifest.NAME)
    read = Manifest.read(tmp_path)
    assert (read.contents.step, read.contents.samples, policy.trust_at_save(read.record)) == (
        12,
        288,
        "sampled",
    )
    assert read.contents.topology == {"world_size": 3, "data_parallel": 3}
    assert (read.record.non_finite, read.record.steps_partly_checked) == (None, 0)
    shutil.copy(FIXTURES / "manifest-v2.json", tmp_path / manifest.NAME)
    record = Manifest.read(tmp_path).record
    assert (policy.trust_at_save(record), record.non_finite) == ("suspect", ["2.bias"])
    note = manifest.FindingNote.read(FIXTURES / "finding-note-v1.json")
    assert (list(note.devices), note.suspect_after) == (["simulated-2"], 4)


class Picky:
    def state_dict(self):
        return {}

    def load_state_dict(self, state):
        raise KeyError("position")


@pytest.mark.parametrize(
    ("job", "options", "message"),
    [
        (Job, {"global_batch": 48}, "global batch of 96, and this run's is 48"),
        (lambda: Job(network(width=11)), {}, r"model.0.weight is \(\(10, 16\)"),
        (lambda: Job(network().double()), {}, "float32.* there, and .*float64"),
        (lambda: Job(network().append(nn.Linear(16, 16))), {}, "nothing for model.3.weight"),
        (lambda: Job(network()[:1].append(nn.ZeroPad1d(3))), {}, "no place for model.2.bias"),
        (lambda: Job(optimizer=lambda m: torch.optim.SGD(m.parameters())), {}, "AdamW .*not SGD"),
        (Job, {"global_batch": 0}, "global_batch must"),
        (lambda: Job(optimizer=lambda _: Job().optimizer), {}, "not the model's"),
        (Job, {"extra": {"loader": Picky()}}, "no state for 'loader'"),
        (Job, {"extra": {"picky": Picky()}}, "'picky' does not fit"),
    ],
)
@pytest.mark.filterwarnings("ignore:.*not restored")
def test_a_refused_resume_changes_nothing(tmp_path, job, options, message):
    saved = Job(network(seed=1))
    saved.train(1)
    saved.save(Checkpoints(tmp_path), extra={"picky": Picky()})
    job = job()
    before, generator = job.state(), torch.get_rng_state()
    with pytest.raises(ResumeError, match=message):
        job.resume(Checkpoints(tmp_path), **options)
    assert_same((job.state(), torch.get_rng_state()), (before, generator))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"step": -1}, "step must"),
        ({"step": None}, "step must"),
        ({"global_batch": 2.0}, "global_batch must"),
        ({"config": {"path": Path()}}, "config must"),
        ({"scheduler": 3}, "needs state_dict"),
        ({"data_parallel": 2}, "does not divide"),
    ],
)
def test_bad_input_writes_nothing(tmp_path, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        Job().save(Checkpoints(tmp_path), **options)
    assert not list(tmp_path.iterdir())


def test_pruning_leaves_what_is_not_ours(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path, keep=2)
    job.save(checkpoints).rename(tmp_path / "best")
    (tmp_path / "step-00000001").mkdir()
    for step in (2, 3, 4):
        job.save(checkpoints, step=step)
    assert [step for step, _ in trusts(tmp_path)] == [0, 3, 4]
    assert (tmp_path / "step-00000001").exists()


@hypothesis.given(
    size=strategies.integers(1, 50),
    legs=strategies.lists(
        strategies.tuples(strategies.sampled_from([1, 2, 3, 4, 6]), strategies.integers(1, 7)),
        min_size=1,
        max_size=5,
    ),
)
def test_no_sample_is_repeated_or_skipped_whatever_the_ranks(size, legs):
    def step(samples, ranks, most):
        micro_batch, accumulation = fit.split(Contents(kind="torch", global_batch=12), ranks, most)
        assert micro_batch <= most
        sizes = {"data_parallel": ranks, "micro_batch": micro_batch, "accumulation": accumulation}
        start = Start(step=0, samples=samples, path=None, trust="unknown", **sizes)
        each = [start.batches(size, rank=rank) for rank in range(ranks)]
        return [index for _ in range(accumulation) for own in each for index in next(own)]

    seen = [index for at, leg in enumerate(legs) for index in step(12 * at, *leg)]
    assert seen == [index for at in range(len(legs)) for index in step(12 * at, 1, 12)]
    assert len(seen) == 12 * len(legs)
    for first in range(0, len(seen), size):
        assert len(set(epoch := seen[first : first + size])) == len(epoch)
