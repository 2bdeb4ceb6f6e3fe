"""The part of a Megatron model that one rank holds, under the names of the whole model."""

from collections.abc import Iterator

from torch import nn


class Stage(nn.ModuleList):
    """A rank's chunks. Its names are those of Megatron's checkpoints, whatever the layout.

    Each chunk numbers its layers from 0, so ``decoder.layers.0`` would be another layer on each
    pipeline stage and in each virtual stage.
    """

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        seen = set() if memo is None else memo
        yield prefix, self
        for chunk in self:
            # Wrappers for data parallelism and for half precision have the model as `module`.
            while isinstance(inner := getattr(chunk, "module", None), nn.Module):
                yield prefix, chunk
                chunk = inner
            for name, module in _globally_named(chunk, prefix):
                if not (remove_duplicate and module in seen):
                    seen.add(module)
                    yield name, module


def _globally_named(module: nn.Module, name: str) -> Iterator[tuple[str, nn.Module]]:
    yield name, module
    for key, child in module.named_children():
        number = getattr(child, "layer_number", None)  # in the whole model, from 1
        if key.isdecimal() and isinstance(number, int):
            key = str(number - 1)
        yield from _globally_named(child, f"{name}.{key}" if name else key)
