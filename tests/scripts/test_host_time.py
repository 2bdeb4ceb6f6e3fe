"""The figures of the host's time are all there, and those that are counted are within bounds."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from scripts.recompute_bytes import recompute_bytes


def test_the_recompute_check_reads_a_llama_layers_input_and_its_last_operand():
    read, column = recompute_bytes("llama3.2-1b"), 16 * 2 * 8192 * 2  # layers, runs, tokens, bytes
    assert read.later_steps == column * (2048 + 8192) <= 6e9
    assert read.first_step == column * (7 * 2048 + 2 * 8192)


@pytest.mark.slow
@pytest.mark.skipif(torch.cuda.is_available(), reason="the stub must not meet a real driver")
def test_host_time_prints_its_figures_as_json():
    script = Path(__file__).parents[2] / "kernels" / "host_time.py"
    options = ["--json", "--models=llama3.2-1b", "--steps=2", "--rounds=1"]
    printed = subprocess.run([sys.executable, script, *options], check=True, stdout=subprocess.PIPE)
    figures = json.loads(printed.stdout)
    assert figures["added_over_unprotected"].keys() == {"llama3.2-1b"}
    assert figures["trigger_percent"].keys() == figures["trigger_percent_own_norm"].keys()
    assert figures["gemms"] == {"llama3.2-1b": 3 * (16 * 7 + 1)}
    assert figures["checkpointing"]["gemms"]["llama3.2-1b"] > figures["gemms"]["llama3.2-1b"]
