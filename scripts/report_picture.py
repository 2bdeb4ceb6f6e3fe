"""Takes the README's picture of the report's page: python -m scripts.report_picture.

A tiny Llama trains under ``corechecker run`` on two simulated GPUs, one with a planted fault. The
picture, docs/report.png, has stand-ins for the host's name and the run's folder. It needs chromium.
"""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

PICTURE = Path(__file__).parent.parent / "docs" / "report.png"
WIDTH, HEIGHT = 1100, 1130
FAULT = "sm=17,bit=28,device=1,from_step=5"

JOB = """\
import torch
from transformers import LlamaConfig, LlamaForCausalLM, Trainer, TrainingArguments

torch.manual_seed(0)
config = LlamaConfig(
    vocab_size=256, hidden_size=128, intermediate_size=256, num_hidden_layers=2,
    num_attention_heads=4,
)
rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (64, 64))]
args = TrainingArguments(
    "out", max_steps=8, save_steps=2, per_device_train_batch_size=2, use_cpu=True, report_to=[]
)
Trainer(LlamaForCausalLM(config), args, train_dataset=rows).train()
"""


def simulate(folder: Path) -> Path:
    """Runs the job in ``folder``, and returns the report's page."""
    (folder / "train.py").write_text(JOB, encoding="utf-8")
    corechecker = [sys.executable, "-m", "corechecker"]
    run = ["run", "--run-dir", "run", "--simulated", "2", "--inject", FAULT]
    job = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", "{gpus}", "train.py"]
    os.environ["CORECHECKER_STATE_DIR"] = str(folder / "state")  # not the user's own list
    subprocess.run([*corechecker, *run, "--", *job], cwd=folder, check=True)
    page = folder / "report.html"
    report = subprocess.run(
        [*corechecker, "report", "run", "--html", page], cwd=folder, check=False
    )
    if report.returncode != 1:
        sys.exit(f"The report should have found corruption, but it exited {report.returncode}.")
    return page


def anonymise(html: str, folder: Path) -> str:
    """Only where the page names a host, since a host may be called "rank" or "cuda"."""
    host = rf"(\bhost |\bon |<dt>Host</dt><dd>){re.escape(socket.gethostname())}(?![\w-])"
    return re.sub(host, r"\1node-1", html.replace(str(folder), "/runs"))


def photograph(page: Path) -> None:
    flags = ["headless", "disable-gpu", "disable-background-networking", "hide-scrollbars"]
    flags += [f"user-data-dir={page.parent / 'profile'}", f"window-size={WIDTH},{HEIGHT}"]
    flags.append(f"screenshot={PICTURE}")
    if os.geteuid() == 0:
        flags.append("no-sandbox")  # Chromium does not start as root with it
    subprocess.run(["chromium", *(f"--{flag}" for flag in flags), page.as_uri()], check=True)


def main() -> None:
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as name:
        folder = Path(name).resolve()
        page = simulate(folder)
        page.write_text(anonymise(page.read_text(encoding="utf-8"), folder), encoding="utf-8")
        photograph(page)


if __name__ == "__main__":
    main()
