"""Launches a GEMM one stage at a time, for injected faults, tests and the evaluation."""

from collections.abc import Sequence

from corechecker.kernels.layout import Scratch
from corechecker.launch.arguments import Flavour, stages_of
from corechecker.launch.faults import fault_table
from corechecker.launch.gemm import DeviceLauncher
from corechecker.launch.sharing import NO_ENCODING
from corechecker.launch.workspace import Lease
from corechecker.records.fault import ArmedFault
from corechecker.records.gemm import Gemm
from corechecker.records.tiling import Tiling


class GemmLaunch:
    """The ``Stages`` of a device that runs the kernels."""

    def __init__(self, launcher: DeviceLauncher, gemm: Gemm, tiling: Tiling | None) -> None:
        self._launcher, self._gemm = launcher, gemm
        self._form = launcher.form_of(gemm, tiling)
        self.plan = self._form.plan
        self.flavour = Flavour()
        self.reused = self.published = NO_ENCODING
        self._lease: Lease | None = None

    @property
    def tiles(self) -> int:
        return self.plan.tiles

    @property
    def scratch(self) -> Scratch:
        """Once a stage has run."""
        assert self._lease is not None
        return self._lease.tensors

    def checksum(self, faults: Sequence[ArmedFault]) -> None:
        gemm = self._gemm
        shared = self._launcher.share(self._form, gemm.a, gemm.b, gemm.versions)
        route, self.reused, self.published = shared
        self.plan, self.flavour, self._lease = route.plan, route.flavour, None
        try:
            for position in range(-3 if self.flavour.reuses else -4, -2):
                self._start(position, faults)
        except BaseException:
            self._launcher.encodings.clear()  # this one's may never have been filled
            raise

    def product(
        self, faults: Sequence[ArmedFault], *, check: bool, audit: range | None = None
    ) -> None:
        self._start(-2 if check else 0, faults, check=check, audit=audit)
        self._launcher.tiles_queued += self.plan.tiles

    def replay(self, faults: Sequence[ArmedFault], call: int) -> None:
        self._start(-1, faults, call=call)
        self._form.workspace.to_wipe = 0

    def _start(
        self,
        position: int,
        faults: Sequence[ArmedFault],
        *,
        check: bool = True,
        audit: range | None = None,
        call: int = 0,
    ) -> None:
        """``position`` is the kernel's index in ``stages_of``."""
        launcher, gemm, plan = self._launcher, self._gemm, self.plan
        flavour = self.flavour._replace(injects=bool(faults), checks=check)
        if (flavour, position) not in plan.launches:
            stage = stages_of(plan, flavour)[position]
            (kernel,) = launcher.runner.compile(launcher.jobs(gemm, plan, flavour, [stage]))
            launch = launcher.bind_stage(gemm, self._form, plan, flavour, stage, kernel)
            plan.launches[flavour, position] = launch
        table = fault_table(tuple(faults), gemm.out.device) if faults else None
        launcher.launches = (launcher.launches + 1) & 0x7FFFFFFF
        self._lease = self._lease or self._form.workspace.lease(plan)
        tensors, shared = (gemm.a, gemm.b, gemm.out), (self.reused, self.published)
        launcher.fill_slots(self._form, *tensors, *shared, self._lease, call, audit)
        launcher.fill_extra_slots(gemm, table)
        launch = plan.launches[flavour, position]
        if error := launch():
            launcher.runner.retry(launch, error)
