"""The detectors that corechecker is compared with."""

import importlib.util
import math
import os
import statistics
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from corechecker.datatypes.gemm import Gemm
from corechecker.devices.simulated.arithmetic import alike

THRESHOLD = 1e5
SPIKE = 1.5
"""A loss this many times the median of the earlier ones is a spike."""

HISTORY = 3
"""The fewest earlier losses by which to judge one: batches differ by more than a spike."""

Verdicts = dict[str, bool | None]
"""By method, whether it objects to a product. None if it declines to judge."""


def has_sdcguard() -> bool:
    return importlib.util.find_spec("sdcguard") is not None


def rivals_of(gemm: Gemm, accumulator: Tensor | None) -> dict[str, Callable[[], bool | None]]:
    """The checks of ``gemm.out``. Only the simulated device shows its fp32 ``accumulator``."""
    a, b, out = gemm.a, gemm.b, gemm.out
    rivals: dict[str, Callable[[], bool | None]] = {
        "watch": lambda: not out.isfinite().all(),  # the most that it could see of one product
        "threshold": lambda: _over_threshold(gemm),
    }
    if not has_sdcguard():
        return rivals
    os.environ.setdefault("SDCGUARD_SIGN_SEED", "1")  # or each process draws its own signs
    from sdcguard.checksum import check_matmul, check_matmul_acc

    def objects(check: Callable[..., Any], product: Tensor) -> bool | None:
        result = check(a, b, product)
        return not result.ok if result is not None and result.judged else None

    rivals["sdcguard"] = lambda: objects(check_matmul, out)
    if accumulator is not None:
        # precise=True stores its product in fp32, so a faulty store would strike that as well.
        rivals["sdcguard-precise"] = lambda: objects(
            check_matmul_acc, accumulator.where(alike(accumulator.to(out.dtype), out), out.float())
        )
        rivals["sdcguard-fused"] = lambda: objects(check_matmul_acc, accumulator)
    return rivals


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
