"""deploy/: its linters, and the scripts against stand-ins for Slurm and the GPUs, and Slurm."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer
import yaml

from corechecker import cli
from corechecker.supervisor.launcher import NEEDS_OTHER_GPUS

DEPLOY = Path(__file__).parent.parent / "deploy"
PROLOG, JOB = DEPLOY / "slurm-prolog.sh", DEPLOY / "kubernetes-job.yaml"
BATCH, TRAINING_JOB = DEPLOY / "slurm-train.sbatch", DEPLOY / "kubernetes-train.yaml"
BIN = Path(sys.executable).parent

SCAN = """
echo "$CUDA_VISIBLE_DEVICES $*" >>"${0%/*}/scanned"
case $CUDA_VISIBLE_DEVICES in
1) printf 'map\\nCorruption on GPU-1, SM 7 $(id) * \\033(fp32).\\n'; exit 1 ;;
2) echo 'corechecker: There is no cuda' >&2; exit 2 ;;
3) exec sleep 60 ;;
4) exit 139 ;;
esac
"""


@pytest.fixture
def prolog(tmp_path):
    """Runs it as slurmd does, with no PATH. Returns its status and the arguments of scontrol."""
    folder = tmp_path / "a folder"
    folder.mkdir()

    def run(gpus, scan=SCAN, settings="", **environment):
        scontrol = 'printf "%s\\n" "$@" >"${0%/*}/told"'
        for name, body in ("corechecker", scan), ("scontrol", scontrol):
            (folder / name).write_text(f"#!/bin/bash\n{body}\n")
            (folder / name).chmod(0o755)
        here = shlex.quote(str(folder))
        (folder / "settings").write_text(
            f"PATH={here}:/usr/bin:/bin LOG_DIR={here}/logs TRITON_CACHE_DIR={here}\n{settings}\n"
        )
        environment |= {"CORECHECKER_SETTINGS": folder / "settings", "SLURMD_NODENAME": "node7"}
        environment |= {"SLURM_JOB_ID": "42", "SLURM_JOB_GPUS": gpus} if gpus else {}
        status = subprocess.run([PROLOG], env=environment, capture_output=True).returncode
        return status, lines("told")

    def lines(name):
        return (folder / name).read_text().splitlines() if (folder / name).exists() else []

    run.lines, run.logs = lines, lambda: sorted(folder.glob("logs/*"))
    return run


def test_the_linters_pass():
    subprocess.run([BIN / "shellcheck", PROLOG, BATCH], check=True)
    validate = [BIN / "kubernetes-validate", "--strict", JOB, TRAINING_JOB]
    lint = subprocess.run(validate, capture_output=True)
    assert (lint.returncode, lint.stdout.count(b"passed")) == (0, 2), lint


def test_the_jobs_command_is_one_that_corechecker_takes():
    (container,) = yaml.safe_load(JOB.read_text())["spec"]["template"]["spec"]["containers"]
    assert "command" not in container  # it would replace the image's entrypoint
    program, name, *arguments = container["args"]
    options = (
        typer.main.get_command(cli.make_app()).commands[name].make_context(name, arguments).params
    )
    assert (program, options["as_json"], options["seconds"]) == ("corechecker", True, 60)


def test_a_job_without_gpus_is_not_held_up(prolog):
    assert (prolog(""), prolog.lines("scanned")) == ((0, []), [])


def test_each_of_the_jobs_gpus_is_scanned_and_a_pass_leaves_nothing(prolog):
    assert prolog("0,1", CUDA_VISIBLE_DEVICES="0,MIG-5", settings="SCAN_SECONDS=3") == (0, [])
    assert sorted(prolog.lines("scanned")) == ["0 scan --seconds 3", "MIG-5 scan --seconds 3"]
    assert prolog.logs() == []


@pytest.mark.parametrize(
    ("gpus", "settings", "reason"),
    [
        ("0,1", "", "GPU 1: Corruption on GPU-1, SM 7 $(id) * (fp32). See "),
        ("2,0", "", "GPU 2: corechecker: There is no cuda"),
        ("3", "TIMEOUT_SECONDS=0.2", "GPU 3: Could not check: no verdict in 0.2 seconds."),
        ("4", "", "GPU 4: Could not check: status 139."),
        ("0", "CORECHECKER=/missing/corechecker", "GPU 0: timeout: failed to run"),
    ],
)
def test_anything_but_a_pass_drains_the_node(prolog, gpus, settings, reason):
    status, (*told, given) = prolog(gpus, settings=settings)
    assert (status, told) == (1, ["update", "NodeName=node7", "State=DRAIN"])
    assert given.startswith(f"Reason=corechecker: {reason}")
    (log,) = prolog.logs()
    assert given.endswith(str(log))


@pytest.mark.slow
def test_the_real_scans_verdict_becomes_the_reason(prolog):
    root = shlex.quote(str(DEPLOY.parent))
    command = f'{shlex.quote(sys.executable)} -m corechecker "$@" --device simulated'
    status, told = prolog("0", f"cd {root} && exec {command} --inject sm=77,unit=fp32")
    assert status == 1
    assert "GPU 0: Corruption on simulated-0, SM 77 (fp32)." in told[-1]


def options_of(words):
    program, name, *arguments = words
    assert program == "corechecker"
    return (
        typer.main.get_command(cli.make_app()).commands[name].make_context(name, arguments).params
    )


def test_the_training_job_gets_a_new_pod_only_for_our_status():
    spec = yaml.safe_load(TRAINING_JOB.read_text())["spec"]
    (container,) = spec["template"]["spec"]["containers"]
    options = options_of(container["args"])
    assert list(options["command"]) == ["torchrun", "--nproc-per-node={gpus}", "train.py"]
    assert options["run_dir"].startswith(container["volumeMounts"][0]["mountPath"])
    rules = [rule for rule in spec["podFailurePolicy"]["rules"] if "onExitCodes" in rule]
    codes = {"containerName": container["name"], "values": [NEEDS_OTHER_GPUS]}
    assert {rule["action"]: rule["onExitCodes"] for rule in rules} == {
        "Count": codes | {"operator": "In"},
        "FailJob": codes | {"operator": "NotIn"},
    }


SLURM = {
    "srun": """
