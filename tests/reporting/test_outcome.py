"""What the report leads with."""

import json
import re
import shutil
from pathlib import Path

import pytest

from corechecker.record import host_list, journal, reader
from corechecker.reporting import restarts
from corechecker.reporting.summary import summarise
from corechecker.runtime.step_rerun import Suspicion
from tests.recovery.support import command
from tests.reporting.pretended import Pretended
from tests.reporting.support import run

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def job(tmp_path):
    return Pretended(tmp_path)


def outcome(*paths):
    return json.loads(summarise(paths).to_json())["outcome"]


def test_a_recovered_job_says_so_first_and_what_is_left_to_do(job, monkeypatch):
    status, out, _ = command("report", job.recovers().run_dir)
    first, why, checkpoint, gpu, _, step, *_ = out.splitlines()
    assert status == 1
    assert first == (
        "RECOVERED. The job was rolled back after corruption and finished without the faulty GPU, "
        "and its final model can be trusted."
    )
    assert "100% of its matrix FLOPs and 25% of all its ops" in why
    assert checkpoint == f"Last good checkpoint: {job.out}/checkpoint-8 (step 8)."
    assert gpu.startswith("GPU to take out: GPU-a on host node-3 (SM 17 convicted: ")
    clock = r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d UTC"
    assert re.search(rf"\[{clock}\] Step 5: corruption", out)
    assert re.search(rf"Found: {clock}", out)
    monkeypatch.chdir(job.out)
    assert "Wrote" in command(*step.split()[1:])[1]
    told = outcome(job.run_dir)
    assert (told["finished"], told["rolled_back"], told["remove"]) == (True, True, ["GPU-a"])
    assert (told["trust"], told["command"]) == ("checked", step.strip())


def stopped(job, **fields):
    return job.start().train(5, found=True, **fields)


def without_log(job, number):
    logs = sorted(summarise([job.run_dir]).runs, key=lambda run: run.started)
    logs[number].source.unlink()


def second_loop(job):
    batch = {"global_batch": 4, "model_parallel": 1, "folder": str(job.out)}
    return job.note(journal.Training(call=1, step=50, checkpoint="gone", **batch))


# A job, and then: whether it finished, its trust, words of the reason, and the last good step.
JOBS = {
    "healthy": (lambda j: j.start().train(3).end(), True, "checked", "Every step passed", 4),
    "sampled": (lambda j: j.start().train(7, every=4).end(), True, "sampled", "3 of 8 steps", 8),
    "running": (lambda j: j.start().train(3), False, "checked", "Every step", 4),
    "crashed": (lambda j: j.start().train(3).end(9), False, "checked", "Every step", 4),
    "given up": (lambda j: stopped(j).end(75), False, "suspect", "not been rolled back", 4),
    "endured": (lambda j: stopped(j, stops=False).end(), True, "suspect", "step 5", 4),
    "newest save in doubt": (lambda j: stopped(j).mark(4).end(75), False, "suspect", "step 5", 2),
    "from scratch": (
        lambda j: stopped(j).start().train(7, "GPU-b").end(),
        *(True, "checked", "step 5 was caught", 8),
    ),
    "found again": (
        lambda j: stopped(j).start(4).train(7, "GPU-b", found=True).end(75),
        *(False, "suspect", "step 7", 6),
    ),
    "restarted anyway": (
        lambda j: stopped(j).start(resumable=False).train(7, "GPU-b").end(),
        *(True, "unknown", "only if", 8),
    ),
    "resumed within the doubt": (
        lambda j: j.start().train(7, found=True, every=4).start(6).train(7, "GPU-b").end(),
        *(True, "unknown", "only if", 8),
    ),
    "resumed from a suspect save": (
        lambda j: stopped(j).mark(4).start(4).train(7, "GPU-b").end(),
        *(True, "suspect", "checkpoint-4", 8),
    ),
    "resumed on the same GPU": (
        lambda j: stopped(j).start(4).train(7).end(),
        *(True, "unknown", "ran on GPU-a", 8),
    ),
    "a node leaves late": (
        lambda j: stopped(j, nodes=2).start(4).end(75).train(7, "GPU-b").end().end(),
        *(True, "checked", "step 5 was caught", 8),
    ),
    "one node fails": (lambda j: j.start().train(3).end(9).end(), False, "checked", "Every", 4),
    "NaN": (lambda j: j.start().train(3, non_finite=True).end(), True, "unknown", "NaN", 4),
    "a failed check": (
        lambda j: j.start().train(2, checked=False, problems=["no vote"]).end(),
        *(True, "unknown", "1 step could not", 2),
    ),
    "partly": (lambda j: j.start().train(3, partly_checked=True).end(), True, "sampled", "few", 4),
    "an unknown start": (lambda j: j.start(6).train(7).end(), True, "sampled", "at step 6", 8),
    "a second loop's unknown start": (
        lambda j: second_loop(j.start().train(1)).train(3).end(),
        *(True, "sampled", "at step 50", 4),
    ),
    "nothing checked": (lambda j: j.start().end(), True, "unknown", "No log", None),
    "stopped checking": (
        lambda j: j.start().train(3).note(journal.GaveUp(error="OSError")).end(),
        *(True, "unknown", "missing or damaged", 4),
    ),
    "a lost log": (
        lambda j: without_log(j.start().train(3).end(9).start(4).train(7).end(), 0),
        *(True, "unknown", "missing or damaged", 8),
    ),
    "planted, not found": (
        lambda j: j.start(planted=True).train(3).end(),
        *(True, "unknown", "never struck", 4),
    ),
    "planted twice, found once": (
        lambda j: (
            j.start(planted=True, planted_on=["GPU-a", "GPU-b"])
            .train(5, found=True)
            .start(4)
            .train(7, "GPU-b")
            .end()
        ),
        *(True, "unknown", "planted on GPU-b with --inject, but it never struck", 8),
    ),
    "a recovered step": (
        lambda j: j.start().train(3, suspicion=Suspicion(rerun=True, recovered=True)).end(),
        *(True, "sampled", "A rerun recovered 1 step", 4),
    ),
    "the next job": (
        lambda j: j.recovers().start().train(1, "GPU-b").end(),
        *(True, "checked", "Every step passed", 2),
    ),
}


