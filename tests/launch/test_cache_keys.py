"""A kernel that one process has compiled is found by another, whatever each did before."""

import runpy

import triton.language as tl

from corechecker.kernels import layout
from corechecker.launch import plan
from tests.processes import on_ranks


def cache_keys():
    import torch.distributed as dist

    from corechecker.kernels.fused.kernel import fused_kernel
    from corechecker.launch import arguments, fingerprint

    kernels = [fused_kernel, fingerprint.flat_kernel, fingerprint.strided_kernel]
    kernels += [arguments.encode_kernel, arguments.product_kernel, arguments.replay_kernel]
    return {each.__name__: each.cache_key for each in kernels[:: -1 if dist.get_rank() else 1]}


def test_the_keys_do_not_depend_on_the_order_of_use():
    forwards, backwards = on_ranks(2, cache_keys)
    assert len(forwards) == 6
    assert forwards == backwards


def test_a_release_that_only_moves_a_cell_does_not_get_the_old_binaries(monkeypatch):
    assert runpy.run_path(plan.__file__)["_LAYOUT_DIGEST"] == plan._LAYOUT_DIGEST
    monkeypatch.setattr(layout, "OWNER", tl.constexpr(9))
    assert runpy.run_path(plan.__file__)["_LAYOUT_DIGEST"] != plan._LAYOUT_DIGEST
