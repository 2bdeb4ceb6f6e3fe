"""Launches the kernels of a GEMM. This runs for every one: it caches all it can and never syncs."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from corechecker.kernels.checksum import GRAIN
from corechecker.kernels.layout import BARRED, OPENING_BITS, QUARANTINED, DeviceBuffers
from corechecker.kernels.product import product_kernel
from corechecker.launch import arguments
from corechecker.launch.arguments import ADDEND, EXTRA_SLOTS, USUAL_SLOTS, Flavour, Stage
from corechecker.launch.plan import Grid, Hardware, Plan
from corechecker.launch.runners import Job, Launch, Runner
from corechecker.launch.sharing import NO_ENCODING, Encoding, Encodings, Place, encoding_floats
from corechecker.launch.workspace import Lease, Workspace
from corechecker.records.gemm import Gemm, Precision, Versions
from corechecker.records.tiling import NARROW, Tiling, choose_tiling
from corechecker.torch_private import Sizes, allocator

MOST_FORMS = 4096
_NO_TILES = range(0)


@dataclass(slots=True)
class Route:
    """One way to compute a GEMM, with its launches once they are bound."""

    plan: Plan
    flavour: Flavour
    launches: Sequence[Launch] = ()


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
    routes: list[list[Route]]  # of that plan, by whether they reuse and whether they publish

    # Sharing. A place is None where no encoding can be used or made.
    b_place: Place | None
    a_place: Place | None
    a_floats: int
    transposed: Route | None  # for reusing an encoding of A
    transposed_place: Place | None
    prefers_transposed: bool  # the pass for the expected sums then reads B, which is smaller


class DeviceLauncher:
    """Launches the GEMMs of one device. The caller holds the device's lock."""

    def __init__(
        self,
        *,
        runner: Runner,
        hardware: Hardware,
        buffers: DeviceBuffers,
        tilings: Callable[[Precision], Mapping[str, Tiling]],
        place: Callable[[Grid, int], Grid] | None,
    ) -> None:
        """``place`` puts a grid on virtual SMs, where those of the given status take no work."""
        self.runner, self.buffers, self.place = runner, buffers, place
        self.encodings = Encodings(buffers.totals.device)
        self.workspaces: dict[int, Workspace] = {}
        self.launches = self.tiles_queued = 0
        self._hardware, self._tilings = hardware, tilings
        self._forms: dict[object, Form] = {}
        self._empty = allocator(buffers.totals.device)

    def launch(
        self,
        form: Form,
        a: Tensor,
        b: Tensor,
        out: Tensor | None,
        versions: Versions | None,
        call: int,
        choose_audit: Callable[[int], range | None],
        gemm: Gemm | None = None,
    ) -> Tensor:
        """The whole of one GEMM: encode B, form the expected sums, multiply, and replay.

        A plain ``mm`` needs neither ``gemm`` nor ``out``, which is returned.
        """
        if out is None:
            out = self._empty(*form.result)
        route, reused, published = self.share(form, a, b, versions)
        plan, workspace = route.plan, form.workspace
        try:
            launches = route.launches or self.bind(
                gemm or Gemm(a=a, b=b, out=out, precision=form.precision), form, route
            )
            lease, audit = workspace.lease(plan), choose_audit(plan.tiles)
            self.fill_slots(form, a, b, out, reused, published, lease, call, audit)
            if gemm is not None:
                self.fill_extra_slots(gemm)
            for launch in launches:
                if error := launch():
                    self.runner.retry(launch, error)
        except BaseException:
            self.encodings.clear()  # this one's may never have been filled
            raise
        workspace.to_wipe = 0
        self.tiles_queued += plan.tiles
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
            addend is None or (addend.stride(), addend.data_ptr() & 15, addend.dtype),
            offsets is None or (gemm.ragged, offsets.data_ptr() & 15),
            tiling,
        )
        if (form := self._forms.get(key)) is None:
            if len(self._forms) >= MOST_FORMS:
                self._forms.clear()
            is_mm = a.dim() == 2 and a.element_size() == 2 and offsets is None
            form = self._forms[key] = self._new_form(key[0], gemm, tiling, is_mm)
            is_plain = addend is None and gemm.alpha == 1 and out.dtype == a.dtype
            is_as_new = out.stride() == (gemm.shape[2], 1) and not out.data_ptr() & 15
            if is_plain and is_mm and is_as_new and tiling is None:
                self.known_mm(a, b, form)
        return form

    def share(
        self, form: Form, a: Tensor, b: Tensor, versions: Versions | None
    ) -> tuple[Route, Encoding, Encoding]:
        """Chooses the route, the encoding that it reuses and the one that it publishes."""
        encodings = self.encodings
        if versions is None or not encodings.enabled:
            return form.routes[0][0], NO_ENCODING, NO_ENCODING
        a_version, b_version, a_is_needed_again = versions
        a_at = a.data_ptr()
        live: Mapping[Any, Encoding] = encodings.live
        reused = live.get((b.data_ptr(), b_version, form.b_place), NO_ENCODING)
        if (
            form.transposed
            and (reused is NO_ENCODING or form.prefers_transposed)
            and (of_a := live.get((a_at, a_version, form.transposed_place)))
        ):
            return form.transposed, of_a, NO_ENCODING
        published = NO_ENCODING
        if (
            a_is_needed_again
            and form.a_place
            and (key := (a_at, a_version, form.a_place)) not in live
        ):
            published = encodings.publish(key, a, form.a_floats, form.plan.tiles_m)
        return (
            form.routes[reused is not NO_ENCODING][published is not NO_ENCODING],
            reused,
            published,
        )

    def fill_slots(
        self,
        form: Form,
        a: Tensor,
        b: Tensor,
        out: Tensor,
        reused: Encoding,
        published: Encoding,
        lease: Lease,
        call: int,
        audit: range | None,
    ) -> None:
        opening = form.opening
        if audit is None:
            audit, opening = _NO_TILES, 0
        USUAL_SLOTS.pack_into(
            self.runner.slots,
            0,
            a.data_ptr(),
            b.data_ptr(),
            out.data_ptr(),
            reused[0],
            reused[1],
            published[0],
            form.workspace.to_wipe,
            call,
            audit.step,
            audit.start,
            audit.stop,
            opening,
            lease.addresses,
        )

    def fill_extra_slots(self, gemm: Gemm, faults: Tensor | None = None) -> None:
        addend, offsets, table = (
            0 if x is None else x.data_ptr() for x in (gemm.addend, gemm.offsets, faults)
        )
        values = addend, offsets, gemm.alpha, gemm.beta, table, self.launches
        EXTRA_SLOTS.pack_into(self.runner.slots, 8 * ADDEND, *values)

    def bind(self, gemm: Gemm, form: Form, route: Route) -> Sequence[Launch]:
        """Compiles a GEMM's kernels, and binds them to its route."""
        plan, flavour = route.plan, route.flavour
        stages = arguments.stages_of(plan, flavour)
        kernels = self.runner.compile(self.jobs(gemm, plan, flavour, stages))
        route.launches = [
            self.bind_stage(gemm, form, plan, flavour, *each)
            for each in zip(stages, kernels, strict=True)
        ]
        return route.launches

    def jobs(self, gemm: Gemm, plan: Plan, flavour: Flavour, stages: Sequence[Stage]) -> list[Job]:
        common = arguments.problem_of(gemm, plan), plan, flavour, self.buffers
        return [
            arguments.job_of(each, arguments.arguments_of(each, *common), plan) for each in stages
        ]

    def bind_stage(
        self, gemm: Gemm, form: Form, plan: Plan, flavour: Flavour, stage: Stage, kernel: Any
    ) -> Launch:
        common = arguments.problem_of(gemm, plan), plan, flavour, self.buffers

        def bound(grid: Grid) -> Launch:
            values = arguments.arguments_of(stage._replace(grid=grid), *common)
            return self.runner.bind(kernel, grid.blocks, form.stream, values)

        if (place := self.place) is None:
            return bound(stage.grid)
        excluded = QUARANTINED if stage.kernel is product_kernel else BARRED
        return lambda: bound(place(stage.grid, excluded.value))()

    def set_quarantined(self, sms: int) -> None:
        """Has later plans divide their tiles between the other SMs."""
        if sms != self._hardware.quarantined:
            self._hardware = self._hardware._replace(quarantined=sms)
            self._forms.clear()

    def _new_form(self, stream: int, gemm: Gemm, tiling: Tiling | None, is_mm: bool) -> Form:
        groups, m, n, k = gemm.shape

        def plan(transposed: bool) -> Plan:
            shape = (groups, n, m, k) if transposed else gemm.shape
            tilings, sms = self._tilings(gemm.precision), self._hardware.sms
            chosen = tiling or choose_tiling(tilings, shape, gemm.ragged, sms)
            return Plan(gemm.grouped(), chosen, self._hardware, transposed)

        if stream not in self.workspaces:
            self.workspaces[stream] = Workspace(self.buffers.totals.device)
        usual = plan(m <= NARROW < n and gemm.ragged == "none" and tiling is None)
        shares = is_mm and not usual.transposed
        other, floats = plan(True) if shares else None, encoding_floats(usual.a_layout) * shares

        def reusable(each: Plan | None) -> Place | None:
            """Narrower tiles than an encoding's grain cannot use it."""
            if each is None or not shares or each.tiling.block_n < GRAIN.value:
                return None
            return stream, each.b_layout

        both = False, True
        return Form(
            shape=gemm.shape,
            precision=gemm.precision,
            opening=OPENING_BITS[gemm.precision],
            result=((m, n), (n, 1), gemm.a.dtype),
            stream=stream,
            workspace=self.workspaces[stream],
            plan=usual,
            routes=[[Route(usual, Flavour(x, y)) for y in both] for x in both],
            b_place=reusable(usual),
            a_place=(stream, usual.a_layout) if floats else None,
            a_floats=floats,
            transposed=Route(other, Flavour(reuses=True)) if other else None,
            transposed_place=reusable(other),
            prefers_transposed=n < m,
        )
