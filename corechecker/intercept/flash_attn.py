"""Finds the builds of FlashAttention that have no fixed names.

Version 3 and the builds on Hugging Face's hub are torch ops. Version 4 is plain Python functions,
whose calls are only listed.
"""

import functools
import inspect
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import torch

from corechecker.datatypes.ops import FLASH_NAMESPACE
from corechecker.intercept import attention
from corechecker.intercept.hooks import Check, Function, Hook, Router, listing

INTERFACE = "flash_attn.cute.interface"
VERSION_4 = {phase: f"flash_attn_4::{phase}" for phase in ("fwd", "bwd")}

_OPS = ("fwd", "bwd", "varlen_fwd", "varlen_bwd", "fwd_kvcache")

_TE_BACKENDS = "transformer_engine.pytorch.attention.dot_product_attention.backends"


def ops_in(namespaces: Iterable[str]) -> list[str]:
    """The full names that the ops of the builds among these may have."""
    return [
        f"{each}::{op}" for each in namespaces if FLASH_NAMESPACE.fullmatch(each) for op in _OPS
    ]


def hooks() -> Iterator[Hook]:
    loaded = [name for name in list(sys.modules) if name.endswith(".interface")]  # the hub's too
    for phase, op in VERSION_4.items():
        check, wrapper = Check(op, counts_flops=True), functools.partial(_listed, op)
        for name in loaded:
            if "_flash_attn_fwd" in getattr(sys.modules.get(name), "__dict__", ()):
                yield Hook(check, name, f"_flash_attn_{phase}", wrapper)
        # Transformer Engine's context parallelism calls them by names of its own, if it has them.
        if getattr(sys.modules.get(_TE_BACKENDS), alias := f"_flash_attn_{phase}_v4", None):
            yield Hook(check, _TE_BACKENDS, alias, wrapper)


def _listed(op: str, router: Router, function: Function) -> Any:
    names = list(inspect.signature(function).parameters)

    def flops(result: Any, /, *args: Any, **kwargs: Any) -> int:
        return attention.flops(op, dict(zip(names, args, strict=False)) | kwargs)

    return torch.compiler.disable(listing(op, flops, router, function))
