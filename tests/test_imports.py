"""The folders around the package import each other in one direction only."""

import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
TOP_DOWN = ["tests", "kernels", "scripts", "eval", "tools", "corechecker"]


@pytest.mark.parametrize("folder", [*TOP_DOWN[1:], "examples", "hf_patches"])
def test_no_folder_imports_one_above_it(folder):
    above = "|".join(TOP_DOWN[: TOP_DOWN.index(folder) if folder in TOP_DOWN else 1])
    imports = re.compile(rf"""(?m)(?:^ *from |^ *import |import_module\(f?["'])(?:{above})\b""")
    paths = list((ROOT / folder).rglob("*.py"))
    assert paths
    assert [path for path in paths if imports.search(path.read_text())] == []
