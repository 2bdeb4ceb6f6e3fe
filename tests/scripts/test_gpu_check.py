"""gpu-check without a GPU: its rehearsal, its care for results, and its measurements' logic."""

import json
import pickle
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
import triton

from corechecker.datatypes.gemm import Gemm
from corechecker.datatypes.limit import WIDEST_TILE, Grade
from corechecker.devices import open_device
from corechecker.devices.simulated import arithmetic
from corechecker.diagnostics import selftest
from eval import overhead, tables
from scripts import timing
from scripts.gpu_check import __main__ as command
from scripts.gpu_check import assumptions, plan, precompile, runner, tpc
from scripts.gpu_check.runner import Check, Phase
from scripts.gpu_check.summary import NO_GPU, Summary
from tools.offline import OfflineDevice

CPU = torch.device("cpu")
PLAN = plan.phases(rehearse=False)
CHECKS = {check.name: check for phase in PLAN for check in phase.checks}


def summary_in(folder):
    return json.loads((folder / "summary.json").read_text())


@pytest.mark.kernels
def test_the_rehearsal_runs_every_check_and_claims_nothing(tmp_path):
    def recorded():
        return {path.name: path.read_bytes() for path in tables.FOLDER.glob("*.csv")}

    before = recorded()
    arguments = ["-m", "scripts.gpu_check", tmp_path, "--rehearse", "--seconds=9999"]
    run = subprocess.run([sys.executable, *arguments], cwd=runner.ROOT, capture_output=True)
    summary, said = summary_in(tmp_path), run.stdout.decode()
    statuses = {name: check["status"] for name, check in summary["checks"].items()}
    assert statuses == dict.fromkeys(CHECKS, "passed") | {"tpc": "partial"}, said
    assert run.returncode == timing.PARTIAL, run.stderr.decode()
    assert (summary["passed"], summary["gpu"], summary["note"]) == (False, None, NO_GPU)
    assert said.endswith(NO_GPU + "\n")
    assert recorded() == before
    written = {path.name for path in tmp_path.iterdir()}
    assert written == {"summary.json", "checks.log", "bench.csv", "results.json"}

    results = {name: check.get("result") for name, check in summary["checks"].items()}
    modes = {name: list(each["modes"]) for name, each in results["headline"]["models"].items()}
    assert modes == {name: ["every=1"] for name in overhead.DEFAULT_MODELS}
    assert results["compile"]["kernels"] > results["compile"]["compiled"] == 1
    assert results["contract"]["passed"] > 0
    measured = results["assumptions"]
    assert all(0 < row["worst_share"] < 1 and not row["suspects"] for row in measured["residuals"])
    assert all(row["owners"] and row["witnesses"] for row in measured["reach"])
    assert all(
        {"expect", "product"} <= row["general_us"].keys() for row in measured["kernel_times"]
    )


def test_the_headline_comes_first_and_six_files_come_back():
    assert list(CHECKS)[:3] == ["compile", "selftest", "headline"]
    kept = {name for check in CHECKS.values() for name in check.keeps}
    assert len(kept | {"summary.json", "checks.log"}) <= 6


def test_the_tests_that_a_rehearsal_leaves_out_exist():
    assert [path for path in plan.OTHER_TESTS if not (runner.ROOT / path).exists()] == []


@pytest.mark.parametrize("seconds", [100, 540])
def test_hangs_before_the_headline_leave_it_time(seconds):
    left = seconds - runner.allowance(PLAN, seconds)
    left -= runner.allowance(PLAN[1:], left)
    assert runner.allowance(PLAN[2:], left) == left >= seconds / 4


def test_the_chosen_checks_get_all_the_time(tmp_path, monkeypatch):
    assert runner.allowance(plan.only(["bench"], PLAN), 500) == 500
    assert runner.allowance(plan.only(["bench", "overhead"], PLAN), 300) == 100
    echo = Check("bench", ["-c", "print('planning for', {seconds})"])
    monkeypatch.setattr(plan, "phases", lambda rehearse: [*PLAN[:3], Phase(1, [echo])])
    assert command.main([str(tmp_path), "--rehearse", "--only", "bench", "--seconds=5000"]) == 0
    (planned,) = (tmp_path / "checks.log").read_text().splitlines()[0].split()[3:]
    assert 4000 < int(planned) < 5000
    assert list(summary_in(tmp_path)["checks"]) == ["bench"]


