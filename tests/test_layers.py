"""The package's shape, as docs/developing.md describes it."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import corechecker

LAYERS = [
    "__init__ __main__ cli hf_patches integrations faults supervisor",
    "recovery",
    "checker supervision",
    "reporting",
    "runtime",
    "checks diagnostics options",
    "intercept voting",
    "devices",
    "launch",
    "kernels",
    "distributed errors policy",
    "record datatypes",
    "files formats identity text torch_private",
]
DEPTH = {name: depth for depth, names in enumerate(LAYERS) for name in names.split()}
ROOT = Path(corechecker.__file__).parent
NODES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts): list(
        ast.walk(ast.parse(path.read_text()))
    )
    for path in ROOT.rglob("*.py")
}


def imported_by(module):
    """Also inside functions, and for type checking alone."""
    for node in NODES[module]:
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "corechecker":
            parent = node.module.split(".")[1:]
            for each in node.names:
                paths = [*parent, each.name], [*parent, each.name, "__init__"], parent
                names = [*map(".".join, paths), ".".join([*parent, "__init__"])]
                yield next(name for name in names if name in NODES)


def test_no_module_imports_one_above_it():
    def depth(module):
        return DEPTH[module.partition(".")[0]]

    assert [(m, i) for m in NODES for i in imported_by(m) if depth(i) < depth(m)] == []


def test_no_modules_import_each_other_in_a_circle():
    graph = {module: set(imported_by(module)) for module in NODES}
    assert "policy" in graph["runtime.verdict"]
    graphlib.TopologicalSorter(graph).prepare()  # it raises, with the circle


def test_no_two_classes_have_one_name():
    names = Counter(
        n.name for nodes in NODES.values() for n in nodes if isinstance(n, ast.ClassDef)
    )
    assert [name for name, times in names.items() if times > 1] == ["CoreCheckerCallback"]  # public
