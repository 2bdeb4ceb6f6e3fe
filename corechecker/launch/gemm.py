"""Launches the kernels of a GEMM. This runs for every one: it caches all it can and never syncs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm, Precision
from corechecker.datatypes.tiling import NARROW, NO_TILES, Tiling
from corechecker.kernels.layout import OPENING_BITS, DeviceBuffers, Scratch
from corechecker.launch.arguments import ADDEND, EXTRA_SLOTS, USUAL_SLOTS, kernels_of
from corechecker.launch.faults import fault_table
from corechecker.launch.plan import GemmPlan, Hardware
from corechecker.launch.runners import KernelRunner, KernelVariant, Launch
from corechecker.launch.workspace import CarvedScratch, Workspace
from corechecker.torch_private import Sizes, allocator

MOST_BOUND = 4096

Faults = Sequence[ArmedFault]


@dataclass(slots=True, kw_only=True)
class BoundGemm:
    """What GEMMs of the same shapes and strides have in common, on one stream."""

    shape: tuple[int, int, int, int]
    precision: Precision
    opening: int  # its precision's OPENING_BITS
    result: tuple[Sizes, Sizes, torch.dtype]  # of a plain mm: sizes, strides and dtype
    stream: int
    workspace: Workspace
    plan: GemmPlan
    launches: dict[bool, Sequence[Launch]] = field(default_factory=dict)
    """By whether the GEMM is checked, in the order of ``kernels_of``."""


class DeviceLauncher:
    """Launches the GEMMs of one device. The caller holds the device's lock."""

    def __init__(
        self,
        runner: KernelRunner,
        hardware: Hardware,
        buffers: DeviceBuffers,
        tiling_for: Callable[[Gemm], Tiling],
    ) -> None:
        self.runner, self.buffers = runner, buffers
        self._workspaces: dict[int, Workspace] = {}
        self.tiles_queued = self._faulty_launches = 0
        self._hardware, self._tiling_for = hardware, tiling_for
        self._bound_by_key: dict[object, BoundGemm] = {}
        self._empty = allocator(buffers.totals.device)

    def launch(
        self,
        bound: BoundGemm,
        a: Tensor,
        b: Tensor,
        out: Tensor | None,
        call: int,
        audit: range | None,
        gemm: Gemm | None = None,
        tile_faults: Faults = (),
        checksum_faults: Faults = (),
        part: tuple[Sequence[Launch], CarvedScratch] | None = None,
    ) -> Tensor:
        """Starts all of a checked GEMM's kernels, which are bound, or else a ``part`` of them.

        A plain ``mm`` needs neither ``gemm`` nor ``out``, which is returned.
        """
        if out is None:
            out = self._empty(*bound.result)
        opening, slots, workspace = bound.opening, self.runner.slots, bound.workspace
        launches, scratch = part or (bound.launches[True], workspace.scratch_for(bound.plan))
        if audit is None:
            audit, opening = NO_TILES, 0
        USUAL_SLOTS.pack_into(
            slots,
            0,
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            workspace.to_wipe,
            call,
            audit.step,
            audit.start,
            audit.stop,
            opening,
            scratch.addresses,
        )
        if gemm is not None:
            tensors = (
                gemm.addend,
                gemm.offsets,
                fault_table(tuple(tile_faults), out.device) if tile_faults else None,
                fault_table(tuple(checksum_faults), out.device, True) if checksum_faults else None,
            )
            addresses = (0 if x is None else x.data_ptr() for x in tensors)
            self._faulty_launches += bool(tile_faults or checksum_faults)
            number = self._faulty_launches & 0x7FFFFFFF
            EXTRA_SLOTS.pack_into(slots, 8 * ADDEND, *addresses, number, gemm.alpha, gemm.beta)
        for launch in launches:
            if error := launch():
                self.runner.retry(launch, error)
        if part is None:
            workspace.to_wipe = 0
            self.tiles_queued += bound.plan.tiles
        return out

    def known_mm(self, a: Tensor, b: Tensor, bound: BoundGemm | None = None) -> BoundGemm | None:
        """What is bound for a plain 16-bit ``mm``, if one just like it has been launched.

        This is the only lookup of nearly every GEMM in a step. ``bound`` is one to remember.
        """
        key = (
            self.runner.stream(),
            a.shape,
            b.shape,
            a.stride(),
            b.stride(),
            a.dtype,
            b.dtype,
            a.get_device(),
            b.get_device(),
            a.data_ptr() & 15,
            b.data_ptr() & 15,
        )
        if bound is not None:
            self._bound_by_key[key] = bound
        return self._bound_by_key.get(key)

    def bound_for(self, gemm: Gemm, tiling: Tiling | None) -> BoundGemm:
        """Its key holds all that the kernels were compiled and bound for."""
        a, b, out, addend, offsets = gemm.a, gemm.b, gemm.out, gemm.addend, gemm.offsets
        key = (
            self.runner.stream(),
            gemm.shape,
            a.stride(),
            b.stride(),
            out.stride(),
            a.data_ptr() & 15,
            b.data_ptr() & 15,
            out.data_ptr() & 15,
            gemm.precision,
            out.dtype,
            gemm.alpha == 1,
            gemm.beta == 1,
            addend is None or (addend.stride(), addend.data_ptr() & 15, addend.dtype),
            offsets is None or (gemm.ragged, offsets.data_ptr() & 15),
            tiling,
        )
        if (bound := self._bound_by_key.get(key)) is None:
            if len(self._bound_by_key) >= MOST_BOUND:
                self.forget_bound()
            bound = self._bound_by_key[key] = self._new_bound(key[0], gemm, tiling)
        return bound

    def forget_bound(self) -> None:
        self._bound_by_key.clear()

    def variants(self, gemm: Gemm, tiling: Tiling) -> list[KernelVariant]:
        plan = self.bound_for(gemm, tiling).plan
        return [each.variant for each in kernels_of(gemm, plan, self.buffers)]

    def bind(self, gemm: Gemm, bound: BoundGemm, check: bool, remember: bool) -> None:
        """Compiles and binds its kernels. With ``remember``, a plain ``mm`` becomes a known one."""
        kernels = kernels_of(gemm, bound.plan, self.buffers, check)
        binaries = self.runner.compile([each.variant for each in kernels])
        bound.launches[check] = [
            self.runner.bind(binary, each.blocks, bound.stream, each.arguments)
            for each, binary in zip(kernels, binaries, strict=True)
        ]
        a, out = gemm.a, gemm.out
        is_mm = a.dim() == 2 and a.element_size() == 2 and gemm.offsets is None
        is_plain = gemm.addend is None and gemm.alpha == 1 and out.dtype == a.dtype
        is_as_new = out.stride() == (gemm.shape[2], 1) and not out.data_ptr() & 15
        if remember and check and is_mm and is_plain and is_as_new:
            self.known_mm(a, gemm.b, bound)

    def set_quarantined(self, sms: int) -> None:
        """Has later plans divide their tiles between the other SMs."""
        if sms != self._hardware.quarantined:
            self._hardware = self._hardware._replace(quarantined=sms)
            self.forget_bound()

    def _new_bound(self, stream: int, gemm: Gemm, tiling: Tiling | None) -> BoundGemm:
        _, m, n, _ = gemm.shape
        transposed = m <= NARROW < n and gemm.ragged == "none" and tiling is None
        computed = gemm.grouped().transposed() if transposed else gemm.grouped()
        if stream not in self._workspaces:
            self._workspaces[stream] = Workspace(self.buffers.totals.device)
        plan = GemmPlan(computed, tiling or self._tiling_for(computed), self._hardware, transposed)
        return BoundGemm(
            shape=gemm.shape,
            precision=gemm.precision,
            opening=OPENING_BITS[gemm.precision],
            result=((m, n), (n, 1), gemm.a.dtype),
            stream=stream,
            workspace=self._workspaces[stream],
            plan=plan,
        )


