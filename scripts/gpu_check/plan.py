"""The checks, in the order of their worth, and how their results are read."""

import csv
import dataclasses
import json
import os
from collections.abc import Collection, Sequence

from corechecker.devices import INTERPRET
from eval import overhead, timing
from eval.results import RESULTS
from scripts.gpu_check.runner import Check, Phase, Reading
from scripts.gpu_check.summary import Status
from scripts.timing import PARTIAL

HEADLINE = "every=1"
OTHER_TESTS = (
    "tests/checks/test_twins.py",
    "tests/checks/test_attention.py",
    "tests/checks/test_recompute.py",
    "tests/checks/test_recompute_excuses.py",
    "tests/checks/test_healthy.py",
    "tests/checks/test_vendor.py",
    "tests/checks/test_triton_kernels.py",
    "tests/checks/test_compiled.py",
    "tests/checks/test_custom_ops.py",
    "tests/runtime/test_inference.py",
    "tests/runtime/test_attribution.py",
    "tests/runtime/test_router.py",
    "tests/runtime/test_step_rerun.py",
    "tests/intercept/test_cuda_libraries.py",
    "tests/intercept/test_overrides.py",
    "tests/flash",
    "tests/te/test_cuda.py",
    "tests/megatron/test_integration.py",
)


def phases(*, rehearse: bool) -> list[Phase]:
    """The tests share the GPU, as their time goes to compiling. A measurement has it alone."""

    def either(real: Sequence[str], rehearsed: Sequence[str]) -> Sequence[str]:
        return rehearsed if rehearse else real

    out, seconds, tiny = "--out={out}", "--seconds={seconds}", either([], ["--rehearse"])
    device = either(["--device=cuda:0"], ["--device=simulated"])

    def own(name: str, module: str, *arguments: str) -> Check:
        command = ["-m", f"scripts.gpu_check.{module}", "{out}/result.json", *arguments, *tiny]
        return Check(name, command, ("result.json", _as_it_says))

    def step_overhead(name: str, *arguments: str) -> Check:
        command = ["-m", "eval.overhead", out, seconds, *arguments, *tiny]
        return Check(name, command, ("overhead.json", _overhead), ["overhead.csv"], unfinished=2)

    def tests(name: str, *arguments: str) -> Check:
        command = ["-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
        command += ["-pno:cacheprovider", "-pscripts.gpu_check.progress", "--dist=worksteal"]
        command += ["--progress={out}/result.json", *either(["--on=cuda"], ["--on=cpu"])]
        return Check(name, [*command, *arguments], ("result.json", _as_it_says))

    assumptions = own("assumptions", "assumptions")
    if rehearse:  # it reads the kernels' buffers, which the simulated device lacks
        interpreted = {"TRITON_INTERPRET": "1", INTERPRET: "1"}
        assumptions = dataclasses.replace(assumptions, environment=interpreted)
    scan = ["-m", "corechecker", "scan", *device, *either(["--seconds=3"], ["--seconds=0"])]
    replay = ["-m", "corechecker", "replay", "tests/fixtures/evidence-v1.safetensors", *device]
    workers = max(1, min(10, (os.cpu_count() or 1) - 6))
    contract = either(["tests/contract", f"-n{workers}"], ["tests/contract/test_faults.py", "-n0"])
    others = either([*OTHER_TESTS, "-n6"], ["tests/intercept/test_cuda_libraries.py", "-n0"])
    headline = [f"--modes={HEADLINE}", *either(["--rounds=3"], ["--rounds=1"])]
    # On the simulated device, a budget would put a thousand steps between two checks.
    left_out = [HEADLINE, *either([], ["budget=0.01", "every=100"])]
    other_modes = ["--modes", *(mode for mode in timing.MODES if mode not in left_out)]
    other_modes += either([], ["--rounds=1", "--models=llama3.2-1b"])
    one_model = ["--models=llama3.2-1b"]
    original = [*headline, "--setup=original", *either([], one_model)]
    compiled = [*headline, "--setup=compiled", *one_model]
    fingerprint = ["kernels/fingerprint_bench.py", out, *tiny]
    bench = ["kernels/bench.py", out, seconds, *tiny]
    campaign = ["-m", "eval", "--model=llama3.2-1b", "--plan=short", out, seconds]
    few = ["--tokens=16", "--element-trials=1", "--replay-trials=0", "--step-trials=0"]
    few += ["--onset-trials=0", "--interval-trials=0"]
    campaign += either(["--scale=full", "--random-weights"], ["--scale=tiny", *few])
    detections = [RESULTS, "detection.csv"]
    return [
        Phase(120, [own("compile", "precompile", "first")]),
        Phase(90, [Check("selftest", ["-m", "corechecker", "selftest", *device])]),
        Phase(90, [step_overhead("headline", *headline)], vital=True),
        Phase(60, [own("compile-rest", "precompile", "rest")]),
        Phase(45, [assumptions]),
        Phase(25, [own("tpc", "tpc")]),
        Phase(40, [Check("scan", [*scan, "--json"])]),
        Phase(20, [Check("replay", [*replay, "--seconds=1", "--json"])]),
        Phase(25, [Check("fingerprint", fingerprint, ("fingerprint.csv", _rows))]),
        Phase(
            120,
            [
                tests("contract", *contract),
                tests("other-ops", *others, "-kcuda or flash or two_gpus", "-mslow or not slow"),
                Check("faulty-step", ["-m", "scripts.faulty_step", *either([], ["--tiny"])]),
            ],
        ),
        Phase(40, [Check("bench", bench, ("bench.csv", _bench), ["bench.csv"], PARTIAL)]),
        Phase(80, [step_overhead("overhead", *other_modes)]),
        Phase(50, [Check("campaign", campaign, (RESULTS, _campaign), detections, unfinished=2)]),
        Phase(60, [step_overhead("overhead-original", *original)]),
        Phase(90, [step_overhead("overhead-compiled", *compiled)]),
    ]


def only(names: Collection[str], plan: Sequence[Phase]) -> list[Phase]:
    return [
        dataclasses.replace(phase, checks=checks)
        for phase in plan
        if (checks := [check for check in phase.checks if check.name in names])
    ]


def _status(*, failed: object, unfinished: object = False) -> Status:
    return "failed" if failed else "partial" if unfinished else "passed"


def _as_it_says(text: str) -> Reading:
    result = json.loads(text)
    return result.pop("status"), result


def _overhead(text: str) -> Reading:
    record = json.loads(text)
    reasons = set(overhead.reasons(record)) - {timing.NOT_INSTALLED}
    failed = any(reason.startswith(timing.FAILED) for reason in reasons)
    return _status(failed=failed, unfinished=reasons), record


def _rows(text: str) -> Reading:
    return "passed", list(csv.DictReader(text.splitlines()))


def _bench(text: str) -> Reading:
    right = [row["right"] == "True" for row in csv.DictReader(text.splitlines())]
    return _status(failed=not all(right)), {"gemms": len(right), "wrong": right.count(False)}


def _campaign(text: str) -> Reading:
    results = json.loads(text)
    targets, pending = results["summary"]["targets"], results["pending"]
    missed = any(target["status"] == "missed" for target in targets)
    result = {"trials": len(results["trials"]), "pending": pending, "targets": targets}
    return _status(failed=missed, unfinished=pending), result
