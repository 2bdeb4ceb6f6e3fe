"""Finds the ops that libraries and programs have registered with torch."""

import functools
import re
from typing import Any

from corechecker import torch_private
from corechecker.datatypes.ops import FLASH_NAMESPACE, OPS

_TORCHS_OWN = re.compile(
    r"_?c10d\w*|prims?|\w+_?prims|profiler|_?inductor\w*|_dtensor|device_mesh|fsdp|symm_mem|streams"
    r"|export|onnx\w*|_?quantiz\w+|sparse|onednn|mkl\w*|static_runtime|_test|pippy|flex_lib"
    r"|cplib|debug_mode_ops|ao|_dynamo|_native"
)
_PRODUCT = re.compile(r"(?!.*(pack|reorder)).*(linear|conv(\d|olution|_transpose)|matmul|_mm$)")


def defined() -> frozenset[str]:
    """Their full names. Of torch's own outside aten only the products count, as quantized ones."""
    return _defined(torch_private.definition_stamp())


@functools.lru_cache(maxsize=1)
def _defined(stamp: object) -> frozenset[str]:
    def counts(name: str) -> bool:
        namespace, _, op = name.partition("::")
        if namespace == "aten" or name in OPS or FLASH_NAMESPACE.fullmatch(namespace):
            return False
        return bool(not _TORCHS_OWN.fullmatch(namespace) or _PRODUCT.match(op))

    return frozenset(filter(counts, {x.partition(".")[0] for x in torch_private.op_names()}))


def flops(overload: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> int | None:
    """By the formula that its library has given torch's FLOP counter, if any."""
    formula = torch_private.flop_formulas().get(overload.overloadpacket)
    return None if formula is None else int(formula(*args, **kwargs, out_val=result))
