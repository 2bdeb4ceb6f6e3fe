"""How the user's command is fitted to the number of GPUs."""

from pathlib import Path

import pytest

from corechecker.supervisor import commands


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
