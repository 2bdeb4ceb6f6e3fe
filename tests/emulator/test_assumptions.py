"""What gpu-check will measure on a GPU, tried on the compiled kernels."""

import torch

from corechecker.devices import open_device
from scripts.gpu_check import assumptions


def test_healthy_products_stay_within_the_limit_on_truncating_tensor_cores(emulator, monkeypatch):
    monkeypatch.setattr(assumptions, "DEPTHS", (8192,))
    rows = assumptions.residuals(open_device(torch.device("cpu")))
    assert {row["precision"] for row in rows if row["fused"]} == {"bf16", "fp16"}
    for row in rows:
        assert 0 < row["worst_share"] < 1, row
        assert row["suspects"] == 0, row
        print(row)
