"""Launches the kernels of a GEMM. This runs for every one: it caches all it can and never syncs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor

from corechecker.kernels.layout import BARRED, OPENING_BITS, QUARANTINED, DeviceBuffers, Scratch
from corechecker.kernels.product import product_kernel
from corechecker.launch import arguments
from corechecker.launch.arguments import ADDEND, EXTRA_SLOTS, USUAL_SLOTS, Stage
from corechecker.launch.faults import fault_table
from corechecker.launch.plan import Grid, Hardware, Plan
from corechecker.launch.runners import Job, Launch, Runner
from corechecker.launch.workspace import Lease, Workspace
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm, Precision
from corechecker.records.tiling import NARROW, Tiling
from corechecker.torch_private import Sizes, allocator

MOST_FORMS = 4096
_NO_TILES = range(0)

Faults = Sequence[ArmedFault]


@dataclass(slots=True, kw_only=True)
class Form:
    """What GEMMs of the same shapes and strides have in common, on one stream."""

    shape: tuple[int, int, int, int]
    precision: Precision
    opening: int  # its precision's OPENING_BITS
    result: tuple[Sizes, Sizes, torch.dtype]  # of a plain mm: sizes, strides and dtype
    stream: int
    workspace: Workspace
    plan: Plan
    launches: dict[bool, Sequence[Launch]] = field(default_factory=dict)
    """By whether the GEMM is checked, in the order of ``arguments.stages_of``."""


class DeviceLauncher:
    """Launches the GEMMs of one device. The caller holds the device's lock."""

    def __init__(
        self,
        *,
        runner: Runner,
        hardware: Hardware,
        buffers: DeviceBuffers,
        tiling_for: Callable[[Gemm], Tiling],
        place: Callable[[Grid, int], Grid] | None,
    ) -> None:
        """``place`` puts a grid on virtual SMs, where those of the given status take no work."""
        self.runner, self.buffers, self.place = runner, buffers, place
        self.workspaces: dict[int, Workspace] = {}
        self.tiles_queued = self._faulty_launches = 0
        self._hardware, self._tiling_for = hardware, tiling_for
        self._forms: dict[object, Form] = {}
        self._empty = allocator(buffers.totals.device)

    def launch(
        self,
        form: Form,
        a: Tensor,
        b: Tensor,
        out: Tensor | None,
        call: int,
        audit: range | None,
        gemm: Gemm | None = None,
        tile_faults: Faults = (),
        checksum_faults: Faults = (),
        part: tuple[Sequence[Launch], Lease] | None = None,
    ) -> Tensor:
        """Starts all kernels of a checked GEMM whose form is bound, or else a ``part`` of them.

        A plain ``mm`` needs neither ``gemm`` nor ``out``, which is returned.
        """
        if out is None:
            out = self._empty(*form.result)
        opening, slots, workspace = form.opening, self.runner.slots, form.workspace
        launches, lease = part or (form.launches[True], workspace.lease(form.plan))
        if audit is None:
            audit, opening = _NO_TILES, 0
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
            lease.addresses,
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
            self.tiles_queued += form.plan.tiles
        return out

    def known_mm(self, a: Tensor, b: Tensor, form: Form | None = None) -> Form | None:
        """The form of a plain 16-bit ``mm``, if one just like it has been launched.

        This is the only lookup of nearly every GEMM in a step. ``form`` is one to remember.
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
        if form is not None:
            self._forms[key] = form
        return self._forms.get(key)

    def form_of(self, gemm: Gemm, tiling: Tiling | None) -> Form:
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
        if (form := self._forms.get(key)) is None:
            if len(self._forms) >= MOST_FORMS:
                self.forget_forms()
            form = self._forms[key] = self._new_form(key[0], gemm, tiling)
        return form

    def forget_forms(self) -> None:
        self._forms.clear()

    def jobs(self, gemm: Gemm, plan: Plan, check: bool = True) -> list[Job]:
        common = arguments.problem_of(gemm, plan), plan, self.buffers
        stages = arguments.stages_of(plan, check)
        return [arguments.job_of(s, arguments.arguments_of(s, *common), plan) for s in stages]

    def bind(self, gemm: Gemm, form: Form, check: bool, remember: bool) -> None:
        """Compiles a form's kernels. With ``remember``, a plain ``mm`` becomes a known one."""
        plan = form.plan
        common = arguments.problem_of(gemm, plan), plan, self.buffers

        def bound(stage: Stage, kernel: object) -> Launch:
            def on(grid: Grid) -> Launch:
                values = arguments.arguments_of(stage._replace(grid=grid), *common)
                return self.runner.bind(kernel, grid.blocks, form.stream, values)

            if (place := self.place) is None:
                return on(stage.grid)
            excluded = QUARANTINED if stage.kernel is product_kernel else BARRED
            return lambda: on(place(stage.grid, excluded.value))()

        kernels = self.runner.compile(self.jobs(gemm, plan, check))
        form.launches[check] = list(map(bound, arguments.stages_of(plan, check), kernels))
        a, out = gemm.a, gemm.out
        is_mm = a.dim() == 2 and a.element_size() == 2 and gemm.offsets is None
        is_plain = gemm.addend is None and gemm.alpha == 1 and out.dtype == a.dtype
        is_as_new = out.stride() == (gemm.shape[2], 1) and not out.data_ptr() & 15
        if remember and check and is_mm and is_plain and is_as_new:
            self.known_mm(a, gemm.b, form)

    def set_quarantined(self, sms: int) -> None:
        """Has later plans divide their tiles between the other SMs."""
        if sms != self._hardware.quarantined:
            self._hardware = self._hardware._replace(quarantined=sms)
            self.forget_forms()

    def _new_form(self, stream: int, gemm: Gemm, tiling: Tiling | None) -> Form:
        _, m, n, _ = gemm.shape
        transposed = m <= NARROW < n and gemm.ragged == "none" and tiling is None
        computed = gemm.grouped().transposed() if transposed else gemm.grouped()
        if stream not in self.workspaces:
            self.workspaces[stream] = Workspace(self.buffers.totals.device)
        return Form(
            shape=gemm.shape,
            precision=gemm.precision,
            opening=OPENING_BITS[gemm.precision],
            result=((m, n), (n, 1), gemm.a.dtype),
            stream=stream,
            workspace=self.workspaces[stream],
            plan=Plan(computed, tiling or self._tiling_for(computed), self._hardware, transposed),
        )


