"""The models of a script that has not told us of any."""

import gc
import weakref
from collections import Counter
from collections.abc import Collection, Iterator

from torch import nn


class Models(nn.Module):
    """The process's outermost modules, as one. It keeps none of them alive.

    The layers of the first have the names that ``protect`` would give them. Those of the others
    come after their model's class.
    """

    def __init__(self, trained: Collection[int]) -> None:
        """``trained`` has the ids of the parameters that optimizers update."""
        super().__init__()
        self._modules = weakref.WeakValueDictionary()  # type: ignore[assignment]
        self._classes: Counter[str] = Counter()
        self._known: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
        # Compiled code calls no hook that would show its modules.
        alive = [each for each in gc.get_objects() if issubclass(type(each), nn.Module)]
        alive = [each for each in alive if "_modules" in vars(each) and type(each) is not Models]
        inner = {id(child) for each in alive for child in each._modules.values()}

        def weight(model: nn.Module) -> int:
            sized = (p for p in nn.Module.parameters(model) if not nn.parameter.is_lazy(p))
            return sum(p.numel() for p in sized if id(p) in trained)

        for model in sorted((m for m in alive if id(m) not in inner), key=weight, reverse=True):
            self.add(model)

    def add(self, model: nn.Module) -> None:
        """Does nothing for a module that is known, or has no parameters."""
        if id(model) in self._known or next(nn.Module.parameters(model), None) is None:
            return
        name = type(getattr(model, "_orig_mod", model)).__name__
        self._classes[name] += 1
        self._modules[name + f"#{self._classes[name]}" * (self._classes[name] > 1)] = model
        self._known.update({id(module): module for module in nn.Module.modules(model)})

    def named_modules(
        self, memo: set[nn.Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, nn.Module]]:
        seen = set() if memo is None else memo
        yield prefix, self
        for index, (name, model) in enumerate(list(self._modules.items())):
            assert model is not None
            yield from model.named_modules(seen, name if index else prefix, remove_duplicate)
