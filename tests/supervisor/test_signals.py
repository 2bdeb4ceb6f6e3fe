"""Signals, the terminal and exit statuses are as without the launcher."""

import os
import signal
import subprocess

import psutil
import pytest

from tests.supervisor.support import ENVIRONMENT, PYTHON, Launch, alive, until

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
