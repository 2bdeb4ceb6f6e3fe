"""The launcher's decisions, its signals and its flags, with jobs that need no torch."""

import json
import os
import shutil
import signal
import subprocess
import sys
import types
from pathlib import Path

import psutil
import pynvml
import pytest
import typer

from corechecker import cli
from corechecker.options import Keywords
from corechecker.record import journal
from corechecker.reporting.launchers import GPUS, local_ranks
from corechecker.supervisor import commands, gpus, launcher, processes
from corechecker.supervisor.claim import claim
from corechecker.supervisor.settings import SITE, Settings
from tests.recovery.support import command
from tests.supervisor.support import ENVIRONMENT, JOBS, PYTHON, Launch, alive, until

FOUND = {"step": 7, "host": "h", "sms": [], "tied": False, "stops": True, "here": True}
FOUND |= {"node": 0, "nodes": 1}


def on(number, **fields):
    return {"device": f"simulated-{number}", **fields}


@pytest.fixture
def launch(tmp_path, monkeypatch, capfd):
    """Runs jobs/pretend.py. Gives the exit status, and each attempt's count and list of GPUs."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", ENVIRONMENT["PYTHONPATH"])
    monkeypatch.setattr(processes.signal, "signal", lambda *handler: None)

    def scan(self, device, planted, runner):
        run.scanned.append(device)
        verdict = "corruption" if device in run.failing else "clean"
        return journal.Scanned(device=device, verdict=verdict, sms=[])

    def run(devices, *plans, flags=()):
        attempts = tmp_path / "attempts.txt"
        attempts.write_text("")
        job = PYTHON, JOBS / "pretend.py", "{gpus}", json.dumps(plans)
        status, _, run.told = command("run", "--run-dir=r", f"--simulated={devices}", *flags, *job)
        return status, attempts.read_text().splitlines()

    run.scanned, run.failing = [], []
    monkeypatch.setattr(gpus.Gpus, "scan", scan)
    return run


def test_it_uses_fewer_gpus_if_the_batch_does_not_divide(launch):
    assert launch(4, {"batch": 8, "found": [on(1)]}, {"batch": 8}) == (0, ["4 0,1,2,3", "2 0,2"])
    assert launch.scanned == ["simulated-1"]
    assert "Its scan passed, which does not prove it sound." in launch.told
    assert "rolled back to step 4 (checkpoint-4): 3 steps lost." in launch.told
    # That job has finished, so its batch binds no more. Its GPU stays out.
    assert launch(4, {}) == (0, ["3 0,2,3"])
    assert "Step 7" not in launch.told


def test_a_job_that_it_takes_over_gets_the_gpus_that_fit_its_batch(launch):
    flags, misfit = ["--resume", "--exclude=simulated-1"], {"misfit": 8, "status": 1}
    assert launch(4, misfit, {"batch": 8}, flags=flags) == (0, ["3 0,2,3", "2 0,2"])
    assert launch(4, misfit, misfit, flags=flags) == (1, ["3 0,2,3", "2 0,2"])


def test_it_stops_when_no_gpu_is_left_and_goes_on_with_another(launch):
    assert launch(1, {"batch": 8, "found": [on(0)]}) == (75, ["1 0"])
    assert launch(1) == (75, [])
    assert launch(2, {"batch": 8}) == (0, ["1 1"])


def test_it_stops_when_the_model_no_longer_fits(launch):
    assert launch(2, {"batch": 8, "model_parallel": 2, "found": [on(0)]}) == (75, ["2 0,1"])


def test_restarts_are_limited(launch):
    plans = [{"batch": 60, "found": [on(number)], "status": 9} for number in range(6)]
    status, attempts = launch(6, *plans)
    assert (status, attempts[-1], len(attempts)) == (9, "3 3,4,5", 4)
    assert launch(6, plans[4], flags=["--max-restarts=0"]) == (9, ["2 4,5"])


def test_a_script_that_cannot_be_resumed_is_restarted_only_on_request(launch):
    assert launch(3, {"found": [on(0)], "status": 0}) == (1, ["3 0,1,2"])  # it caught the error
    assert launch(3, {"found": [on(1)]}, {}, flags=["--restart-anyway"]) == (0, ["2 1,2", "1 2"])


def test_other_failures_and_findings_that_were_endured_are_not_restarted(launch):
    assert launch(2, {"batch": 8, "status": 42}) == (42, ["2 0,1"])
    assert launch(2, {"batch": 8, "found": [on(0, stops=False)], "status": 0}) == (0, ["2 0,1"])
    assert "corruption on simulated-0" in launch.told


def test_of_ranks_that_are_tied_only_those_that_fail_their_scan_are_left_out(launch):
    tie = {"batch": 6, "found": [on(0, tied=True), on(1, tied=True)]}
    assert launch(2, tie, {}) == (0, ["2 0,1", "2 0,1"])
    launch.failing = ["simulated-1"]
    assert launch(2, tie, {}) == (0, ["2 0,1", "1 0"])


def test_a_job_that_goes_on_after_a_finding_is_stopped(launch, monkeypatch):
    monkeypatch.setattr(launcher, "GRACE", 0)
    assert launch(2, {"batch": 8, "found": [on(0)], "sleep": 9999}, {}) == (0, ["2 0,1", "1 1"])


def test_a_node_goes_on_after_a_finding_elsewhere_even_if_it_comes_back_too_soon(launch):
    elsewhere = {"batch": 12, "found": [on(9, here=False, node=2, nodes=3)]}
    too_soon = {"trains": False, "status": 1}
    assert launch(4, elsewhere, too_soon, {}) == (0, ["4 0,1,2,3", "3 0,1,2", "3 0,1,2"])
    assert launch.scanned == []


def test_a_node_with_a_bad_gpu_leaves_and_stays_out(launch):
    assert launch(4, {"batch": 8, "found": [on(0, nodes=2)]}) == (75, ["4 0,1,2,3"])
    assert launch(4) == (75, [])


def test_a_job_whose_loop_did_not_end_is_not_finished_whatever_its_status(launch, tmp_path):
    assert launch(2, {"batch": 8, "folder": "out", "status": 0})[0] == 0
    assert "its training did not end" in launch.told
    assert journal.loops(journal.current_job(journal.read_folder(tmp_path / "r")))


def test_a_command_that_fails_after_its_training_is_not_started_over(launch, tmp_path):
    assert launch(2, {"batch": 8, "folder": "out", "ends": True, "status": 3})[0] == 3
    assert "The training finished, and then the command failed" in launch.told
    assert journal.loops(journal.current_job(journal.read_folder(tmp_path / "r")))


def test_one_process_keeps_all_its_gpus_whatever_its_batch(launch):
    plan = {"batch": 1, "ranks": 1}
    assert launch(4, plan | {"found": [on(0)]}, plan | {"status": 9})[1][1] == "3 1,2,3"
    assert launch(4, plan) == (0, ["3 1,2,3"])


def test_a_full_disk_hides_no_finding(launch):
    assert launch(2, {"batch": 8, "found": [on(0)], "full": True}, {}) == (0, ["2 0,1", "1 1"])


@pytest.mark.parametrize(
    ("words", "gpus", "fitted"),
    [
        ("torchrun --nproc-per-node 4 t.py", 3, "torchrun --nproc-per-node 3 t.py"),
        ("torchrun --nproc-per-node 2 t.py", 3, None),
        ("python -m torch.distributed.run --nproc_per_node=12 t.py", 2, "=2 t.py"),
        ("bin/accelerate launch --multi_gpu --num_processes 2 t.py", 1, "launch --num_processes 1"),
        ("accelerate launch --multi_gpu --num_processes {gpus} t.py", 2, "gpu --num_processes 2"),
        ("accelerate launch --num_machines 2 --num_processes 8 t.py", 3, None),
        ("accelerate launch t.py --num_processes 8", 3, None),
        ("python t.py --nproc-per-node 4", 3, None),
        ("deepspeed --num_gpus 4 t.py", 3, "deepspeed t.py"),
        ("deepspeed --num_gpus={gpus} t.py", 3, "deepspeed t.py"),
    ],
)
def test_a_launchers_count_is_lowered_to_the_gpus_that_are_left(words, gpus, fitted):
    assert (fitted or words) in " ".join(commands.fitted(words.split(), gpus, lower=True))
    assert commands.fitted(words.split(), 2, lower=False) == words.replace("{gpus}", "2").split()


def test_accelerate_counts_all_machines_and_may_have_its_count_in_a_file():
    words = ["accelerate", "launch", "--num_machines=3", "--num_processes={gpus}", "t.py", "{gpus}"]
    assert commands.fitted(words, 4, lower=False)[3:] == ["--num_processes=12", "t.py", "4"]
    words = ["accelerate", "launch", "t.py"]
    assert commands.fitted(words, 3, lower=True, ranks=4)[2] == "--num_processes=3"
    assert commands.fitted(words, 3, lower=True, ranks=2) == words


@pytest.mark.parametrize(
    ("words", "obstacle"),
    [
        ("torchrun --nproc-per-node 8 t.py --include x", None),
        ("accelerate launch --gpu_ids all t.py", None),
        ("accelerate launch --gpu_ids=0,1 t.py", "--gpu_ids overrules"),
        ("deepspeed --include localhost:0,1 t.py", "--include overrules"),
        ("sh job.sh {gpus}", None),
        ("sh adapts.sh", None),
        ("sh job.sh", "cannot be lowered"),
    ],
)
def test_a_command_that_cannot_be_fitted_is_known(tmp_path, monkeypatch, words, obstacle):
    monkeypatch.chdir(tmp_path)
    Path("adapts.sh").write_text('torchrun --nproc-per-node "$CORECHECKER_GPUS" t.py')
    Path("job.sh").write_text("torchrun --nproc-per-node 8 t.py")
    said = commands.obstacle(words.split())
    assert obstacle in said if obstacle else said is None


def test_that_is_said_once_as_a_job_of_several_ranks_starts(launch, monkeypatch):
    monkeypatch.setattr(commands, "obstacle", lambda command: "a reason.")
    for ranks in 1, 2:
        launch(2, {"ranks": ranks})
        assert launch.told.count("on fewer GPUs: a reason.") == ranks - 1


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({"LOCAL_WORLD_SIZE": "2", GPUS: "8"}, 2),
        ({"LOCAL_SIZE": "4"}, 4),
        ({GPUS: "8"}, 8),
        ({GPUS: "0"}, 16),
    ],
    ids=["torchrun", "deepspeed", "lightning", "no GPU"],
)
def test_the_ranks_of_a_node_are_counted_under_any_launcher(monkeypatch, variables, ranks):
    monkeypatch.setattr(os, "environ", variables)
    assert (local_ranks(16), local_ranks(1)) == (ranks, 1)


def test_after_a_finding_a_job_may_clean_up_and_may_not_train_on(launch, tmp_path):
    assert launcher.GRACE >= 600
    plan = {"batch": 8, "found": [on(0)], "sleep": 1, "status": 7}
    assert launch(2, plan, flags=["--max-restarts=0"])[0] == 7
    plan |= {"found": [on(1)], "trains_on": True, "sleep": 9999}
    assert launch(3, plan, flags=["--max-restarts=0"])[0] == 128 + signal.SIGTERM


def test_following_a_journal_reads_each_line_once_whatever_befalls_the_file(tmp_path):
    tail = journal.JournalTail(path := journal.create(tmp_path))
    entries = [journal.Opened(ranks=ranks) for ranks in range(30)]
    journal.append(path, *entries[:10])
    with path.open("ab", buffering=0) as file:
        file.write((line := journal.encode(entries[10]))[:9])
        assert tail.take() == entries[:10]
        file.write(line[9:])
    assert (tail.take(), tail.take()) == (entries[10:11], [])
    path.unlink()
    assert tail.take() == []
    journal.append(path, *entries[11:])
    assert tail.take() == entries[11:]


def test_a_second_launcher_neither_joins_nor_ends_the_job_in_its_folder(launch, tmp_path):
    folder, lock = claim(first := tmp_path / "r", 0)
    journal.append(journal.create(folder), found := journal.Found(**FOUND | on(0)))
    with lock:
        assert launch(2, {}) == (0, ["1 1"])  # the first one's GPU stays out
    assert f"give --run-dir {first}/job-2" in launch.told
    assert journal.current_job(journal.read_folder(first)) == [found]


def test_the_tasks_of_an_array_get_a_run_folder_each(launch, tmp_path, monkeypatch):
    for task in "121":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        assert command("run", "true")[0] == 0
    assert len(list(tmp_path.glob("corechecker-run-*"))) == 2


def test_a_record_that_cannot_be_read_is_mentioned_and_stops_no_job(launch, tmp_path):
    (tmp_path / "r").mkdir()
    (tmp_path / "r/events-0-rank0.jsonl").write_text('{"format":"corechecker-events","version":9}')
    os.mkfifo(tmp_path / "r/events-1-rank0.jsonl")
    assert launch(2, {"batch": 8, "found": [on(0)]}, {}) == (0, ["2 0,1", "1 1"])
    assert launch.told.count("a finding may have been lost") == 2


def test_a_gpu_can_be_left_out_by_hand_and_names_stay_text(launch):
    plan = {"found": [on(0, host="a\x1b[2J")]}
    assert launch(3, plan, flags=["--exclude=simulated-1"]) == (1, ["2 0,2"])
    assert "(host a\\x1b[2J)" in launch.told


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "There is no command"),
        ("-- no-such-program", "'no-such-program' is not a program"),
        ("--every=0 touch started", "every must be an integer of 1 or more"),
        ("--every=2 --budget=0.1 touch started", "not both"),
        ("--on-fault=ignore touch started", "on_fault must be"),
        ("--evry=2 touch started", "No such option"),
        ("--max-restarts=-1 touch started", "max-restarts"),
        ("--simulated=0 touch started", "--simulated takes"),
        ("--exclude=1 touch started", "--exclude takes"),
        ("touch started {gpus}", "give --simulated N"),
        ("--inject=bit=3 touch started", "sm must be"),
        ("--inject=sm=132 touch started", "has 132 SMs"),
        ("--inject=sm=1,from_step=-1 touch started", "counts from 0"),
        ("--simulated=2 --inject=sm=1,device=2 touch started", "there is no device 2"),
        ("--run-dir=/dev/null/run touch started", "Not a directory"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, monkeypatch, words, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, _, errors = command("run", *words.split())
    assert (status, complaint in errors, list(tmp_path.iterdir())) == (2, True, []), errors


def test_each_option_of_protect_that_is_plain_data_is_a_flag():
    flags = {each.name for each in typer.main.get_command(cli.make_app()).commands["run"].params}
    assert set(Keywords.__annotations__) - flags == {"on_finding", "process_group"}


@pytest.mark.parametrize(
    ("visible", "number"), [(None, 4), ("", 0), ("2,0", 2), ("1,7,2", 1), ("GPU-a, MIG-b", 2)]
)
def test_gpus_are_counted_as_cuda_does_and_left_out_by_index(monkeypatch, visible, number):
    """NVML and CUDA are stand-ins."""
    for name, answer in ("nvmlInit", 0), ("nvmlShutdown", 0), ("nvmlDeviceGetCount", 4):
        monkeypatch.setattr(pynvml, name, lambda answer=answer: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    if visible is not None:
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible)
    said = types.SimpleNamespace(stdout='hello\n{"GPU-a": "GPU-a", "GPU-b": "MIG-b"}\n')
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: said)
    found = gpus.Gpus(None)
    assert (found.count, found.environment(None)) == (number, {})
    if number:
        assert found.environment(["GPU-b"]) == {"CUDA_VISIBLE_DEVICES": "MIG-b"}
        first = (visible or "0").partition(",")[0]  # a UUID only if the user gave one
        assert found.environment(["GPU-a"]) == {"CUDA_VISIBLE_DEVICES": first}


def test_cuda_is_asked_how_many_mig_instances_it_shows(monkeypatch):
    """One card has two. NVML and CUDA are stand-ins."""
    answers = {"nvmlInit": 0, "nvmlShutdown": 0, "nvmlDeviceGetCount": 1}
    answers |= {"nvmlDeviceGetHandleByIndex": 0, "nvmlDeviceGetMigMode": [1, 1]}
    for name, answer in answers.items():
        monkeypatch.setattr(pynvml, name, lambda *_, answer=answer: answer)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    said = types.SimpleNamespace(stdout='{"GPU-a": "MIG-a", "GPU-b": "MIG-b"}')
    monkeypatch.setattr(subprocess, "run", lambda *args, **kwargs: said)
    assert gpus.Gpus(None).count == 2
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "MIG-a,MIG-b")
    said.stdout = '{"GPU-a": "MIG-a"}'  # an older driver shows a process only one
    assert gpus.Gpus(None).count == 1


def test_it_starts_without_torch_and_says_when_nothing_was_checked(tmp_path):
    prefix = PYTHON, "-X", "importtime", "-m", "corechecker", "run"
    flags = "--every=2", "--simulated=2", "--inject=sm=1"
    job = Launch(tmp_path, *flags, "sh", "-c", "exit 42", prefix=prefix).ends(42)
    imported = {line.rpartition("|")[2].strip() for line in job.output.splitlines()}
    assert "typer" in imported
    assert not {"torch", "numpy"} & imported
    assert "NOTHING WAS CHECKED" in job.output


FAMILY = """
trap 'echo USR1 >>got' USR1
trap 'exit 33' INT
setsid sh -c 'touch ready; exec sleep 9999' &
while :; do sleep 0.1; done
"""


@pytest.mark.parametrize(
    ("number", "status"), [(signal.SIGINT, 33), (signal.SIGTERM, 143), (signal.SIGKILL, -9)]
)
def test_signals_are_passed_on_and_no_child_is_left(tmp_path, number, status):
    before = signal.signal(signal.SIGINT, signal.default_int_handler)  # CI may have it ignored
    job = Launch(tmp_path, "sh", "-c", FAMILY)
    signal.signal(signal.SIGINT, before)
    family = job.once((tmp_path / "ready").exists)
    job.process.send_signal(signal.SIGUSR1)
    job.once((tmp_path / "got").exists)
    os.killpg(job.process.pid, number)  # as a terminal does
    job.ends(status)
    if number == signal.SIGKILL:
        until(lambda: not alive(family))
    assert (len(family) > 2, alive(family)) == (True, [])


SAVING = """
import pathlib, signal, time
got = []
signal.signal(signal.SIGTERM, lambda *_: got.append(1))
pathlib.Path("ready").touch()
while not got:
    time.sleep(0.01)
