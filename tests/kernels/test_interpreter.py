"""``--device interpreter`` runs the real kernels' source. Triton must not be imported before it."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.kernels

# One precision and one range of values, with no audits and no hooks. The rest would take minutes.
COMMAND = """
from corechecker import cli
from corechecker.cli import hook_table, selftest
from corechecker.devices import base
from corechecker.diagnostics import scan

selftest.DTYPES, base.AUDIT_CHANCE, hook_table.try_all = ["bf16"], 0, list
scan.RANGES = scan.RANGES[:1]
cli.main()
"""


def run(*arguments):
    command = [sys.executable, "-c", COMMAND, *arguments, "--device=interpreter", "--json"]
    done = subprocess.run(command, stdout=subprocess.PIPE)
    return done.returncode, json.loads(done.stdout)


@pytest.mark.other_tritons
def test_the_selftest_passes():
    status, summary = run("selftest")
    (device,) = summary["devices"]
    assert (status, summary["passed"], device["name"]) == (0, True, "Triton's interpreter")
    assert {result["precision"] for result in device["results"]} == {None, "bf16"}


@pytest.mark.slow
def test_the_demo_convicts_and_repairs():
    status, summary = run("demo", "--steps=1")
    assert (status, summary["weights_equal"]) == (0, True)
    assert summary["report"]["faulty_sms"] == {"interpreted-0": [summary["planted_sm"]]}


def test_a_scan_names_the_sm_and_the_unit():
    status, summary = run("scan", "--seconds=0", "--inject=sm=7,unit=special")
    (device,) = summary["devices"]
    assert (status, summary["problems"], device["faulty_units"]) == (1, [], {"7": ["special"]})
    assert [symptom["sm"] for symptom in device["symptoms"]] == [7]
