"""Only a real load or fresh weights clear a doubt, and weights that are not finite are suspect."""

import contextlib
import copy
import errno
import json
import math
import shutil

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file
from torch import nn

import corechecker
from corechecker import policy
from corechecker.faults import inject
from corechecker.formats import Format
from corechecker.record import manifest, markers
from corechecker.record.manifest import Manifest
from corechecker.recovery import Checkpoints, ResumeError
from tests.recovery.support import BATCH, FAULT, Job, command, network, trusts
from tests.recovery.test_trust import run


def trust_after_a_step(job, checkpoints):
    with corechecker.protect(job.model) as checker:
        return policy.trust_at_save(Manifest.read(run(job, checker, checkpoints, 1)).record)


def reset(model):
    for layer in (model[0], model[2]):
        layer.reset_parameters()


@pytest.mark.parametrize(
    ("case", "trust"),
    [
        ("the same weights", "suspect"),
        ("another Checkpoints", "suspect"),
        ("a new head", "suspect"),
        ("the first weights, and the old optimizer", "suspect"),
        ("the first weights", "checked"),
        ("reset afterwards", "checked"),
        ("a new model", "checked"),
    ],
)
def test_starting_afresh_clears_a_doubt_only_with_fresh_weights(tmp_path, caplog, case, trust):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    job.resume(checkpoints, start_afresh=True)
    first, optimizer = copy.deepcopy(job.model.state_dict()), job.optimizer
    with corechecker.protect(job.model, every=2) as checker:
        job.train(2, checker)
        job.fail(checker)
    if case == "another Checkpoints":
        checkpoints = Checkpoints(tmp_path)
    if case.startswith("the first weights"):
        job.model.load_state_dict(first)
    model = {"a new head": job.model[:2].append(nn.Linear(10, 16)), "a new model": network(1)}
    job = Job(model.get(case, job.model))
    job.optimizer = optimizer if "old optimizer" in case else job.optimizer
    start = job.resume(checkpoints, start_afresh=True)
    if case == "reset afterwards":
        reset(job.model)
    else:
        assert (start.trust == "suspect") == ("in doubt" in caplog.text) == (trust == "suspect")
    assert all(parameter.grad is None for parameter in job.model.parameters())
    assert trust_after_a_step(job, checkpoints) == trust


@pytest.mark.parametrize(
    ("then", "trust"), [("nothing", "suspect"), ("an update", "suspect"), ("a load", "checked")]
)
def test_choose_clears_a_doubt_only_if_its_choice_is_loaded(tmp_path, then, trust):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model) as checker:
        run(job, checker, checkpoints, 1)
        saved = copy.deepcopy(job.model.state_dict())
        job.train(1, checker)
        job.fail(checker)
    start = checkpoints.choose(global_batch=BATCH)
    if then == "an update":
        job.optimizer.step()
    else:
        job.step = start.step
    if then == "a load":
        job.model.load_state_dict(saved)
    assert trust_after_a_step(job, checkpoints) == trust


@pytest.mark.parametrize("how", ["choose", "resume", "named in a new run"])
def test_no_choice_puts_other_checkpoints_out_of_a_findings_reach(tmp_path, how):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with contextlib.ExitStack() as stack:
        checker = stack.enter_context(corechecker.protect(job.model, every=4))
        run(job, checker, checkpoints, 2, 1, 1)
        if how == "named in a new run":
            checker.close()
            checkpoints, checker = Checkpoints(tmp_path), corechecker.protect(job.model)
        if how == "choose":
            checkpoints.choose(global_batch=BATCH)
        else:
            job.resume(checkpoints, path="step-00000003")
        job.fail(checker)
    assert [trust for _, trust in trusts(tmp_path)] == ["suspect"] * 3


def test_a_finding_follows_a_renamed_folder_and_a_moved_checkpoint(tmp_path, caplog):
    job, checkpoints = Job(), Checkpoints(tmp_path / "old")
    (tmp_path / "release").mkdir()
    with corechecker.protect(job.model, every=4) as checker:
        run(job, checker, checkpoints, 1).rename(tmp_path / "release" / "best")
        shutil.copytree(run(job, checker, checkpoints, 1), tmp_path / "old" / "copy")
        (tmp_path / "old").rename(tmp_path / "new")
        shutil.rmtree(gone := run(job, checker, checkpoints, 1))
        job.fail(checker, steps=2)
    assert trusts(tmp_path / "release") == [(1, "suspect")]
    assert trusts(tmp_path / "new") == [(2, "suspect")] * 2
    (said,) = [record.getMessage() for record in caplog.records if record.levelname == "ERROR"]
    assert f"{gone} is suspect, but could not be marked" in said


def test_a_mark_that_cannot_be_written_is_said_and_remembered(tmp_path, monkeypatch, caplog):
    def read_only(*args):
        raise OSError(errno.EROFS, "Read-only file system")

    job, checkpoints = Job(), Checkpoints(tmp_path, keep=1)
    with corechecker.protect(job.model) as checker, monkeypatch.context() as patches:
        run(job, checker, checkpoints, 1, 1)
        patches.setattr(markers, "mark_suspect", read_only)
        job.fail(checker)
    assert "could not be marked: Read-only file system" in caplog.text
    job.save(checkpoints)
    assert job.resume(Checkpoints(tmp_path)).step == 1


