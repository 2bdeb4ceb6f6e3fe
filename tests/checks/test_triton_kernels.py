"""Twins of users' Triton kernels: compiled on a GPU, and otherwise in Triton's interpreter."""

import functools
import os
import subprocess
import sys

import pytest
import torch
import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpretedFunction
from triton.tools.tensor_descriptor import TensorDescriptor

import corechecker
from corechecker.faults import Fault, inject
from corechecker.intercept.triton_kernels import traits
from tests.checks.support import outcomes, randn, twinning


def axpy(x, y, SIZE: tl.constexpr):  # noqa: N803
    at = tl.arange(0, SIZE)
    tl.store(y + at, 2 * tl.load(x + at) + tl.load(y + at))


def nested(pair, described):
    at = tl.arange(0, 16)
    tl.store(pair[1] + at, tl.load(pair[0] + at) + 1)
    described.store([0], described.load([0]) + 1)


def counting(x):
    tl.atomic_add(x, 1.0)


def through_a_table(table, like):
    target = tl.load(table).to(like.dtype)
    tl.store(target, tl.load(target) + 1)


def impure(x):
    tl.store(x, tl.inline_asm_elementwise("mov.u32 $0, 1;", "=r", [], tl.int32, False, 1))


def asking_for_its_sm(x):
    tl.store(x, tl.inline_asm_elementwise("mov.u32 $0, %smid;", "=r", [], tl.int32, True, 1))


def pure(x):
    tl.store(x, tl.inline_asm_elementwise("mov.u32 $0, 1;", "=r", [], tl.int32, True, 1))


def reducing(x):
    tl.make_tensor_descriptor(x, [16], [1], [16]).atomic_add([0], tl.full([16], 1, tl.float32))


def square(x):
    at = 16 * tl.arange(0, 16)[:, None] + tl.arange(0, 16)
    tl.store(x + at, tl.dot(tl.load(x + at), tl.load(x + at)))


def named_like_ours(kernel, router, function, run):
    tl.store(kernel, tl.load(router) + tl.load(function) + tl.load(run))


@functools.cache
def kernel(function, torch_device):
    return (triton.jit if torch_device.type == "cuda" else InterpretedFunction)(function)[(1,)]


@pytest.mark.parametrize("strikes", [0, 1])
def test_an_in_place_kernel_takes_effect_once_and_a_flip_is_repaired(torch_device, strikes):
    x, y = randn(torch_device, 2, 64)
    expected, fault = 2 * x + y, Fault(op="triton::axpy", strikes=1)
    with twinning(torch_device, *[fault] * strikes) as checker:
        kernel(axpy, torch_device)(x, y=y, SIZE=64)
    assert torch.equal(y, expected)
    assert outcomes(checker) == [("triton::axpy", "repaired")] * strikes
    assert (checker.report().unchecked, checker.report().unknown_flops) == ({}, [])


def test_a_parameter_may_have_any_name(torch_device):
    names = "kernel", "router", "function", "run"
    given = {name: torch.ones(1, device=torch_device) for name in names}
    with twinning(torch_device) as checker:
        kernel(named_like_ours, torch_device)(**given)
    assert (given["kernel"], checker.report().unchecked) == (3, {})


def test_only_a_kernel_that_multiplies_matrices_needs_a_twin_for_min_coverage(torch_device):
    x = torch.ones(16, 16, device=torch_device)

    def step(function, *args, twins):
        with twinning(torch_device, min_coverage=0.01, twins=twins) as checker:
            kernel(function, torch_device)(x, *args)
        return checker.report().unknown_flops

    assert (step(axpy, x, 16, twins=0), step(square, twins=1.0)) == ([], ["triton::square"])
    with pytest.raises(corechecker.CheckError, match="FLOPs of triton::square are unknown"):
        step(square, twins=0)


def test_the_fault_strikes_with_no_checker(torch_device):
    x, y = randn(torch_device, 2, 64)
    expected = 2 * x + y
    with inject(Fault(op="triton::axpy")):
        kernel(axpy, torch_device)(x, y, 64)
    assert (y != expected).sum() == 1


