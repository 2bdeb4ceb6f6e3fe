"""The main job, on a tiny Llama."""

import pytest
import torch

import corechecker
from corechecker.devices import open_device
from corechecker.faults import Fault, inject
from tests.conftest import INTERPRETED
from tests.models import same_weights, tiny, train

pytestmark = pytest.mark.usefixtures("deterministic")


def trained(where, faults, protected=True):
    model = tiny(layers=1, dtype=torch.bfloat16, attn_implementation="eager").to(where)
    # A GPU puts small GEMMs on the same few SMs every time, so it needs many tiles.
    shape = (16, 256) if where.type == "cuda" else (1, 32) if INTERPRETED else (2, 32)
    with inject(*faults), corechecker.protect(model, on_fault="continue") as checker:
        train(model, checker if protected else None, steps=2, shape=shape)
    return model, checker.report()


def test_faulty_sms_are_named_and_the_weights_end_healthy(where, monkeypatch):
    if INTERPRETED:  # they would double its time
        monkeypatch.setattr("corechecker.devices.base.OPENING_AUDITS", 0)
    healthy, report = trained(where, [])
    assert (report.findings, report.faulty_sms, report.steps_checked) == ([], {}, 2)
    for sms in ([7], [2, 9]):
        faults = [Fault(sm=sm, bit=28) for sm in sms]
        repaired, report = trained(where, faults)
        assert report.faulty_sms == {open_device(where).id: sms}
        assert {finding.sm for finding in report.findings} == set(sms)
        assert same_weights(repaired, healthy)
    assert not same_weights(trained(where, faults, protected=False)[0], healthy)
