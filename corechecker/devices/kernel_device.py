"""The devices that run the Triton kernels: a GPU, and Triton's interpreter."""

import abc
import contextlib
import random
import struct
import weakref
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import torch
from triton import __version__

from corechecker.datatypes.fault import ArmedFault
from corechecker.datatypes.gemm import Gemm, Precision
from corechecker.datatypes.ledger import (
    LATEST_BALLOTS,
    VOTE_SLOTS,
    Ballot,
    Ledger,
    SmStatus,
    Vote,
    merge_late_votes,
    most_barred,
)
from corechecker.datatypes.limit import Grade, checksum_weights
from corechecker.datatypes.tiling import Tiling, shared_memory
from corechecker.devices.base import LEDGER_CAPACITY, Device
from corechecker.errors import CheckError
from corechecker.identity import cuda_id
from corechecker.kernels import layout as at
from corechecker.kernels.blocks import sm_ids_kernel, virtual_sms
from corechecker.kernels.numerics import INTERPRETED
from corechecker.launch.gemm import BoundGemm, DeviceLauncher, KernelStages
from corechecker.launch.plan import Hardware, set_words
from corechecker.launch.runners import CompiledRunner, KernelRunner

AS_IT_IS = contextlib.nullcontext()


class KernelDevice(Device):
    has_kernels = True

    def __init__(self, runner: KernelRunner, sm_ids: int, capability: int, capacity: int) -> None:
        """``sm_ids`` is the bound on SM ids, which may have gaps."""
        super().__init__()
        self.capability = capability
        here, words = self.torch_device, set_words(sm_ids)
        with torch.inference_mode(False):  # the host updates these outside inference mode too
            self._buffers = at.DeviceBuffers(
                weights=checksum_weights().to(here),
                sm_status=torch.zeros(sm_ids, dtype=torch.int32, device=here),
                totals=torch.zeros(at.TOTALS, dtype=torch.int64, device=here),
                ballots=torch.empty(
                    capacity, at.RECORD.value + words, dtype=torch.int64, device=here
                ),
                # Pinned, so that a kernel can write it and the host can look without waiting.
                alarm=torch.zeros(
                    1, dtype=torch.int32, device="cpu", pin_memory=here.type == "cuda"
                ),
                capacity=capacity,
                most_barred=most_barred(len(self.sms)),
            )
        self._alarm = self._buffers.alarm.numpy()
        # Through a proxy, so that the device's memory goes with its last reference.
        device = weakref.proxy(self)
        self.launcher = DeviceLauncher(
            runner=runner,
            hardware=Hardware(len(self.sms), words, capability, shared_memory(capability)),
            buffers=self._buffers,
            tiling_for=lambda gemm: device.tiling_for(gemm),
        )
        self.synchronize()

    def checked_gemm(self, gemm: Gemm, call: int, faults: Sequence[ArmedFault] = ()) -> None:
        with self._lock, self.current():
            bound = self._ready(gemm, None)
            audit = self.choose_audit(bound.plan.tiles)
            self.launcher.launch(bound, gemm.a, gemm.b, gemm.out, call, audit, gemm, faults, faults)

    def checked_mm(
        self, bound: BoundGemm, a: torch.Tensor, b: torch.Tensor, call: int
    ) -> torch.Tensor:
        """``checked_gemm`` for a product whose ``bound`` came from ``launcher.known_mm``."""
        with self._lock:
            audit = self.choose_audit(bound.plan.tiles)
            if (context := self.current()) is AS_IT_IS:
                return self.launcher.launch(bound, a, b, None, call, audit)
            with context:
                return self.launcher.launch(bound, a, b, None, call, audit)

    @contextlib.contextmanager
    def stages(self, gemm: Gemm, tiling: Tiling | None = None) -> Iterator[KernelStages]:
        with self._lock, self.current():
            yield KernelStages(self.launcher, gemm, self._ready(gemm, tiling))

    def _ready(self, gemm: Gemm, tiling: Tiling | None) -> BoundGemm:
        bound = self.launcher.bound_for(gemm, tiling)
        if not bound.launches:
            if self.vet and tiling is None:
                self.vet(gemm, bound.plan.tiling)
                if bound.plan.tiling.fused and not self._fuses:
                    return self._ready(gemm, None)
            try:
                self.launcher.bind(gemm, bound, check=True, remember=tiling is None)
            except Exception as error:
                if tiling or not bound.plan.tiling.fused:
                    raise
                self.stop_fusing(f"it does not compile with Triton {__version__} ({error!r:.300})")
                return self._ready(gemm, None)
        return bound

    def stop_fusing(self, reason: str) -> None:
        with self._lock:
            super().stop_fusing(reason)
            self.launcher.forget_bound()

    def compile_ahead(self, gemms: Sequence[tuple[Tiling, Gemm]]) -> None:
        with self._lock, self.current():
            variants = [x for tiling, gemm in gemms for x in self.launcher.variants(gemm, tiling)]
            self.launcher.runner.compile(variants)

    def drain(self) -> Ledger:
        with self._lock:
            self.synchronize()
            totals = self._buffers.totals[: at.CALL_BITS.value].tolist()
            non_finite = self._take_calls() if totals[at.NON_FINITE.value] else ()
            logged = totals[at.LOGGED.value]
            rows = self._buffers.ballots[:logged].tolist() if logged else []
            self._buffers.totals[: at.BARRED_SMS.value].zero_()
            self._buffers.sm_status.bitwise_and_((1 << at.STATUS_BITS) - 1)
            self.synchronize()  # the next GEMM may run on another stream
            queued, self.launcher.tiles_queued = self.launcher.tiles_queued, 0
        return Ledger(
            ballots=tuple(merge_late_votes(map(_read_ballot, rows))),
            replayed=totals[at.REPLAYED.value],
            unwitnessed=totals[at.UNWITNESSED.value],
            overflowed=logged - len(rows),
            miscounted=queued - totals[at.COMPUTED.value],
            non_finite=non_finite,
        )

    def take_alarm(self) -> bool:
        if alarm := bool(self._alarm[0]):
            self._alarm[0] = 0
        return alarm

    def ballots_of(self, call: int) -> list[Ballot]:
        with self._lock:
            # Not a sync of the device, whose other streams may be waiting for another rank.
            logged = int(self._buffers.totals[at.LOGGED.value])
            rows = self._buffers.ballots[:logged][-LATEST_BALLOTS:].tolist() if logged else []
        return merge_late_votes(_read_ballot(row) for row in rows if row[at.CALL.value] == call)

    def _take_calls(self) -> tuple[int, ...]:
        cells = self._buffers.totals[at.CALL_BITS.value :]
        bits = np.unpackbits(np.array(cells.tolist(), "<u4").view(np.uint8), bitorder="little")
        cells.zero_()
        return tuple(bits.nonzero()[0].tolist())

    def _set_sm_status(self, sm_status: dict[int, SmStatus], *, barred: int) -> None:
        table = [int(sm_status.get(sm, 0)) for sm in range(len(self._buffers.sm_status))]
        self._buffers.sm_status.copy_(torch.tensor(table, dtype=torch.int32, device="cpu"))
        self._buffers.totals[at.BARRED_SMS.value] = barred
        self.launcher.set_quarantined(sum(SmStatus.QUARANTINED in s for s in sm_status.values()))
        self.synchronize()

    @abc.abstractmethod
    def current(self) -> contextlib.AbstractContextManager[object]:
        """The context in which to launch."""


