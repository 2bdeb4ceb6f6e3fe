"""Someone is told: by a command, a webhook on this machine, and Prometheus."""

import http.server
import json
import os
import socket
import threading
import zipfile
from pathlib import Path

import psutil
import pytest

from corechecker.record import host_list, journal
from corechecker.supervisor import notices
from corechecker.supervisor.settings import Settings
from tests.recovery.support import command
from tests.reporting.test_prometheus import total
from tests.supervisor.support import JOBS, PYTHON, Launch, on, until

FIXTURES = Path(__file__).parents[1] / "fixtures"
HOST = "$(touch hacked) <!channel> & `touch hacked`"


class Receiver(http.server.BaseHTTPRequestHandler):
    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.got.append((self.path, self.headers["Content-Type"], body))
        self.server.may_answer.wait()
        self.send_response(self.server.status)
        self.send_header("Location", "/elsewhere")
        self.end_headers()

    def do_GET(self):
        self.send_response(200)
        self.end_headers()

    def log_message(self, *line):
        pass


@pytest.fixture
def server(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Receiver) as server:
        server.got, server.status, server.may_answer = [], 200, threading.Event()
        server.url = f"http://127.0.0.1:{server.server_port}/services/SECRET"
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.may_answer.set()
        server.shutdown()


@pytest.fixture(autouse=True)
def _patient(monkeypatch):
    """So that a busy machine changes nothing."""
    monkeypatch.setattr(notices, "LAST_WAIT", 600)
    monkeypatch.setattr(notices, "_TURN", 600)


def files_with(word, folder):
    return [file for file in folder.rglob("*") if file.is_file() and word in file.read_bytes()]


def test_each_receiver_hears_of_findings_a_restart_and_the_end(launch, server, tmp_path):
    flags = "--on-finding=cat >> told", f"--webhook={server.url}", "--prometheus-dir=."
    plans = [{"batch": 8, "found": [on(n, host=HOST, sms=[17])] * 2} for n in (0, 1)]
    assert launch(2, *plans, flags=flags)[0] == 75
    told = list(map(json.loads, (tmp_path / "told").read_text().splitlines()))
    assert [each["event"] for each in told] == ["finding", "restart", "finding", "given_up"]
    assert (told[0]["findings"][0]["host"], told[-1]["status"]) == (HOST, 75)
    assert f"corechecker report {tmp_path}/r" in told[0]["text"]
    assert "No healthy GPU is left" in told[-1]["text"]
    stored = json.loads((FIXTURES / "notice-v1.json").read_text())
    assert (told[0].keys(), told[0]["findings"][0].keys()) == (
        stored.keys(),
        stored["findings"][0].keys(),
    )
    assert not (tmp_path / "hacked").exists()

    assert {sent[:2] for sent in server.got} == {("/services/SECRET", "application/json")}
    posted = [body for *_, body in server.got]
    assert [each["findings"] for each in posted] == [each["findings"] for each in told]
    assert "&lt;!channel&gt; &amp; `" in posted[0]["text"]
    assert posted[0]["mrkdwn"] is False
    assert (files_with(b"SECRET", tmp_path), "SECRET" in launch.told) == ([], False)

    metrics = (tmp_path / "corechecker-run.prom").read_text()
    counts = [
        total(metrics, "run_events_total", event=e) for e in ("finding", "restart", "given_up")
    ]
    assert counts == [2, 1, 1]


def test_only_a_job_with_a_finding_or_no_gpu_is_told_of(launch, server, monkeypatch):
    def events(*arguments, **flags):
        monkeypatch.setenv(notices.WEBHOOK, server.url)
        launch(*arguments, **flags)
        assert notices.WEBHOOK not in os.environ  # which the job inherits
        return [server.got.pop(0)[2]["event"] for _ in list(server.got)]

    assert events(1, {"status": 9}) == []
    assert events(1, flags=["--exclude=simulated-0"]) == ["given_up"]
    assert events(1, {"found": [on(0, stops=False)], "status": 0}) == ["finding"]


