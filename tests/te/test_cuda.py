"""Transformer Engine's own kernels, where it is installed and there is a GPU."""

import pytest
import torch

from tests.te import cases
from tests.te.cases import BF16, assert_close, assert_twinned, checked, passes

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")]
GPU = torch.device("cuda", 0)


@pytest.fixture
def te():
    return pytest.importorskip("transformer_engine.pytorch")


@pytest.mark.parametrize("case", cases.ON_ANY_DEVICE)
def test_case(te, case):
    case(te, GPU)


def test_fp8_gemms_get_twins(te):
    if torch.cuda.get_device_capability() < (8, 9):
        pytest.skip("this GPU has no FP8")
    from transformer_engine.common.recipe import Float8CurrentScaling

    layer = te.Linear(256, 256, params_dtype=BF16, device=GPU)
    run = passes(layer, torch.randn(256, 256, dtype=BF16, device=GPU))
    layer.forward = lambda x, forward=layer.forward: in_fp8(forward, x)

    def in_fp8(forward, x):
        with te.autocast(recipe=Float8CurrentScaling()):
            return forward(x)

    assert_twinned(run, "te::generic_gemm")


@pytest.mark.parametrize("dropout", [0, 0.1])
def test_fused_attention_gets_twins_and_no_false_finding(te, monkeypatch, dropout):
    monkeypatch.setenv("NVTE_FLASH_ATTN", "0")
    attention = te.DotProductAttention(8, 64, attention_dropout=dropout, attn_mask_type="causal")
    qkv = [torch.randn(512, 2, 8, 64, dtype=BF16, device=GPU, requires_grad=True) for _ in "qkv"]

    def run():
        torch.manual_seed(0)
        y = attention(*qkv)
        return [y.detach(), *torch.autograd.grad(y, qkv, y.detach())]

    seen, report = checked(run)
    assert report.findings == []
    assert not any("fused_attn" in op for op in report.unchecked)
    assert_close(seen, run())
    assert_twinned(lambda: run()[0], "te::fused_attn_forward")
