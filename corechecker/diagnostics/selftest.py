"""Tries a device's kernels before anything is trained on them, and says whose fault a failure is.

If the tests pass once some SMs are kept out, those SMs are faulty. If not, it is our kernel, the
compiler or the driver.
"""

import functools
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch

from corechecker.datatypes.fault import ArmedFault, Fault, arm
from corechecker.datatypes.gemm import DTYPES, Gemm, Precision
from corechecker.datatypes.ledger import Ballot, Ledger
from corechecker.datatypes.limit import ERROR_PER_TERM
from corechecker.datatypes.tiling import Tiling
from corechecker.devices import Device, open_device
from corechecker.devices.fingerprints import fingerprint
from corechecker.devices.simulated.arithmetic import operand
from corechecker.diagnostics.scan import short_scan
from corechecker.errors import CheckError
from corechecker.intercept.overrides import bypassed
from corechecker.voting import Tally, rule_on

DEPTH = 208
PLANTINGS = 8
"""SMs to try a fault on. A GPU that is busy with other work may give one of them no tile."""

ROUNDS = 8
"""Products with which to look for the SMs behind a failure."""


class Variant(NamedTuple):
    """What sets the compiled kernels of one GEMM apart from another's."""

    precision: Precision
    tiling: Tiling
    a_by_columns: bool = False
    b_by_columns: bool = True
    has_addend: bool = False
    is_batched: bool = False

    @classmethod
    def of(cls, gemm: Gemm, tiling: Tiling) -> "Variant":
        by_columns = (x.stride(-1) != 1 for x in (gemm.a, gemm.b))
        return cls._make(
            (gemm.precision, tiling, *by_columns, gemm.addend is not None, gemm.shape[0] > 1)
        )


@dataclass(frozen=True)
class Result:
    test: str
    precision: Precision | None
    fused: bool
    failure: str | None
    faulty_sms: tuple[int, ...] = ()
    """Without these, it passes."""


class _FailureError(Exception):
    pass


def suites(device: Device, precision: Precision) -> list[list[Variant]]:
    """For each path: its tilings, one with a bias. The fused has a linear layer's three passes."""
    general, fused = device.tilings(precision), device.fused_tilings(precision)
    passes = [(False, True), (False, False), (True, False)][: 3 if device.has_kernels else 1]
    paths = (
        [Variant(precision, each, has_addend=name == "small") for name, each in general.items()],
        [
            Variant(precision, each, *orders, has_addend=name == "small" and orders[1])
            for name, each in fused.items()
            for orders in passes
        ],
    )
    return [variants for variants in paths if variants]


def run(
    device: torch.device, variants: Sequence[Variant], faults: Sequence[ArmedFault] = ()
) -> list[Result]:
    """All tests of one path's variants, or with none that of the fingerprints.

    They leave torch's random state as it was.
    """
    with bypassed(), torch.no_grad(), torch.autocast(device.type, enabled=False):
        bench = _Bench(device, variants, faults)
        results = bench.run_tests()
        for sms in bench.suspects() if bench.has_run_wrong else ():
            # Nothing keeps an SM out of the fingerprints, so there the scan's word stands.
            if sms and (not variants or _Bench(device, variants, faults, sms).passes()):
                faulty = tuple(sorted(sms))
                return [replace(r, faulty_sms=faulty) if r.failure else r for r in results]
    return results


def require(device: Device, variant: Variant | None) -> tuple[int, ...]:
    """Tests a variant, or the fingerprints, once for each GPU. Gives the SMs that are faulty.

    If no SM is to blame for a failure, the fused path is given up. For any other, it raises.
    """
    failed = _failures(device.torch_device, variant)
    if not failed or failed[0].faulty_sms:
        return failed[0].faulty_sms if failed else ()
    failures = " ".join(f'"{result.test}": {result.failure}.' for result in failed)
    if variant and variant.tiling.fused:
        device.stop_fusing(f"it failed the self-test, and no SM is to blame. {failures:.600}")
        return ()
    raise CheckError(
        f"The {variant.precision if variant else 'fingerprint'} self-test failed on "
        f"{device.torch_device}, so nothing is trained on corechecker's kernels there. {failures} "
        "No SM is to blame, so the cause is likely our kernels or the driver. Run `corechecker "
        "selftest` on another GPU of the same kind. If it passes there, this GPU is faulty. If "
        "not, report its output as a bug."
    )


