"""Transformer Engine's real Python layer over a stand-in. It shows the wiring, and no more."""

import sys
from pathlib import Path

import pytest
import torch

from corechecker.intercept import transformer_engine as hooks
from tests.processes import on_ranks
from tests.te import cases, stand_in
from tests.te.cases import BF16, assert_same, assert_twinned, checked, extensions


def fp8(te, *shape):
    data = torch.randn(shape).to(torch.float8_e4m3fn).view(torch.uint8)
    dtype = sys.modules["transformer_engine_torch"].DType.kFloat8E4M3
    stored = {"data": data, "fp8_scale_inv": torch.ones(1), "fp8_dtype": dtype}
    return te.Float8Tensor(shape, BF16, device=data.device, **stored)


def quantizer(te):
    dtype = sys.modules["transformer_engine_torch"].DType.kFloat8E4M3
    return te.Float8Quantizer(torch.ones(1), torch.zeros(1), dtype)


def attend(q, backward=False, **options):
    attention = extensions("fused_attn")
    lengths = torch.tensor([0, 8], dtype=torch.int32)
    backend = attention.FusedAttnBackend["F16_arbitrary_seqlen"]
    head, options = (8, 8, lengths, lengths, q, q, q), {"attn_mask_type": "causal", **options}
    if not backward:
        return attention.fused_attn_fwd(True, *head, BF16, backend, **options)[0]
    if "dqkv_dtype" in attention.fused_attn_bwd.__code__.co_varnames:
        options["dqkv_dtype"] = None
    options |= {"aux_ctx_tensors": [q], "fused_attention_backend": backend}
    return attention.fused_attn_bwd(*head, q, q, BF16, **options)[:3]


def fp8_gemms_get_twins(te, torch_device):
    watched = hooks._data_of([operand := fp8(te, 16, 16)])
    assert {id(operand._data), id(operand._scale_inv)} <= set(map(id, watched))
    a, b = fp8(te, 48, 32), fp8(te, 16, 32)
    assert_twinned(lambda: extensions("gemm").general_gemm(a, b, BF16), "te::generic_gemm")


def grouped_tensors_get_twins(te, torch_device):
    def te_general_grouped_gemm_for_discrete_out(a, trans_a, b, trans_b, outs):
        return [out.data.add_(1) for out in outs]

    def run():
        outs = [torch.ones(4, 4), torch.ones(0, 4)]
        getattr(native, name)(None, False, None, True, outs)
        return outs

    native, name = sys.modules[hooks.NATIVE], te_general_grouped_gemm_for_discrete_out.__name__
    setattr(native, name, te_general_grouped_gemm_for_discrete_out)
    assert_twinned(run, f"te::{name}")


def attention_gets_twins_with_the_same_dropout(te, torch_device):
    q, own = torch.randn(8, 1, 2, 16).to(BF16), torch.Generator()
    packed = {"attn_mask_type": "padding_causal", "qkv_layout": "thd_thd_thd"}
    for run in (
        lambda: [attend(q), torch.rand(3)],
        lambda: [attend(q, rng_gen=own.manual_seed(1)), torch.rand(3, generator=own)],
        lambda: attend(q[:, 0], **packed),
    ):
        assert_twinned(run, "te::fused_attn_forward")
    assert_twinned(lambda: attend(q, backward=True), "te::fused_attn_backward")


def the_rest_runs_once_and_is_listed(te, torch_device):
    native, gemm = sys.modules[hooks.NATIVE], extensions("gemm").general_gemm
    x, q = torch.randn(16, 32).to(BF16), torch.randn(8, 1, 2, 16).to(BF16)
    overlap = {"ub": object(), "ub_type": object(), "bulk_overlap": True}

    def run():
        torch.manual_seed(0)
        return [
            gemm(x, x, **overlap)[0],
            gemm(x, x, quantization_params=quantizer(te))[0],
            attend(q, attn_mask_type="padding"),
            attend(q, o_quantizer=quantizer(te)),
            native.rmsnorm_fwd(x, x[0], 1e-5)[0],
            x.float() @ torch.eye(32),
        ]

    seen, report = checked(run)
    assert_same(seen, run())
    assert {op: calls for op, calls in report.unchecked.items() if op.startswith("te::")} == {
        "te::generic_gemm (communication overlap)": 1,
        "te::generic_gemm (quantized output)": 1,
        "te::fused_attn_forward (padded batch)": 1,
        "te::fused_attn_forward (FP8)": 1,
        "te::rmsnorm_fwd": 1,
    }


def run_cases(folder):
    te = stand_in.load(folder)
    for case in (
        *cases.ON_ANY_DEVICE,
        fp8_gemms_get_twins,
        grouped_tensors_get_twins,
        attention_gets_twins_with_the_same_dropout,
        the_rest_runs_once_and_is_listed,
    ):
        case(te, torch.device("cpu"))
    return sys.modules["transformer_engine"].__version__


@pytest.mark.matrix
@pytest.mark.parametrize("version", ["2.12.0", "2.21.0"])
def test_the_python_layer(version):
    if not (folder := Path(sys.prefix, f"te-{version}")).is_dir():
        pytest.skip(f"{folder} is missing; `make test-matrix` installs it")
    assert on_ranks(1, run_cases, folder) == [version]


def test_nothing_is_imported_for_a_program_that_does_not_use_it(monkeypatch):
    for name in (hooks.PACKAGE, hooks.NATIVE):
        monkeypatch.delitem(sys.modules, name, raising=False)
    checked(lambda: torch.eye(2) @ torch.eye(2))
    assert not {hooks.PACKAGE, hooks.NATIVE} & set(sys.modules)