shift; worst=0
for node in n1 n2; do
    SLURMD_NODENAME=$node "$@"; status=$?; ((status < worst)) || worst=$status
done
exit $worst""",
    "scontrol": """
case "$1 $2" in
"show hostnames") printf 'n1\\nn2\\n' ;;
"show job") echo "   ReqNodeList=(null) ExcNodeList=$EXCLUDED" ;;
*) echo "$*" >>told; [[ $1 != requeuehold ]] || kill $PPID ;;
esac""",
    "scancel": "",
    "corechecker": 'printf "%s\\n" corechecker "$@" >given; exit "${!SLURMD_NODENAME}"',
}


@pytest.mark.parametrize(
    ("first", "second", "environment", "status", "excluded"),
    [
        (0, 0, {}, 0, None),
        (1, 1, {}, 1, None),
        (143, NEEDS_OTHER_GPUS, {}, 75, "n2"),
        (NEEDS_OTHER_GPUS, NEEDS_OTHER_GPUS, {"EXCLUDED": "n[7-8]"}, 75, "n[7-8],n1,n2"),
        (143, NEEDS_OTHER_GPUS, {"SLURM_RESTART_COUNT": "3"}, 75, None),
    ],
)
def test_the_batch_script_requeues_without_the_node(
    tmp_path, first, second, environment, status, excluded
):
    for name, body in SLURM.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    job = {"SLURM_JOB_ID": "42", "SLURM_JOB_NODELIST": "n[1-2]", "SLURM_JOB_NUM_NODES": "2"}
    job |= {"PATH": f"{tmp_path}:/usr/bin:/bin", "RUN_DIR": "a run", "EXCLUDED": "(null)"}
    job |= {"n1": str(first), "n2": str(second), **environment}
    ended = subprocess.run(["/bin/bash", BATCH, "train.py", "$(a b)"], env=job, cwd=tmp_path)
    told = (tmp_path / "told").read_text().splitlines() if (tmp_path / "told").exists() else None
    requeue = ["requeuehold 42", f"update JobId=42 ExcNodeList={excluded}", "release 42"]
    assert (ended.returncode, told) == (status, excluded and requeue)
    options = options_of((tmp_path / "given").read_text().splitlines())
    assert (options["run_dir"], *options["command"][-2:]) == ("a run", "train.py", "$(a b)")
    assert {"{gpus}", "n1:29400"} < set(options["command"])


SLURM_CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmUser=root
AuthType=auth/none
CredType=cred/none
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
GresTypes=gpu
StateSaveLocation={0}/state
SlurmdSpoolDir={0}/spool-%n
SlurmctldPidFile={0}/slurmctld.pid
SlurmdPidFile={0}/slurmd-%n.pid
SlurmdParameters=config_overrides
ReturnToService=2
KillWait=60
NodeName=n[1-3] NodeHostname=localhost NodeAddr=127.0.0.1 Port=[7001-7003] CPUs=1 Gres=gpu:8
PartitionName=all Nodes=n[1-3] Default=YES
"""