def test_each_save_after_a_finding_is_said_to_be_suspect(tmp_path, caplog):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model, on_fault="continue") as checker:
        run(job, checker, checkpoints, 1)
        assert "is suspect" not in caplog.text
        with inject(FAULT):
            run(job, checker, checkpoints, 1, 1)
    assert caplog.text.count("is suspect: it was saved after a finding") == 2


def test_naming_a_bad_checkpoint_points_to_the_good_one(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    good, bad = job.save(checkpoints), job.save(checkpoints, step=1)
    markers.mark_suspect(bad, "a finding")
    with pytest.raises(ResumeError, match=f"Resume from {good}"):
        job.resume(checkpoints, path=bad)
    markers.mark_suspect(good, "a finding")
    with pytest.raises(ResumeError, match="No other checkpoint"):
        job.resume(checkpoints, path=bad)


def test_a_run_on_a_convicted_gpu_is_warned_once(tmp_path, caplog):
    job = Job()
    for faulty, warned in ((False, 0), (True, 0), (False, 1)):
        checker = corechecker.protect(job.model, run_dir=tmp_path, on_fault="continue")
        with checker, inject(FAULT) if faulty else contextlib.nullcontext():
            job.train(2, checker)
        assert (
            caplog.text.count("an earlier run condemned simulated-0 (SM 17 convicted, in ")
            == warned
        )


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_partly_checked_steps_make_it_sampled_in_later_runs_too(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model) as checker:
        with checker.step():
            torch.ones(2, 1) @ torch.ones(1, 2)
            torch.ones(64, 64).double() @ torch.ones(64, 64).double()
        job.save(checkpoints, step=1)
        job.save(Checkpoints(tmp_path), step=1)
    job.resume(checkpoints := Checkpoints(tmp_path))
    trust_after_a_step(job, checkpoints)
    assert trusts(tmp_path) == [(1, "sampled"), (1, "sampled"), (2, "sampled")]


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_a_step_with_non_finite_operands_vouches_for_no_checkpoint(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model) as checker:
        run(job, checker, checkpoints, 1)
        with checker.step():
            job.model(torch.full((4, 16), math.nan))
        assert (
            policy.trust_at_save(Manifest.read(job.save(checkpoints, step=2)).record) == "sampled"
        )
        job.fail(checker)
    assert trusts(tmp_path) == [(1, "suspect"), (2, "suspect")]


def as_version_1(folder):
    fields = json.loads((folder / manifest.NAME).read_text())
    for name in ("format", "version", "sha256"):
        del fields[name]
    for name in ("non_finite", "steps_partly_checked"):
        del fields["record"][name]
    (folder / manifest.NAME).write_bytes(manifest.encode(Format("corechecker-manifest", 1), fields))


@pytest.mark.parametrize(("value", "version"), [(math.nan, 2), (-math.inf, 2), (math.nan, 1)])
def test_weights_that_are_not_finite_are_passed_over_and_displace_nothing(tmp_path, value, version):
    job = Job()
    job.model.register_buffer("mask", torch.full((2, 2), -math.inf).triu(1))
    job.save(Checkpoints(tmp_path))
    job.model[2].bias.data[3] = value
    spoiled = job.save(Checkpoints(tmp_path), step=1)
    if version == 1:
        for folder in tmp_path.iterdir():
            as_version_1(folder)
    assert command("checkpoints", tmp_path)[0] == 1
    assert (
        "2.bias holds a NaN"
        in Checkpoints(tmp_path).choose(global_batch=BATCH).passed_over[spoiled]
    )
    job.save(checkpoints := Checkpoints(tmp_path, keep=1), step=2)
    assert trusts(tmp_path) == [(0, "unknown"), (2, "suspect")]
    assert job.resume(checkpoints, allow_suspect=True).step == 2
    assert job.resume(checkpoints).step == 0


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    "write",
    [
        lambda state, folder: save_file(state, folder / "model.safetensors"),
        lambda state, folder: torch.save({"model": state}, folder / "state.pt"),
        lambda state, folder: dcp.save({"model": state, "epoch": 3}, checkpoint_id=folder),
    ],
)
def test_the_weights_that_other_code_saved_are_looked_at_too(tmp_path, write):
    for step, value in enumerate((1, math.inf, math.nan)):
        (tmp_path / str(step)).mkdir()
        state = {"weight": torch.tensor([0.0, value]), "mask": torch.tensor([0, -math.inf])}
        write(state | {"best": torch.tensor(math.nan)}, tmp_path / str(step))
        Checkpoints(tmp_path).adopt(str(step), step=step, global_batch=1)
    assert trusts(tmp_path) == [(0, "unknown"), (1, "suspect"), (2, "suspect")]
