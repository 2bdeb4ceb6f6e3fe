"""Python runs this as each process of a job starts. It only waits for the libraries that train.

Any Python that the job happens to run reads it, so it keeps to old syntax and imports next to
nothing.
"""

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType
    from typing import Any

WATCHED = (
    "torch",
    "torch._dynamo.eval_frame",
    "torch.distributed.algorithms.join",
    "accelerate.accelerator",
    "transformers.generation.utils",
    "transformers.trainer",
    "pytorch_lightning.trainer.trainer",
    "lightning.pytorch.trainer.trainer",
)


class Finder:
    """Leaves each import to the other finders, and tells ``attach`` when a watched one is done."""

    def __init__(self) -> None:
        self.finding = set()  # type: set[str]

    def find_spec(self, name: str, *args: "Any", **kwargs: "Any") -> "ModuleSpec | None":
        if name not in WATCHED or name in self.finding:
            return None
        import importlib.util

        self.finding.add(name)
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.finding.discard(name)
        if spec is not None and spec.origin and hasattr(spec.loader, "exec_module"):
            self.watch(spec.loader, name)
        return spec

    def watch(self, loader: "Any", name: str) -> None:
        execute = loader.exec_module

        def exec_module(module: "ModuleType") -> None:
            execute(module)
            if module.__name__ == name:
                attach(module)

        loader.exec_module = exec_module


def attach(module: "ModuleType") -> None:
    try:
        from corechecker.supervisor.attach import imported
    except (ImportError, SyntaxError) as error:
        if module.__name__ == "torch":
            text = (
                "corechecker run: %s is NOT protected: %s. Install corechecker for that Python.\n"
            )
            sys.stderr.write(text % (sys.executable, error))
    else:
        imported(module)


def start() -> None:
    here, myself = os.path.dirname(os.path.abspath(__file__)), sys.modules.pop("sitecustomize")
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != here]
    if "CORECHECKER_RUN" in os.environ:
        sys.meta_path.insert(0, Finder())
        for name in WATCHED:
            if name in sys.modules:  # a .pth file imported it
                attach(sys.modules[name])
    try:
        __import__("sitecustomize")  # the user's own, which this one has hidden
    except ImportError as error:
        if error.name != "sitecustomize":
            raise
    finally:
        sys.modules.setdefault("sitecustomize", myself)


if __name__ == "sitecustomize":
    start()