def test_a_write_beyond_the_argument_happens_once(torch_device):
    x, y = torch.ones(2, 64, device=torch_device)
    with twinning(torch_device) as checker:
        kernel(axpy, torch_device)(x, y[:1], 64)
    assert (y.tolist(), outcomes(checker)) == ([3] * 64, [])


def test_tuples_and_descriptors_are_copied_too(torch_device):
    x, y = torch.zeros(16, device=torch_device), torch.zeros(16, device=torch_device)
    with twinning(torch_device) as checker:
        kernel(nested, torch_device)((x, x), TensorDescriptor.from_tensor(y, [16]))
    assert (x.tolist(), y.tolist(), checker.report().unchecked) == ([1] * 16, [1] * 16, {})


def test_a_kernel_with_atomics_or_a_table_of_pointers_runs_once_and_is_listed(torch_device):
    x, y, like = (torch.zeros(4, device=torch_device) for _ in range(3))
    table = torch.tensor([y.data_ptr()], device=torch_device)
    with twinning(torch_device) as checker:
        for _ in range(2):
            kernel(counting, torch_device)(x)
            kernel(through_a_table, torch_device)(table, like)
    assert (x[0], y[0], outcomes(checker)) == (2, 2, [])
    assert checker.report().unchecked == {"triton::counting": 2, "triton::through_a_table": 2}


@pytest.mark.parametrize(
    ("function", "types", "effects"),
    [
        (counting, ["*fp32"], True),
        (through_a_table, ["*i64", "*fp32"], True),
        (impure, ["*i32"], True),
        (asking_for_its_sm, ["*i32"], True),
        (reducing, ["*fp32"], True),
        (pure, ["*i32"], False),
        (square, ["*fp32"], False),
    ],
)
def test_effects_and_products_are_read_off_the_compiled_kernel(function, types, effects):
    jitted = triton.JITFunction(function)
    source = triton.compiler.ASTSource(jitted, dict(zip(jitted.arg_names, types, strict=True)))
    compiled = triton.compile(source, GPUTarget("cuda", 90, 32))
    assert traits(compiled) == (effects, function is square)


def test_they_take_turns_with_the_other_ops_and_triton_is_left_as_it_was(torch_device):
    model, before = torch.nn.Linear(8, 8, device=torch_device), dict(vars(InterpretedFunction))
    x, y = torch.ones(2, 8, device=torch_device)
    with corechecker.protect(model, twins=0.2) as checker:
        for _ in range(5):
            with checker.step():
                model(x[None])
                for _ in range(3):
                    kernel(axpy, torch_device)(x, y, 8)
    assert checker.report().unchecked == {"triton::axpy": 3 * (5 - 1)}
    assert dict(vars(InterpretedFunction)) == before


def liger(torch_device):
    from liger_kernel.ops.cross_entropy import LigerCrossEntropyFunction
    from liger_kernel.ops.rope import LigerRopeFunction

    def gradients():
        q, k = (randn(torch_device, 1, 2, 4, 16).requires_grad_() for _ in range(2))
        turned = LigerRopeFunction.apply(q * 1, k * 1, *randn(torch_device, 2, 1, 4, 16))
        logits, labels = torch.cat(turned, -1).reshape(8, 32), torch.arange(8, device=torch_device)
        LigerCrossEntropyFunction.apply(logits * 1, labels, None)[0].backward()
        return torch.cat([q.grad, k.grad])

    healthy = gradients()
    for op in None, "triton::_triton_rope", "triton::liger_cross_entropy_kernel":
        with twinning(torch_device, *([Fault(op=op, strikes=1)] if op else [])) as checker:
            protected = gradients()
        assert torch.equal(protected, healthy)
        assert outcomes(checker) == [(op, "repaired")] * bool(op)
        assert checker.report().unchecked == {}


def test_ligers_rope_and_cross_entropy(torch_device):
    pytest.importorskip("liger_kernel") if torch_device.type == "cuda" else None
    program = f"import torch, {__name__} as tests; tests.liger(torch.device('{torch_device}'))"
    interpret = {"TRITON_INTERPRET": str(int(torch_device.type == "cpu"))}
    subprocess.run([sys.executable, "-c", program], env=os.environ | interpret, check=True)
