"""Real jobs under the launcher, from a planted fault to their end."""

import json
import os
import runpy
import socket
from collections import defaultdict
from pathlib import Path

import pytest
import torch

from corechecker.record import journal
from corechecker.record.jobs import stops as stops_in
from corechecker.reporting.summary import summarise
from tests.supervisor.jobs import resuming, trainer
from tests.supervisor.support import JOBS, PYTHON, TORCHRUN, Launch, alive, until


def fault(device, step):
    return f"--inject=sm=17,bit=28,device={device},from_step={step}"


@pytest.fixture(scope="module")
def healthy(tmp_path_factory):
    """The folder and the weights of the Trainer script, with no corechecker and no fault."""
    job = trainer.make(str(folder := tmp_path_factory.mktemp("healthy")), 12)
    job.train()
    return folder, job.model.state_dict()


def samples(folder, ranks):
    by_step = defaultdict(list)
    for size, step, seen in map(json.loads, (folder / "samples.jsonl").read_text().splitlines()):
        by_step[step] += seen * (size == ranks)
    return {step: sorted(seen) for step, seen in by_step.items() if seen}


def assert_same(path, weights):
    torch.testing.assert_close(torch.load(path), weights, rtol=0, atol=1e-6)


def test_a_trainer_on_three_ranks_finishes_on_two(tmp_path, healthy):
    command = TORCHRUN, "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node", "3"
    flags = "--run-dir=run", "--simulated=3", fault(1, 5)
    job = Launch(tmp_path, *flags, "--", *command, JOBS / "trainer.py", "out", 4).ends(0)

    assert_same(tmp_path / "out/weights.pt", healthy[1])
    before, after = samples(tmp_path / "out", 3), samples(tmp_path / "out", 2)
    assert (sorted(before), sorted(after)) == ([0, 1, 2, 3, 4, 5], [4, 5, 6, 7])
    assert before | after == samples(healthy[0], 1)
    assert "a micro-batch of 3 and an accumulation of 2" in job.output
    for words in (
        f"Step 5: corruption on simulated-1 (host {socket.gethostname()}); SM 17 is convicted.",
        "Its scan failed too, on SM 17.",
        f"Restarted on 2 ranks, and rolled back to step 4 ({tmp_path}/out/checkpoint-4): 1 step",
        "The job finished. Exit status 0.",
    ):
        assert words in job.story
    summary = summarise([tmp_path / "run"])
    assert summary.faulty_sms == {"simulated-1": [17]}
    assert (summary.outcome.title, summary.outcome.trust) == ("Recovered", "checked")
    assert (summary.outcome.checkpoint.step, [*summary.gpus[0].scans.values()]) == (8, ["failed"])
    assert {gpu.device: gpu.ranks for gpu in summary.gpus}["simulated-2"] == {1, 2}


def test_an_early_fault_a_second_one_and_a_killed_launcher_end_well(tmp_path, healthy):
    """The output folder already holds a checkpoint of another job, which must not be taken."""
    from corechecker.hf_patches import CoreCheckerCallback

    other = trainer.make(str(tmp_path / "out"), 12, callbacks=[CoreCheckerCallback()])
    other.args.max_steps, other.args.learning_rate = 3, 0.1
    other.train()
    flags = "--run-dir=run", "--simulated=3", fault(0, 1), fault(1, 5)
    words = *flags, "--", PYTHON, JOBS / "trainer.py", "out", 12

    killed = Launch(tmp_path, *words, HANG_IN_STEP="7")
    processes = killed.once((tmp_path / "out/hanging").exists)
    killed.process.kill()
    until(lambda: not alive(processes))
    assert "starts from scratch: no checkpoint" in killed.output

    job = Launch(tmp_path, *words).ends(0)
    assert "leaving out simulated-0, simulated-1" in job.output
    assert "resumes at step 6" in job.output
    assert_same(tmp_path / "out/weights.pt", healthy[1])
    stops = stops_in(journal.read_folder(tmp_path / "run"))
    told = [(*stop.found, stop.step, stop.resumed.step, stop.lost_steps) for stop in stops]
    assert told == [("simulated-0", 1, 0, 1), ("simulated-1", 5, 4, 1)]
    assert "from scratch, as no checkpoint could be trusted: 1 step lost" in job.story


