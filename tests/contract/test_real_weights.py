"""The main job, on SmolLM2-135M's own weights and real text. It needs the hub."""

import copy

import pytest
import torch
from torch import nn

import corechecker
from corechecker.devices import Device, open_device
from corechecker.faults import Fault, inject
from eval import subject
from eval.data import read_documents
from eval.models import MODELS
from tests.models import same_weights

NAME, STEPS, TOKENS = "smollm2-135m", 2, 128


@pytest.mark.slow
@pytest.mark.on("emulator", "cuda")
@pytest.mark.usefixtures("deterministic")
def test_real_layers_end_with_healthy_weights(torch_device, monkeypatch):
    """The first two layers, and the head's rows for the words in the text: the emulator is slow."""
    whole, text = subject.load(NAME, MODELS[NAME]["hub_id"], read_documents(None), torch_device)
    words, ids = text[: STEPS * TOKENS].to(torch_device).unique(return_inverse=True)
    rows = whole.lm_head.weight.detach()[words]
    whole.model.layers = whole.model.layers[:2]
    whole.model.embed_tokens = nn.Embedding.from_pretrained(rows, freeze=False)
    whole.lm_head.weight = nn.Parameter(nn.functional.pad(rows, (0, 0, 0, -len(rows) % 64)))
    whole.config.vocab_size = len(whole.lm_head.weight)

    def trained(*faults):
        model = copy.deepcopy(whole).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
        with inject(*faults), corechecker.protect(model, on_fault="continue") as checker:
            for batch in ids.view(STEPS, 1, TOKENS):
                with checker.step():
                    model(input_ids=batch, labels=batch, use_cache=False).loss.backward()
                optimizer.step()
                optimizer.zero_grad()
        return model, checker.report()

    def note(device, gemm):
        tiling = choose(device, gemm)
        fused.add((gemm.shape[0] == 1 and gemm.precision == "bf16", tiling.fused))
        return tiling

    fused, choose = set(), Device.tiling_for
    monkeypatch.setattr(Device, "tiling_for", note)
    healthy, report = trained()
    assert (report.findings, report.steps_checked) == ([], STEPS)
    assert fused == {(True, True), (False, False)}  # every linear layer, and not attention
    repaired, report = trained(Fault(sm=7, bit=28))
    assert report.faulty_sms == {open_device(torch_device).id: [7]}
    assert same_weights(repaired, healthy)
    assert not same_weights(healthy, whole)
