"""What a checker's record makes of a checkpoint's trust, and what pruning must then keep."""

import errno
import os
import shutil
import threading

import pytest
import torch

import corechecker
from corechecker import policy
from corechecker.faults import inject
from corechecker.record import markers
from corechecker.record.manifest import Manifest
from corechecker.recovery import Checkpoints, ResumeError, digests
from tests.recovery.support import FAULT, Job, assert_same, flip, trusts


def run(job, checker, checkpoints, *legs):
    for steps in legs:
        job.train(steps, checker)
        path = job.save(checkpoints)
    return path


@pytest.mark.parametrize("made", ["before", "during", "late"])
@pytest.mark.parametrize(("every", "trust"), [(1, "checked"), (2, "sampled")])
def test_the_checker_is_found_whichever_was_made_first(tmp_path, made, every, trust):
    job, checkpoints = Job(), Checkpoints(tmp_path) if made == "before" else None
    with corechecker.protect(job.model, every=every) as checker:
        checkpoints = Checkpoints(tmp_path) if made == "during" else checkpoints
        job.train(2, checker)
        record = Manifest.read(job.save(checkpoints or Checkpoints(tmp_path))).record
    assert (policy.trust_at_save(record), record.steps, record.steps_checked) == (
        trust,
        2,
        2 // every,
    )
    assert record.steps_since_clean_check == every - 1


def test_steps_that_no_checker_saw_count_as_unchecked_in_later_runs_too(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model) as checker:
        job.train(1, checker)
    job.save(checkpoints)
    for checked in (True, False, True):
        job.resume(checkpoints := Checkpoints(tmp_path))
        if checked:
            with corechecker.protect(job.model) as checker:
                run(job, checker, checkpoints, 1)
        else:
            run(job, None, checkpoints, 1)
    assert trusts(tmp_path) == [(1, "checked"), (2, "checked"), (3, "sampled"), (4, "sampled")]
    run(Job(), None, Checkpoints(tmp_path / "alone"), 1)
    assert trusts(tmp_path / "alone") == [(1, "unknown")]


@pytest.mark.parametrize("first", [0, 1000])
def test_a_finding_reaches_back_to_the_last_clean_checked_step(tmp_path, first):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    job.step = first
    with corechecker.protect(job.model, every=3) as checker:
        run(job, checker, checkpoints, 2, 1)
        state = job.state()
        run(job, checker, checkpoints, 1, 2)  # the first of these follows the clean step 3 at once
        job.fail(checker)
        expected = [(2, "sampled"), (3, "sampled"), (4, "suspect"), (6, "suspect")]
        assert trusts(tmp_path) == [(first + step, trust) for step, trust in expected]
    start = job.resume(Checkpoints(tmp_path))
    assert_same(job.state(), state)
    assert all("suspect: a finding on simulated-0" in why for why in start.passed_over.values())
    assert len(start.passed_over) == 2


def test_saves_after_a_finding_are_suspect_until_a_rollback_without_the_gpu(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model, on_fault="continue") as checker:
        run(job, checker, checkpoints, 1)
        job.train(1, checker)
        with inject(FAULT):
            job.train(2, checker)
        run(job, checker, checkpoints, 1)
        assert checker.report().faulty_sms
        assert job.resume(checkpoints).step == 1
        run(job, checker, checkpoints, 1)
    job.resume(checkpoints)
    with corechecker.protect(job.model) as checker:
        again = run(job, checker, checkpoints, 1)
    assert trusts(tmp_path) == [(1, "checked"), (5, "suspect"), (2, "suspect"), (2, "checked")]
    assert job.resume(Checkpoints(tmp_path)).path == again


def test_a_checker_that_came_and_went_between_two_saves_counts(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    job.save(checkpoints)
    with corechecker.protect(job.model) as checker:
        job.fail(checker)
    job.save(checkpoints, step=1)
    assert trusts(tmp_path) == [(0, "unknown"), (1, "suspect")]


@pytest.mark.parametrize(("every", "step"), [(1, 5), (3, 4)])
def test_a_later_runs_finding_reaches_only_steps_that_were_left_unchecked(tmp_path, every, step):
    job = Job()
    with corechecker.protect(job.model, every=every) as checker:
        run(job, checker, Checkpoints(tmp_path), 2, 2, 1)
    for _ in range(2):  # the second finding must not reach any further
        job.resume(checkpoints := Checkpoints(tmp_path))
        with corechecker.protect(job.model) as checker:
            job.fail(checker)
        assert job.resume(checkpoints).step == step


def test_a_suspect_checkpoint_is_taken_only_on_request_and_that_is_recorded(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model) as checker:
        run(job, checker, checkpoints, 1)
        job.fail(checker)
    with pytest.raises(ResumeError, match=r"(?s)is suspect.*allow_suspect=True"):
        job.resume(checkpoints)
    assert job.resume(checkpoints, allow_suspect=True).trust == "suspect"
    with corechecker.protect(job.model) as checker:
        record = Manifest.read(run(job, checker, checkpoints, 1)).record
    assert (policy.trust_at_save(record), record.from_suspect) == ("sampled", True)


def test_an_asynchronous_save_keeps_its_moment_and_a_finding_overtakes_it(tmp_path, monkeypatch):
    job, checkpoints, go = Job(), Checkpoints(tmp_path), threading.Event()
    create = digests.DigestingFileSystem.create_stream

    def held(system, path, mode):
        assert path.suffix != ".distcp" or go.wait(60)
        return create(system, path, mode)

    monkeypatch.setattr(digests.DigestingFileSystem, "create_stream", held)
    with corechecker.protect(job.model, every=3) as checker:
        job.train(2, checker)
        state, path = job.state(), job.save(checkpoints, asynchronous=True)
        job.fail(checker, steps=2)
        assert (path / markers.UNFINISHED).exists()
        go.set()
    checkpoints.wait()
    assert trusts(tmp_path) == [(2, "suspect")]
    job.resume(checkpoints, allow_suspect=True)
    assert_same(job.state(), state)


def test_a_full_disk_does_not_lose_the_suspicion(tmp_path, monkeypatch):
    def full(*args, **kwargs):
        raise OSError(errno.ENOSPC, "No space left on device")

    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model) as checker, monkeypatch.context() as patches:
        run(job, checker, checkpoints, 1, 1)
        patches.setattr(os, "open", full)
        job.fail(checker)
    assert trusts(tmp_path) == [(1, "checked"), (2, "suspect")]


