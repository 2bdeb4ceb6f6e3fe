"""What twins add to a step of 8 x 1,024 tokens in bf16, by the schedule's own model of an H100.

The models run on fake tensors, so this needs no GPU and measures nothing.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from corechecker.checks import twin_schedule
from corechecker.intercept.calls import Call, Overload
from corechecker.options import Options
from corechecker.records.op_call import tensors_in
from corechecker.records.ops import FULL_NAMES, OpKind
from eval.models import random_model
from scripts.shapes import MODEL_NAMES


class _Sums(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.costs: dict[str, list[float]] = {}
        self.step = self.gemm_twins = 0.0

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if name := FULL_NAMES.get(func.overloadpacket.__name__):
            call = Call(Overload(name, func, "CPU"), func, None, args, kwargs or {})
            read, written = (
                twin_schedule.size_of(call.inputs),
                twin_schedule.size_of(tensors_in(result)),
            )
            seconds = twin_schedule.run_seconds(read, written, call.flops(result) or 0)
            self.step += seconds
            twin = twin_schedule.twin_seconds(seconds, read, written)
            if call.kind is OpKind.GEMM:
                self.gemm_twins += twin
            elif call.kind is not OpKind.UNREPEATABLE:
                self.costs.setdefault(call.op, []).append(twin)
        return result


def _default_share(sums: _Sums) -> tuple[float, int]:
    """Of a step, going by the schedule's turns, and the steps until every site has had one."""
    turns, spent = twin_schedule.TwinSchedule(Options().twins), 0.0
    turns.learn(sums.costs, sums.step)
    steps = turns.cycle * turns.cycles
    for _ in range(steps):
        turns.advance()
        for op in sums.costs if turns.is_profiling else turns.ops_due():
            spent += sum(cost for i, cost in enumerate(sums.costs[op]) if turns.is_due(op, i))
    return spent / steps / sums.step, steps


def main() -> None:
    argparse.ArgumentParser(description=__doc__.partition("\n")[0]).parse_args()
    share = Options().twins
    print(
        f'{"model":14} sites  step ms  twins=1.0  twins={share}  steps for all sites  gemm="vendor"'
    )
    for name in MODEL_NAMES:
        attention = "eager" if "gemma2" in name else "sdpa"
        with FakeTensorMode():
            model = random_model(name, torch.device("cpu"), attn_implementation=attention)
            ids = torch.zeros(8, 1024, dtype=torch.int64)
            with (sums := _Sums()):
                model(input_ids=ids, labels=ids, use_cache=False).loss.backward()
        costs = [cost for sites in sums.costs.values() for cost in sites]
        default, steps = _default_share(sums)
        print(
            f"{name:14} {len(costs):5} {1e3 * sums.step:8.0f} {sum(costs) / sums.step:10.0%} "
            f"{default:11.2%} {steps:20} {sums.gemm_twins / sums.step:14.0%}"
        )


if __name__ == "__main__":
    main()
