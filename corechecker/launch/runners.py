"""Starts kernels: compiled ones through the driver, or their source in Triton's interpreter.

A launch is bound once, with all its arguments. Those that change from call to call are Slots, whose
values the caller writes into ``runner.slots`` just before it calls the launch.
"""

import contextlib
import contextvars
import ctypes
import functools
import gc
import logging
import os
import struct
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
import triton

SLOTS = 32
DESCRIPTORS = SLOTS - 1
"""The slot for the memory in which blocks build their TMA descriptors."""

SECONDS_IN_SILENCE = 2
DEPENDENT_LAUNCH = 6  # CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
NO_CONTEXT = 201  # CUDA_ERROR_INVALID_CONTEXT

Launch = Callable[[], int]
"""Returns the driver's error, or 0."""


@dataclass(frozen=True)
class Pointer:
    """All that Triton specialises on in a tensor."""

    dtype: torch.dtype
    misalignment: int = 0

    def data_ptr(self) -> int:
        return self.misalignment


@dataclass(frozen=True)
class Slot:
    """An argument that is read from ``runner.slots``, eight bytes to each index."""

    index: int
    example: Pointer | int | float


class KernelVariant(NamedTuple):
    """A kernel to compile, for all arguments that have these types and this alignment."""

    kernel: Any
    examples: Sequence[Any]
    options: Mapping[str, Any]


def hash_in_order(*kernels: Any) -> None:
    """Triton's key for a kernel depends on which of its callees it has hashed before. Without a
    fixed order, one process would not find in the cache what another has compiled.
    """
    for kernel in kernels:
        getattr(kernel, "cache_key", None)  # the interpreter has none


def resolved(argument: Any, resolve: Callable[[Slot], Any]) -> Any:
    """Replaces the Slots among a kernel's arguments."""
    if isinstance(argument, tuple):
        return getattr(argument, "_make", tuple)(resolved(each, resolve) for each in argument)
    return resolve(argument) if isinstance(argument, Slot) else argument


class KernelRunner:
    """Runs the kernels in Triton's interpreter. The caller keeps other threads out."""

    def __init__(self) -> None:
        self.slots = bytearray(8 * SLOTS)
        self.stream: Callable[[], int] = lambda: 0

    def compile(self, variants: Sequence[KernelVariant]) -> list[Any]:
        return [variant.kernel for variant in variants]

    def bind(self, kernel: Any, blocks: int, stream: int, arguments: tuple[Any, ...]) -> Launch:
        """``kernel`` comes from ``compile``."""

        def launch() -> int:
            kernel[(blocks,)](*resolved(arguments, self._read))
            return 0

        return launch

    def retry(self, launch: Launch, error: int) -> None:
        """Called when a launch returns an error. It raises unless it can mend the cause."""
        raise RuntimeError(f"A kernel could not be launched: CUDA driver error {error}.")

    def _read(self, slot: Slot) -> Any:
        code = "f" if isinstance(slot.example, float) else "q"
        (value,) = struct.unpack_from(code, self.slots, 8 * slot.index)
        if (dtype := getattr(slot.example, "dtype", None)) is None:
            return value
        return torch.frombuffer((ctypes.c_char * 8).from_address(value), dtype=dtype)


