"""The detectors that corechecker is compared with."""

import importlib.util
import math
import os
import statistics
from collections.abc import Callable, Sequence

import torch

from corechecker.records.gemm import Gemm

THRESHOLD = 1e5
SPIKE = 1.5
"""A loss this many times the median of the earlier ones is a spike."""

HISTORY = 3
"""The fewest earlier losses by which to judge one: batches differ by more than a spike."""

Rival = Callable[[Gemm], bool]
"""Whether it objects to the product in ``out``."""


def has_sdcguard() -> bool:
    return importlib.util.find_spec("sdcguard") is not None


def product_rivals() -> dict[str, Rival]:
    rivals: dict[str, Rival] = {"watch": _not_finite, "threshold": _over_threshold}
    if has_sdcguard():
        os.environ.setdefault("SDCGUARD_SIGN_SEED", "1")  # or each process draws its own signs
        rivals["sdcguard"] = _sdcguard
    return rivals


def _sdcguard(gemm: Gemm) -> bool:
    """The package's own check, with its defaults."""
    import sdcguard

    result = sdcguard.check_matmul(gemm.a, gemm.b, gemm.out)
    return result is not None and result.judged and not result.ok


def _not_finite(gemm: Gemm) -> bool:
    """The most that a NaN watch could see of a single product."""
    return not gemm.out.isfinite().all()


def _over_threshold(gemm: Gemm) -> bool:
    """Row sums against a fixed threshold. It is given both passes, and NaN counts as over."""
    expected = torch.bmm(gemm.a.float(), gemm.b.float().sum(2, keepdim=True))
    residual = gemm.out.float().sum(2, keepdim=True) - expected
    return not (residual.abs() <= THRESHOLD).all()


def loss_watch(losses: Sequence[float], gradient_norms: Sequence[float]) -> bool:
    """Whether a run showed a loss or gradient norm that is not finite, or a spike in its loss."""
    if not all(map(math.isfinite, (*losses, *gradient_norms))):
        return True
    judged = range(HISTORY, len(losses))
    return any(losses[i] > SPIKE * statistics.median(losses[:i]) for i in judged)
