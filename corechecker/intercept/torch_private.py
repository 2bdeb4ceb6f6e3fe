"""Every private torch API that corechecker uses. tests/test_torch_private.py pins each one."""

from types import CodeType

import torch

MODULE_CALL: CodeType = torch.nn.Module._call_impl.__code__
"""The frame whose ``self`` is the module being called."""

BACKWARD_CALL: CodeType = torch.autograd.graph._engine_run_backward.__code__
"""The frame that starts a backward pass."""


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def newest_node() -> int:
    """The sequence number of the autograd node that this thread made last."""
    return int(torch._C._autograd._get_sequence_nr()) - 1


def running_node() -> int | None:
    """The sequence number of the autograd node whose backward is running."""
    node = torch._C._current_autograd_node()
    return None if node is None else node._sequence_nr()


def version(tensor: torch.Tensor) -> int:
    """Counts the changes that torch has seen to a tensor and its views."""
    return tensor._version


def destroy(library: torch.library.Library) -> None:
    """Removes a library's kernels now, and not when it is collected."""
    library._destroy()
