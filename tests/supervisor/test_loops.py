"""Where steps begin and end in loops that know nothing of corechecker. See jobs/loops.py."""

import json

import pytest
import torch

from corechecker.record import journal
from corechecker.reporting.summary import summarise
from corechecker.supervisor import rollback
from tests.supervisor.support import JOBS, PYTHON, Launch

# The GEMMs of all four steps. A pass through the model has two forward and three backward.
GEMMS = {
    "accumulation": 4 * 3 * 5,
    "scaler": 4 * 5,
    "two_optimizers": 4 * 2 * 5,
    "two_backwards": 4 * 5,
    "teacher": 4 * 7,
    "frozen_backbone": 4 * 3,
    "odd_modules": 4 * 8,
    "actor": 4 * 5,  # it runs on another thread, between the steps
    "closure": 4 * 5,
    "evaluation": 4 * 7,
    "compiled_module": 4 * 7,
    "compiled_in_place": 4 * 7,
    "compiled_function": 4 * 7,
    "compiled_step": 4 * 5,
    "ends_inside_a_step": 5 * 5,  # the last pass counts as inference
    "own_checker": 4 * 5,
    "lightning": 4 * 5,
    "lightning_with_our_callback": 4 * 5,
    "trl": None,
    "trl_with_our_callback": None,
}
SCENARIOS = """
fit fit_again@4 fit_last@4 fit_named@4 script script_again@4 script_overwrites@4 script_refused@4
script_in_a_full_folder@4 script_unheard@4 joining probing piping evaluates evaluates@0
evaluates_in_parts exports generates@0 script_full_disk probing_sparsely joining@0 catches@1
our_verdict_fails by_hand@3 protects_later
""".split()  # noqa: SIM905


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loops")
    names = [*GEMMS, *(f"{name}@2" for name in GEMMS), "ends_inside_a_step@4", "nothing_to_check"]
    names += "trl_evaluating", "trains_in_a_fork", "our_hook_fails", "sweep", "serves_afterwards"
    names += "evaluates_first", "lightning_fails", "trl_fails", *SCENARIOS
    job = Launch(folder, "--run-dir=run", PYTHON, JOBS / "loops.py", *names).ends(0)

    def read(name):
        assert (folder / name / "outcome.json").exists(), job.output
        told = json.loads((folder / name / "outcome.json").read_text())
        return told, summarise([folder / name]), journal.read_folder(folder / name)

    read.folder = folder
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


def test_a_trainers_evaluation_before_any_step_has_one_checker(outcome):
    _, summary, _ = outcome("evaluates_first")
    assert ([run.inferences_checked for run in summary.runs], summary.verdict) == ([1], "clean")


def test_long_work_without_gradients_is_judged_in_parts(outcome):
    (run,) = outcome("serves_afterwards")[1].runs
    assert (run.steps, run.inferences_checked, run.gemms_checked) == (1, 4, 5 + 7 * 2)


def test_a_forked_process_has_a_checker_of_its_own(outcome):
    _, summary, _ = outcome("trains_in_a_fork")
    assert ([run.steps_checked for run in summary.runs], summary.verdict) == ([4, 4], "clean")


@pytest.mark.parametrize("name", ["our_hook_fails", "lightning_fails", "trl_fails"])
def test_an_error_of_ours_ends_the_checks_and_not_the_job_and_is_not_clean(outcome, name):
    told, summary, _ = outcome(name)
    assert (told["steps"], summary.verdict) == (4, "could not check")
    assert "stopped checking, after TypeError" in summary.notes[0]


def test_no_trainer_takes_up_another_of_its_attempt_and_a_named_checkpoint_is_used(outcome):
    *_, entries = outcome("sweep")
    begun = [(each.call, each.step, each.named) for each in journal.loops(entries)]
    assert (begun, journal.interrupted(entries)) == ([(0, 0, False)] * 2 + [(1, 2, True)], [])


def text(outcome, name, file):
    return (outcome.folder / name / f"{file}.txt").read_text()


def samples(outcome, name):
    """The steps in the order in which they began, and the samples of each when it last did."""
    steps, taken = [], {}
    for line in (outcome.folder / name / "samples.jsonl").read_text().splitlines():
        _, step, seen = json.loads(line)
        if step not in steps[-1:]:
            steps, taken[step] = [*steps, step], []
        taken[step] += seen
    return steps, taken


@pytest.mark.parametrize(
    "name", ["fit_again@4", "fit_last@4", "script_again@4", "script_overwrites@4"]
)
def test_lightning_and_accelerate_go_on_from_a_checkpoint_that_they_have_destroyed(outcome, name):
    """The save after step 4 has replaced it, and is suspect. Two go on with half the batch."""
    healthy = name.partition("_")[0]
    assert "Traceback" not in text(outcome, name, 1), text(outcome, name, 1)
    assert samples(outcome, name) == ([*range(5), *range(2, 8)], samples(outcome, healthy)[1])
    if name != "script_again@4":  # its scheduler makes up for a rank that it never had
        weights = (torch.load(outcome.folder / each / "weights.pt") for each in (name, healthy))
        torch.testing.assert_close(*weights, rtol=0, atol=1e-6)
    assert "was put back as it was saved after step 2" in text(outcome, name, "rolled-back")
    assert journal.interrupted(journal.attempts(outcome(name)[2])[-1]) == []