class KernelStages:
    """A GEMM's launches as ``Stages``, for those who look or meddle in between."""

    accumulator: Tensor | None = None

    def __init__(self, launcher: DeviceLauncher, gemm: Gemm, bound: BoundGemm) -> None:
        self._launcher, self._gemm, self._bound = launcher, gemm, bound
        self.tiling, self.tiles = bound.plan.tiling, bound.plan.tiles
        self._scratch = bound.workspace.scratch_for(bound.plan)
        self._checksum_faults: Faults = ()

    @property
    def scratch(self) -> Scratch:
        return self._scratch.tensors

    def checksum(self, faults: Faults) -> None:
        self._checksum_faults = faults
        self._start(self._bound.launches[True][:-2], ())

    def product(self, faults: Faults, *, check: bool, audit: range | None = None) -> None:
        if check not in self._bound.launches:
            self._launcher.bind(self._gemm, self._bound, check, remember=False)
        launches = self._bound.launches[check]
        self._start(launches[-2:-1] if check else launches, faults, audit=audit)
        self._launcher.tiles_queued += self.tiles

    def replay(self, faults: Faults, call: int) -> None:
        self._start(self._bound.launches[True][-1:], faults, call)
        self._bound.workspace.to_wipe = 0

    def _start(
        self, launches: Sequence[Launch], faults: Faults, call: int = 0, audit: range | None = None
    ) -> None:
        gemm, part = self._gemm, (launches, self._scratch)
        given = gemm.a, gemm.b, gemm.out, call, audit, gemm
        self._launcher.launch(self._bound, *given, faults, self._checksum_faults, part)