class CudaDevice(KernelDevice):
    simulated = False
    needs_selftest = True

    def __init__(self, index: int, capacity: int = LEDGER_CAPACITY) -> None:
        gpu = torch.cuda.get_device_properties(index)
        if INTERPRETED.value:
            raise CheckError(
                "A GPU cannot be checked in Triton's interpreter. Unset TRITON_INTERPRET."
            )
        if torch.version.hip or gpu.major < 8:
            raise CheckError(
                f"{gpu.name} cannot be checked: corechecker needs an NVIDIA GPU of compute "
                "capability 8.0 (A100) or later."
            )
        self.id, self.name = cuda_id(index), gpu.name
        self.torch_device = torch.device("cuda", index)
        blocks = 32 * gpu.multi_processor_count
        with self.current():
            found = torch.zeros(1 + blocks, dtype=torch.int32, device=self.torch_device)
            sm_ids_kernel[(blocks,)](found, num_warps=8)
        sm_ids, *seen = found.tolist()
        # Other work may have kept that kernel off some SMs. Without gaps, all ids are known.
        gapless = sm_ids == gpu.multi_processor_count
        self.sms = tuple(range(sm_ids) if gapless else sorted(set(seen)))
        super().__init__(CompiledRunner(index), sm_ids, 10 * gpu.major + gpu.minor, capacity)

    def current(self) -> contextlib.AbstractContextManager[object]:
        if torch.cuda.current_device() == self.torch_device.index:
            return AS_IT_IS
        return torch.cuda.device(self.torch_device)

    def synchronize(self) -> None:
        torch.cuda.synchronize(self.torch_device)


