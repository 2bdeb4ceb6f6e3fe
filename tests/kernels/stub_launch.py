"""Compares what corechecker gives cuLaunchKernelEx with what Triton's own launcher gives it.

Only a GPU would otherwise show an argument that is out of place. test_compile.py runs this in a
process of its own.
"""

import ctypes
import re
import struct

import torch
import triton
from torch import nn

from corechecker.datatypes.fault import Fault, arm
from corechecker.datatypes.gemm import Gemm
from corechecker.launch.fingerprint import Fingerprinter
from corechecker.launch.runners import DESCRIPTORS, CompiledRunner, Pointer, resolved
from tools.offline import OfflineDevice, checking_on
from tools.stub_cuda import StubDriver

STREAM = 0x1234_5678_9ABC
driver = StubDriver()
compared = []


def seen_by_the_driver(kernel, launch):
    sizes = [int(bits) // 8 for bits in re.findall(r"\.param \.[ubf](\d+)", kernel.asm["ptx"])]
    (ctypes.c_int * 128).in_dll(driver.library, "sizes")[: len(sizes)] = sizes
    ctypes.c_int.in_dll(driver.library, "wanted").value = len(sizes)
    seen = (ctypes.c_ulonglong * 160).in_dll(driver.library, "seen")
    seen[:] = [0] * len(seen)
    launch()
    return seen[:]


class ComparingRunner(CompiledRunner):
    def bind(self, kernel, blocks, stream, arguments):
        ours = super().bind(kernel, blocks, stream, arguments)

        def tritons():
            scratch = Pointer(torch.int8, struct.unpack_from("q", self.slots, 8 * DESCRIPTORS)[0])
            triton.set_allocator(lambda *request: scratch)
            kernel[(blocks, 1, 1)](*resolved(arguments, self.value_of), stream=stream)

        def compare():
            mine, reference = (seen_by_the_driver(kernel, each) for each in (ours, tritons))
            assert any(mine)
            assert mine == reference, (kernel.name, mine, reference)
            compared.append(kernel.name.removesuffix("_kernel"))

        return compare

    def value_of(self, slot):
        code = "f" if isinstance(slot.example, float) else "q"
        return struct.unpack_from(code, self.slots, 8 * slot.index)[0]


device = OfflineDevice(90, driver)
with device.current():
    runner = device.launcher.runner = ComparingRunner(0, driver.library)
    runner.stream = lambda: STREAM

    x = torch.empty(1040, 1024, dtype=torch.bfloat16, requires_grad=True)
    weight = torch.empty(1024, 1024, dtype=torch.bfloat16, requires_grad=True)
    with checking_on(device, nn.Identity()):
        torch.autograd.grad(nn.functional.linear(x, weight), (x, weight), torch.empty_like(x))
    assert compared == ["fused", "replay"] * 3, compared

    a, b = torch.empty(2, 101, 40), torch.empty(2, 40, 70)
    out, addend = torch.empty(2, 101, 70), torch.empty(70).expand(2, 101, 70)
    gemm = Gemm(a=a, b=b, out=out, precision="fp32", alpha=0.5, beta=-3.0, addend=addend)
    with device.stages(gemm) as stages:
        stages.product(arm(Fault(sm=0)), check=True, audit=range(3, 100, 7))

    fingerprint = Fingerprinter(runner, device.torch_device, 132)
    fingerprint(a), fingerprint(a[:, :, 1:])
    assert compared[6:] == ["product", "flat", "strided", "strided"], compared
