"""What the emulator objects to, in the terms of the kernels' source."""

import ast
import functools
from pathlib import Path
from typing import NamedTuple

import corechecker.kernels
from tools.emulator.ptx import Instruction, Kernel

ALLOWED_RACES = {
    # Every block stores the same value.
    frozenset({"raise_alarm"}),
    # A third witness that is still looking at the tile in memory when the other two repair it. What
    # it saw there counts for nothing: only its own result does.
    frozenset({"repair", "fingerprint_by"}),
    frozenset({"repair", "measure_dissent"}),
}
"""Races in global memory, by the functions of corechecker/kernels that make the two accesses."""


class EmulatorError(AssertionError):
    pass


class Problem(NamedTuple):
    what: str
    instructions: list[Instruction]  # one or two

    @property
    def functions(self) -> frozenset[str]:
        return frozenset(function_at(*each.source) for each in self.instructions)

    @property
    def is_allowed(self) -> bool:
        if self.what == "race in shared memory":
            # In a reduction of Triton 3.9, all warps that hold one partial result store it.
            first, second = self.instructions
            return first is second and first.source[0] == "standard.py" and "st." in first.name
        return self.what == "race in global memory" and self.functions in ALLOWED_RACES

    def __str__(self) -> str:
        places = (
            "`{}` in {} ({}:{})".format(each.text[:80], function_at(*each.source), *each.source)
            for each in self.instructions
        )
        return f"{self.what}: {' after '.join(places)}"


def read_problems(text: bytes, kernel: Kernel) -> list[Problem]:
    """From the library's lines."""
    problems = []
    for line in text.decode().splitlines():
        what, *indices = line.split("\t")
        problems.append(Problem(what, [kernel.instructions[int(i)] for i in indices if i != "-1"]))
    return problems


@functools.cache
def function_at(file: str, line: int) -> str:
    path = next(Path(corechecker.kernels.__file__).parent.rglob(file or "none"), None)
    nodes = ast.parse(path.read_bytes()).body if path else []
    functions = (node for node in nodes if isinstance(node, ast.FunctionDef))
    names = (f.name for f in functions if f.lineno <= line <= (f.end_lineno or 0))
    return next(names, "another function")
