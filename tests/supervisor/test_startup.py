"""What the launcher loads, and what it has each Python of the job load."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

from corechecker.supervisor.settings import SITE, Settings
from tests.supervisor.support import ENVIRONMENT, PYTHON, Launch


def test_it_starts_without_torch_and_says_when_nothing_was_checked(tmp_path):
    prefix = PYTHON, "-X", "importtime", "-m", "corechecker", "run"
    flags = "--every=2", "--simulated=2", "--inject=sm=1"
    job = Launch(tmp_path, *flags, "sh", "-c", "exit 42", prefix=prefix).ends(42)
    imported = {line.rpartition("|")[2].strip() for line in job.output.splitlines()}
    assert "typer" in imported
    assert not {"torch", "numpy"} & imported
    assert "NOTHING WAS CHECKED" in job.output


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
