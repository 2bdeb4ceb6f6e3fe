"""The launcher's decisions, with jobs that need no torch."""

import os
import signal

from corechecker.record import journal
from corechecker.supervisor import launcher
from corechecker.supervisor.claim import claim
from tests.supervisor.support import on

FOUND = {"step": 7, "host": "h", "sms": [], "tied": False, "stops": True, "here": True}
FOUND |= {"node": 0, "nodes": 1}


def test_it_uses_fewer_gpus_if_the_batch_does_not_divide(launch):
    assert launch(4, {"batch": 8, "found": [on(1)]}, {"batch": 8}) == (0, ["4 0,1,2,3", "2 0,2"])
    assert launch.scanned == ["simulated-1"]
    assert "Its scan passed, which does not prove it sound." in launch.told
    assert "rolled back to step 4 (checkpoint-4): 3 steps lost." in launch.told
    # That job has finished, so its batch binds no more. Its GPU stays out.
    assert launch(4, {}) == (0, ["3 0,2,3"])
    assert "Step 7" not in launch.told


def test_a_job_that_it_takes_over_gets_the_gpus_that_fit_its_batch(launch):
    flags, misfit = ["--resume", "--exclude=simulated-1"], {"misfit": 8, "status": 1}
    assert launch(4, misfit, {"batch": 8}, flags=flags) == (0, ["3 0,2,3", "2 0,2"])
    assert launch(4, misfit, misfit, flags=flags) == (1, ["3 0,2,3", "2 0,2"])


def test_it_stops_when_no_gpu_is_left_and_goes_on_with_another(launch):
    assert launch(1, {"batch": 8, "found": [on(0)]}) == (75, ["1 0"])
    assert launch(1) == (75, [])
    assert launch(2, {"batch": 8}) == (0, ["1 1"])


def test_it_stops_when_the_model_no_longer_fits(launch):
    assert launch(2, {"batch": 8, "model_parallel": 2, "found": [on(0)]}) == (75, ["2 0,1"])


def test_restarts_are_limited(launch):
    plans = [{"batch": 60, "found": [on(number)], "status": 9} for number in range(6)]
    status, attempts = launch(6, *plans)
    assert (status, attempts[-1], len(attempts)) == (9, "3 3,4,5", 4)
    assert launch(6, plans[4], flags=["--max-restarts=0"]) == (9, ["2 4,5"])


def test_a_script_that_cannot_be_resumed_is_restarted_only_on_request(launch):
    assert launch(3, {"found": [on(0)], "status": 0}) == (1, ["3 0,1,2"])  # it caught the error
    assert launch(3, {"found": [on(1)]}, {}, flags=["--restart-anyway"]) == (0, ["2 1,2", "1 2"])


def test_other_failures_and_findings_that_were_endured_are_not_restarted(launch):
    assert launch(2, {"batch": 8, "status": 42}) == (42, ["2 0,1"])
    assert launch(2, {"batch": 8, "found": [on(0, stops=False)], "status": 0}) == (0, ["2 0,1"])
    assert "corruption on simulated-0" in launch.told


def test_of_ranks_that_are_tied_only_those_that_fail_their_scan_are_left_out(launch):
    tie = {"batch": 6, "found": [on(0, tied=True), on(1, tied=True)]}
    assert launch(2, tie, {}) == (0, ["2 0,1", "2 0,1"])
    launch.failing = ["simulated-1"]
    assert launch(2, tie, {}) == (0, ["2 0,1", "1 0"])


def test_a_job_that_goes_on_after_a_finding_is_stopped(launch, monkeypatch):
    monkeypatch.setattr(launcher, "GRACE", 0)
    assert launch(2, {"batch": 8, "found": [on(0)], "sleep": 9999}, {}) == (0, ["2 0,1", "1 1"])


def test_a_node_goes_on_after_a_finding_elsewhere_even_if_it_comes_back_too_soon(launch):
    elsewhere = {"batch": 12, "found": [on(9, here=False, node=2, nodes=3)]}
    too_soon = {"trains": False, "status": 1}
    assert launch(4, elsewhere, too_soon, {}) == (0, ["4 0,1,2,3", "3 0,1,2", "3 0,1,2"])
    assert launch.scanned == []


