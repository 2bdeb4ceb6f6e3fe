"""Everything that needs a GPU, with no network and no install: ``make gpu-check OUT=DIR``.

Each check is a process of its own, so a crash or a hang costs only that check. DIR gets a log for
each, and summary.json. The exit status is 0 if all passed, 1 if not, and 2 without a GPU.
"""

import argparse
import importlib.metadata
import json
import os
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch

ROOT = Path(__file__).resolve().parent.parent
SECONDS = 450


def correctness_checks() -> dict[str, list[str]]:
    """These run side by side: nearly all of their time goes to compiling kernels."""
    workers = max(1, min(12, (os.cpu_count() or 1) - 2))
    contract = ["pytest", "tests/contract", "--on=cuda", "-v", "--tb=short", f"-n{workers}"]
    return {
        "selftest": ["corechecker", "selftest", "--device=cuda:0"],
        "contract": [*contract, "-p", "no:cacheprovider"],
        "faulty-step": ["scripts.faulty_step"],
    }


def run_check(module: Sequence[str], log: Path, deadline: float) -> dict[str, object]:
    """Runs ``python -m`` until ``deadline`` on the monotonic clock."""
    started = time.monotonic()
    environment = {**os.environ, "HF_HUB_OFFLINE": "1", "PYTHONUNBUFFERED": "1"}
    with log.open("w") as output:
        process = subprocess.Popen(
            [sys.executable, "-m", *module],
            cwd=ROOT,
            env=environment,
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
    seconds = round(time.monotonic() - started, 1)
    print(f"{log.stem}: {status} after {seconds} s, see {log}", flush=True)
    return {"status": status, "seconds": seconds, "command": ["python", "-m", *module]}


def run_together(
    checks: Mapping[str, Sequence[str]], out: Path, deadline: float
) -> dict[str, dict[str, object]]:
    with ThreadPoolExecutor(len(checks)) as pool:
        running = {
            name: pool.submit(run_check, module, out / f"{name}.log", deadline)
            for name, module in checks.items()
        }
    return {name: future.result() for name, future in running.items()}


def main() -> int:
    deadline = time.monotonic() + SECONDS
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out", type=Path, metavar="DIR")
    out = parser.parse_args().out.resolve()
    out.mkdir(parents=True, exist_ok=True)
    gpu = torch.cuda.get_device_name(0) if torch.cuda.is_available() else None
    results = run_together(correctness_checks(), out, deadline) if gpu else {}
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
