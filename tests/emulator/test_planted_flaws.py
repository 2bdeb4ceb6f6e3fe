"""The emulator objects to flaws that are planted in the compiled kernels, or written on purpose."""

import pytest
import torch
import triton
import triton.language as tl

from corechecker.devices import open_device
from tests.contract.support import random_gemm, run
from tools.emulator.problems import EmulatorError, function_at
from tools.emulator.ptx import UnknownInstructionError

CPU = torch.device("cpu")
NOTHING = "fence.proxy.tensormap::generic.acquire"


@pytest.fixture
def objection(emulator):
    """Runs a function that must fail, and returns the complaint."""

    def objection(function, error=EmulatorError):
        with pytest.raises(error) as caught:
            function()
        assert emulator.errors.pop() is caught.value  # so it fails a test that swallows it, too
        return str(caught.value)

    return objection


def rename(old, new, within=None):
    def edit(instruction):
        if within in (None, function_at(*instruction.source)):
            instruction.name = instruction.name.replace(old, new)

    return edit


def set_last_operand(name, value):
    def edit(instruction):
        if name in instruction.name:
            instruction.operands[-1] = value

    return edit


FLAWS = {
    "no barriers between the turns of the dot": (
        rename("bar.sync", "bar.warp.sync", within="fetch"),
        ["shared memory is written under a wgmma or TMA in flight"],
    ),
    "no barrier around the next tile's index": (
        rename("bar.sync", "bar.warp.sync", within="take"),
        ["race in shared memory", "in take"],
    ),
    "a relaxed vote": (
        rename("acq_rel.or", "relaxed.or", within="cast_vote"),
        ["race in global memory", "in read_vote", "in cast_vote"],
    ),
    "no wait for a copy": (
        rename("cp.async.wait_group", NOTHING),
        ["shared memory is read before its copy is awaited"],
    ),
    "a TMA that is never counted": (set_last_operand("expect_tx", "8"), ["never ends"]),
    "a misaligned stride": (set_last_operand("global_stride", "1000"), ["illegal TMA: the stride"]),
    "too large a box": (set_last_operand("box_dim", "512"), ["illegal TMA: the box"]),
    "a descriptor of too many rows": (
        set_last_operand("global_dim", "4096"),
        ["out-of-bounds access to global memory", "in fetch"],
    ),
}
FUSED_FLAWS = {
    "no wait before the staging buffer is filled again": (
        rename("cp.async.bulk.wait_group.read", NOTHING, "write_half"),
        ["TMA in flight"],
    ),
    "a tile that is read back before its store has arrived": (
        rename("cp.async.bulk.wait_group", "cp.async.bulk.wait_group.read", "read_back"),
        ["before its TMA store has arrived", "in fingerprint_by"],
    ),
    "no proxy fence": (rename("fence.proxy.async.shared", NOTHING), ["no proxy fence"]),
    "a stage that is never released": (
        rename("mbarrier.arrive.shared.b64", NOTHING, "release"),
        ["never ends"],
    ),
    "suspects that are read before they are filed": (
        rename("ld.global.acquire", "ld.global.relaxed"),
        ["race in global memory", "in file_suspects"],
    ),
}
ONLY_IN_3_7 = (
    "no barriers between the turns of the dot",
    "a tile that is read back before its store has arrived",
)


@pytest.mark.other_tritons
@pytest.mark.parametrize(
    "flaw",
    [x for x in FLAWS | FUSED_FLAWS if x not in ONLY_IN_3_7 or triton.__version__[:4] == "3.7."],
)
def test_a_flaw_in_the_kernels_is_caught(emulator, objection, flaw):
    def audited_product():
        device = open_device(CPU)
        gemm = random_gemm(device, "bf16", (1, 96, 128, 640), ("rows", "columns", "rows"))
        tiling = device.fused_tilings("bf16")["small"] if flaw in FUSED_FLAWS else None
        run(device, gemm, tiling=tiling, audit=True)

    audited_product()
    emulator.edit, phrases = (FLAWS | FUSED_FLAWS)[flaw]
    lines = objection(audited_product).splitlines()
    assert any(all(phrase in line for phrase in phrases) for line in lines), lines


@triton.jit(do_not_specialize=["start"])
def fill_kernel(x, start):
    tl.store(x + tl.multiple_of(start + tl.arange(0, 512), 4), 1.0)


@triton.jit
def mirror_kernel(x):
    places = tl.arange(0, 128)
    tl.store(x + places, places)
    tl.debug_barrier()
    tl.store(x + 128 + places, tl.load(x + 127 - places))


def test_warps_that_meet_in_global_memory_need_their_barrier(emulator, objection):
    mirror_kernel[(1,)](x := torch.zeros(256, dtype=torch.int32))
    assert torch.equal(x, x.flip(0))
    emulator.edit = rename("bar.sync", "bar.warp.sync")
    assert "race in global memory" in objection(lambda: mirror_kernel[(1,)](x))


@triton.jit
def assembly_kernel(x, CODE: tl.constexpr):  # noqa: N803
    threads = tl.arange(0, 128)
    tl.store(x + threads, tl.inline_asm_elementwise(CODE, "=r,r", [threads], tl.int32, False, 1))


def test_accesses_are_held_to_their_own_tensor_and_alignment(objection):
    memory = torch.zeros(2048)
    x = memory[512:1028]
    fill_kernel[(1,)](x, 4)
    assert memory.nonzero().flatten().tolist() == list(range(516, 1028))
    assert "out-of-bounds" in objection(lambda: fill_kernel[(1,)](x, 8))
    assert "out-of-bounds" in objection(lambda: fill_kernel[(1,)](x, -4))
    assert "misaligned" in objection(lambda: fill_kernel[(1,)](x, 1))
    assert "race in global memory" in objection(lambda: fill_kernel[(2,)](x, 0))


@pytest.mark.parametrize(
    ("threads", "complaint"), [(16, "only some lanes"), (64, "different places")]
)
def test_a_split_barrier_is_caught(objection, threads, complaint):
    code = f"{{ .reg .pred few; setp.lt.u32 few, $1, {threads}; @few bar.sync 0; mov.b32 $0, 0; }}"
    x = torch.zeros(128, dtype=torch.int32)
    assert complaint in objection(lambda: assembly_kernel[(1,)](x, code))


@pytest.mark.parametrize(
    ("code", "name"),
    [
        ("brev.b32 $0, $1;", "brev.b32"),
        ("add.sat.s32 $0, $1, $1;", "add.sat.s32"),
        ("mov.u32 $0, %warpid;", "%warpid"),
    ],
)
def test_what_is_unknown_is_named(objection, code, name):
    x = torch.zeros(128, dtype=torch.int32)
    assert name in objection(lambda: assembly_kernel[(1,)](x, code), UnknownInstructionError)