# It runs in namespaces of its own, so nothing else can reach these daemons, and none outlives it.
CLUSTER = """
set -e
ip link set lo up
ip address add 127.0.0.2/8 dev lo # with 127.0.0.1 alone, getaddrinfo finds no IPv4
hostname localhost
for node in n1 n2 n3; do mkdir spool-$node; slurmd -D -N $node 2>$node.log & done
mkdir state; slurmctld -D 2>slurmctld.log &
is() { [[ $(squeue -h -t all -j "$1" -o %T) == "$2" ]]; }
await() { until "$@"; do sleep 0.3; done; }
await scontrol ping

job=$(sbatch --parsable -o saves.txt "$1" saves)
await test -e ready-n1 -a -e ready-n2
scancel "$job"
await is "$job" CANCELLED

job=$(sbatch --parsable -o fails.txt "$1" fails)
until is "$job" COMPLETED || is "$job" FAILED; do
    scontrol update JobId="$job" StartTime=now 2>/dev/null || true # a requeue waits for minutes
    sleep 1
done
scontrol show job "$job" >job.txt
"""

# Each node has one simulated GPU. The rendezvous is not what is tested, so torchrun is a stand-in.
ON_A_NODE = {
    "corechecker": """
number=${SLURMD_NODENAME#n}
exec "$PYTHON" -m corechecker run --simulated "$number-$number" "${@:2}"
""",
    "torchrun": """
case ${*: -1}-${SLURM_RESTART_COUNT:-0}-$SLURMD_NODENAME in
saves-*)
    trap 'echo TERM >>signals-$SLURMD_NODENAME; sleep 5; touch saved-$SLURMD_NODENAME; exit' TERM
    touch ready-$SLURMD_NODENAME
    while :; do sleep 0.2; done ;;
fails-0-n1) exec sleep 900 ;;
fails-0-n2) exec "$PYTHON" "$PRETEND" 1 '[{"found": [{"device": "simulated-2", "nodes": 2}]}]' ;;
*) touch finished-$SLURMD_NODENAME ;;
esac""",
}


@pytest.mark.slow
def test_under_slurm_a_cancelled_job_saves_and_a_faulty_node_is_replaced(tmp_path):
    """It needs root, and Debian's slurmctld, slurmd, slurm-client and iproute2."""
    (tmp_path / "slurm.conf").write_text(SLURM_CONF.format(tmp_path))
    (tmp_path / "gres.conf").write_text(f"Name=gpu File={tmp_path}/gpu[0-7]\n")
    for number in range(8):
        (tmp_path / f"gpu{number}").symlink_to("/dev/null")
    for name, body in ON_A_NODE.items():
        (tmp_path / name).write_text(f"#!/bin/bash\n{body}\n")
        (tmp_path / name).chmod(0o755)
    environment = {
        "PATH": f"{tmp_path}:{os.environ['PATH']}:/usr/sbin",
        "SLURM_CONF": tmp_path / "slurm.conf",
        "PYTHON": sys.executable,
        "PYTHONPATH": DEPLOY.parent,
        "PRETEND": DEPLOY.parent / "tests/supervisor/jobs/pretend.py",
    }
    apart = "unshare", "--net", "--uts", "--pid", "--kill-child", "--mount-proc"
    cluster = [*apart, "bash", "-c", CLUSTER, "cluster", BATCH]
    subprocess.run(cluster, env=environment, cwd=tmp_path, timeout=400, check=True)

    def nodes(prefix):
        return sorted(path.name.removeprefix(prefix) for path in tmp_path.glob(f"{prefix}*"))

    assert nodes("saved-") == ["n1", "n2"]
    assert [(tmp_path / f"signals-{node}").read_text() for node in ("n1", "n2")] == ["TERM\n"] * 2
    assert "Exit status 75" in (tmp_path / "fails.txt").read_text()
    assert nodes("finished-") == ["n1", "n3"]
    told = set((tmp_path / "job.txt").read_text().split())
    assert {"JobState=COMPLETED", "ExcNodeList=n2", "Restarts=1"} <= told
