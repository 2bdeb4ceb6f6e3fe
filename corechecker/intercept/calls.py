"""One intercepted call of an op, as an OpCall."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from corechecker import torch_private
from corechecker.datatypes.op_call import RerunSpec, Swap, default_generator, swapped, tensors_in
from corechecker.datatypes.ops import MATRIX_KINDS, OPS, OpKind, kind_of, short_name
from corechecker.intercept import attention


class Overload:
    """What its schema says about one overload, on one back end."""

    def __init__(self, name: str, overload: Any, key: str) -> None:
        self.name, self.overload, self.key = name, overload, key
        self.op, self.kind = short_name(name), kind_of(name)
        self.on_gpu, self.is_matrix_op = key == "CUDA", self.kind in MATRIX_KINDS
        self.takes_numbers = torch_private.takes_numbers(self.op)
        arguments = torch_private.arguments(overload)
        self.names = [argument.name for argument in arguments]
        self.defaults = {a.name: a.default_value for a in arguments if a.has_default_value()}
        self.written = [a.name for a in arguments if a.alias_info and a.alias_info.is_write]
        self.tensors = [i for i, a in enumerate(arguments) if isinstance(a.type, torch.TensorType)]
        self.is_random = torch.Tag.nondeterministic_seeded in overload.tags
        if self.kind is OpKind.ATTENTION and not attention.fits(self.op, self.names):
            self.kind = OpKind.OPAQUE
        is_flash_build = self.kind is OpKind.ATTENTION and name not in OPS
        self.is_choosy = is_flash_build or (self.on_gpu and self.op.startswith("convolution"))
        """Only some of its calls can have a twin."""
        if self.kind is OpKind.ATTENTION:
            self.names = list(map(attention.usual_name, self.names))
        if is_flash_build:
            self.written = ["dq", "dk", "dv"]  # their schemas name others, or none


@dataclasses.dataclass(slots=True)
class Call:
    of: Overload
    kernel: Callable[[tuple[Any, ...], dict[str, Any]], Any]
    """The one that would have run, but for us. It takes the next two."""

    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    _inputs: list[Tensor] | None = None

    @property
    def op(self) -> str:
        return self.of.op

    @property
    def kind(self) -> OpKind:
        if self.of.kind is OpKind.UNREPEATABLE and self._is_free_of_order():
            return OpKind.REPEATABLE
        if self.of.is_choosy and not self._repeats():
            return OpKind.OPAQUE
        return self.of.kind

    @property
    def inputs(self) -> list[Tensor]:
        if self._inputs is None:
            self._inputs = tensors_in((*self.args, *self.kwargs.values()))
        return self._inputs

    @property
    def device(self) -> torch.device | None:
        for x in self.inputs:
            if x.is_cuda == self.of.on_gpu:
                device, options = x.device, self.kwargs
                moves = options.get("device") not in (None, device) or options.get("pin_memory")
                return None if moves else device
        return None

    def run(self, placement: int = 0) -> Any:
        return self.kernel(self.args, self.kwargs)

    def rerun_spec(self) -> RerunSpec:
        named, device, kind = self._named(), self.device, self.of.kind
        written = tensors_in([named.get(name) for name in self.of.written])
        generator = None
        if device is not None and kind is OpKind.CUSTOM:  # it may draw without saying so
            generator = default_generator(device)
        elif device is not None and named.get("dropout_p", self.of.is_random):
            generator = named.get("generator") or default_generator(device)

        def outputs(result: Any) -> list[Tensor]:
            if (offsets := named.get("offs")) is not None:
                return _groups(result, self.args[0], self.args[1], offsets)
            if kind is OpKind.CUSTOM:  # it may both return and write
                return [*tensors_in(result), *written]
            return tensors_in(result) or written  # some in-place ops return nothing

        spec = RerunSpec(run=self.run, written=written, generator=generator, on=self._on)
        if kind is OpKind.ATTENTION:
            return attention.rerun_spec(self.op, named, spec)
        spec.outputs, spec.writes_in_part = outputs, kind in (OpKind.UNREPEATABLE, OpKind.CUSTOM)
        return spec

    def flops(self, result: Any) -> int | None:
        if not self.of.is_matrix_op:
            return None if self.of.kind is OpKind.CUSTOM else 0
        if self.of.kind is OpKind.ATTENTION or "flash_attn" in self.op:
            return attention.flops(self.of.op, self._named())
        inputs, outputs = self.inputs, tensors_in(result)
        if not inputs or not outputs:
            return 0
        if self.op == "convolution":
            return 2 * outputs[0].numel() * math.prod(inputs[1].shape[1:])
        if self.op == "convolution_backward":
            return 4 * inputs[0].numel() * math.prod(inputs[2].shape[1:])
        a = inputs[1 if "add" in self.op and len(inputs) > 2 else 0]
        depth = a.shape[-1] if a.dim() else 1
        if outputs[0].dim() == 3 and a.dim() == 2:  # the groups share the depth
            depth //= max(1, len(outputs[0]))
        return 2 * outputs[0].numel() * depth

    def _on(self, swap: Swap) -> RerunSpec:
        args, kwargs = swapped(self.args, swap), self.kwargs and swapped(self.kwargs, swap)
        return Call(self.of, self.kernel, args, kwargs).rerun_spec()

    def _named(self) -> dict[str, Any]:
        named = self.of.defaults | self.kwargs
        named.update(zip(self.of.names, self.args))  # noqa: B905 - its keyword is slow
        return named

    def _repeats(self) -> bool:
        if self.of.kind is OpKind.ATTENTION:
            return attention.is_usual(self.op, self._named())
        # Otherwise cuDNN may choose an algorithm that adds in any order.
        return torch.backends.cudnn.deterministic or torch.are_deterministic_algorithms_enabled()

    def _is_free_of_order(self) -> bool:
        named = self._named()
        if self.op == "_index_put_impl_":
            # Of two values for one place, either may win.
            values = named["values"]
            return not named["accumulate"] and (
                not isinstance(values, Tensor) or values.numel() == 1
            )
        # Integers add up alike in any order.
        dtype = named.get("dtype") or self.inputs[0].dtype
        return not (dtype.is_floating_point or dtype.is_complex)


def _groups(out: Tensor, a: Tensor, b: Tensor, offsets: Tensor) -> list[Tensor]:
    """A grouped product leaves unwritten what belongs to no group, or to an empty one."""
    ends = offsets.tolist()
    if a.dim() == b.dim():
        return [out[g] for g, end in enumerate(ends) if end > (ends[g - 1] if g else 0)]
    end = ends[-1] if ends else 0
    return [out[:end] if a.dim() < b.dim() else out[:, :end]]