def test_without_a_gpu_it_is_no_pass(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert command.main([str(tmp_path)]) == 2
    summary = summary_in(tmp_path)
    assert (summary["passed"], summary["checks"]["headline"]) == (False, {"status": "not run"})


def run_checks(folder, monkeypatch, *checks):
    """Their time runs out when all those that hang have said so."""
    clock, poll, log = [0], runner._Process.poll, folder / "checks.log"

    def watchful(process):
        hanging = sum("hang" in check.name for check in checks)
        ended = len(checks) - hanging
        text = log.read_text()
        clock[0] += 100 * (text.count("HANGING\n") == hanging and text.count("=====") >= ended)
        return poll(process)

    monkeypatch.setattr(runner._Process, "poll", watchful)
    monkeypatch.setattr(runner, "time", type("Clock", (), {"sleep": time.sleep}))
    runner.time.monotonic = lambda: clock[0]
    late = Check("late", ["-c", "pass"])
    summary = Summary(folder, [c.name for c in (*checks, late)], gpu="stand-in", invocation={})
    runner.run_phases([Phase(50, checks), Phase(50, [late])], summary, 100, {})
    return summary_in(folder)["checks"], log.read_text()


HANG = "print('HANGING'); import time; time.sleep(3600)"


def test_partial_is_told_from_failed_and_results_outlive_a_hang(tmp_path, monkeypatch):
    def bench(name, right, then):
        write = f"open('{{out}}/bench.csv', 'w').write('right\\n{right}\\n'); {then}"
        return Check(name, ["-c", write], CHECKS["bench"].reads, unfinished=3)

    keeper = ["-c", "open('{out}/rows.csv', 'w').write('so far'); " + HANG]
    results, log = run_checks(
        tmp_path,
        monkeypatch,
        bench("finishes", True, "pass"),
        bench("runs short", True, "exit(3)"),
        bench("crashes", True, "1 / 0"),
        bench("hangs", True, HANG),
        bench("is wrong and hangs", False, HANG),
        Check("hangs at once", keeper, keeps=["rows.csv"]),
    )
    statuses = ["passed", "partial", "failed", "partial", "failed", "timed out", "not run"]
    assert [result["status"] for result in results.values()] == statuses
    assert results["hangs"]["result"] == {"gemms": 1, "wrong": 0}
    assert (tmp_path / "rows.csv").read_text() == "so far"
    assert "[crashes] ZeroDivisionError" in log
    assert '[hangs at once]   File "<string>", line 1' in log


def test_a_timeout_loses_no_traceback(tmp_path, monkeypatch):
    (tests := tmp_path / "test_some.py").write_text(
        "import time\n"
        "def test_good(): pass\n"
        "def test_bad(): assert 6 * 7 == 41\n"
        "def test_slow(): time.sleep(3600)\n"
    )
    (tmp_path / "conftest.py").write_text(
        "def pytest_addoption(parser): parser.addoption('--on')\n"
        "def pytest_runtest_logreport(report):\n"
        "    if report.nodeid.endswith('slow'): print('HANGING')\n"
    )
    options = [each for each in CHECKS["contract"].arguments if each != "tests/contract"]
    check = Check("hangs", [*options, "-n1", str(tests)], CHECKS["contract"].reads)
    results, log = run_checks(tmp_path, monkeypatch, check)
    assert "assert (6 * 7) == 41" in log
    tally = results["hangs"]["result"]
    assert (results["hangs"]["status"], tally["passed"]) == ("failed", 1)
    names = [name.rpartition("::")[2] for name in tally["failed"] + tally["running"]]
    assert names == ["test_bad", "test_slow"]


@pytest.mark.kernels
def test_a_launch_finds_its_kernels_in_the_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(triton.runtime.driver, "_active", None)
    a = torch.empty(64, 72, dtype=torch.bfloat16)[:, 1:65]  # unaligned, which changes the kernels
    gemm = Gemm(a=a, b=torch.empty_like(a).T, out=torch.empty_like(a), precision="bf16")
    variants, listing = [], OfflineDevice(90)
    listing.launcher.runner = precompile.Lister(variants.append)
    for each in gemm, Gemm(a=a[:48], b=gemm.b, out=gemm.out[:48], precision="bf16"):
        listing.checked_gemm(each, 0)
    for variant in pickle.loads(pickle.dumps(variants)):
        precompile.compile_variant(variant, 90, with_launcher=False)
    cached = set(tmp_path.glob("*/*.cubin"))
    (device := OfflineDevice(90)).checked_gemm(gemm, 0)
    assert len(variants) == len(cached) == len(device.launched) == 4
    assert set(tmp_path.glob("*/*.cubin")) == cached


def test_the_self_tests_products_are_all_compiled_ahead(monkeypatch):
    seen, sample = [], selftest.sample
    monkeypatch.setattr(selftest, "sample", lambda *given: seen.append(given[1]) or sample(*given))
    precompile.self_test(device := open_device(CPU))
    assert seen == [
        x for p in precompile.DTYPES for path in selftest.suites(device, p) for x in path
    ]
    assert {variant.tiling.fused for variant in seen} == {False, True}


def test_a_share_of_one_is_where_the_checksum_starts_to_fail():
    a, b = torch.randn(1, 200, 96), torch.randn(1, 96, 2 * WIDEST_TILE)
    encoded, squares = arithmetic.row_sums(b, WIDEST_TILE)
    norms = a.square().sum(2, keepdim=True), squares.sum(1, keepdim=True)
    checksum = arithmetic.Checksum(a @ encoded, *norms, 96, WIDEST_TILE, "bf16")
    acc = a @ b
    acc[0, :, 300] += torch.logspace(-3, -1, 200)
    shares = assumptions.shares_of_limit(acc[0], checksum)
    clear = (shares - 1).abs() > 0.02
    assert 50 < (shares > 1).sum() < 150
    assert torch.equal((shares > 1)[clear], (checksum.grades(acc) != Grade.PASS)[clear])


def test_reach_names_an_sm_that_no_audit_finds(monkeypatch):
    device = open_device(CPU)
    small = {"small": device.fused_tilings("bf16")["small"]}
    monkeypatch.setattr(device, "fused_tilings", lambda precision: small)
    device.restrict(watched=[5], quarantined=[5])
    opening, later = assumptions.reach(device)
    assert 5 in opening["never_owners"]
    assert opening["owners"] == 132 - len(opening["never_owners"]) > later["owners"] > 0
    assert 0 < opening["witnesses"] < 132


DRIVER = """
#include "cuda.h"
#define NEED(condition) if (!(condition)) return CUDA_ERROR_INVALID_VALUE
static int open;
CUresult cuDeviceGetDevResource(CUdevice device, CUdevResource *all, CUdevResourceType type) {
  NEED(device == 0 && type == CU_DEV_RESOURCE_TYPE_SM);
  all->sm.smCount = 6;
  return 0;
}
CUresult cuDevSmResourceSplitByCount(CUdevResource *parts, unsigned *count,
    const CUdevResource *all, CUdevResource *rest, unsigned flags, unsigned fewest) {
  NEED(flags == CU_DEV_SM_RESOURCE_SPLIT_IGNORE_SM_COSCHEDULING && !rest);
  NEED(*count * fewest >= all->sm.smCount);
  *count = all->sm.smCount / fewest;
  for (unsigned i = 0; i < *count; i++) parts[i].sm.smCount = i;
  return 0;
}
CUresult cuDevResourceGenerateDesc(CUdevResourceDesc *to, CUdevResource *part, unsigned count) {
  *to = (CUdevResourceDesc)((1ull << 40) + part->sm.smCount);
  return count != 1;
}
CUresult cuGreenCtxCreate(CUgreenCtx *to, CUdevResourceDesc from, CUdevice _, unsigned flags) {
  NEED(flags == CU_GREEN_CTX_DEFAULT_STREAM && !open++);
  *to = (CUgreenCtx)from;
  return 0;
}
CUresult cuGreenCtxStreamCreate(CUstream *to, CUgreenCtx from, unsigned flags, int priority) {
  *to = (CUstream)from;
  return flags != CU_STREAM_NON_BLOCKING;
}
CUresult cuStreamDestroy(CUstream stream) { return 0; }
CUresult cuGreenCtxDestroy(CUgreenCtx context) { return --open; }
"""


@pytest.fixture(scope="module")
def driver(tmp_path_factory):
    """Built on NVIDIA's header. It has three partitions, whose streams end in their numbers."""
    library = tmp_path_factory.mktemp("driver") / "driver.so"
    headers = Path(triton.__file__).parent / "backends" / "nvidia" / "include"
    build = ["cc", "-shared", "-fPIC", f"-I{headers}", "-xc", "-", "-o", library]
    subprocess.run(build, input=DRIVER, text=True, check=True)
    return str(library)


@pytest.mark.parametrize(
    ("sms", "groups", "answer", "status"),
    [
        (6, [[2, 3], [0, 1], [4, 5]], "yes", "passed"),
        (6, [[0, 3], [1, 4], [2, 5]], "no", "failed"),
        (6, [[0, 1], [0, 1], [0, 1]], "undecided", "partial"),  # ids count within a partition
        (6, [[0, 1, 2, 3], [4], [5]], "undecided", "partial"),
        (8, [[0, 1], [2, 3], [4, 5]], "undecided", "partial"),
        (4, [], "undecided", "partial"),  # the driver refuses
    ],
)
def test_what_partitions_say_of_tpcs(driver, sms, groups, answer, status):
    result = tpc.examine(range(sms), driver, lambda stream: groups[stream - 2**40])
    assert (result["answer"], result["status"], result["partitions"]) == (answer, status, groups)
