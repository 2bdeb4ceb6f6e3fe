"""Everything that needs a GPU, with no network and no install: ``make gpu-check OUT=DIR``.

Each check is a process of its own, so a crash or a hang costs only that check. DIR gets
summary.json, checks.log and the measurements. The exit status is 0 if all passed, 1 if not, and 2
without a GPU.
"""

import argparse
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 460


@dataclass(frozen=True)
class Phase:
    """Checks that run side by side, as arguments to Python."""

    checks: Mapping[str, Sequence[str]]
    seconds: int = 0  # kept free for it by the phases before


def phases(out: Path) -> list[Phase]:
    """The tests share the GPU, as their time goes to compiling. A measurement has it alone."""
    workers = max(1, min(10, (os.cpu_count() or 1) - 6))
    pytest = ["-m", "pytest", "--on=cuda", "-v", "--tb=short", "-pno:cacheprovider"]
    pytest += ["--dist=worksteal"]
    others = [f"tests/test_{name}.py" for name in ("twins", "attention", "recompute", "healthy")]
    others += ["tests/flash", "tests/te/test_cuda.py", "tests/test_checker.py"]
    others += ["tests/megatron/test_integration.py"]
    campaign = ["--model=llama3.2-1b", "--scale=full", "--random-weights", "--plan=short"]
    tests = {
        "selftest": ["-m", "corechecker", "selftest", "--device=cuda:0"],
        "contract": [*pytest, "tests/contract", f"-n{workers}"],
        "other-ops": [*pytest, *others, "-kcuda or flash or two_gpus", "-mslow or not slow", "-n6"],
        "faulty-step": ["-m", "scripts.faulty_step"],
    }
    evidence = "tests/fixtures/evidence-v1.safetensors"
    return [
        Phase(tests),
        Phase({"scan": ["-m", "corechecker", "scan", "--seconds=3", "--json"]}, 15),
        Phase({"replay": ["-m", "corechecker", "replay", evidence, "--seconds=1", "--json"]}, 10),
        Phase({"overhead": ["-m", "eval.overhead", f"--out={out}", "--seconds=100"]}, 115),
        Phase({"bench": ["kernels/bench.py", f"--out={out}", "--seconds=30"]}, 40),
        Phase({"fingerprint": ["kernels/fingerprint_bench.py", f"--out={out}"]}, 20),
        Phase({"campaign": ["-m", "eval", *campaign, "--seconds=30", f"--out={out}"]}, 50),
    ]


def run_check(arguments: Sequence[str], deadline: float) -> tuple[dict[str, object], str]:
    """Runs Python until ``deadline`` on the monotonic clock. Returns the result and the output."""
    started = time.monotonic()
    with tempfile.TemporaryFile("w+", errors="replace") as output:
        process = subprocess.Popen(
            [sys.executable, *arguments],
            cwd=ROOT,
            env={**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            status = "failed" if process.wait(max(0, deadline - started)) else "passed"
        except subprocess.TimeoutExpired:
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            status = "timed out"
        output.seek(0)
        return {"status": status, "seconds": round(time.monotonic() - started, 1)}, output.read()


def run_phases(plan: Sequence[Phase], log: Path, deadline: float) -> dict[str, dict[str, object]]:
    results = {}
    with log.open("w", encoding="utf-8") as file, ThreadPoolExecutor() as pool:
        for position, phase in enumerate(plan):
            until = deadline - sum(later.seconds for later in plan[position + 1 :])
            running = {name: pool.submit(run_check, a, until) for name, a in phase.checks.items()}
            for name, future in running.items():
                results[name], output = future.result()
                line = "{}: {status} after {seconds} s".format(name, **results[name])
                print(line, flush=True)
                print(f"===== {line}\n{output}", file=file, flush=True)
    return results


def main() -> int:
    deadline = time.monotonic() + SECONDS
    names = [name for phase in phases(Path()) for name in phase.checks]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR")
    parser.add_argument("--only", nargs="+", choices=names, default=names)
    options = parser.parse_args()
    out = options.out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    plan = [
        Phase(checks, phase.seconds)
        for phase in phases(out)
        if (checks := {name: a for name, a in phase.checks.items() if name in options.only})
    ]
    gpu = torch.cuda.get_device_name(0) if torch.cuda.is_available() else None
    results = run_phases(plan, out / "checks.log", deadline) if gpu else {}
    passed = bool(results) and all(result["status"] == "passed" for result in results.values())
    summary = {
        "format": "corechecker-gpu-check",
        "version": 1,
        "passed": passed,
        "gpu": gpu,
        "versions": {
            package: importlib.metadata.version(package)
            for package in ("torch", "triton", "transformers")
        },
        "checks": results,
    }
    (out / "summary.json").write_text(json.dumps(summary, indent=1) + "\n")
    if gpu is None:
        print("torch sees no GPU, so nothing was checked. `make test` needs none.", file=sys.stderr)
        return 2
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