class InterpretedDevice(KernelDevice):
    """The real kernels on CPU tensors, over a few virtual SMs. Slow: for tiny models."""

    name = "Triton's interpreter"
    simulated = True
    torch_device = torch.device("cpu")
    sms = tuple(sorted(virtual_sms))

    def __init__(self, rank: int = 0, capacity: int = LEDGER_CAPACITY) -> None:
        if not INTERPRETED.value:
            raise CheckError(
                "The kernels run on a CPU only in Triton's interpreter. Set TRITON_INTERPRET=1 "
                "before Triton is imported."
            )
        self.id = f"interpreted-{rank}"
        self._shuffle = random.Random(0)
        super().__init__(KernelRunner(), len(self.sms), 0, capacity)

    def tilings(self, precision: Precision) -> Mapping[str, Tiling]:
        return {"small": Tiling(32, 64, 64, 8, 1, 1)}

    def current(self) -> contextlib.AbstractContextManager[object]:
        """Deals the SMs afresh. The last block empties each queue, so the excluded come first."""
        excluded = self._buffers.sm_status & (SmStatus.BARRED | SmStatus.QUARANTINED)
        self._shuffle.shuffle(virtual_sms)
        virtual_sms.sort(key=excluded.tolist().__getitem__, reverse=True)
        return np.errstate(all="ignore")  # a GPU overflows without a word

    def synchronize(self) -> None:
        """The interpreter has finished when a launch returns."""


def _read_ballot(row: list[int]) -> Ballot:
    def sm_or_none(sm: int) -> int | None:
        return None if sm == at.NOBODY.value else sm

    def errors(slot: list[int]) -> tuple[float, float]:
        if slot[at.SLOT_RESULT.value] == slot[at.SLOT_STORED.value]:
            return 0.0, 0.0
        bits = slot[at.SLOT_STORED_ERROR.value], slot[at.SLOT_OWN_ERROR.value]
        return struct.unpack("2f", struct.pack("2i", *bits))

    state, top, left = row[at.STATE.value], row[at.ROW.value], row[at.COLUMN.value]
    rows, columns = divmod(row[at.EXTENT.value], 1 << 16)
    if transposed := bool(state & at.TRANSPOSED.value):
        top, left, rows, columns = left, top, columns, rows
    slots = {i: row[at.FIRST_SLOT.value + i * at.SLOT.value :] for i in range(VOTE_SLOTS)}
    return Ballot(
        call=row[at.CALL.value],
        tile=(row[at.GROUP.value], top, left),
        owner=sm_or_none(row[at.OWNER.value]),
        owner_result=row[at.OWNER_RESULT.value],
        owner_grade=Grade(row[at.OWNER_GRADE.value]),
        votes=tuple(
            Vote(
                sm_or_none(slot[at.SLOT_SM.value]),
                slot[at.SLOT_RESULT.value],
                slot[at.SLOT_STORED.value],
                Grade(slot[at.SLOT_GRADE.value] & at.GRADE_MASK.value),
                *errors(slot),
                sums=slot[at.SLOT_GRADE.value] >> at.GRADE_BITS.value,
                late=bool(state & at.LATE.value << i),
            )
            for i, slot in slots.items()
            if state >> i & 1
        ),
        rewritten=bool(state & at.REWRITTEN.value),
        extent=(rows, columns),
        transposed=transposed,
        contested=bool(state & at.CONTESTED.value),
        operand_in_doubt=bool(state & at.OPERAND_IN_DOUBT.value),
        checksum_sms=frozenset(
            32 * i + bit
            for i, word in enumerate(row[at.RECORD.value :])
            if word
            for bit in range(32)
            if word >> bit & 1
        ),
    )
