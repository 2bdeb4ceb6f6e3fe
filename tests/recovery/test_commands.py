"""``corechecker checkpoints`` and ``devices``, the example, and the benchmark."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed.checkpoint as dcp

from corechecker.record import manifest, markers
from corechecker.recovery import Checkpoints
from corechecker.reporting.messages import scan_command
from tests.recovery.support import Job, command, flip, trusts

EXAMPLE = Path(__file__).parents[2] / "examples" / "recover.py"


# The same torchrun, whose ranks are forked with torch imported: that is most of their time.
FORKING = [
    "-c",
    "import gc, torch._inductor.compile_fx, torch.distributed.fsdp, torch.distributed.run as run, "
    "corechecker.recovery; gc.freeze(); run.main()",
    "--run-path",
    "--start-method=fork",
]
PLAIN = ["-m", "torch.distributed.run"]


def torchrun(how, ranks, *arguments):
    launch = [sys.executable, *how, f"--nproc-per-node={ranks}"]
    local = ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]
    return subprocess.run(
        [*launch, *local, EXAMPLE, *map(str, arguments)],
        env=os.environ
        | {
            "PYTHONPATH": str(EXAMPLE.parents[1]),
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        },
        capture_output=True,
        text=True,
        timeout=900,
    )


def losses(run):
    return {
        int(step): float(loss) for step, loss in re.findall(r"step (\d+): loss (.*)", run.stdout)
    }


@pytest.mark.parametrize("how", [FORKING, pytest.param(PLAIN, marks=pytest.mark.slow)])
def test_four_ranks_stop_at_a_fault_and_three_finish(tmp_path, how):
    checkpoints = tmp_path / "checkpoints"
    first = torchrun(how, 4, tmp_path, "--start-afresh", "--faulty-rank", 2)
    assert first.returncode == 1
    assert all(f"Rank {rank} stops." in first.stderr for rank in range(4)), first.stderr
    assert trusts(checkpoints) == [(4, "sampled"), (6, "suspect"), (8, "suspect")]
    for source in (tmp_path, checkpoints, tmp_path / "run"):
        assert command("devices", "--healthy", "--simulated", 4, source)[:2] == (0, "0,1,3\n")
    status, out, _ = command("checkpoints", checkpoints, "--world-size", 3)
    assert status == 1
    assert "step-00000004.\nOn 3 ranks with TP=1 and PP=1 it would work" in out

    second = torchrun(how, 3, tmp_path)
    assert second.returncode == 0, second.stderr
    assert list(losses(second)) == list(range(4, 12))
    assert losses(second)[4] == pytest.approx(losses(first)[4], abs=2e-5)
    assert losses(second)[11] < losses(second)[4]
    assert trusts(checkpoints)[-1] == (12, "sampled")


def test_the_table_and_whether_a_resume_would_work(tmp_path):
    job = Job()
    job.model.config = SimpleNamespace(num_attention_heads=12, num_key_value_heads=4)
    job.save(Checkpoints(tmp_path), global_batch=24).rename(tmp_path / "[red]\x1b[2J")
    status, out, _ = command("checkpoints", tmp_path)
    assert status == 0
    assert re.search(r"\[red\]\\x1b\[2J +torch +0 +24 +1 +unknown +whole", out)
    assert "unverified" in command("checkpoints", tmp_path, "--quick")[1]
    for options, expected, text in [
        (["--world-size", 8, "--tp", 2], 0, "micro-batch of 6 and an accumulation of 1"),
        (["--world-size", 5], 2, "nearest world sizes that fit are 4 and 6"),
        (["--world-size", 7, "--tp", 2], 2, "nearest world sizes that fit are 6 and 8"),
        (["--world-size", 3, "--tp", 3], 2, "nearest TPs that fit are 2 and 4"),
        (["--world-size", 2, "--pp", 2], 2, "may or may not work"),
    ]:
        status, out, _ = command("checkpoints", tmp_path, *options)
        assert (status, text in out) == (expected, True), out


def test_no_checkpoint_is_not_clean(tmp_path):
    assert command("checkpoints", tmp_path)[0] == 2
    assert command("checkpoints", tmp_path / "nowhere", "--json")[:2] == (2, "")


def shorten(path):
    os.truncate(path, 100)


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("harm", [None, flip, shorten, Path.unlink])
def test_another_programs_distributed_checkpoint(tmp_path, harm):
    dcp.save({"weight": torch.randn(9000), "epoch": 3}, checkpoint_id=tmp_path / "ckpt_7")
    if harm:
        harm(tmp_path / "ckpt_7" / "__0_0.distcp")
    status, out, _ = command("checkpoints", tmp_path, "--json")
    (row,) = json.loads(out)["checkpoints"]
    assert (row["step"], row["trust"]) == (7, "unknown")
    assert (status, row["integrity"]) == ((1, "damaged") if harm else (0, "unverified"))
    assert not harm or "__0_0.distcp" in row["problem"]


def test_listing_calls_nothing_that_a_pickle_names(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    for name in ("a/.metadata", "b/common.pt", "checkpoint-1/training_args.bin"):
        (tmp_path / name).parent.mkdir()
        (tmp_path / name).write_bytes(pickle.dumps(MakesAFolder()))
    rows = json.loads(command("checkpoints", tmp_path, "--json")[1])["checkpoints"]
    assert sorted(row["kind"] for row in rows) == ["megatron", "torch", "trainer"]
    assert not (tmp_path / "made").exists()


def test_healthy_gpus_go_by_uuid(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(
        torch.cuda, "get_device_properties", lambda i: SimpleNamespace(uuid="abc"[i], name="H100")
    )
    note = tmp_path / manifest.NOTES.replace("*", "0")
    note.write_bytes(
        manifest.FindingNote(devices={"GPU-b": [17], "GPU-z": []}, suspect_after=None).encode()
    )
    status, out, errors = command("devices", "--healthy", tmp_path)
    assert (status, out) == (0, "GPU-a,GPU-c\n")
    assert "GPU-b: SM 17 convicted" in errors
    assert "GPU-z is not visible here" in errors
    assert command("devices", tmp_path)[0] == 1
    assert "unknown" in command("devices")[1]
    note.write_bytes(
        manifest.FindingNote(
            devices={f"GPU-{each}": [] for each in "abc"}, suspect_after=None
        ).encode()
    )
    assert command("devices", "--healthy", tmp_path)[:2] == (1, "")


def test_a_mig_instance_is_given_to_cuda_as_one(tmp_path, monkeypatch):
    instance = SimpleNamespace(uuid="a", name="NVIDIA H100 80GB HBM3 MIG 1g.10gb")
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda i: instance)
    note = tmp_path / manifest.NOTES.replace("*", "0")
    note.write_bytes(manifest.FindingNote(devices={"GPU-z": []}, suspect_after=None).encode())
    assert command("devices", "--healthy", tmp_path)[:2] == (0, "MIG-a\n")
    assert scan_command("GPU-a") == "CUDA_VISIBLE_DEVICES=MIG-a corechecker scan"


def test_a_scan_names_gpus_too(tmp_path):
    options = ["--device", "simulated", "--seconds", 0, "--inject", "sm=77,unit=fp32", "--json"]
    (scan := tmp_path / "scan.out").write_text(command("scan", *options)[1], encoding="utf-16")
    assert command("devices", "--healthy", "--simulated", 2, scan)[:2] == (0, "1\n")
    fields = json.loads(scan.read_bytes())
    (tmp_path / "sorted.json").write_text(json.dumps(fields, sort_keys=True))
    assert command("devices", "--healthy", "--simulated", 2, tmp_path)[:2] == (0, "1\n")
    scan.write_text(json.dumps(fields | {"simulated": False}))
    assert "planted" in command("devices", "--healthy", "--simulated", 2, scan)[2]


def test_no_value_is_printed_without_a_sound_source(tmp_path):
    (tmp_path / "empty").mkdir()
    saved = Job().save(Checkpoints(tmp_path / "unwatched"))
    markers.mark_suspect(shutil.copytree(saved, tmp_path / "moved" / "one"), "a finding")
    (tmp_path / "torn").mkdir()
    (tmp_path / "torn" / manifest.NOTES.replace("*", "0")).write_text("{")
    (tmp_path / "scan.json").write_text('{"format": "corechecker-scan", "version": 1, "verd')
    for sources in ([], [tmp_path / "nowhere"], *([path] for path in tmp_path.iterdir())):
        status, out, errors = command("devices", "--healthy", "--simulated", 2, *sources)
        assert (status, out) == (2, ""), sources
        assert "Traceback" not in errors


@pytest.mark.parametrize("name", ["~no-such-user/x", "x" * 300])
def test_a_name_that_cannot_be_a_folder_is_explained(name):
    for arguments in (["checkpoints"], ["devices", "--healthy", "--simulated", 2], ["report"]):
        status, _, errors = command(*arguments, name)
        assert (status, "Traceback" in errors) == (2, False)