@pytest.mark.parametrize("name", JOBS)
def test_a_model_is_trusted_only_as_far_as_the_record_shows(job, name):
    happen, finished, trust, words, step = JOBS[name]
    happen(job)
    told = outcome(job.run_dir)
    assert (told["finished"], told["trust"], told["checkpoint_step"]) == (finished, trust, step)
    assert words in told["reason"]
    assert ("can be trusted" in told["text"]) == (trust == "checked")


def test_a_job_that_was_given_up_is_the_next_thing_to_do(job):
    out = command("report", stopped(job).end(75).run_dir)[1]
    assert out.startswith("NOT FINISHED. The job did not finish (exit status 75), and its latest")
    assert (
        outcome(job.run_dir)["command"]
        == f"corechecker run --run-dir {job.run_dir} -- YOUR_COMMAND"
    )


def test_a_checkpoint_that_is_cut_short_or_another_jobs_is_not_the_last_good_one(job):
    job.start().train(5).end().save(100, steps_checked=100)
    (job.out / "checkpoint-6/weights").write_text("12")
    assert outcome(job.run_dir)["checkpoint_step"] == 4


def test_a_later_run_with_no_launcher_does_not_get_the_earlier_jobs_outcome(job):
    job.start().train(3).end()
    run(job.run_dir, steps=0)
    assert (outcome(job.run_dir)["finished"], outcome(job.run_dir)["trust"]) == (None, "unknown")
    run(job.run_dir, steps=1)
    assert outcome(job.run_dir)["trust"] == "checked"
    run(job.run_dir, steps=2, faulty=[1])
    assert outcome(job.run_dir)["trust"] == "suspect"
    assert "Take one saved before its step 0 ran" in command("report", job.run_dir)[1]
    run(job.run_dir, steps=1)
    assert outcome(job.run_dir)["trust"] == "unknown"


def test_a_gpu_that_another_job_convicted_bears_only_on_the_jobs_that_used_it(job, monkeypatch):
    monkeypatch.setenv(host_list.VARIABLE, str(job.out.parent / "state"))
    host_list.add(host_list.Listing(device="GPU-z", host="h", reason="SM 3 convicted"))
    status, out, _ = command("report", job.start().train(3).end().run_dir)
    assert (status, out.startswith("MODEL GOOD"), "GPU-z" in out) == (0, True, False)
    host_list.add(host_list.Listing(device="GPU-a", host="h", reason="SM 3 convicted"))
    told = outcome(job.run_dir)
    assert (told["trust"], told["remove"]) == ("unknown", ["GPU-a"])


def test_a_trial_sends_no_real_gpu_out_of_service(job):
    job.start(planted=True).train(5, found=True).start(4, planted=True).train(7, "GPU-b").end()
    out = command("report", job.run_dir)[1]
    assert (outcome(job.run_dir)["remove"], "out of service" in out) == ([], False)
    assert "planted with --inject" in out.splitlines()[3]


def test_the_launcher_also_mentions_a_planted_fault_that_was_not_found(job):
    job.start(planted=True).train(1).end()
    (line,) = restarts.story(journal.read_folder(job.run_dir))
    assert "never struck" in line


def test_a_scans_file_is_a_report_of_its_own_and_vouches_for_no_run(tmp_path, job):
    failed = Path(shutil.copy(FIXTURES / "scan-v1.json", tmp_path))
    status, out, _ = command("report", failed)
    assert (status, out.startswith("GPU FAULTY"), "[77]" in out) == (1, True, True)
    assert "simulated-0 on host node7 (SM 77 convicted" in out
    scan = json.loads(failed.read_text()) | {"faulty_sms": {}}
    scan["devices"][0]["symptoms"] = []
    for verdict, expected, title in (
        ("could not check", 2, "NO VERDICT"),
        ("clean", 0, "SCAN PASSED"),
    ):
        (file := job.run_dir / "scan.json").write_text(json.dumps(scan | {"verdict": verdict}))
        status, out, _ = command("report", file)
        assert (status, out.startswith(title), "never struck" in out) == (expected, True, True)
    status, out, _ = command("report", job.run_dir)  # a job's folder, which has lost its logs
    assert (status, out.startswith("NO VERDICT")) == (2, True)


def test_a_journal_is_read_once(job, monkeypatch):
    job.recovers()
    calls, read = [], journal.read
    monkeypatch.setattr(journal, "read", lambda paths: calls.append(paths) or read(paths))
    assert reader.read([job.run_dir]).journals
    assert len(calls) == 1
