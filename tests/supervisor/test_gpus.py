"""How a node's GPUs and ranks are counted."""

import os
import subprocess
import types

import pynvml
import pytest

from corechecker.reporting.launchers import GPUS, local_ranks
from corechecker.supervisor import gpus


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
