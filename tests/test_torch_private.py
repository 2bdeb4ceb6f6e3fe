"""Each private torch API that corechecker leans on still behaves as it expects."""

import contextlib
import inspect
import sys
from unittest import mock

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import corechecker
from corechecker import torch_private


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
    node = torch_private.next_node_number() - 1
    y.grad_fn.register_hook(
        lambda *_: seen.extend(
            [
                torch_private.in_backward(),
                torch_private.node_number(torch_private.running_node()),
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


def test_the_allocator_gives_a_plain_tensor_and_has_a_form_for_gpus():
    x = torch_private.allocator(torch.device("cpu"))((2, 3), (3, 1), torch.bfloat16)
    assert (type(x), x.shape, x.stride(), x.dtype) == (torch.Tensor, (2, 3), (3, 1), torch.bfloat16)
    assert callable(torch_private.allocator(torch.device("cuda", 0)))


def test_a_new_op_changes_the_stamp():
    library, stamp = torch.library.Library("stamped", "DEF"), torch_private.definition_stamp()
    library.define("op(Tensor x) -> Tensor")
    assert torch_private.definition_stamp() != stamp


def stamp_of_i0():
    return torch_private.registration_stamp(torch.ops.aten.i0.default, "CPU")


def test_a_library_takes_and_drops_kernels_again_and_again():
    library, stamp = torch.library.Library("aten", "IMPL"), stamp_of_i0()
    for _ in range(2):
        torch_private.register(library, torch.ops.aten.i0.default, "CPU", lambda x: x)
        assert torch.zeros(()).i0() == 0
        assert stamp_of_i0()[0] == stamp[0]
        torch_private.unregister(library)
        assert torch.zeros(()).i0() > 0.9


def test_a_kernel_from_python_changes_the_stamp_and_is_told_from_torchs():
    library, stamp = torch.library.Library("aten", "IMPL"), stamp_of_i0()
    assert not torch_private.is_python_kernel(torch.library.get_kernel("aten::i0", "CPU"))
    library.impl("i0", lambda x: x, "CPU")
    try:
        assert stamp_of_i0()[0] != stamp[0]
        assert torch_private.is_python_kernel(torch.library.get_kernel("aten::i0", "CPU"))
    finally:
        library._destroy()


@pytest.mark.parametrize("protected", [False, True])
def test_torch_compile_can_be_kept_out_of_a_function_and_all_that_it_calls(protected):
    graphs, functions = [], {}
    source = "def inner(x): return x.sin()\ndef outer(x): return inner(x) + 1"
    exec(source, functions)  # new code objects, since the mark cannot be taken off
    if protected:
        torch_private.never_compile(functions["outer"])
    # The compiler is active in the callees of a frame that it skips, as around a graph break.
    call = torch.compiler.disable(lambda x: functions["outer"](x), recursive=False)
    torch.compile(lambda x: call(x), backend=lambda graph, _: graphs.append(graph) or graph)(
        torch.ones(2)
    )
    assert bool(graphs) != protected


def test_modules_and_their_own_tensors_are_those_of_the_public_calls():
    norm = torch.nn.BatchNorm1d(2)
    model = torch.nn.Sequential(torch.nn.Sequential(norm), norm)
    model.add_module("absent", None)
    assert list(torch_private.all_modules(model)) == list(model.modules())
    parameters, buffers = torch_private.own_tensors(norm)
    assert (list(parameters), list(buffers)) == (list(norm.parameters()), list(norm.buffers()))


def test_schemas_say_what_is_written():
    target, other, alpha = torch_private.arguments(torch.ops.aten.add_.Tensor)
    assert (target.name, target.alias_info.is_write, other.alias_info) == ("self", True, None)
    assert alpha.default_value == 1


def test_some_ops_take_numbers_for_tensors():
    assert (torch_private.takes_numbers("mul"), torch_private.takes_numbers("silu")) == (
        True,
        False,
    )


def test_decomposed_ops_are_told_from_kernels():
    assert torch_private.is_decomposed(torch.ops.aten.linear.default, "CPU")
    assert not torch_private.is_decomposed(torch.ops.aten.silu.default, "CPU")


def test_dispatch_modes_are_seen_and_can_be_passed_by():
    x = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter:
        assert torch_private.under_dispatch_mode()
        with torch_private.NoDispatchModes(), torch_private.NoTransforms():
            x @ x
    assert (counter.get_total_flops(), torch_private.under_dispatch_mode()) == (0, False)


def test_compiled_modules_are_recognised():
    module = torch.nn.Linear(1, 1)
    assert not torch_private.is_compiled(module)
    assert torch_private.is_compiled(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert torch_private.is_compiled(module)


def test_names_are_those_of_the_model_before_it_was_compiled():
    model = torch.nn.Sequential(torch.compile(torch.nn.Linear(1, 1, False), backend="eager"))
    (name,) = dict(torch.compile(model, backend="eager").named_parameters())
    assert (name == "0.weight", torch_private.uncompiled_name(name)) == (False, "0.weight")


def test_a_tensor_made_of_others_is_told_from_a_plain_one():
    nested = torch.nested.nested_tensor([torch.ones(2)], layout=torch.jagged)
    assert list(map(torch_private.is_wrapper_subclass, (nested, torch.ones(2)))) == [True, False]


def test_only_plain_tensors_have_local_data():
    x, seen = torch.ones(2), []
    torch.vmap(lambda row: seen.append(torch_private.local_data(row)) or row)(x)
    assert torch_private.local_data(x) is x
    assert [*seen, *map(torch_private.local_data, (x.to_sparse(), x.to("meta")))] == [None] * 3


def test_a_global_hook_comes_and_goes():
    module, seen = torch.nn.Identity(), []
    torch_private.set_global_pre_hook(lambda module, args: seen.append(args))
    module(1)
    torch_private.set_global_pre_hook(None)
    module(2)
    assert seen == [(1,)]


def warm_up(function):
    """Inductor's own warm-up run, less its pool and its streams."""
    from torch._inductor import cudagraph_trees as trees

    def nothing(*args):
        return contextlib.nullcontext()

    def model(inputs):
        function()
        return []

    gpu_only = """clear_cublas_manager disable_conv_cache_emptying _use_cuda_memory_pool_manager
        _update_current_stream_external_object ControlFlowOpWarmupDispatchMode check_memory_pool"""
    wrapped = mock.Mock(model=model, constants=())
    with (
        mock.patch.multiple(trees, create=True, **dict.fromkeys(gpu_only.split(), nothing)),
        mock.patch.object(torch.cuda, "device", nothing),
        mock.patch.object(torch.accelerator, "device_index", nothing),
        mock.patch.object(trees, "tree_backend", mock.MagicMock(), create=True),
    ):
        trees.CUDAWarmupNode(wrapped, None, (0, 1), None, 0, None, None, False, 0).run([])


@pytest.mark.parametrize("imported", ["before the step", "in the step"])
def test_a_graphs_warm_up_is_recognised_and_left_to_torch(imported, monkeypatch):
    from torch._inductor import cudagraph_trees as trees

    x, seen, run = torch.ones(8, 8), [], trees.CUDAWarmupNode.run
    if imported == "in the step":
        monkeypatch.delitem(sys.modules, trees.__name__)
    with corechecker.protect(torch.nn.Identity(), twins=1.0) as checker, checker.step():
        monkeypatch.undo()
        warm_up(lambda: seen.extend([torch_private.in_graph_warmup(), (x @ x).sum().item()]))
        assert not checker._judge.checks.devices  # opening one allocates its lasting memory
        seen.append(torch_private.in_graph_warmup())
        x @ x
    assert seen == [True, 512, False]
    assert trees.CUDAWarmupNode.run is run
    assert (checker.report().gemms_checked, checker.report().unchecked) == (1, {"mm": 1})