def test_a_plain_loop_stops_before_the_faulty_update(tmp_path, monkeypatch):
    (tmp_path / "job.sh").write_text('#!/bin/sh\n"$@" || exit 7\n')
    (tmp_path / "job.sh").chmod(0o755)
    flags = "--run-dir=run", "--simulated=2", fault(0, 5), "--twins=0"
    job = Launch(tmp_path, *flags, "--", "./job.sh", PYTHON, JOBS / "plain.py").ends(7)
    assert "updated 4" in job.output
    assert "updated 5" not in job.output
    assert "corechecker cannot resume this script" in job.story
    (run,) = summarise([tmp_path / "run"]).runs
    assert (run.steps_checked, run.first_finding_step, run.options["twins"]) == (6, 5, 0)

    stopped = torch.load(tmp_path / "weights.pt")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(torch.utils.data, "DataLoader", lambda rows, **_: rows.split(1056)[:5])
    runpy.run_path(str(JOBS / "plain.py"))
    assert_same("weights.pt", stopped)


def test_a_job_that_chooses_a_gpu_that_is_left_out_takes_no_step(tmp_path):
    command = "env", "CORECHECKER_SIMULATED_DEVICES=0", PYTHON, JOBS / "plain.py"
    job = Launch(tmp_path, "--simulated=2", "--exclude=simulated-0", *command).ends(1)
    assert "has chosen simulated-0, which is left out" in job.output
    assert "updated" not in job.output


def test_without_the_launcher_the_error_and_the_report_give_the_command(tmp_path, healthy):
    words = PYTHON, JOBS / "edited.py", "out", 12
    error = Launch(tmp_path, *words, prefix=()).ends(1).output.splitlines()[-1].strip()
    logged = error.partition(" && ")[2].partition(" -- ")[0] + " -- YOUR_COMMAND"
    assert logged in [command for _, command in summarise([tmp_path / "run"]).advice()]
    path = f"{Path(PYTHON).parent}:{os.environ['PATH']}"
    job = Launch(tmp_path, "sh", "-c", error, prefix=(), PATH=path).ends(0)
    assert "resumes at step 4" in job.output
    assert_same(tmp_path / "out/weights.pt", healthy[1])


def test_two_nodes_become_one(tmp_path):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    # The first round waits for both nodes, and the second for no more than one.
    script = (
        'if [ -e "$0" ]; then nodes=1:2; else nodes=2:2; fi; touch "$0"; '
        'exec "$1" --nnodes $nodes --nproc-per-node "$CORECHECKER_GPUS" --local-addr 127.0.0.1 '
        f"--rdzv-backend c10d --rdzv-id job --rdzv-endpoint 127.0.0.1:{port} "
        '--rdzv-conf "last_call_timeout=1,read_timeout=300,is_host=$2" "$3"'
    )

    def node(number, *flags):
        command = "sh", "-c", script, f"met-{number}", TORCHRUN, 1 - number, JOBS / "resuming.py"
        return Launch(tmp_path, "--run-dir=run", f"--simulated={number}-{number}", *flags, *command)

    stays, leaves = node(0), node(1, fault(1, 5))
    try:
        assert "This node leaves the job" in leaves.ends(75).story
        assert "Restarted on 1 rank, and rolled back to step 4" in stays.ends(0).story
    finally:
        stays.process.kill()
    assert "Step 5: corruption on simulated-1" in stays.story
    assert_same(tmp_path / "weights.pt", resuming.train(tmp_path / "healthy"))


