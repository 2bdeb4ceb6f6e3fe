"""Megatron-LM itself, which is no package. MEGATRON_LM names a clone at the tag core_v0.16.1."""

import os

import pytest
import torch

from corechecker.faults import Fault
from eval.megatron import prepare
from eval.megatron.ranks import Ranks
from tests.megatron.test_prepare import save_tiny

TRAINING = """
    --tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --use-distributed-optimizer
    --bf16 --seq-length 16 --micro-batch-size 1 --global-batch-size 2 --train-iters 2 --lr 1e-4
    --split 100,0,0 --eval-iters 0 --eval-interval 100 --num-workers 0 --distributed-backend gloo
    --transformer-impl local --use-cpu-initialization --no-gradient-accumulation-fusion
    --no-masked-softmax-fusion --no-rope-fusion --no-persist-layer-norm
"""


@pytest.mark.slow
@pytest.mark.skipif("MEGATRON_LM" not in os.environ, reason="MEGATRON_LM is not set")
def test_pretrain_gpt_trains_what_was_prepared_under_protection(tmp_path, capsys):
    model = save_tiny(weights := tmp_path / "weights", "qwen3")
    (text := tmp_path / "text.txt").write_text("the " * 2000)
    given = ["--weights", weights, "--data", text, "--out", tmp_path / "out"]
    assert prepare.main(["--model", "qwen3-8b", *map(str, given)]) == 0
    shape = (tmp_path / "out/checkpoint/arguments.txt").read_text()
    arguments = f"{shape} {capsys.readouterr().out} {TRAINING}".split()
    with Ranks(4) as ranks:
        job = (os.environ["MEGATRON_LM"], arguments, Fault(sm=17, bit=29, rank=2))
        report, losses = ranks.call("tests.megatron.megatron_lm:pretrain", *job)[-1]
    assert (report.steps_checked, report.faulty_sms) == (2, {"simulated-2": [17]})
    ids = torch.ones(1, 17, dtype=torch.int64)
    assert losses[0] == pytest.approx(model(ids, labels=ids).loss.item(), rel=0.03)