def test_pruning_keeps_what_a_finding_would_fall_back_on(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path, keep=1)
    with corechecker.protect(job.model, every=4, on_fault="continue") as checker:
        run(job, checker, checkpoints, 2, 2, 2, 2)
        assert trusts(tmp_path) == [(4, "sampled"), (8, "sampled")]
        with inject(FAULT):
            run(job, checker, checkpoints, 1, 1, 1)
    assert trusts(tmp_path) == [(4, "sampled"), (11, "suspect")]


def test_pruning_reads_the_last_trustworthy_checkpoint_before_it_relies_on_it(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path, keep=2)
    with corechecker.protect(job.model, on_fault="continue") as checker:
        flip(run(job, checker, checkpoints, 1, 1) / "__0_0.distcp")
        job.train(1, checker)
        with inject(FAULT):
            run(job, checker, checkpoints, 1, 1)
    assert job.resume(checkpoints).step == 1


def test_checkpoints_that_other_code_saves_and_loads_get_the_same_choice(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path, keep=2)
    with corechecker.protect(job.model) as checker:
        for step in (1, 2, 3):
            job.train(1, checker)
            (tmp_path / f"iter_{step}").mkdir()
            torch.save(job.model.state_dict(), tmp_path / f"iter_{step}" / "weights.pt")
            checkpoints.adopt(f"iter_{step}", step=step, global_batch=8)
        job.fail(checker)
    assert trusts(tmp_path) == [(2, "checked"), (3, "suspect")]
    start = Checkpoints(tmp_path).choose(global_batch=8, data_parallel=2, micro_batch=3)
    assert (start.path.name, start.samples, start.accumulation) == ("iter_2", 16, 2)
    with pytest.raises(ResumeError, match="other code saved it"):
        job.resume(checkpoints)


def test_a_leftover_of_a_later_step_does_not_cost_the_last_trustworthy_checkpoint(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path, keep=1)
    with corechecker.protect(job.model) as checker:
        run(job, checker, checkpoints, 2)
        job.train(1, checker)
        (tmp_path / "step-00000006").mkdir()
        (tmp_path / "step-00000006" / markers.UNFINISHED).touch()
        run(job, checker, checkpoints, 1)
        job.fail(checker)
    assert job.resume(Checkpoints(tmp_path)).step == 2


def test_a_fresh_start_prunes_nothing_that_it_has_not_made_up_for(tmp_path):
    job = Job()
    job.train(3)
    flip((old := job.save(Checkpoints(tmp_path))) / "companions.pt")
    job, checkpoints = Job(), Checkpoints(tmp_path, keep=1)
    job.resume(checkpoints, start_afresh=True)
    for step in range(1, 5):
        job.train(1)
        job.save(checkpoints)
        assert old.exists() == (step < 3)


def test_a_copy_or_a_new_name_does_not_escape_suspicion(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    with corechecker.protect(job.model, every=4) as checker:
        shutil.copytree(run(job, checker, checkpoints, 2), tmp_path / "copy")
        run(job, checker, checkpoints, 1).rename(tmp_path / "best")
        job.fail(checker, steps=2)
    assert [trust for _, trust in trusts(tmp_path)] == ["suspect"] * 3


def test_an_adopted_checkpoint_under_another_name_is_not_pruned(tmp_path):
    checkpoints = Checkpoints(tmp_path, keep=1)
    for step in (1, 2, 3):
        (folder := tmp_path / f"step_{step}").mkdir()
        torch.save({}, folder / "weights.pt")
        checkpoints.adopt(folder, step=step, global_batch=4)
        if step == 1:
            folder.rename(tmp_path / "best_step_1")
    assert sorted(path.name for path in tmp_path.iterdir()) == ["best_step_1", "step_3"]


def test_a_rollback_drops_the_faulty_steps_gradients(tmp_path):
    job, checkpoints = Job(), Checkpoints(tmp_path)
    job.save(checkpoints)
    with corechecker.protect(job.model) as checker:
        job.fail(checker)
    job.resume(checkpoints)
    assert job.train(2) == Job().train(2)


def test_modules_whose_names_collide_are_refused(tmp_path):
    one, other = Job(), Job()
    with pytest.raises(ValueError, match=r"parameter named 0\.weight"):
        Checkpoints(tmp_path).save(
            [one.model, other.model], [one.optimizer, other.optimizer], step=0, global_batch=1
        )
    with pytest.raises(ResumeError, match="path=3"):
        one.resume(Checkpoints(tmp_path), path=3)
