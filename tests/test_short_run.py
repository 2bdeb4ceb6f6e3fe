"""A short run of the Trainer in which each check finds a fault. It is for `make test-matrix`."""

import pytest
import transformers

from corechecker import CorruptionError
from corechecker.faults import Fault, inject
from corechecker.hf_patches import CoreCheckerCallback
from corechecker.intercept import table
from corechecker.intercept.patches import Patches
from tests.models import tiny, tokens


def train(folder, callback):
    rows = [{"input_ids": row, "labels": row} for row in tokens(shape=(4, 32))]
    arguments = transformers.TrainingArguments(
        folder,
        max_steps=2,
        per_device_train_batch_size=2,
        gradient_checkpointing=True,
        eval_strategy="epoch",
        save_strategy="epoch",
        load_best_model_at_end=True,
        use_cpu=True,
        disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        tiny(layers=1), arguments, train_dataset=rows, eval_dataset=rows, callbacks=[callback]
    )
    trainer.train()
    return trainer


def test_a_healthy_run_is_clean_and_all_that_it_wraps_is_in_the_table(tmp_path, monkeypatch):
    wrap, wrapped = Patches.wrap, set()

    def noting(patches, owner, name, wrapper):
        wrapped.add(name)
        return wrap(patches, owner, name, wrapper)

    monkeypatch.setattr(Patches, "wrap", noting)
    train(tmp_path, callback := CoreCheckerCallback(twins=1.0, min_coverage=1))
    report = callback.checker.report()
    assert (report.findings, report.unchecked, report.steps_checked) == ([], {}, 2)
    assert report.inferences_checked == 1
    targets = (hook.target.rpartition(".")[2] for hook in (*table.CHECKPOINTS, *table.others()))
    assert {"training_step"} < wrapped <= {name for each in targets for name in each.split("|")}


@pytest.mark.parametrize(
    ("fault", "twins", "check"),
    [
        (Fault(sm=17, bit=28), 0, "checksum"),
        (Fault(op="silu", bit=28, call=0), 0, "recompute"),
        (Fault(op="attention", kind="offset", size=1.0, strikes=1), 1.0, "twin"),
    ],
    ids=["checksum", "recompute", "twin"],
)
def test_each_check_finds_its_fault(tmp_path, fault, twins, check):
    with inject(fault), pytest.raises(CorruptionError) as raised:
        train(tmp_path, CoreCheckerCallback(twins=twins))
    assert check in {finding.check for finding in raised.value.findings}
