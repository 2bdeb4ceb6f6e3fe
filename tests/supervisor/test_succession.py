"""Which earlier loop a Trainer's loop takes up."""

import dataclasses
import os
from types import SimpleNamespace

import psutil
import pytest

from corechecker.record.journal import Attempt, Trained, Training
from corechecker.supervisor.succession import earlier_runs, without_earlier_workers


def entries(words):
    """`|` begins an attempt. A word begins a loop in that folder: `.` ends it, `!` is named."""
    told, folders = [], []
    for at, word in enumerate(words.split()):
        folder = word.strip(".!")
        if word == "|":
            told.append(Attempt(gpus=[], planted=False))
            folders = []
            continue
        loop = {"call": folders.count(folder), "folder": folder}
        sizes = {"checkpoint": None, "global_batch": 1, "model_parallel": 1}
        told += [Training(step=at, script="s", named="!" in word, **loop, **sizes)] * 2  # ranks
        told += [Trained(**loop)] * word.endswith(".")
        folders.append(folder)
    return told


@pytest.mark.parametrize(
    ("others", "own", "folder", "call", "positions"),
    [
        ("", "| a.", "b", 0, []),  # the second seed of a sweep
        ("", "| a.", "a", 1, []),  # likewise, in one folder
        ("", "| a", "a", 1, []),  # also if the first has crashed
        ("| a", "|", "b", 0, []),  # another task of an array
        ("| a", "|", "a", 0, [1]),
        ("", "| a. b | a.", "b", 0, [2]),
        ("", "| a. b |", "b", 0, [2]),  # the script skips what it has finished
        ("", "| a. b | b.", "c", 0, []),
        ("", "| a. |", "b", 0, []),
        ("", "| a. a | a.", "a", 1, [2]),
        ("", "| noon |", "one", 0, [1]),  # a new folder at each start
        ("", "| a | a |", "a", 0, [1, 3]),
        ("| a | a! | a", "|", "a", 0, [3, 5]),
    ],
)
def test_a_loop_takes_up_only_itself(others, own, folder, call, positions):
    mine = entries(own)
    found = earlier_runs([*entries(others), *mine], mine, folder, "s")
    assert (found[0], [each.step for each in found[1]]) == (call, positions)


@pytest.mark.parametrize(
    ("parent_started", "parent_is_torchrun", "call"),
    [(0.5, True, 0), (2.5, True, 1), (0.5, False, 1)],
)
def test_only_torchruns_own_restart_takes_up_a_loop_of_this_attempt(
    monkeypatch, parent_started, parent_is_torchrun, call
):
    def process(pid=None):
        variables = {} if parent_is_torchrun else os.environ
        return SimpleNamespace(
            create_time=lambda: parent_started if pid else 3, environ=lambda: variables
        )

    monkeypatch.setenv("TORCHELASTIC_RUN_ID", "job")
    monkeypatch.setattr(psutil, "Process", process)
    own = [dataclasses.replace(each, time=min(at, 1)) for at, each in enumerate(entries("| a"))]
    assert earlier_runs(own, without_earlier_workers(own), "a", "s")[0] == call
