"""The GEMMs of one real step, kept for replaying, and the truth about a corrupted product."""

import dataclasses
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from corechecker.datatypes import limit
from corechecker.datatypes.gemm import PRECISIONS, Gemm
from corechecker.datatypes.tiling import cdiv
from corechecker.devices import Device
from corechecker.devices.simulated.arithmetic import as_bits
from corechecker.faults import Fault, inject
from corechecker.intercept.layers import current_phase
from corechecker.runtime.router import ROUTER
from eval.subject import Subject

_PRODUCTS = (torch.ops.aten.mm, torch.ops.aten.bmm, torch.ops.aten.addmm, torch.ops.aten.baddbmm)


@dataclass(frozen=True, eq=False)
class Captured:
    """The operands of a dense product, without its bias."""

    a: torch.Tensor
    b: torch.Tensor
    phase: str

    def gemm(self, in_fp32: bool = False) -> Gemm:
        a, b = (self.a.float(), self.b.float()) if in_fp32 else (self.a, self.b)
        out = a.new_empty(*a.shape[:-1], b.shape[-1])
        return Gemm(a=a, b=b, out=out, precision=PRECISIONS[a.dtype])


class _Recorder(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.seen: list[Captured] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.overloadpacket in _PRODUCTS:
            a, b = [x.detach() for x in args if isinstance(x, torch.Tensor)][-2:]
            if a.numel() and b.numel() and a.dtype in PRECISIONS:
                a, b = (a, b) if a.dim() == 3 else (a[None], b[None])
                self.seen.append(Captured(a, b, current_phase()))
        return func(*args, **(kwargs or {}))


def capture(subject: Subject, step: int = 0) -> list[Captured]:
    """The operands are not copied, so whoever trains the model must put its weights back."""
    recorder = _Recorder()
    with inject(), recorder:
        subject.backward(step)
    subject.model.zero_grad()
    return recorder.seen


def tile_rows(device: Device, gemm: Gemm) -> int:
    """The rows of all tiles."""
    groups, m, n, _ = gemm.shape
    return groups * m * cdiv(n, device.tiling_for(gemm).block_n)


def calls_of(probes: Iterable[Fault], step: Callable[[], object]) -> list[Fault]:
    """Each of the faults in ops, aimed at each call that ``step`` makes of its op."""
    with inject(*(dataclasses.replace(probe, rate=0) for probe in probes)):  # they only count
        step()
        counts = [(armed.fault, next(armed.calls)) for armed in ROUTER.faults]
    return [dataclasses.replace(f, call=call) for f, count in counts for call in range(count)]


def healthy_product(device: Device, gemm: Gemm) -> torch.Tensor:
    twin = dataclasses.replace(gemm, out=torch.empty_like(gemm.out))
    device.unchecked_gemm(twin)
    return twin.out


def same_bits(one: torch.Tensor, other: torch.Tensor) -> bool:
    """All NaNs count as alike."""
    if torch.equal(as_bits(one), as_bits(other)):
        return True
    differ = as_bits(one) != as_bits(other)
    return bool((one[differ].isnan() & other[differ].isnan()).all())


class Damage(NamedTuple):
    changed: bool = False
    over_limit: bool = False
    """A stored element moved by more than its row's limit on the general path, the finer one."""

    over_rounding: bool = False
    """It did so by more than one unit in the last place besides. The faintest error can tip a
    rounding, which moves a bf16 value by several limits although its accumulator barely moved."""


def damage(gemm: Gemm, healthy: torch.Tensor, width: int) -> Damage:
    """What became of ``gemm.out``, judged by the healthy product and never by the detector."""
    if same_bits(gemm.out, healthy):
        return Damage()
    gemm = gemm.grouped()
    healthy = healthy.view_as(gemm.out)
    g, row, column = (as_bits(gemm.out) != as_bits(healthy)).nonzero(as_tuple=True)
    right, wrong = healthy[g, row, column].double(), gemm.out[g, row, column].double()
    error = (wrong - right).abs().nan_to_num(torch.inf, torch.inf)
    ulp = torch.finfo(healthy.dtype).eps * right.abs().log2().floor().exp2()

    def panel_norms(squares: torch.Tensor) -> torch.Tensor:
        padded = torch.nn.functional.pad(squares, (0, -squares.shape[-1] % width))
        return padded.reshape(*padded.shape[:-1], -1, width).sum(-1).sqrt()

    k, panel = gemm.shape[3], column // width
    c_row = panel_norms(healthy.float().square())[g, row, panel]
    a_row = gemm.a.float().square().sum(2).sqrt()[g, row]
    b_tile = panel_norms(gemm.b.float().square().sum(1))[g, panel]
    unit = limit.ENCODING_ERROR + k * limit.ERROR_PER_TERM[gemm.precision]
    bound = limit.LIMIT_FACTOR * unit * (c_row + a_row * b_tile / k**0.5) + limit.LIMIT_FLOOR
    return Damage(True, bool((error > bound).any()), bool((error - ulp > bound).any()))
