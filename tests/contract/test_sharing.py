"""Encodings that one GEMM leaves for the next. The simulated device has none."""

import contextlib
import gc

import pytest
import torch
from torch import nn

import corechecker
from corechecker.devices.base import Device
from corechecker.faults import Fault, inject
from corechecker.launch import sharing
from corechecker.records.tiling import Tiling, tilings_for
from tests.conftest import INTERPRETED

pytestmark = pytest.mark.on("cuda", "emulator", "interpreter")


class Layer:
    """One linear layer, with sizes that no tile divides, and a record of what was shared."""

    def __init__(self, torch_device, monkeypatch, columns, routes):
        tokens, inputs, outputs = (
            (300, 136, 72) if torch_device.type == "cpu" else (4100, 2056, 2120)
        )
        self.x = torch.randn(tokens, inputs).to(torch_device, torch.bfloat16).requires_grad_()
        self.dy = torch.randn(tokens, outputs).to(torch_device, torch.bfloat16)
        self.linear = nn.Linear(inputs, outputs, bias=False).to(torch_device, torch.bfloat16)
        self.routes = routes
        monkeypatch.setattr(Device, "choose_audit", lambda self, *_: None)
        if torch_device.type == "cpu":
            compiled = tilings_for(90, "bf16")["large" if columns == 256 else "medium"]
            tiling = {"small": Tiling(32, columns, 64, 8, 1, 1) if INTERPRETED else compiled}
            monkeypatch.setattr(sharing, "FEWEST_ELEMENTS", 0)
            monkeypatch.setattr(
                type(corechecker.devices.open_device(torch_device)), "tilings", lambda *_: tiling
            )

    def step(self, checker, between=lambda: None):
        self.routes.clear()
        with checker.step() if checker else contextlib.nullcontext():
            y = self.linear(self.x)
            between()
            return y, *torch.autograd.grad(y, (self.x, self.linear.weight), self.dy)


@pytest.fixture
def layer(torch_device, monkeypatch, request, routes, emulated):
    return Layer(torch_device, monkeypatch, getattr(request, "param", 256), routes)


@pytest.fixture
def checker(layer):
    return corechecker.protect(layer.linear, on_fault="continue")


def equal(tensors, others):
    return all(map(torch.equal, tensors, others))


@pytest.mark.parametrize("layer", [128, 256], indirect=True)
def test_both_gradients_reuse_an_encoding_and_pass_their_checksums(layer, checker, monkeypatch):
    shared = layer.step(checker)
    assert layer.routes == [(False, False), (True, False), (True, True)]
    assert checker.report().tiles_replayed == 0
    assert layer.routes.held == (0, 0)
    torch.testing.assert_close(shared, layer.step(None), rtol=2**-6, atol=2**-4)
    monkeypatch.setattr(sharing, "MOST_BYTES", 0)
    assert equal(layer.step(checker), shared)
    assert layer.routes == [(False, False)] * 3


def test_faults_are_found_through_reused_encodings(layer, checker):
    healthy = layer.step(checker)
    checker.close()
    found = set()
    for sm in [*range(12)] * 4:
        with corechecker.protect(layer.linear, on_fault="continue") as checker:
            with inject(Fault(sm=sm, bit=28, phase="backward")):
                assert equal(layer.step(checker), healthy)
            for finding in (f for f in checker.report().findings if f.check != "scan"):
                assert finding.sm in (sm, None)
                assert finding.tile[1] < finding.shape[1]
                assert finding.tile[2] < finding.shape[2]
                found |= {finding.gemm} if finding.outcome == "repaired" else set()
        if found == {1, 2}:
            return
    pytest.fail(f"only the GEMMs {found} were hit")


def test_a_change_behind_torchs_back_is_noticed_and_is_no_finding(layer, checker):
    with pytest.warns(RuntimeWarning, match="without torch's knowledge"):
        changed = layer.step(checker, between=lambda: layer.x.data.mul_(-2))
    assert (checker.report().findings, checker.report().tiles_replayed > 0) == ([], True)
    assert equal(layer.step(checker)[1:], changed[1:])
    assert layer.routes == [(False, False)] * 3


def test_a_change_that_torch_sees_costs_no_replay(layer, checker):
    x = layer.x.detach()
    with checker.step():
        x @ layer.linear.weight.T
        x.neg_()
        layer.dy.T @ x
    assert (layer.routes[1][0], checker.report().tiles_replayed) == (False, 0)


def test_weights_updated_by_a_fused_optimizer_are_never_stale(layer, checker):
    optimizer = torch.optim.AdamW(layer.linear.parameters(), lr=0.1, fused=True)
    with checker.step():
        for _ in range(2):
            layer.linear(layer.x).backward(layer.dy)
            optimizer.step()
            layer.linear.weight.data.neg_()
    assert checker.report().tiles_replayed == 0


def test_an_encoding_goes_with_its_tensor(layer, checker):
    with checker.step():
        y = layer.linear(layer.x * 2)
        assert layer.routes.held[0] == 1
        del y
        gc.collect()
        assert layer.routes.held == (0, 0)
