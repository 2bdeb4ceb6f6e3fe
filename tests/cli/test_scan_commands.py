"""``corechecker scan`` and ``corechecker replay``, and the evidence that connects them."""

import dataclasses
import json
import sys
from pathlib import Path

import pytest
import safetensors.torch
import torch

import corechecker
from corechecker import cli
from corechecker.cli import probing, terminal
from corechecker.datatypes.fault import UNITS, Fault, arm
from corechecker.datatypes.probes import TENSOR_CORE_UNITS
from corechecker.devices.simulated.device import SimulatedDevice
from corechecker.diagnostics import evidence
from corechecker.diagnostics.probers import SimulatedProber
from corechecker.diagnostics.scan import PROBES_IN_A_PASS, Scanner, one_pass, short_scan
from corechecker.errors import CheckError
from corechecker.faults import inject
from tests.contract.support import random_gemm, spread_gemm

FIXTURES = Path(__file__).parents[1] / "fixtures"
EVIDENCE = FIXTURES / "evidence-v1.safetensors"
QUICK = "--device=simulated", "--seconds=0"


@pytest.fixture
def command(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["corechecker", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            cli.main()
        return ended.value.code, *capsys.readouterr()

    return run


def keys(value):
    """A JSON value's structure. Versions of libraries come and go."""
    if isinstance(value, dict):
        return {key: keys(inner) for key, inner in value.items() if key != "versions"}
    return keys(value[0]) if isinstance(value, list) and value else None


def test_a_healthy_scan_finishes_its_pass_and_says_that_no_gpu_was_tested(command):
    status, out, errors = command("scan", *QUICK)
    assert status == 0
    assert f"{PROBES_IN_A_PASS} probes" in out
    assert "no GPU was tested" in out
    assert " 130  131" in out
    assert "100/100" in errors


def test_the_scan_names_the_right_sm_for_each_unit(command):
    planted = {7 + 12 * i: unit for i, unit in enumerate(UNITS)}
    faults = [f"--inject=sm={sm}, unit={unit.upper()},bit=0" for sm, unit in planted.items()]
    status, out, _ = command("scan", *QUICK, "--json", *faults)
    summary = json.loads(out)
    assert (status, summary["faulty_sms"]) == (1, {"simulated-0": list(planted)})
    assert summary["devices"][0]["faulty_units"] == {str(sm): [u] for sm, u in planted.items()}


@pytest.mark.parametrize("arguments", [["scan"], ["replay", EVIDENCE]], ids=["scan", "replay"])
def test_the_json_keeps_its_format(command, arguments):
    stored = json.loads((FIXTURES / f"{arguments[0]}-v1.json").read_text())
    status, out, _ = command(*arguments, *QUICK, "--json", "--inject", *stored["injected"])
    summary = json.loads(out, parse_constant=pytest.fail)
    assert (status, keys(summary)) == (1, keys(stored))
    assert summary["devices"][0]["symptoms"] == stored["devices"][0]["symptoms"]


def test_the_short_scan_meets_the_faults_that_would_hit_its_units():
    before = torch.get_rng_state()
    faults = Fault(sm=1), Fault(sm=20, dtype=torch.float16), Fault(sm=9, op="silu")
    result = short_scan(SimulatedDevice(), arm(*faults, Fault(sm=5, op="silu", unit="special")))
    assert result.faulty == {1: list(TENSOR_CORE_UNITS), 5: ["special"], 20: ["fp16"]}
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("low", [1e-25, 1e-9, 1e4, 1e20])
def test_the_sweep_finds_a_fault_that_needs_values_of_a_certain_size(low):
    fault = Fault(sm=3, unit="bf16", magnitudes=(low, 10 * low), rows=64, run=64)
    scanner = Scanner(SimulatedDevice(), arm(fault))
    for probe in one_pass(0):
        if probe.unit == "bf16":
            scanner.examine(probe)
    assert scanner.faulty == {3: ["bf16"]}


def test_an_sm_that_is_never_reached_is_exit_2(command, monkeypatch):
    poll = SimulatedProber.poll

    def without_sm_0(*arguments):
        whole = poll(*arguments)
        return dataclasses.replace(whole, readings=whole.readings[1:])

    monkeypatch.setattr(SimulatedProber, "poll", without_sm_0)
    status, out, _ = command("replay", EVIDENCE, *QUICK)
    assert (status, "   0?   1 " in out, "not a pass" in out) == (2, True, True)


@pytest.mark.parametrize(("planted", "expected"), [([], 2), (["--inject=sm=5"], 1)])
def test_a_gpu_that_fails_leaves_the_others_their_verdict(command, monkeypatch, planted, expected):
    ranks, poll = iter(range(3)), SimulatedProber.poll

    def open_next(torch_device):
        if not (rank := next(ranks)):
            raise CheckError("too old")
        device = SimulatedDevice(rank)
        device.sms = device.sms[: 100 + rank]
        return device

    monkeypatch.setattr(terminal, "choose_devices", lambda name: [torch.device("cpu")] * 3)
    monkeypatch.setattr(probing, "open_device", open_next)
    monkeypatch.setattr(
        SimulatedProber, "poll", lambda s, *a: poll(s, *a) if s.sm_count % 2 else 1 / 0
    )
    status, out, _ = command("replay", EVIDENCE, "--seconds=0", "--json", *planted)
    summary = json.loads(out)
    assert (status, summary["faulty_sms"]) == (expected, {"simulated-1": [5]} if planted else {})
    assert ["too old" in summary["problems"][0], "simulated-2" in summary["problems"][1]] == [1, 1]


def test_passes_go_on_until_the_time_is_up(command, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(probing.Session, "_elapsed", lambda self: next(ticks))
    _, out, _ = command("replay", EVIDENCE, "--device=simulated", "--seconds=30", "--json")
    assert json.loads(out)["passes"] >= 5


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["scan"], "torch sees 0 GPUs"),
        (["scan", "--device=auto", "--json"], "torch sees 0 GPUs"),
        (["replay", EVIDENCE], "torch sees 0 GPUs"),
        (["scan", "--seconds=nan"], "finite"),
        (["scan", "--seconds=-1"], "0 or more"),
        (["scan", "--inject=unit=fp32"], "sm must be"),
        (["scan", "--inject=sm=x"], "sm cannot be 'x'"),
        (["scan", "--inject=sm=1,unit=alu"], "unit must be"),
        (["scan", "--inject=sm=1,sm=2"], "each once"),
        (["scan", "--inject=77"], "not '77'"),
        (["scan", *QUICK, "--inject=sm=132"], "no SM 132"),
        (["replay", FIXTURES], "is not a file"),
        (["replay", FIXTURES / "scan-v1.json"], "cannot be read as a safetensors file"),
    ],
)
def test_bad_input_and_no_gpu_are_exit_2(command, monkeypatch, arguments, complaint):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 0)
    status, out, errors = command(*arguments)
    assert (status, out, complaint in errors, "Traceback" in errors) == (2, "", True, False)


