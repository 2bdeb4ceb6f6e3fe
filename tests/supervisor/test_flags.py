"""The flags of `corechecker run`, and their defaults."""

import pytest
import typer

from corechecker import cli
from corechecker.options import Keywords
from tests.recovery.support import command


def test_the_tasks_of_an_array_get_a_run_folder_each(launch, tmp_path, monkeypatch):
    for task in "121":
        monkeypatch.setenv("SLURM_ARRAY_TASK_ID", task)
        assert command("run", "true")[0] == 0
    assert len(list(tmp_path.glob("corechecker-run-*"))) == 2


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        ("", "There is no command"),
        ("-- no-such-program", "'no-such-program' is not a program"),
        ("--every=0 touch started", "every must be an integer of 1 or more"),
        ("--every=2 --budget=0.1 touch started", "not both"),
        ("--on-fault=ignore touch started", "on_fault must be"),
        ("--evry=2 touch started", "No such option"),
        ("--max-restarts=-1 touch started", "max-restarts"),
        ("--simulated=0 touch started", "--simulated takes"),
        ("--exclude=1 touch started", "--exclude takes"),
        ("touch started {gpus}", "give --simulated N"),
        ("--inject=bit=3 touch started", "sm must be"),
        ("--inject=sm=132 touch started", "has 132 SMs"),
        ("--inject=sm=1,from_step=-1 touch started", "counts from 0"),
        ("--simulated=2 --inject=sm=1,device=2 touch started", "there is no device 2"),
        ("--run-dir=/dev/null/run touch started", "Not a directory"),
    ],
)
def test_bad_input_is_refused_before_anything_starts(tmp_path, monkeypatch, words, complaint):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    status, _, errors = command("run", *words.split())
    assert (status, complaint in errors, list(tmp_path.iterdir())) == (2, True, []), errors


def test_each_option_of_protect_that_is_plain_data_is_a_flag():
    flags = {each.name for each in typer.main.get_command(cli.make_app()).commands["run"].params}
    assert set(Keywords.__annotations__) - flags == {"on_finding", "process_group"}