def test_receivers_that_never_answer_hold_up_neither_the_restart_nor_the_exit(
    launch, server, monkeypatch, tmp_path
):
    def wait(notifier, original=notices.Notifier._wait):
        until(lambda: server.got and notifier._processes and (tmp_path / "pid").exists())
        waiting.extend(psutil.Process(each.pid) for each in notifier._processes)
        original(notifier)

    waiting = []
    server.may_answer.clear()
    monkeypatch.setattr(notices, "LAST_WAIT", 0)
    monkeypatch.setattr(notices, "TIMEOUT", 9999)
    monkeypatch.setattr(notices.Notifier, "_wait", wait)
    flags = "--on-finding=echo $$ >> pid; sleep 9999", f"--webhook={server.url}"
    assert launch(2, {"batch": 8, "found": [on(0)]}, {}, flags=flags) == (0, ["2 0,1", "1 1"])
    for flag in "--on-finding", "--webhook":
        assert f"{flag} has not taken 2 notices" in launch.told
    until(lambda: not any(each.is_running() for each in waiting))
    assert len((tmp_path / "pid").read_text().split()) == 1  # none begins after the exit


@pytest.mark.parametrize(
    ("status", "why"), [(500, "HTTP status 500"), (302, "HTTP status 302"), (None, "refused")]
)
def test_a_receiver_that_fails_is_mentioned_without_its_url(server, capfd, status, why):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        server.status = status
        url = server.url if status else f"http://127.0.0.1:{closed.getsockname()[1]}/SECRET"
        settings = Settings(run_dir="r", options={}, planted=[], resume=False)
        notifier = notices.Notifier(settings, command="exit 3", webhook=url)
        notifier.hear(journal.End(status=75, finished=False, outcome=""))
    _, by_command, by_webhook = sorted(capfd.readouterr().err.split("corechecker run: "))
    assert ("exit status 3" in by_command, why in by_webhook) == (True, True)
    assert "SECRET" not in by_webhook


@pytest.mark.parametrize(
    "flag",
    [
        "--webhook=hooks.invalid/SECRET",
        "--webhook=file:///SECRET",
        "--webhook=https://me:SECRET@hooks.invalid/",
        "--webhook=https://hooks.invalid:SECRET/",
        "--webhook=https://hooks.invalid/ SECRET",
        "--webhook=",
        "--on-finding= ",
        "--prometheus-dir=nowhere",
        "--prometheus-dir=",
    ],
)
def test_a_receiver_that_cannot_work_is_refused_at_the_start(tmp_path, monkeypatch, flag):
    monkeypatch.chdir(tmp_path)
    status, _, errors = command("run", "--simulated=1", flag, "touch", "started")
    assert (status, flag.partition("=")[0] in errors, "SECRET" in errors) == (2, True, False)
    assert list(tmp_path.iterdir()) == []


@pytest.mark.slow
def test_the_morning_after(tmp_path, server, monkeypatch):
    monkeypatch.setenv(host_list.VARIABLE, str(tmp_path / "state"))
    fault = "--inject=sm=17,bit=28,dtype=fp32,magnitudes=0:inf,phase=forward,device=1,from_step=5"
    job = "--", PYTHON, JOBS / "trainer.py", "SECRET-out", 12
    flags = "--run-dir=run", "--simulated=1-2", f"--webhook={server.url}", "--prometheus-dir=."
    Launch(tmp_path, *flags, fault, *job).ends(0)
    assert [body["event"] for *_, body in server.got] == ["finding", "restart"]
    assert total((tmp_path / "corechecker-rank0.prom").read_text(), "steps_checked_total") == 4
    assert files_with(b"services/SECRET", tmp_path) == []

    out = command("report", tmp_path / "run", "--bundle", tmp_path / "v.zip")[1]
    assert out.splitlines()[0].endswith("and its final model can be trusted.")
    assert out.splitlines()[2].endswith("SECRET-out/checkpoint-8 (step 8).")
    with zipfile.ZipFile(tmp_path / "v.zip") as bundle:
        scan = json.loads(bundle.read("simulated-1/scan-1.json"))
        assert not [name for name in bundle.namelist() if b"SECRET" in bundle.read(name)]
    assert scan["faulty_sms"] == {"simulated-1": [17]}

    show = "sh", "-c", "echo on $CORECHECKER_SIMULATED_DEVICES."
    assert "on 0,2." in Launch(tmp_path, "--run-dir=next", "--simulated=3", *show).ends(0).output
