"""A Trainer that resumes on fewer ranks draws the samples that it would have drawn."""

import pytest
import torch
from transformers import Trainer, TrainingArguments

from corechecker.supervisor import trainer_data


class OwnLoader(Trainer):
    def get_train_dataloader(self):
        return super().get_train_dataloader()


def make(folder, batch, accumulation, kind=Trainer, **options):
    plain = {"use_cpu": True, "report_to": [], "remove_unused_columns": False}
    sizes = {"per_device_train_batch_size": batch, "gradient_accumulation_steps": accumulation}
    rows = [{"input_ids": [number] * (1 + number * 7 % 23)} for number in range(422)]
    arguments = TrainingArguments(folder, **plain, **sizes, **options)
    return kind(
        torch.nn.Linear(1, 1), arguments, lambda rows: [r["input_ids"][0] for r in rows], rows
    )


def epoch(trainer):
    torch.manual_seed(0)
    return [sample for batch in trainer.get_train_dataloader() for sample in batch]


@pytest.fixture
def said(monkeypatch):
    monkeypatch.setattr(trainer_data, "warn_of_samples", (reasons := []).append)
    return reasons


@pytest.mark.parametrize("strategy", ["random", "sequential", "group_by_length"])
def test_an_epoch_has_the_same_samples_in_the_same_order(tmp_path, said, strategy):
    """It began on two ranks with a batch of 2, whose samples one rank has in batches of 4."""
    options = {"dataloader_drop_last": True, "train_sampling_strategy": strategy}
    before = epoch(make(tmp_path, 2, 1, **options))[:420]
    trainer = make(tmp_path, 2, 1, **options)
    trainer_data.keep_samples(trainer, 4, 2)
    trainer.args.gradient_accumulation_steps = 2
    assert (epoch(trainer), said) == (before, [])
    assert epoch(make(tmp_path, 2, 2, **options)) != before


@pytest.mark.parametrize(("kind", "why"), [(Trainer, "last step is short"), (OwnLoader, "its own")])
def test_where_that_cannot_be_it_says_why(tmp_path, said, kind, why):
    trainer_data.keep_samples(make(tmp_path, 2, 1, kind), 4, 2)
    assert [why in reason for reason in said] == [True]
