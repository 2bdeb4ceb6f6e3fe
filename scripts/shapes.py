"""The GEMMs of a training step: one catalogue for benchmarks, tuning and the compile report."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import torch

from corechecker.datatypes.gemm import Gemm, Ragged
from eval.models import MODELS

MODEL_NAMES = list(MODELS)
BATCH, LENGTH = 8, 1024
TOKENS = BATCH * LENGTH


class Linear(NamedTuple):
    name: str
    source: str  # linears of one source share their input
    inputs: int
    outputs: int
    experts: int = 0


@dataclass(frozen=True)
class Case:
    """A bf16 GEMM, with its operands laid out as autograd has them."""

    groups: int
    m: int
    n: int
    k: int
    a_transposed: bool = False
    b_transposed: bool = False
    ragged: Ragged = "none"

    @property
    def flops(self) -> int:
        return 2 * self.m * self.n * self.k * (self.groups if self.ragged == "none" else 1)

    def gemm(self, device: torch.device, *, fill: bool = True) -> Gemm:
        def matrix(groups: int, rows: int, columns: int, transposed: bool = False) -> torch.Tensor:
            shape = (groups, columns, rows) if transposed else (groups, rows, columns)
            x = torch.empty(shape, dtype=torch.bfloat16, device=device)
            x = x.normal_() if fill else x
            return (x.mT if transposed else x).expand(self.groups, -1, -1)

        groups, offsets = self.groups, None
        if self.ragged != "none":
            size = self.m if self.ragged == "rows" else self.k
            offsets = (torch.arange(1, groups + 1, device=device) * (size // groups)).int()
        return Gemm(
            a=matrix(groups if self.ragged == "none" else 1, self.m, self.k, self.a_transposed),
            b=matrix(1 if self.ragged == "depth" else groups, self.k, self.n, self.b_transposed),
            out=matrix(1 if self.ragged == "rows" else groups, self.m, self.n),
            precision="bf16",
            ragged=self.ragged,
            offsets=offsets,
        )


LAYOUTS = {
    "forward": Case(1, 512, 512, 512, b_transposed=True),
    "dgrad": Case(1, 512, 512, 512),
    "wgrad": Case(1, 512, 512, 512, a_transposed=True),
    "batched": Case(2, 512, 512, 512, b_transposed=True),
}
"""Each compiles to a product kernel of its own: the batched one by pointers, the others by TMA."""


class Use(NamedTuple):
    model: str
    layer: str
    direction: str  # forward, dgrad or wgrad
    calls: int  # in a step
    case: Case


def layer_linears(model: str) -> list[Linear]:
    config = MODELS[model]["config"]
    hidden = config["hidden_size"]
    queries, keys = (
        config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value")
    )
    attention = [
        Linear("q", "attention input", hidden, queries),
        Linear("k", "attention input", hidden, keys),
        Linear("v", "attention input", hidden, keys),
        Linear("o", "attention output", queries, hidden),
    ]
    if experts := config.get("num_experts"):
        inner = config["moe_intermediate_size"]
        return [
            *attention,
            Linear("router", "mlp input", hidden, experts),
            Linear("gate_up", "routed input", hidden, 2 * inner, experts),
            Linear("down", "activation", inner, hidden, experts),
        ]
    inner = config["intermediate_size"]
    return [
        *attention,
        Linear("gate", "mlp input", hidden, inner),
        Linear("up", "mlp input", hidden, inner),
        Linear("down", "activation", inner, hidden),
    ]


def head(model: str) -> Linear:
    config = MODELS[model]["config"]
    return Linear("head", "final norm", config["hidden_size"], config["vocab_size"])


def rows_through(model: str, linear: Linear) -> int:
    per_token: int = MODELS[model]["config"]["num_experts_per_tok"] if linear.experts else 1
    return TOKENS * per_token


def three_passes(linear: Linear, rows: int) -> dict[str, Case]:
    groups, inputs, outputs = linear.experts or 1, linear.inputs, linear.outputs
    by_rows: Ragged = "rows" if linear.experts else "none"
    by_depth: Ragged = "depth" if linear.experts else "none"
    return {
        "forward": Case(groups, rows, outputs, inputs, b_transposed=True, ragged=by_rows),
        "dgrad": Case(groups, rows, inputs, outputs, ragged=by_rows),
        "wgrad": Case(groups, outputs, inputs, rows, a_transposed=True, ragged=by_depth),
    }


def uses(models: Iterable[str]) -> list[Use]:
    """The linear layers, and the ``bmm``s of eager attention."""
    found = []
    for model in models:
        config = MODELS[model]["config"]
        layers = config["num_hidden_layers"]
        for linear, calls in [*((each, layers) for each in layer_linears(model)), (head(model), 1)]:
            passes = three_passes(linear, rows_through(model, linear))
            found += [Use(model, linear.name, name, calls, case) for name, case in passes.items()]
        heads, width = BATCH * config["num_attention_heads"], config["head_dim"]
        scores = Case(heads, LENGTH, LENGTH, width, b_transposed=True)
        mixing = Case(heads, LENGTH, width, LENGTH)
        found += [
            Use(model, "attention scores", "forward", layers, scores),
            Use(model, "attention scores", "dgrad", layers, mixing),
            Use(
                model, "attention scores", "wgrad", layers, Case(heads, width, LENGTH, LENGTH, True)
            ),
            Use(model, "attention values", "forward", layers, mixing),
            Use(model, "attention values", "dgrad", layers, scores),
            Use(
                model, "attention values", "wgrad", layers, Case(heads, LENGTH, width, LENGTH, True)
            ),
        ]
    return found


def skinny_uses() -> list[Use]:
    """Shapes that full fine-tuning lacks: a LoRA adapter of rank 16, a short batch, decoding."""
    named = {
        "lora down": three_passes(Linear("", "", 2048, 16), TOKENS),
        "lora up": three_passes(Linear("", "", 16, 2048), TOKENS),
        "256 tokens": three_passes(Linear("", "", 2048, 2048), 256),
        "decoding": {"forward": Case(1, BATCH, 8192, 2048, b_transposed=True)},
    }
    return [
        Use("skinny", layer, direction, 1, case)
        for layer, passes in named.items()
        for direction, case in passes.items()
    ]
