"""Imports Transformer Engine's real Python layer on a CPU, over a stand-in for its native module.

This changes the process for good, so it is only for a process of its own. The stand-in multiplies
in numpy, which like the real kernels is out of sight of torch's dispatcher.
"""

import enum
import importlib
import os
import re
import sys
import types
from pathlib import Path
from unittest import mock

import torch

SIGNATURE = """A transA B transB D quantizer output_dtype bias bias_type gelu gelu_in grad workspace
    workspace_size accumulate use_split_accumulator comm_overlap comm_type extra_output bulk_overlap
    alpha beta"""
DTYPES = {"kFloat32": torch.float32, "kFloat16": torch.float16, "kBFloat16": torch.bfloat16}


def _matrix(x, transposed):
    """As cuBLAS sees it: by columns."""
    x = x._data.view(torch.float8_e4m3fn).float() * x._scale_inv if hasattr(x, "_data") else x
    by_columns = x.detach().double().numpy().reshape(-1, x.shape[-1]).T
    return by_columns.T if transposed else by_columns


def generic_gemm(a, trans_a, b, trans_b, out, _, dtype, bias, _b, gelu, _g, grad, *rest, **options):
    accumulate, beta = rest[2], options.get("beta")
    right = _matrix(b, trans_b)
    product = torch.from_numpy((_matrix(a, trans_a) @ right).T) * options.get("alpha", 1)
    if out is None:
        rows = (len(product),) if trans_b else b.size()[:-1]
        out = torch.empty(*rows, product.shape[1], dtype=DTYPES[dtype.name] if dtype else a.dtype)
    product = product.reshape(out.shape)
    if accumulate:
        product = product + out.double() * (1 if beta is None else beta)
    if bias is not None and not grad:
        product = product + bias.detach().double()
    before_gelu = product.to(out.dtype) if gelu else None
    out.data.copy_(torch.nn.functional.gelu(product, approximate="tanh") if gelu else product)
    summed = torch.from_numpy(right.sum(0)).to(out.dtype) if grad and bias is not None else None
    return [out, summed, before_gelu, options.get("extra_output")]


generic_gemm.__doc__ = f"generic_gemm({', '.join(f'{n}: object' for n in SIGNATURE.split())})"


def te_general_grouped_gemm(a, trans_a, b, trans_b, outs, _, splits, biases, _b, single, *rest):
    grad, accumulate = rest[1], rest[4]
    for *operands, out, bias in zip(a, b, outs[0].split(splits) if single else outs, biases):  # noqa: B905
        head = operands[0], trans_a, operands[1], trans_b, out, None, None
        tail = None, False, None, grad, None, 0, accumulate
        if (summed := generic_gemm(*head, bias if bias.numel() else None, *tail)[1]) is not None:
            bias.copy_(summed)
    return biases


def _tensors(args):
    return [x for x in args if isinstance(x, torch.Tensor) and x.is_floating_point()]


def fused_attn_fwd(*args):
    """No attention, but like it: it draws from the generator, and leaves some memory unset."""
    generator = next((x for x in args if isinstance(x, torch.Generator)), None)
    q = _tensors(args)[0]
    return [q * torch.rand(q.shape, generator=generator).to(q.dtype), _unset(), _unset()]


def fused_attn_bwd(*args):
    return [*(x.clone() for x in _tensors(args)[:3]), _unset(), None]


def _unset():
    return torch.tensor(list(os.urandom(16)), dtype=torch.float32)


def rmsnorm_fwd(x, weight, eps, *_):
    inverse = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return (x * inverse * weight).to(x.dtype), None, inverse.flatten()


class _Native(types.ModuleType):
    """Whatever else the Python layer names exists, and does nothing."""

    def __init__(self, folder):
        super().__init__("transformer_engine_torch")
        files = sorted(Path(folder, "transformer_engine/pytorch").rglob("*.py"))
        source = "".join(file.read_text() for file in files)
        for kind, members in self._enums(source).items():
            setattr(self, kind, enum.IntEnum(kind, members))
        for function in (
            *(generic_gemm, te_general_grouped_gemm),
            *(fused_attn_fwd, fused_attn_bwd, rmsnorm_fwd),
        ):
            setattr(self, function.__name__, function)
        self.get_num_cublas_streams = lambda: 1
        self.get_cudnn_version = self.get_cublasLt_version = lambda: 91500

    @staticmethod
    def _enums(source):
        found = {}
        for kind, member in re.findall(r"(NVTE_\w+|(?<=tex\.)DType)\.(NVTE_\w+|k\w\w+)", source):
            found.setdefault(kind, {})[member] = None
        return {kind: list(members) for kind, members in found.items()}

    def __getattr__(self, name):
        if name.startswith("__"):
            raise AttributeError(name)
        setattr(self, name, type(name, (), {}) if "Overlap" in name[-10:] else mock.MagicMock())
        return getattr(self, name)


def _on_cpu(factory):
    def make(*args, **kwargs):
        return factory(*args, **{**kwargs, "device": "cpu"})

    return make


def _true_for_the_python_layer(*_):
    return sys._getframe(1).f_globals["__name__"].startswith("transformer_engine.")


def _add_widening_products():
    """Only on a GPU do products take ``out_dtype``, and only a kernel that exists is replaced."""

    def replaced(*_, **__):
        raise AssertionError("corechecker should have taken this call")

    for name in ("aten::mm.dtype_out", "aten::addmm.dtype_out"):
        torch.library.register_kernel(name, "cpu", replaced)


def load(folder):
    """``folder`` holds the wheel ``transformer-engine``, which is pure Python."""
    sys.path.insert(0, str(folder))
    os.environ["NVTE_PROJECT_BUILDING"] = "1"
    sys.modules["transformer_engine_torch"] = _Native(folder)
    for name in ("onnx", "onnxscript"):
        sys.modules[name] = mock.MagicMock()
    gpu = types.SimpleNamespace(major=8, minor=0, multi_processor_count=108)
    torch.cuda.get_device_properties = lambda *_: gpu
    torch.cuda.get_device_capability = lambda *_: (8, 0)
    torch.cuda.current_device = lambda: 0
    torch.cuda.is_available = _true_for_the_python_layer
    torch.Tensor.is_cuda = property(_true_for_the_python_layer)
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.empty = _on_cpu(torch.empty)
    torch.Tensor.cuda = lambda self: self

    _add_widening_products()

    # Importing the package whole would load the native module before that can be prevented.
    package = importlib.util.module_from_spec(
        spec := importlib.util.find_spec("transformer_engine")
    )
    sys.modules[spec.name] = package
    importlib.import_module("transformer_engine.common").load_framework_extension = lambda _: None
    sys.modules["transformer_engine.jax"] = None
    layer = importlib.import_module("transformer_engine.pytorch")
    layer.distributed._get_cuda_rng_state = layer.distributed._set_cuda_rng_state = mock.Mock()
    spec.loader.exec_module(package)
    return layer
