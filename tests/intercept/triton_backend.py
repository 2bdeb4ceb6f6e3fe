"""Has Inductor generate for a CPU the Triton kernels of a GPU, and runs them in the interpreter.

This changes the process for good, so it is only for one of its own, with TRITON_INTERPRET=1.
"""

from unittest import mock

import torch
import triton
from torch._inductor import config
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from triton.backends.compiler import GPUTarget

from corechecker.intercept.overrides import bypassed


def _interpret(kernel, *args, stream):
    names = kernel.fn.arg_names
    if "XBLOCK" in names:
        grid, blocks = (1,), {name: 64 for name in names if name.endswith("BLOCK")}
        if args[names.index("xnumel")] > 64:
            grid = (triton.cdiv(args[names.index("xnumel")], 64),)
    else:  # a template's arguments end with its grid
        args, grid, blocks = args[:-3], args[-3:], {}
    with bypassed():
        kernel.fn[grid](*args, **blocks)


def install():
    target = GPUTarget("cuda", 90, 32)
    triton.runtime.driver.set_active(mock.Mock(get_current_target=lambda: target))
    torch.utils._triton.triton_hash_with_backend = lambda: "interpreter"
    torch._inductor.runtime.triton_helpers.set_driver_to_cpu = lambda: None
    torch._C._cuda_getCurrentRawStream = lambda device: 0
    CachingAutotuner.precompile, CachingAutotuner.run = lambda *args, **kwargs: None, _interpret
    config.cpu_backend, config.compile_threads = "triton", 1
    config.max_autotune_gemm_backends, config.test_configs.max_mm_configs = "TRITON", 1