def test_a_node_with_a_bad_gpu_leaves_and_stays_out(launch):
    assert launch(4, {"batch": 8, "found": [on(0, nodes=2)]}) == (75, ["4 0,1,2,3"])
    assert launch(4) == (75, [])


def test_a_job_whose_loop_did_not_end_is_not_finished_whatever_its_status(launch, tmp_path):
    assert launch(2, {"batch": 8, "folder": "out", "status": 0})[0] == 0
    assert "its training did not end" in launch.told
    assert journal.loops(journal.current_job(journal.read_folder(tmp_path / "r")))


def test_a_command_that_fails_after_its_training_is_not_started_over(launch, tmp_path):
    assert launch(2, {"batch": 8, "folder": "out", "ends": True, "status": 3})[0] == 3
    assert "The training finished, and then the command failed" in launch.told
    assert journal.loops(journal.current_job(journal.read_folder(tmp_path / "r")))


def test_one_process_keeps_all_its_gpus_whatever_its_batch(launch):
    plan = {"batch": 1, "ranks": 1}
    assert launch(4, plan | {"found": [on(0)]}, plan | {"status": 9})[1][1] == "3 1,2,3"
    assert launch(4, plan) == (0, ["3 1,2,3"])


def test_a_full_disk_hides_no_finding(launch):
    assert launch(2, {"batch": 8, "found": [on(0)], "full": True}, {}) == (0, ["2 0,1", "1 1"])


def test_after_a_finding_a_job_may_clean_up_and_may_not_train_on(launch, tmp_path):
    assert launcher.GRACE >= 600
    plan = {"batch": 8, "found": [on(0)], "sleep": 1, "status": 7}
    assert launch(2, plan, flags=["--max-restarts=0"])[0] == 7
    plan |= {"found": [on(1)], "trains_on": True, "sleep": 9999}
    assert launch(3, plan, flags=["--max-restarts=0"])[0] == 128 + signal.SIGTERM


def test_following_a_journal_reads_each_line_once_whatever_befalls_the_file(tmp_path):
    tail = journal.JournalTail(path := journal.create(tmp_path))
    entries = [journal.Opened(ranks=ranks) for ranks in range(30)]
    journal.append(path, *entries[:10])
    with path.open("ab", buffering=0) as file:
        file.write((line := journal.encode(entries[10]))[:9])
        assert tail.take() == entries[:10]
        file.write(line[9:])
    assert (tail.take(), tail.take()) == (entries[10:11], [])
    path.unlink()
    assert tail.take() == []
    journal.append(path, *entries[11:])
    assert tail.take() == entries[11:]


def test_a_second_launcher_neither_joins_nor_ends_the_job_in_its_folder(launch, tmp_path):
    folder, lock = claim(first := tmp_path / "r", 0)
    journal.append(journal.create(folder), found := journal.Found(**FOUND | on(0)))
    with lock:
        assert launch(2, {}) == (0, ["1 1"])  # the first one's GPU stays out
    assert f"give --run-dir {first}/job-2" in launch.told
    assert journal.current_job(journal.read_folder(first)) == [found]


def test_a_record_that_cannot_be_read_is_mentioned_and_stops_no_job(launch, tmp_path):
    (tmp_path / "r").mkdir()
    (tmp_path / "r/events-0-rank0.jsonl").write_text('{"format":"corechecker-events","version":9}')
    os.mkfifo(tmp_path / "r/events-1-rank0.jsonl")
    assert launch(2, {"batch": 8, "found": [on(0)]}, {}) == (0, ["2 0,1", "1 1"])
    assert launch.told.count("a finding may have been lost") == 2


def test_a_gpu_can_be_left_out_by_hand_and_names_stay_text(launch):
    plan = {"found": [on(0, host="a\x1b[2J")]}
    assert launch(3, plan, flags=["--exclude=simulated-1"]) == (1, ["2 0,2"])
    assert "(host a\\x1b[2J)" in launch.told