time.sleep(3)
pathlib.Path("saved").write_text(str(len(got)))
"""


@pytest.mark.parametrize("to_all", [False, True], ids=["launcher", "every process"])
def test_a_script_under_a_shell_gets_sigterm_once_and_time_to_save(tmp_path, to_all):
    job = Launch(tmp_path, "sh", "-c", '"$0" -c "$1"; echo ended', PYTHON, SAVING)
    family = job.once((tmp_path / "ready").exists)
    for process in (*family[::-1] * to_all, job.process):
        process.terminate()
    assert "waiting for what the command left running: 'python" in job.ends(143).output
    assert (tmp_path / "saved").read_text() == "1"


PROMPTING = """
import os, pathlib, signal, time
got = []
signal.signal(signal.SIGINT, lambda *_: got.append(1))
pathlib.Path("pid").write_text(str(os.getpid()))
pathlib.Path("answer").write_text(open("/dev/tty").readline())
for count in 1, 2:
    while len(got) < count:
        time.sleep(0.01)
    time.sleep(1)  # a copy of the signal would come by now
    pathlib.Path(f"interrupted-{count}").write_text(str(len(got)))
"""


def test_at_a_terminal_ctrl_z_and_a_prompt_work_and_each_ctrl_c_arrives_once(tmp_path):
    (tmp_path / "job.py").write_text(PROMPTING)
    keyboard, terminal = os.openpty()
    bash = "env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "--noediting", "-i"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), terminal)
    environment = os.environ | ENVIRONMENT | {"HISTFILE": "/dev/null"}
    shell = subprocess.Popen(bash, cwd=tmp_path, env=environment, **streams)

    def type_until(keys, name):
        os.write(keyboard, keys.encode())
        until(lambda: (tmp_path / name).exists() and (tmp_path / name).read_text(), 60)
        return (tmp_path / name).read_text()

    try:
        job = psutil.Process(
            int(type_until(f"{PYTHON} -m corechecker run {PYTHON} job.py\n", "pid"))
        )
        assert type_until("a password\n", "answer") == "a password\n"
        os.write(keyboard, b"\x1a")
        until(lambda: job.status() == psutil.STATUS_STOPPED, 60)
        assert "Stopped" in type_until("jobs >jobs; fg; echo $? >status\n", "jobs")
        until(lambda: job.status() != psutil.STATUS_STOPPED, 60)
        assert [type_until("\x03", f"interrupted-{count}") for count in (1, 2)] == ["1", "2"]
        assert type_until("", "status") == "0\n"
    finally:
        for process in [*psutil.Process(shell.pid).children(), shell]:
            process.kill()
        shell.wait()
        os.close(keyboard)
        os.close(terminal)


def test_a_script_that_kills_its_own_group_does_not_interrupt_the_launcher(tmp_path):
    job = Launch(tmp_path, "sh", "-c", "trap : TERM; kill 0; sleep 1").ends(0)
    assert "The job finished." in job.story


def test_a_status_is_kept_under_a_parent_that_ignores_sigchld(tmp_path):
    prefix = "env", "--ignore-signal=CHLD", PYTHON, "-m", "corechecker", "run"
    Launch(tmp_path, "sh", "-c", "exit 3", prefix=prefix).ends(3)


def test_a_python_that_does_not_train_loads_nothing_and_runs_the_users_sitecustomize(tmp_path):
    (tmp_path / "sitecustomize.py").write_text("MINE = True\n")
    script = (
        "import sys, sitecustomize; assert sitecustomize.MINE; "
        "assert not [x for x in [*sys.modules, *sys.path] if x.startswith('corechecker') "
        "or x.endswith('supervisor/site')]"
    )
    path = os.pathsep.join([str(tmp_path), ENVIRONMENT["PYTHONPATH"]])
    Launch(tmp_path, PYTHON, "-c", script, PYTHONPATH=path).ends(0)


def test_importing_torch_loads_no_checker_and_too_many_ranks_are_refused(tmp_path):
    script = (
        "import os, sys, torch; from corechecker.supervisor import attach; "
        "assert hasattr(torch.optim.Optimizer.__init__, '__wrapped__'); "
        "assert 'corechecker.checker' not in sys.modules; "
        "os.environ['LOCAL_WORLD_SIZE'] = '3'; attach.imported(torch)"
    )
    job = Launch(tmp_path, "--simulated=2", PYTHON, "-c", script).ends(1)
    assert "starts 3 ranks on this node, which has GPUs for 2" in job.output


def test_the_pth_file_reaches_a_python_whose_path_was_reset(tmp_path):
    """It has a torch and no corechecker, so that it says when it was reached."""
    subprocess.run([PYTHON, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = Path(tmp_path).glob(f"lib/python3.{sys.version_info.minor}/site-packages")
    shutil.copy(SITE / "corechecker.pth", packages)
    (packages / "torch.py").touch()
    inside = Settings(run_dir="r", options={}, planted=[], resume=False).environment()
    for environment in {}, inside | {"PYTHONPATH": "elsewhere"}:
        python = [tmp_path / "bin/python", "-c", "import torch"]
        ended = subprocess.run(python, env=environment, cwd=tmp_path, capture_output=True)
        assert (ended.returncode, b"is NOT protected" in ended.stderr) == (0, bool(environment))
