"""The host's list: what enters it, and that every command knows of it."""

import concurrent.futures
import dataclasses
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from corechecker.cli import demo, scan
from corechecker.datatypes.fault import Planting
from corechecker.devices.simulated import device as simulated
from corechecker.diagnostics.scan import one_pass
from corechecker.record import host_list
from corechecker.record.host_list import Listing
from corechecker.reporting.keep_out import KeepOut
from corechecker.supervisor import processes
from tests.recovery.support import command
from tests.reporting.support import REPORT, finding, run, verdict

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture
def usual(tmp_path, monkeypatch):
    """The platform's folder, in a process that has planted no fault yet."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "home"))
    monkeypatch.setattr(Planting, "has_begun", False)
    return tmp_path / "home/corechecker"


@pytest.fixture
def chosen(usual, tmp_path, monkeypatch):
    monkeypatch.setenv(host_list.VARIABLE, str(tmp_path / "state"))
    return tmp_path / "state"


def listed():
    return {each.device: each.reason for each in host_list.read().values()}


def convict(device="GPU-a1"):
    report = dataclasses.replace(REPORT, faulty_sms={device: [17], "GPU-elsewhere": [3]})
    KeepOut(None).step_ended(verdict(finding(device=device), report=report))


def test_the_tests_do_not_see_the_users_own_folder():
    assert not host_list.is_chosen()
    assert not host_list.folder().is_relative_to(Path.home() / ".local")


def test_a_convicted_gpu_stays_out_of_the_next_job_until_it_is_forgotten(
    chosen, tmp_path, monkeypatch, caplog
):
    given = []
    monkeypatch.setattr(processes.signal, "signal", lambda *handler: None)
    monkeypatch.setattr(processes.Runner, "run", lambda *call: given.append(call[2]) or 0)

    def launch(name):
        told = command("run", "--run-dir", tmp_path / name, "--simulated=2", "true")[2]
        return given[-1]["CORECHECKER_SIMULATED_DEVICES"], told

    run(tmp_path / "first", steps=1, faulty=[0])
    (entry,) = host_list.read().values()
    why = f"SM 17 convicted, on this host's list since {entry.time[:10]}"
    gpus, told = launch("second")
    assert (gpus, f"simulated-0: {why}" in told) == ("1", True)
    caplog.clear()
    run(None, steps=2)
    assert caplog.text.count(f"condemned simulated-0 ({why}") == 1
    status, out, _ = command("devices", "--simulated=2")
    assert (status, out.startswith(f"simulated-0  {why}")) == (1, True)
    assert why in command("devices")[1]  # with no GPU in sight

    assert command("devices", "--forget", "simulated-0")[0] == 0
    assert (launch("third")[0], launch("first")[0], listed()) == ("0,1", "1", {})
    assert command("devices", "--forget", "simulated-0")[0] == 2


def test_only_a_conviction_or_a_failed_scan_of_this_ranks_own_gpu_enters(usual):
    KeepOut(None).step_ended(verdict(finding(sm=17), finding(device="GPU-b", tied_with=(1,))))
    assert not usual.exists()
    convict()
    KeepOut(None).step_ended(verdict(finding(device="GPU-b", check="scan")))
    assert listed() == {"GPU-a1": "SM 17 convicted", "GPU-b": "it failed a scan"}
    assert len(list(usual.iterdir())) == 2


def test_a_planted_fault_never_lists_a_real_gpu(chosen, monkeypatch):
    """The simulated device goes by a UUID."""
    monkeypatch.setattr(simulated, "simulated_id", lambda rank: "GPU-a1")
    assert run(None, steps=1, faulty=[0]).faulty_sms == {"GPU-a1": [17]}
    assert quick_scan(monkeypatch) == 1
    assert not chosen.exists()


def quick_scan(monkeypatch):
    monkeypatch.setattr(scan, "one_pass", lambda seed: [next(one_pass(seed))])
    return command("scan", "--device=simulated", "--seconds=0", "--inject=sm=77")[0]


def test_a_simulated_gpu_is_listed_only_in_a_folder_that_was_chosen(usual, monkeypatch):
    convict("simulated-1")
    assert (quick_scan(monkeypatch), usual.exists()) == (1, False)
    monkeypatch.setenv(host_list.VARIABLE, str(usual))
    assert (quick_scan(monkeypatch), listed()) == (1, {"simulated-0": "SM 77 convicted"})
    monkeypatch.delenv(host_list.VARIABLE)
    assert listed() == {}


def test_the_demo_leaves_the_list_alone(chosen, monkeypatch, deterministic):
    class EnoughError(Exception):
        pass

    def train(*arguments):
        convict("simulated-1")
        seen.append(listed())
        raise EnoughError

    seen = []
    convict("simulated-0")
    monkeypatch.setattr(demo, "_train", train)
    subject = SimpleNamespace(name="", model=None, tokens=torch.arange(9))
    monkeypatch.setattr("corechecker.cli.demo_model.load", lambda *name, **how: subject)
    command("demo", "--device=simulated")
    assert (seen, list(listed())) == ([{}], ["simulated-0"])


def test_in_a_shared_folder_a_uuid_counts_on_any_host_and_a_simulated_id_on_its_own(chosen):
    for device in "GPU-a", "simulated-0":
        host_list.add(Listing(device=device, host="pod/1", reason="SM 1 convicted"))
    assert [(each.device, each.host) for each in host_list.read().values()] == [("GPU-a", "pod/1")]


def test_many_writers_lose_nothing(chosen):
    entries = [Listing(device=f"GPU-{n % 16}", host="h", reason="why") for n in range(64)]
    with concurrent.futures.ThreadPoolExecutor(16) as pool:
        list(pool.map(host_list.add, entries))
    assert set(map(repr, host_list.read().values())) == set(map(repr, entries))
    assert len(list(chosen.iterdir())) == 16


def test_version_1_opens_and_an_entry_that_does_not_still_counts(chosen):
    chosen.mkdir()
    file = Path(shutil.copy(FIXTURES / "listing-v1.json", chosen / "GPU-a1@node-1.json"))
    stored = json.loads((FIXTURES / "devices-v2.json").read_text())
    assert json.loads(command("devices", "--simulated=1", "--json")[1]) == stored
    file.write_text(file.read_text().replace('"version": 1', '"version": 2'))
    (chosen / "GPU-b@h.json").write_text("{")
    os.mkfifo(chosen / "GPU-c@h.json")
    assert sorted(listed()) == ["GPU-a1", "GPU-b", "GPU-c"]
    assert "Upgrade corechecker" in listed()["GPU-a1"]


def test_a_list_that_cannot_be_written_or_found_stops_no_job(chosen, monkeypatch, caplog):
    chosen.touch()
    assert run(None, steps=2, faulty=[0]).steps_checked == 2
    assert caplog.text.count("could not put simulated-0 on this host's list") == 1
    monkeypatch.delenv(host_list.VARIABLE)
    monkeypatch.setattr("platformdirs.user_state_path", lambda name: Path("~/no home"))
    assert listed() == {}
    monkeypatch.setitem(sys.modules, "platformdirs", None)
    assert run(None, steps=1).steps_checked == 1
    monkeypatch.setattr(Planting, "has_begun", False)
    convict()
    assert "could not put GPU-a1" in caplog.text