@pytest.mark.slow
def test_accelerate_launch_on_one_gpu_and_then_on_another(tmp_path, healthy):
    accelerate = PYTHON, "-m", "accelerate.commands.launch", "--cpu", "--num_processes={gpus}"
    command = "--", *accelerate, JOBS / "trainer.py", "out", 12
    Launch(tmp_path, "--simulated=1", fault(0, 5), *command).ends(75)
    assert "rolled back to step 4" in Launch(tmp_path, "--simulated=1-1", *command).ends(0).story
    assert_same(tmp_path / "out/weights.pt", healthy[1])


def free_port():
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        return free.getsockname()[1]


STANDALONE = TORCHRUN, "--standalone", "--local-addr=127.0.0.1"


@pytest.mark.slow
@pytest.mark.parametrize(
    "command",
    [
        (PYTHON, JOBS / "lit.py", "lightning.pytorch"),
        (*STANDALONE, "--nproc-per-node=2", JOBS / "accelerated.py"),
    ],
    ids=["lightning", "accelerate"],
)
def test_a_job_on_two_ranks_finishes_on_one_with_the_same_samples_and_weights(tmp_path, command):
    """The fault comes just after a save, which has replaced the last sound checkpoint."""
    (alone := tmp_path / "alone").mkdir()
    Launch(alone, *command, prefix=(), MASTER_ADDR="127.0.0.1").ends(0)
    flags = "--run-dir=run", "--simulated=2", fault(1, 4), "--"
    job = Launch(tmp_path, *flags, *command, MASTER_ADDR="127.0.0.1").ends(0)
    assert "Restarted on 1 rank, and rolled back to step 2" in job.story
    assert "keeps the global batch at 4" in job.output
    assert "cannot keep" not in job.output
    before, after = samples(tmp_path, 2), samples(tmp_path, 1)
    assert (max(before), min(after), before | after) == (4, 2, samples(alone, 2))
    assert_same(tmp_path / "weights.pt", torch.load(alone / "weights.pt"))
    assert "The job finished." in job.story


STALE = """
import os, torch.distributed as dist
dist.init_process_group("gloo")
store = dist.group.WORLD.get_group_store()
print("stale" if store.check(["address"]) else "fresh", flush=True)
store.set("address", "of a worker that is about to die")
os._exit(os.environ["TORCHELASTIC_RESTART_COUNT"] == "0")
"""


@pytest.mark.slow
def test_workers_that_torchrun_restarts_find_no_address_of_their_forerunners(tmp_path):
    (tmp_path / "job.py").write_text(STALE)
    command = *STANDALONE, "--max-restarts=1", "job.py"
    assert "stale" in Launch(tmp_path, *command, prefix=()).ends(0).output.split()
    assert Launch(tmp_path, *command).ends(0).output.split().count("fresh") == 2


@pytest.mark.slow
def test_a_spare_node_replaces_the_faulty_one_though_torchrun_restarts_too(tmp_path):
    port = free_port()

    def node(number, *flags):
        command = (
            f"{TORCHRUN} --nnodes=2:2 --nproc-per-node=1 --max-restarts=3 --local-addr=127.0.0.1 "
            f"--rdzv-backend=c10d --rdzv-id=job --rdzv-endpoint=127.0.0.1:{port} "
            f"--rdzv-conf=last_call_timeout=1,read_timeout=300,is_host={int(not number)}"
        )
        flags = "--run-dir=run", f"--simulated={number}-{number}", *flags
        return Launch(tmp_path, *flags, *command.split(), JOBS / "resuming.py")

    nodes = [node(0), node(1, fault(1, 5))]
    try:
        nodes[1].ends(75)
        nodes.append(node(2))
        assert "rolled back to step 4" in nodes[0].ends(0).story
        nodes[2].ends(0)
    finally:
        for each in nodes:
            each.process.kill()
    assert_same(tmp_path / "weights.pt", resuming.train(tmp_path / "healthy"))
