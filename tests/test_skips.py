"""In CI, a test that skips fails the run, unless it needs a GPU."""

import os
import re
import subprocess
import sys
from pathlib import Path

FILES = {
    "test_whole.py": "pytest.importorskip('no_such_library')",
    "test_each.py": """
def test_in_its_body(): pytest.importorskip('no_such_library')
@pytest.mark.skip
def test_by_a_mark(): pass
@pytest.mark.gpu
def test_for_a_gpu(): pytest.skip()
@pytest.mark.on('cuda', 'emulator')
def test_for_another_device(): 1 / 0
def test_for_the_emulator(emulator): 1 / 0
@pytest.mark.on('simulated')
def test_for_this_device(): pass
""",
}


def test_what_each_kind_of_skip_does_in_ci(tmp_path):
    for name, text in FILES.items():
        (tmp_path / name).write_text(f"import pytest\n{text}")
    command = [sys.executable, "-m", "pytest", "-rA", "-ptests.conftest", tmp_path]
    done = subprocess.run(
        [*command, "--continue-on-collection-errors", "-pno:cacheprovider"],
        cwd=Path(__file__).parents[1],
        env=os.environ | {"CI": "true", "CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
    )
    failed = re.findall(r"(?m)^(?:FAILED|ERROR) (?:\S*\W)?(test_\w+)(?:\.py)?(?: |$)", done.stdout)
    assert sorted(failed) == ["test_by_a_mark", "test_in_its_body", "test_whole"]
    assert "1 passed, 1 skipped, 2 deselected" in done.stdout
    assert done.returncode == 1
