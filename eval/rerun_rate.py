"""Counts the steps that are run again in a healthy fine-tuning, in Hugging Face's Trainer.

Exits 1 if that is 0.5% of them or more, or if a step had a finding or was taken for recovered.
"""

import argparse
import sys
import tempfile
from collections.abc import Sequence

import transformers

from corechecker.hf_patches import CoreCheckerCallback
from eval import provenance, subject
from eval.arguments import DATA_HELP, at_least, run
from eval.data import read_documents
from eval.errors import UsageError
from eval.models import MODELS

TARGET = 0.005


def fine_tune(options: argparse.Namespace) -> int:
    device = provenance.best_device()
    weights = subject.weights_of(options.model, options.scale, folder=None, random_weights=False)
    model, tokens = subject.load(options.model, weights, read_documents(options.data), device)
    rows = tokens[: len(tokens) - len(tokens) % options.tokens].view(-1, options.tokens)
    if len(rows) < options.batch:
        raise UsageError(f"The data has only {len(tokens):,} tokens. Lower --batch or --tokens.")
    callback = CoreCheckerCallback(every=options.every)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=options.steps,
            per_device_train_batch_size=options.batch,
            learning_rate=subject.LEARNING_RATE,
            logging_steps=1,
            save_strategy="no",
            use_cpu=device.type == "cpu",
            disable_tqdm=True,
            report_to=[],
        )
        data = [{"input_ids": row, "labels": row} for row in rows]
        transformers.Trainer(model, arguments, train_dataset=data, callbacks=[callback]).train()
    assert callback.checker is not None
    report = callback.checker.report()
    share = report.steps_rerun / report.steps
    print(
        f"{report.steps_rerun} of {report.steps} steps were run again ({share:.2%}), and "
        f"{report.steps_recovered} recovered, on {provenance.hardware(device)}."
    )
    return int(share >= TARGET or report.steps_recovered > 0)


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m eval.rerun_rate", description=__doc__)
    add = parser.add_argument
    add("--model", choices=MODELS, default=subject.ALWAYS_PRETRAINED)
    add("--scale", choices=("tiny", "full"), default="full")
    add("--data", help=DATA_HELP)
    add("--steps", type=at_least(1), default=300)
    add("--batch", type=at_least(1), default=1, help="sequences in a step")
    add("--tokens", type=at_least(2), default=64, help="tokens in a sequence")
    add("--every", type=at_least(1), default=1000, help="the trigger looks at every step anyway")
    return run(parser, arguments, fine_tune)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