@functools.cache
def _failures(device: torch.device, variant: Variant | None) -> list[Result]:
    return [result for result in run(device, [variant] if variant else []) if result.failure]


def sample(device: Device, variant: Variant) -> Gemm:
    """A product with a tile for each SM, and with partial tiles on two edges."""
    generator, tiling = torch.Generator().manual_seed(0), variant.tiling

    def draw(*shape: int) -> torch.Tensor:
        values = torch.randn(shape, generator=generator, dtype=torch.float32, device="cpu")
        return values.to(device.torch_device, DTYPES[variant.precision])

    groups = 1 + variant.is_batched
    m, n = (len(device.sms) // 4 + 1) * tiling.block_m - 16, 4 // groups * tiling.block_n - 16
    a = draw(groups, DEPTH, m).mT if variant.a_by_columns else draw(groups, m, DEPTH)
    b = draw(groups, n, DEPTH).mT if variant.b_by_columns else draw(groups, DEPTH, n)
    addend = draw(n).expand(groups, m, n) if variant.has_addend else None
    out = a.new_empty(groups, m, n)
    return Gemm(a=a, b=b, out=out, precision=variant.precision, addend=addend)


def _wrong_elements(gemm: Gemm) -> torch.Tensor:
    """By float64."""
    a, b = (operand(x, gemm.precision).double() for x in (gemm.a, gemm.b))
    exact = a @ b + (0 if gemm.addend is None else gemm.addend.double())
    allowed = exact.abs() * torch.finfo(gemm.out.dtype).eps
    allowed += (a.float().abs() @ b.float().abs() + 1) * 4 * DEPTH * ERROR_PER_TERM[gemm.precision]
    return ~((gemm.out.double() - exact).abs() <= allowed)


class _Bench:
    """The tests, on a device of their own."""

    def __init__(
        self,
        device: torch.device,
        variants: Sequence[Variant],
        faults: Sequence[ArmedFault],
        without: Collection[int] = (),
    ) -> None:
        self._device, self._variants, self._faults = open_device(device), variants, faults
        self._without = without
        self._samples = {variant: sample(self._device, variant) for variant in variants}
        self._ballots: list[Ballot] = []
        self._calls = 0
        self._last: Variant  # that was computed
        self._failing: Variant | None = None  # the first
        self.has_run_wrong = False
        """Whether a kernel gave a wrong result, as against not compiling or starting."""

    def run_tests(self) -> list[Result]:
        tests: dict[str, Callable[[], None]] = {
            "products match torch": self._products_match,
            "product and replay agree bit for bit": self._replays_agree,
            "a planted fault is found and repaired": self._fault_is_repaired,
        }
        if not self._variants:
            tell = functools.partial(_fingerprints_tell, self._device)
            tests = {"equal tensors match, and a flipped bit does not": tell}
        first = self._variants[0] if self._variants else None
        precision, fused = (first.precision, first.tiling.fused) if first else (None, False)
        return [Result(name, precision, fused, self._try(test)) for name, test in tests.items()]

    def _try(self, test: Callable[[], None]) -> str | None:
        try:
            test()
        except (CheckError, torch.OutOfMemoryError):
            raise
        except _FailureError as failure:
            self.has_run_wrong = True
            if self._variants:
                self._failing = self._failing or self._last
            return str(failure)
        except Exception as error:  # a kernel that does not compile or start has failed too
            return repr(error)
        return None

    def passes(self) -> bool:
        has_sms = len(self._without) < len(self._device.sms)
        return has_sms and not any(result.failure for result in self.run_tests())

    def suspects(self) -> Iterator[Collection[int]]:
        """By the votes, then by float64 in case too many are wrong for those, and by a scan."""
        if variant := self._failing:
            for _ in range(ROUNDS):
                self._compute(variant, replay_all=True)
                (tally := Tally(len(self._device.sms))).judge(self._ballots)
                if tally.convicted and tally.convicted == set(tally.losers):
                    break
            yield tally.named
            wrong = Counter(sm for _ in range(ROUNDS) for sm in self._owners_of_wrong(variant))
            often = (sm for sm, rounds in wrong.items() if sm is not None and rounds > ROUNDS / 3)
            yield tally.named.union(often)
        yield short_scan(self._device, self._faults).faulty.keys()

    def _owners_of_wrong(self, variant: Variant) -> set[int | None]:
        """Only a ballot tells a tile's owner, so it spoils every tile before the replay."""
        wrong = []

        def look() -> None:
            wrong.append(_wrong_elements(out_of := self._samples[variant]))
            out_of.out.fill_(torch.nan)

        ballots = self._compute(variant, replay_all=True, before_replay=look).ballots
        rows, columns = variant.tiling[:2]
        return {
            ballot.owner
            for ballot in ballots
            for group, top, left in [ballot.tile]
            if wrong[0][group, top : top + rows, left : left + columns].any()
        }

    def _compute(
        self,
        variant: Variant,
        *planted: Fault,
        replay_all: bool = False,
        before_replay: Callable[[], None] | None = None,
    ) -> Ledger:
        device, gemm, self._last = self._device, self._samples[variant], variant
        faults = tuple(
            armed
            for armed in self._faults
            if armed.hits_gemm(gemm.precision) and armed.applies(gemm.a.dtype, "forward")
        )
        device.restrict(watched=self._without, quarantined=self._without)
        gemm.out.fill_(torch.nan)
        with device.stages(gemm, variant.tiling) as stages:
            self._tiles, self._calls = stages.tiles, self._calls + 1
            stages.checksum(faults)
            audit = range(stages.tiles) if replay_all else None
            stages.product(faults + arm(*planted), check=True, audit=audit)
            if before_replay:
                before_replay()
            stages.replay(faults, self._calls)
        ledger = device.drain()
        if not (planted or before_replay):
            self._ballots += ledger.ballots
        return ledger

    def _products_match(self) -> None:
        self._device.compile_ahead([(v.tiling, gemm) for v, gemm in self._samples.items()])
        for variant, gemm in self._samples.items():
            ledger = self._compute(variant)
            if wrong := int(_wrong_elements(gemm).sum()):
                raise _FailureError(f"{wrong} elements differ from torch's with {variant.tiling}")
            if failed := ledger.replayed + ledger.unwitnessed:
                raise _FailureError(f"{failed} tiles did not pass with {variant.tiling}")

    def _replays_agree(self) -> None:
        for variant in self._variants:
            ledger = self._compute(variant, replay_all=True)
            if ballots := ledger.ballots:
                losers = {ruling.loser for ballot in ballots for ruling in rule_on(ballot)}
                raise _FailureError(
                    f"{len(ballots)} of {self._tiles} tiles were disputed with {variant.tiling}, "
                    f"and the SMs that lost were {sorted(sm for sm in losers if sm is not None)}"
                )
            if ledger.replayed != self._tiles:
                raise _FailureError(
                    f"only {ledger.replayed} of {self._tiles} tiles found witnesses"
                )

    def _fault_is_repaired(self) -> None:
        variant = max(self._variants)
        out, sms = self._samples[variant].out, self._device.sms
        self._compute(variant)
        healthy, working = out.clone(), [sm for sm in sms if sm not in self._without]
        for sm in working[:: max(1, len(working) // PLANTINGS)]:
            rulings = Tally(len(sms)).judge(self._compute(variant, Fault(sm=sm, bit=30)).ballots)
            if not torch.equal(out, healthy):
                raise _FailureError(f"a fault planted on SM {sm} was not repaired")
            if blamed := {ruling.loser for ruling in rulings} - {sm, None}:
                raise _FailureError(f"a fault planted on SM {sm} was put on {blamed}")
            if any(ruling.outcome == "repaired" and ruling.loser == sm for ruling in rulings):
                return
        raise _FailureError("no planted fault was found")


def _fingerprints_tell(device: Device) -> None:
    """In each way that the kernels read a tensor: flat, by words, and element by element."""
    generator = torch.Generator().manual_seed(0)
    values = torch.randint(2**15, (99, 72), generator=generator, dtype=torch.int16, device="cpu")
    flat = values.to(device.torch_device)
    expected = int(fingerprint(flat))
    for tensor in flat, flat.repeat(1, 2)[:, :72], flat.T.contiguous().T:
        for corner in (0, 0), (-1, -1):
            if int(fingerprint(tensor)) != expected:
                raise _FailureError(f"equal tensors differ with strides {tensor.stride()}")
            tensor[corner] ^= 1
            if int(fingerprint(tensor)) == expected:
                raise _FailureError(f"a flipped bit is missed with strides {tensor.stride()}")
            tensor[corner] ^= 1
