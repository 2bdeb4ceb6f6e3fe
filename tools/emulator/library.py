"""Builds the emulator in gpu/, and loads kernels into it."""

import ctypes
import functools
import hashlib
import subprocess
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, c_bool, c_char_p, c_int, c_uint64, c_void_p
from pathlib import Path
from typing import Any

from triton.runtime.cache import get_cache_manager

from tools.emulator.ptx import Kernel, UnknownInstructionError

SOURCES = Path(__file__).with_name("gpu")
COMMAND = [
    *("g++", "-std=c++20", "-shared", "-fPIC", "-O3", "-march=native", "-Wall", "-Werror"),
    # Integers wrap, memory has no types, and floats are rounded as they are written.
    *("-fwrapv", "-fno-strict-aliasing", "-ffp-contract=off"),
    *("-fno-math-errno", "-fno-trapping-math", "-fno-semantic-interposition"),
]
SIGNATURES: dict[str, tuple[Any, ...]] = {
    "new_program": (c_void_p, c_int, c_int, c_int, c_int),
    "add_parameter": (None, c_void_p, c_int, c_bool),
    "add_constant": (None, c_void_p, c_uint64),
    "add_instruction": (c_bool, c_void_p, c_char_p, POINTER(c_int), c_int, c_int, c_bool),
    "allow": (None, c_uint64, c_uint64),
    "allow_loose_word": (None, c_uint64),
    "seed": (None, c_uint64),
    "set_sms": (None, c_int, POINTER(c_int), c_int),
    "place": (None, POINTER(c_int), c_int),
    "set_defect": (None, c_int, POINTER(c_int), c_int, c_uint64, c_uint64),
    "take_problems": (c_char_p,),
}


@functools.cache
def library() -> ctypes.CDLL:
    """It is kept in Triton's cache, beside the kernels."""
    # With -march=native, the compiler's macros say which CPU the library is for.
    macros = subprocess.check_output([*COMMAND, "-xc++", "-dM", "-E", "/dev/null"])
    sources = [path.read_bytes() for path in sorted(SOURCES.iterdir())]
    key = hashlib.sha256(b"".join([" ".join(COMMAND).encode(), macros, *sources])).hexdigest()
    cache = get_cache_manager(key)
    if (path := cache.get_file("emulator.so")) is None:
        with tempfile.TemporaryDirectory() as folder:
            built = Path(folder, "emulator.so")
            subprocess.check_output([*COMMAND, *sorted(SOURCES.glob("*.cpp")), "-o", built])
            path = cache.put(built.read_bytes(), built.name, binary=True)
    loaded = ctypes.CDLL(path)
    for name, (result, *arguments) in SIGNATURES.items():
        function = getattr(loaded, f"emulator_{name}")
        function.restype, function.argtypes = result, arguments
    return loaded


def integers(values: Sequence[int]) -> tuple[ctypes.Array[c_int], int]:
    """An array and its length, as the library takes them."""
    return (c_int * len(values))(*values), len(values)


def load(kernel: Kernel, blocks_per_sm: int) -> int:
    """Returns the handle that stands for the kernel in a launch."""
    emulator = library()
    program = emulator.emulator_new_program(
        kernel.threads, kernel.register_count, blocks_per_sm, kernel.register_limit
    )
    if program is None:
        raise NotImplementedError(f"The emulator has no room for {kernel.threads} threads a block.")
    for size, is_pointer in kernel.parameters:
        emulator.emulator_add_parameter(program, size, is_pointer)
    unknown: dict[str, str] = {}
    for each in kernel.instructions:
        operands = integers([kernel.slot(name) for name in each.operands])
        guard = kernel.slot(each.guard) if each.guard else -1
        name = each.name.encode()
        if not emulator.emulator_add_instruction(program, name, *operands, guard, each.negated):
            unknown.setdefault(each.name, "`{}` from {}:{}".format(each.text, *each.source))
    if unknown:
        raise UnknownInstructionError(
            f"The emulator lacks {', '.join(unknown.values())}. Define it in tools/emulator/gpu/."
        )
    for value in kernel.constants:
        emulator.emulator_add_constant(program, value)
    return int(program)