@pytest.mark.parametrize(
    ("name", "own"),
    [("fit", "out/*"), ("script", "out/checkpoints/*")],
)
def test_a_healthy_job_keeps_its_own_files_and_the_last_gets_a_manifest(outcome, name, own):
    folder = outcome.folder / name
    expected = {"fit": {"epoch=1-step=8.ckpt", "last.ckpt"}, "script": {"checkpoint_3"}}[name]
    assert {path.name for path in folder.glob(own)} == expected
    newest, *others = rollback.kept_in(rollback.beside(folder / own.removesuffix("/*")))
    assert (newest.step, newest.manifest.trust, newest.contents.global_batch) == (8, "checked", 4)
    assert (rollback.is_in_place(newest), len(others) <= 2) == (True, True)


@pytest.mark.parametrize(
    ("name", "attempt", "words"),
    [
        ("fit_named@4", 1, "step=4.ckpt is refused: it is suspect"),
        ("fit_named@4", 2, "Accumulation cannot give that with a batch of 3"),
        ("script_refused@4", 1, "has not called load_state, so it would start over. Resume from"),
        ("script_refused@4", 2, "checkpoint_1 is refused: it is suspect"),
        ("script_in_a_full_folder@4", 1, "state is refused: it is suspect"),
    ],
)
def test_a_restart_takes_no_step_from_a_suspect_checkpoint_or_with_another_batch(
    outcome, name, attempt, words
):
    assert words in text(outcome, name, attempt).partition("errors.ResumeError: ")[2]
    assert not (outcome.folder / name / "weights.pt").exists()


def test_the_launcher_marks_what_a_killed_rank_0_could_not(outcome):
    assert "checkpoint_1 is suspect" in text(outcome, "script_unheard@4", "rolled-back")


@pytest.mark.parametrize(
    ("name", "together", "alone"),
    [("joining", 1, 5), ("probing", 4, 3), ("piping", 2, 0), ("probing_sparsely", 1, 1)],
)
def test_ranks_judge_together_only_the_steps_that_all_take(outcome, name, together, alone):
    assert all("done" in text(outcome, name, rank).splitlines() for rank in (0, 1))
    summary = outcome(name)[1]
    (run,) = summary.runs
    assert (run.steps_checked, run.inferences_checked) == (together, alone)
    assert summary.verdict == "clean"


def test_a_finding_in_a_step_of_one_rank_stops_that_rank(outcome):
    assert "CorruptionError" in text(outcome, "joining@0", 0)


def test_a_save_that_fails_leaves_the_one_that_it_was_to_overwrite(outcome):
    assert "No space left" in text(outcome, "script_full_disk", 0)
    assert samples(outcome, "script_full_disk")[0] == [*range(4), *range(2, 8)]


def test_the_launcher_hears_that_a_script_trains_on_after_a_finding(outcome):
    kinds = [type(each).__name__ for each in outcome("catches@1")[2]]
    assert (kinds[:3], kinds[-1]) == (["Opened", "Checked", "Found"], "Checked")
    assert type(outcome("accumulation@2")[2][-1]) is journal.Found


def test_an_error_of_ours_as_a_step_ends_does_not_end_the_job_either(outcome):
    assert "stopped checking, after TypeError" in outcome("our_verdict_fails")[1].notes[0]


def test_a_script_that_saves_by_hand_cannot_load_what_is_in_doubt(outcome):
    assert len(list(outcome.folder.glob("by_hand@3/*.pt"))) == 4
    assert text(outcome, "by_hand@3", 1).split() == ["after-1.pt", "after-2.pt"]


def status(outcome, name):
    return int((outcome.folder / name / "status").read_text())


@pytest.mark.parametrize(("name", "verdicts"), [("evaluates", 1), ("evaluates_in_parts", 3)])
def test_a_script_with_no_optimizer_is_checked_as_inference(outcome, name, verdicts):
    _, summary, _ = outcome(name)
    (run,) = summary.runs
    assert (run.steps, run.inferences_checked, run.gemms_checked) == (0, verdicts, 4)
    assert (summary.verdict, status(outcome, name)) == ("clean", 0)


def test_such_a_script_may_open_a_checker_of_its_own(outcome):
    assert sorted(run.gemms_checked for run in outcome("protects_later")[1].runs) == [1, 4]


def test_such_a_script_may_compile_trace_and_export(outcome):
    told, summary, _ = outcome("exports")
    assert (summary.verdict, status(outcome, "exports")) == ("clean", 0)
    assert [each for each in told["warnings"] if "hook" in each] == []


def test_its_finding_comes_before_generate_returns_or_fails_the_process_as_it_exits(outcome):
    assert outcome("generates@0")[0]["layers"]
    assert not (outcome.folder / "generates@0/published").exists()
    (found,) = journal.only(journal.Found, outcome("evaluates@0")[2])
    assert (found.stops, status(outcome, "evaluates@0")) == (True, 1)
