"""The main job, on a tiny Llama."""

import pytest
import torch

import corechecker
from corechecker.devices import Device, open_device
from corechecker.faults import Fault, inject
from tests.models import same_weights, tiny, train

pytestmark = pytest.mark.usefixtures("deterministic")


@pytest.fixture
def trained(torch_device, emulated, monkeypatch):
    """On compiled kernels the model is wide enough for its linear layers to be fused."""
    if torch_device.type == "cuda":
        width, shape = 2048, (16, 256)
    elif emulated:
        width, shape = 128, (4, 64)
    else:
        width, shape = 64, (2, 32)

    def trained(*sms, protected=True):
        model = tiny(layers=1, width=width, dtype=torch.bfloat16, attn_implementation="eager")
        faults = [Fault(sm=sm, bit=28) for sm in sms]
        with (
            inject(*faults),
            corechecker.protect(model.to(torch_device), on_fault="continue") as checker,
        ):
            train(model, checker if protected else None, steps=2, shape=shape)
        return model, checker.report()

    return trained


def test_faulty_sms_are_named_and_the_weights_end_healthy(
    torch_device, emulated, trained, monkeypatch
):
    tilings, choose = set(), Device.tiling_for
    monkeypatch.setattr(Device, "tiling_for", lambda *x: tilings.add(t := choose(*x)) or t)
    healthy, report = trained()
    assert (report.findings, report.faulty_sms, report.steps_checked) == ([], {}, 2)
    for sms in ([7], [2, 9]):
        repaired, report = trained(*sms)
        assert report.faulty_sms == {open_device(torch_device).id: sms}
        assert {finding.sm for finding in report.findings} == set(sms)
        assert same_weights(repaired, healthy)
    if emulated or torch_device.type == "cuda":
        assert any(tiling.fused for tiling in tilings)
    assert not same_weights(trained(*sms, protected=False)[0], healthy)