class KernelStages:
    """A form's launches as ``Stages``, for those who look or meddle in between."""

    def __init__(self, launcher: DeviceLauncher, gemm: Gemm, form: Form) -> None:
        self._launcher, self._gemm, self._form = launcher, gemm, form
        self.tiling, self.tiles = form.plan.tiling, form.plan.tiles
        self._lease = form.workspace.lease(form.plan)
        self._checksum_faults: Faults = ()

    @property
    def scratch(self) -> Scratch:
        return self._lease.tensors

    def checksum(self, faults: Faults) -> None:
        self._checksum_faults = faults
        self._start(self._form.launches[True][:-2], ())

    def product(self, faults: Faults, *, check: bool, audit: range | None = None) -> None:
        if check not in self._form.launches:
            self._launcher.bind(self._gemm, self._form, check, remember=False)
        launches = self._form.launches[check]
        self._start(launches[-2:-1] if check else launches, faults, audit=audit)
        self._launcher.tiles_queued += self.tiles

    def replay(self, faults: Faults, call: int) -> None:
        self._start(self._form.launches[True][-1:], faults, call)
        self._form.workspace.to_wipe = 0

    def _start(
        self, launches: Sequence[Launch], faults: Faults, call: int = 0, audit: range | None = None
    ) -> None:
        gemm, part = self._gemm, (launches, self._lease)
        given = gemm.a, gemm.b, gemm.out, call, audit, gemm
        self._launcher.launch(self._form, *given, faults, self._checksum_faults, part)