class _LaunchConfig(ctypes.Structure):
    """CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


_DEPENDENT = (ctypes.c_uint64 * 9)(DEPENDENT_LAUNCH, 1)  # one CUlaunchAttribute


class CompiledRunner(KernelRunner):
    """Calls the driver itself, with parameters laid out as Triton's launcher would lay them out.

    That launcher reads some fifty Python arguments anew for each launch.
    """

    def __init__(self, index: int, driver: Any = None) -> None:
        super().__init__()
        self.stream = functools.partial(triton.runtime.driver.active.get_current_stream, index)
        self._driver = driver or ctypes.CDLL("libcuda.so.1")
        self._slots_at = ctypes.addressof(ctypes.c_char.from_buffer(self.slots))
        self._context = ctypes.c_void_p()

    def compile(self, variants: Sequence[KernelVariant]) -> list[Any]:
        """Compiles side by side what is not in Triton's cache, and loads it."""
        try:
            with _announced(), _without_garbage_collection():
                # After an error, Triton leaves its asynchronous mode on. It ends with this context.
                kernels = contextvars.copy_context().run(_compile_in_threads, variants)
        except BaseException:
            for each in variants:  # or Triton would keep the failure, and raise it at each try
                each.kernel.device_caches.clear()
            raise
        for kernel in kernels:
            kernel[(1, 1, 1)]  # loads it
        self._driver.cuCtxGetCurrent(ctypes.byref(self._context))
        return kernels

    def bind(self, kernel: Any, blocks: int, stream: int, arguments: tuple[Any, ...]) -> Launch:
        values = list(_parameters(arguments, kernel.src.signature.values()))
        # Triton adds two parameters: its scratch memory, and its profiler's.
        values += [Slot(DESCRIPTORS, 0) if kernel.metadata.global_scratch_size else 0, 0]
        fixed = (ctypes.c_int64 * len(values))(*(0 if type(v) is Slot else v for v in values))
        places = (
            self._slots_at + 8 * value.index
            if type(value) is Slot
            else ctypes.addressof(fixed) + 8 * i
            for i, value in enumerate(values)
        )
        parameters = (ctypes.c_void_p * len(values))(*places)
        parameters.keeps = fixed, self.slots, kernel  # type: ignore[attr-defined]
        config = _LaunchConfig(
            (blocks, 1, 1),
            (32 * kernel.metadata.num_warps, 1, 1),
            kernel.metadata.shared,
            stream,
            ctypes.addressof(_DEPENDENT),
            int(kernel.metadata.launch_pdl),
        )
        function = ctypes.c_void_p(kernel.function)
        launch = self._driver.cuLaunchKernelEx
        return functools.partial(launch, ctypes.byref(config), function, parameters, None)

    def retry(self, launch: Launch, error: int) -> None:
        if error == NO_CONTEXT:  # this thread has not used the GPU before
            error = self._driver.cuCtxSetCurrent(self._context) or launch()
        if error:
            super().retry(launch, error)


def _compile_in_threads(variants: Sequence[KernelVariant]) -> list[Any]:
    threads = ThreadPoolExecutor(len(os.sched_getaffinity(0)), "corechecker-compile")
    with threads, triton.AsyncCompileMode(threads):
        pending = [
            variant.kernel.warmup(*variant.examples, grid=(1,), **variant.options)
            for variant in variants
        ]
    return [each.result() if hasattr(each, "result") else each for each in pending]


@contextlib.contextmanager
def _without_garbage_collection() -> Iterator[None]:
    """Python 3.11 raises SystemError if one thread starts ``ast.parse`` while another is inside it
    (CPython issue 106905). Only a collection, by running Python code, lets another thread in.
    """
    was_on = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_on:
            gc.enable()


def _parameters(arguments: Sequence[Any], types: Any) -> Iterator[Any]:
    """The arguments that were not compiled in: integers, addresses and Slots."""
    for argument, kind in zip(arguments, types, strict=True):
        if isinstance(kind, tuple):
            yield from _parameters(argument, kind)
        elif kind != "constexpr":
            yield argument.data_ptr() if isinstance(argument, torch.Tensor) else argument


@contextlib.contextmanager
def _announced() -> Iterator[None]:
    timer = threading.Timer(SECONDS_IN_SILENCE, _announce)
    timer.start()
    try:
        yield
    finally:
        timer.cancel()


@functools.cache
def _announce() -> None:
    logging.getLogger("corechecker").info(
        "corechecker is compiling its kernels, which makes the first checked step slow. Triton "
        "keeps them for later runs."
    )
