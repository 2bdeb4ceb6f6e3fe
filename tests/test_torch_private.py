"""Each private torch API that corechecker leans on still behaves as it expects."""

import inspect

import torch

from corechecker.intercept import torch_private


def frames():
    return {info.frame.f_code: info.frame for info in inspect.stack(0)}


def test_a_module_call_has_a_frame_with_the_module():
    class Probe(torch.nn.Module):
        def forward(self):
            return frames()[torch_private.MODULE_CALL].f_locals["self"]

    probe = Probe()
    assert probe() is probe


def test_backward_is_recognised_and_its_node_matches_the_forward():
    seen = []
    y = torch.ones(1, requires_grad=True) * 2
    node = torch_private.newest_node()
    y.grad_fn.register_hook(
        lambda *_: seen.extend(
            [
                torch_private.in_backward(),
                torch_private.running_node(),
                torch_private.BACKWARD_CALL in frames(),
            ]
        )
    )
    y.exp().backward()
    assert seen == [True, node, True]
    assert (torch_private.in_backward(), torch_private.running_node()) == (False, None)


def test_the_version_counts_changes_through_views():
    x = torch.zeros(2, 2)
    before = torch_private.version(x.T)
    x[0].add_(1)
    assert torch_private.version(x.T) > before


def test_destroy_removes_a_kernel_at_once():
    library = torch.library.Library("aten", "IMPL")
    library.impl("i0", lambda x: x, "CPU")
    assert torch.zeros(()).i0() == 0
    torch_private.destroy(library)
    assert torch.zeros(()).i0() > 0.9
