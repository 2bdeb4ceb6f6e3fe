"""Where steps begin and end in loops that know nothing of corechecker. See jobs/loops.py."""

import json

import pytest

from corechecker.records import journal
from corechecker.reporting.summary import summarise
from tests.supervisor.support import JOBS, PYTHON, Launch

# The GEMMs of all four steps. A pass through the model has two forward and three backward.
GEMMS = {
    "accumulation": 4 * 3 * 5,
    "scaler": 4 * 5,
    "two_optimizers": 4 * 2 * 5,
    "two_backwards": 4 * 5,
    "teacher": 4 * 5 + 3 * 2,  # not yet in the first step, where it might be an evaluation
    "actor": 4 * 5,  # it runs on another thread, between the steps
    "closure": 4 * 5,
    "evaluation": 4 * 5,
    "compiled_module": 4 * 5,
    "compiled_in_place": 4 * 5,
    "compiled_function": 4 * 5,
    "compiled_step": 4 * 5,
    "ends_inside_a_step": 5 * 5,  # the last pass counts as inference
    "own_checker": 4 * 5,
    "lightning": 4 * 5,
    "lightning_with_our_callback": 4 * 5,
    "trl": None,
    "trl_with_our_callback": None,
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    names = [*GEMMS, *(f"{name}@2" for name in GEMMS), "ends_inside_a_step@4", "nothing_to_check"]
    names.append("trl_evaluating")
    job = Launch(folder, "--run-dir=run", PYTHON, JOBS / "loops.py", *names).ends(0)

    def read(name):
        assert (folder / name / "outcome.json").exists(), job.output
        told = json.loads((folder / name / "outcome.json").read_text())
        return told, summarise([folder / name]), journal.read_folder(folder / name)

    return read


@pytest.mark.parametrize("name", GEMMS)
def test_a_healthy_loop_has_each_step_checked_once(outcome, name):
    told, summary, _ = outcome(name)
    (run,) = (run for run in summary.runs if run.steps)
    assert (told["steps"], run.steps, run.steps_checked, summary.verdict) == (4, 4, 4, "clean")
    assert (run.unfinished, summary.notes) == (0, [])
    if GEMMS[name]:
        assert run.gemms_checked == GEMMS[name]
    assert [text for text in told["warnings"] if "hook" in text or "corechecker" in text] == []


@pytest.mark.parametrize("name", GEMMS)
def test_the_verdict_comes_before_the_update(outcome, name):
    told, _, records = outcome(f"{name}@2")
    assert (told["steps"], told["untouched"]) == (2, True)
    (found,) = journal.only(journal.Found, records)
    assert (found.step, found.device, found.stops, found.here) == (2, "simulated-0", True, True)


def test_layers_are_named_as_by_protect_and_those_of_other_models_by_their_class(outcome):
    assert outcome("accumulation@2")[0]["layers"] == outcome("own_checker@2")[0]["layers"]
    assert {"first", "Teacher.first"} < set(outcome("teacher@2")[0]["layers"])


def test_a_fault_in_a_step_that_never_ends_is_not_lost(outcome):
    _, summary, records = outcome("ends_inside_a_step@4")
    assert summary.verdict == "corruption"
    assert [found.step for found in journal.only(journal.Found, records)] == [4]


def test_a_loop_with_nothing_to_check_goes_on_and_is_not_called_clean(outcome):
    told, summary, records = outcome("nothing_to_check")
    assert (told["steps"], summary.verdict) == (4, "could not check")
    assert journal.only(journal.Checked, records) == []


def test_a_trainers_evaluation_after_training_is_checked(outcome):
    _, summary, _ = outcome("trl_evaluating")
    counts = {(run.steps_checked, run.inferences_checked) for run in summary.runs}
    assert (counts, summary.verdict) == ({(4, 0), (0, 4)}, "clean")
