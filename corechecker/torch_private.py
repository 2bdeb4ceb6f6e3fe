"""Wraps the private torch APIs that interception calls. A test pins each one."""

import contextlib
import importlib
import operator
import re
import sys
from collections.abc import Callable, Collection, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any

import torch
import torch.utils._python_dispatch
import torch.utils._pytree

Sizes = tuple[int, ...]

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
"""The frame whose ``self`` is the module being called."""

BACKWARD_CALL: CodeType = torch.autograd.graph._engine_run_backward.__code__
"""The frame that starts a backward pass."""

GRAPH_MODULE, REGION_MODULE = "torch._inductor.cudagraph_trees", "torch._inductor.output_code"


backward_id: Callable[[], int] = torch._C._current_graph_task_id
"""Of the backward pass that this thread is in, or -1."""


def in_backward() -> bool:
    return backward_id() != -1


def graph_warmup() -> Any:
    """The method that warms a CUDA graph up, or None until Inductor has imported it."""
    return getattr(getattr(sys.modules.get(GRAPH_MODULE), "CUDAWarmupNode", None), "run", None)


def import_inductor() -> None:
    """If the program compiles. Its first compiled call would, which is too late to wrap it."""
    if getattr(sys.modules.get("torch._dynamo.eval_frame"), "cached_backends", None):
        for module in (REGION_MODULE, GRAPH_MODULE)[: 1 + torch.cuda.is_available()]:
            if module not in sys.modules:
                with contextlib.suppress(ImportError):  # the table of hooks tells of it
                    importlib.import_module("torch._inductor.compile_fx")  # they import in a circle
                    importlib.import_module(module)


def generated_modules() -> list[ModuleType]:
    """All that Inductor has written and loaded. Those of regions have a ``call``."""
    cache = getattr(sys.modules.get("torch._inductor.codecache"), "PyCodeCache", None)
    return getattr(cache, "modules", [])


def region_code(region: Any) -> tuple[str, list[ModuleType], int]:
    """Its Python source, the modules that were loaded from that, and its ops before fusion."""
    modules = [each for each in generated_modules() if each.key == region.cache_key]
    return region.source_code, modules, region.inductor_post_grad_graph_str.count("= torch.ops.")


def run_without_graph(manager: Any, /, new_inputs: list[Any], function_id: Any) -> Any:
    """As the graph manager's ``_run`` does with a function that it cannot record."""
    return manager.ids_to_funcs[function_id].model(new_inputs)


def in_graph_warmup() -> bool:
    """Whether this thread is in the eager run that Inductor makes before it records a CUDA graph.

    That run allocates from the graph's pool, and Inductor raises if anything there outlives it.
    """
    if (run := graph_warmup()) is None:
        return False
    code = run.__code__
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and frame.f_code is not code:
        frame = frame.f_back
    return frame is not None


next_node_number: Callable[[], int] = torch._C._autograd._get_sequence_nr
"""The sequence number of the autograd node that this thread will make next."""

running_node: Callable[[], Any] = torch._C._current_autograd_node
"""The autograd node whose backward is running, or None."""

node_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")

version: Callable[[torch.Tensor], int] = operator.attrgetter("_version")
"""Counts the changes that torch has seen to a tensor and its views."""


def allocator(device: torch.device) -> Callable[[Sizes, Sizes, torch.dtype], torch.Tensor]:
    """Inductor's ``empty_strided``, which skips the dispatcher. A GPU must be the current one."""
    return getattr(torch._C._dynamo.guards, f"_empty_strided_{device.type}")  # type: ignore[no-any-return]


def register(library: torch.library.Library, overload: Any, key: str, kernel: Any) -> object:
    """Puts a kernel on top, and leaves ``registration_stamp`` as it is.

    The result keeps the C++ half alive, for a thread that waits in it for the interpreter's lock.
    """
    handle: Any = library.m
    handle.impl(overload.name(), key, kernel, False)  # making each call's keyset would be slow
    return torch.library.get_kernel(overload, key)


def keyset_of(key: str) -> Any:
    """What the dispatcher has left of a call's keys when it reaches a back end's kernel."""
    return torch._C.DispatchKeySet(getattr(torch._C.DispatchKey, key))


def unregister(library: torch.library.Library) -> None:
    """Removes a library's kernels, and leaves it fit for use: torch never frees all of one."""
    handle: Any = library.m
    handle.reset()


def definition_stamp() -> object:
    """Changes whenever Python or a newly loaded extension may have defined an op."""
    return len(torch.library._defs), len(sys.modules), len(torch.ops.loaded_libraries)


