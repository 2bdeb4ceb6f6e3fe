"""Reads off a compiled region's source which kernels it launches, and what each of them does.

Whatever the region builds and then calls is a kernel. One in a form that is not known here runs
once and is listed, with unknown FLOPs.
"""

import ast
import functools
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from corechecker.datatypes.ops import INDUCTOR, INDUCTOR_GEMM, INDUCTOR_TEMPLATE

_IN_ANY_ORDER = re.compile(
    r"tl\.atomic_|\batomic_add(_vec)?[(<]|omp atomic|lookback|grid_barrier"
    # A store whose place depends on data, so that two may meet: in Triton, and in C++.
    r"|tl\.store\(.*\btmp\d.*\btmp\d|out_ptr\d+\[[^]]*\btmp\d"
    r"|(?<!tl)\.store\(\w*out_ptr\d+ \+.*\btmp\d"
)
_COMMENT = re.compile(r"^# .*", re.MULTILINE)
_MULTIPLIES = re.compile(r"\btl\.dot|micro_gemm|brgemm|_heuristics\.template")
_DEPTH = re.compile(r"^(?:    | *constexpr int64_t )K = (?!arg_)([\w +*/()-]+?);?$", re.MULTILINE)
_OPERANDS = "arg_A", "arg_B", "arg_A_inverse_scale", "arg_B_inverse_scale"
_BY_REDUCTION = re.compile(
    r"%(mul\w*) :.*aten\.mul\.Tensor\]\(args = \(%unsqueeze\w*, %unsqueeze\w*\)"
    r"(?=(?s:.*)aten\.sum\.dim_IntList\]\(args = \(%\1,)"
)
"""In a kernel's comment: what autotuning makes of a product with one row or one column."""


class Kernel(NamedTuple):
    op: str
    read_only: frozenset[int] = frozenset()
    repeats: bool = False
    formula: int | str | None = None
    """Its matrix FLOPs: 0, None if unknown, or in terms of its parameters and its ``outputs``."""

    parameters: Sequence[str] = ()

    def flops(self, args: Sequence[Any], result: object = None) -> int | None:
        if not isinstance(self.formula, str):
            return self.formula
        written = (x for at, x in enumerate(args) if at not in self.read_only)
        given = zip(self.parameters, args, strict=False)
        named = {name: x for name, x in given if isinstance(x, int)}
        try:
            named["outputs"] = next(x for x in written if isinstance(x, Tensor)).numel()
            # It is arithmetic from a module that Inductor has already run.
            return int(eval(self.formula, {"__builtins__": {}}, named))
        except (NameError, StopIteration, SyntaxError, TypeError):
            return None


@functools.lru_cache(maxsize=256)
def kernels_in(source: str) -> tuple[dict[str, Kernel], int]:
    """A region's kernels by name, and how many calls of them it has."""
    lines, start = source.splitlines(), 0
    texts: dict[str, str] = {}  # of what the module builds, with the comment before it
    calls: Counter[str] = Counter()
    for node in ast.parse(source).body:
        match node:
            case (
                ast.Assign(targets=[ast.Name(id=name)], value=ast.Call())
                | ast.FunctionDef(name=name, decorator_list=[_, *_])
            ):
                texts[name], start = "\n".join(lines[start : node.end_lineno]), node.end_lineno or 0
            case ast.FunctionDef() | ast.ClassDef():
                calls.update(_called(each) for each in ast.walk(node) if isinstance(each, ast.Call))
    kernels = {}
    for name in filter(calls.__getitem__, texts):
        # One that chooses among others launches those, and they are what is checked.
        is_choice = "multi_kernel(" in texts[name]
        for each in _reached(name, texts)[1:] if is_choice else [name]:
            kernels[each] = _read(each, "\n".join(map(texts.__getitem__, _reached(each, texts))))
    return kernels, sum(calls[name] for name in texts)


def _reached(name: str, texts: Mapping[str, str]) -> list[str]:
    """It, and the helpers that it uses."""
    names = [name]
    for each in names:
        words = set(re.findall(r"(?<![.\w])\w+\b(?![.'])", _COMMENT.sub("", texts[each])))
        names += sorted((words & texts.keys()).difference(names))
    return names


def _called(call: ast.Call) -> str:
    match call.func:
        case ast.Name(id=name):
            return name
        case ast.Attribute(value=ast.Name(id=name), attr=method) if method in ("run", name):
            return name
    return ""


def _read(name: str, text: str) -> Kernel:
    code = _COMMENT.sub("", text)
    repeats, multiplies = not _IN_ANY_ORDER.search(code), bool(_MULTIPLIES.search(code))
    parameters: list[str] = []
    if "user_autotune" in code:  # only its IR could vouch for it, and Inductor keeps none
        op = f"triton::{re.sub(r'_[0-9]+$', '', name)}"
        return Kernel(op, formula=None if multiplies else 0)
    if types := re.search(r"cpp_pybinding\(\[(.*?)\]", code):
        inputs = [each.startswith("const ") for each in re.findall(r"'([^']+)'", types[1])]
    elif listed := re.search(rf"@triton\.jit\s+def (?:{name}|triton_)\((.*)\):", code):
        parameters = [each.partition(":")[0].strip() for each in listed[1].split(",")]
        inputs = [each.startswith("in_ptr") or each in _OPERANDS for each in parameters]
    else:
        return Kernel(INDUCTOR)
    formula: int | str | None
    op, formula = (INDUCTOR_TEMPLATE, None) if multiplies else (INDUCTOR, 0)
    if multiplies and len(depths := set(_DEPTH.findall(code))) == 1:
        op, formula = INDUCTOR_GEMM, f"2 * outputs * ({depths.pop()})"
    elif not multiplies and "r0_numel" in parameters and (found := _BY_REDUCTION.findall(text)):
        op, formula = INDUCTOR_GEMM, f"2 * {len(found)} * xnumel * r0_numel"
    read_only = frozenset(at for at, is_input in enumerate(inputs) if is_input)
    return Kernel(op, read_only, repeats, formula, parameters)