def altered(path, tensors=(), **metadata):
    tile, stored = evidence.read(EVIDENCE)
    safetensors.torch.save_file(
        {"a": tile.a, "b": tile.b, **dict(tensors)}, path, stored | metadata
    )
    return path


@pytest.mark.parametrize(
    ("tensors", "metadata", "complaint"),
    [
        ({}, {"version": "2"}, "Upgrade corechecker"),
        ({}, {"format": "pt"}, "is not evidence"),
        ({}, {"precision": "fp32"}, "damaged"),
        ({"c": torch.ones(1)}, {}, "damaged"),
        ({"b": torch.ones(3, 3).bfloat16()}, {}, "damaged"),
        ({"a": torch.ones(0, 16).bfloat16()}, {}, "damaged"),
        ({"a": torch.ones(257, 16).bfloat16()}, {}, "damaged"),
    ],
)
def test_other_files_are_refused(tmp_path, tensors, metadata, complaint):
    with pytest.raises(ValueError, match=complaint):
        evidence.read(altered(tmp_path / "file", tensors, **metadata))


def test_a_truncated_file_is_refused(tmp_path):
    (tmp_path / "file").write_bytes(EVIDENCE.read_bytes()[:-1])
    with pytest.raises(ValueError, match="copy it again"):
        evidence.read(tmp_path / "file")


def test_the_last_line_is_the_verdict_which_the_prolog_quotes(command):
    status, out, _ = command("replay", EVIDENCE, *QUICK, "--inject=sm=77")
    assert (status, "76  [77]  78" in out, "planted with --inject" in out) == (1, True, True)
    assert out.splitlines()[-1] == "Corruption on simulated-0, SM 77 (bf16)."


def test_a_files_words_stay_text(command, tmp_path):
    status, out, _ = command("replay", altered(tmp_path / "f", layer="[red]\x1b[2J"), *QUICK)
    assert (status, "\x1b" in out, r"[red]\x1b[2J" in out) == (0, False, True)


@pytest.mark.parametrize("wanted", [True, False])
def test_the_step_that_raises_leaves_evidence_that_replays(command, tmp_path, wanted):
    model = torch.nn.Sequential(torch.nn.Linear(32, 128))
    checker = corechecker.protect(model, run_dir=tmp_path, evidence=wanted)
    with pytest.raises(corechecker.CorruptionError) as raised, inject(Fault(sm=3)), checker.step():
        model(torch.randn(64, 32))
    files = list(tmp_path.glob("evidence-*.safetensors"))
    assert len(files) == wanted
    for file in files:
        finding = raised.value.findings[0]  # the SM also loses as a witness
        status, out, _ = command("replay", file, *QUICK, "--json")
        kept = json.loads(out)["evidence"]
        assert (status, kept["sm"], kept["layer"], kept["step"]) == (0, "3", "0", "0")
        assert 0 < finding.error == float(kept["error"]) < 1


def capture(folder, gemm_of=spread_gemm, **place):
    device, collector = SimulatedDevice(), evidence.Collector(folder)
    gemm = gemm_of(device)
    device.checked_gemm(gemm, 0, arm(Fault(sm=0, bit=30)))
    assert collector.wants(device)
    collector.capture(device, gemm, 0, **place)
    assert not collector.wants(device)


def test_a_deep_tile_is_cut_to_the_cap(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(evidence, "MOST_BYTES", 100_000)
    capture(tmp_path, lambda d: random_gemm(d, "bf16", (1, 8, 64, 4096)), layer="x" * 10**6)
    (path,) = tmp_path.iterdir()
    assert 30_000 < path.stat().st_size <= 100_000
    assert (path.stat().st_mode & 0o077, len(evidence.read(path)[0].b)) == (0, 239)
    assert "weights, activations or gradients. evidence=False" in caplog.text


def test_a_full_disk_is_only_logged_and_leaves_no_piece(tmp_path, monkeypatch, caplog):
    def full(handle):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(evidence.os, "fsync", full)
    capture(tmp_path)
    assert (list(tmp_path.iterdir()), "No space left" in caplog.text) == ([], True)


def test_the_wait_for_a_second_failure_ends_and_a_new_alarm_renews_it(tmp_path):
    device, collector = SimulatedDevice(), evidence.Collector(tmp_path)
    for sm in 0, 7:
        device.checked_gemm(spread_gemm(device), 0, arm(Fault(sm=sm, bit=30)))
        assert sum(collector.wants(device) for _ in range(9999)) == evidence.PATIENCE