def registration_stamp(overload: Any, key: str) -> object:
    """Changes whenever one of those may have overridden this kernel."""
    name = overload.name().replace("::", "/")
    keys = key, "", "CompositeExplicitAutograd", "CompositeExplicitAutogradNonFunctional"
    return [f"{name}/{each}" in torch.library._impls for each in keys], definition_stamp()


def is_python_kernel(kernel: Any) -> bool:
    """Takes what ``torch.library.get_kernel`` gives."""
    return not re.search(r"\.(cpp|cc|cu|h):\d+", repr(kernel))


def never_compile(function: Callable[..., Any]) -> None:
    """Keeps torch.compile out of a function that C++ calls, and out of all that it calls.

    Unlike ``torch.compiler.disable``, it adds no wrapper and does not import the compiler.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


arguments: Callable[[Any], list[Any]] = operator.attrgetter("_schema.arguments")

op_names: Callable[[], list[str]] = torch._C._dispatch_get_all_op_names
"""All that are defined, as ``"namespace::op.overload"``."""

takes_numbers: Callable[[str], bool] = torch._C._should_allow_numbers_as_tensors
"""Whether Python may pass a number where this aten op's schema has a tensor."""


def flop_formulas() -> dict[Any, Callable[..., Any]]:
    return getattr(sys.modules.get("torch.utils.flop_counter"), "flop_registry", {})


def map_tensors(function: Callable[[torch.Tensor], torch.Tensor], nested: Any) -> Any:
    return torch.utils._pytree.tree_map_only(torch.Tensor, function, nested)


def is_decomposed(overload: Any, key: str) -> bool:
    """Whether autograd knows the op only by the ops that it is made of, on this back end."""
    has = overload.has_kernel_for_dispatch_key
    keys = torch._C.DispatchKey
    return bool(has(keys.CompositeImplicitAutograd) and not has(getattr(keys, key)))


def under_dispatch_mode() -> bool:
    return torch._C._len_torch_dispatch_stack() > 0


NoDispatchModes, NoTransforms = torch._C._DisableTorchDispatch, torch._C._DisableFuncTorch
"""Context managers that hide ops from dispatch modes, and from torch.func."""


@contextlib.contextmanager
def no_modes() -> Iterator[None]:
    """Runs ops as a bare thread would. Under ``NoDispatchModes``, a Python kernel may not run."""
    modes_off = torch.utils._python_dispatch._disable_current_modes
    with torch._C.DisableTorchFunction(), NoTransforms(), modes_off():
        yield


def set_global_pre_hook(hook: Callable[..., None] | None) -> None:
    """Under one key. The public call takes a new one each time, which torch.compile guards on."""
    hooks: dict[Any, Any] = torch.nn.modules.module._global_forward_pre_hooks
    if hook is None:
        hooks.pop(-1, None)
    else:
        hooks[-1] = hook


def is_compiled(module: torch.nn.Module) -> bool:
    return "_orig_mod" in module._modules or module._compiled_call_impl is not None


def uncompiled_name(name: str) -> str:
    """A module's or a parameter's, without the wrappers that torch.compile has added."""
    return ".".join(part for part in name.split(".") if part != "_orig_mod")


def own_tensors(module: torch.nn.Module) -> tuple[Collection[Any], Collection[Any]]:
    """Its parameters and buffers, some of them None. The public calls take ten times as long."""
    return module._parameters.values(), module._buffers.values()


def all_modules(model: torch.nn.Module) -> Iterator[torch.nn.Module]:
    """Those of ``model.modules()``, breadth first and without the cost of naming them."""
    found, seen = [model], {id(model), id(None)}
    for module in found:
        yield module
        for child in module._modules.values():
            if id(child) not in seen:
                seen.add(id(child))
                found.append(child)  # type: ignore[arg-type]


def local_data(tensor: torch.Tensor) -> torch.Tensor | None:
    """The dense tensor that holds this rank's values, or None if there is no plain one."""
    if isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ())):
        tensor = tensor._local_tensor  # type: ignore[attr-defined]
    plain = type(tensor) in (torch.Tensor, torch.nn.Parameter) and tensor.layout == torch.strided
    if not plain or tensor.is_nested or tensor.is_meta:
        return None
    return None if torch._C._functorch.is_functorch_wrapped_tensor(tensor) else tensor


def is_wrapper_subclass(tensor: torch.Tensor) -> bool:
    """Whether it keeps its values in other tensors, as a quantized weight does."""
    return hasattr(tensor, "__tensor_flatten__")


def comm_hook_states(wrapper: torch.nn.parallel.DistributedDataParallel) -> list[object]:
    return [state for _, state in wrapper._comm_hooks]
