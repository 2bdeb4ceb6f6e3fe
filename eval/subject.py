"""The model and the text that a campaign runs on."""

import contextlib
import random
from collections.abc import Callable, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

import corechecker
from corechecker.faults import Fault, inject
from eval.errors import UsageError, explained
from eval.models import MODELS, pretrained, random_model

ALWAYS_PRETRAINED = "smollm2-135m"
LEARNING_RATE = 1e-4
_MIXER = 0x2545F4914F6CDD1D
CHARACTERS = 4_000_000
"""More than any plan reads. The rest of a large data set is not tokenized."""


@dataclass(frozen=True)
class Subject:
    model: Any
    device: torch.device
    tokens: torch.Tensor
    """The last tenth is held out."""

    _: KW_ONLY
    batch: int
    length: int
    seed: int

    def __post_init__(self) -> None:
        if len(self.tokens) < 10 * self.length:
            raise UsageError(
                f"The data has {len(self.tokens):,} tokens, and sequences of {self.length:,} need "
                f"{10 * self.length:,}, a tenth of it held out. Give more text, or lower --tokens."
            )

    def ids(self, index: int, *, held_out: bool = False) -> torch.Tensor:
        """The batch of step ``index``, the same in every run of a campaign."""
        cut = len(self.tokens) - len(self.tokens) // 10
        part = self.tokens[cut:] if held_out else self.tokens[:cut]
        draw = random.Random(f"{self.seed} batch {index} {held_out}")
        starts = [draw.randint(0, len(part) - self.length) for _ in range(self.batch)]
        return torch.stack([part[start : start + self.length] for start in starts]).to(self.device)

    def loss(self, index: int, *, held_out: bool = False) -> torch.Tensor:
        ids = self.ids(index, held_out=held_out)
        loss: torch.Tensor = self.model(input_ids=ids, labels=ids, use_cache=False).loss
        return loss

    def backward(self, index: int) -> torch.Tensor:
        """The forward and backward pass of one step. Returns its loss."""
        self.model.zero_grad()
        torch.manual_seed(index)  # in case the model has dropout
        loss = self.loss(index)
        torch.autograd.backward(loss)
        return loss.detach()

    def protect(self) -> corechecker.Checker:
        return corechecker.protect(self.model, on_fault="continue")

    def place(self, faults: tuple[Fault, ...], chance: random.Random) -> tuple[Fault, ...]:
        """A subject that spans several GPUs puts a trial's faults on one of them."""
        return faults

    def sm_id(self, rank: int | None, sm: int) -> int:
        """What trials call an SM. A subject that spans several GPUs numbers them through."""
        return sm

    def gradients(self) -> list[int]:
        return digest(p.grad for p in self.model.parameters() if p.grad is not None)

    def weights(self) -> list[int]:
        return digest(self.model.parameters())

    @contextlib.contextmanager
    def fine_tuning(self) -> Iterator[Callable[[], float]]:
        """Gives the update, which returns the gradient's norm. The weights are put back after."""
        parameters = list(self.model.parameters())
        optimizer = torch.optim.AdamW(parameters, lr=LEARNING_RATE, fused=True)

        def update() -> float:
            norm = torch.nn.utils.clip_grad_norm_(parameters, 1.0).item()
            optimizer.step()
            return norm

        with restored(self.model):
            yield update


@contextlib.contextmanager
def restored(model: torch.nn.Module) -> Iterator[None]:
    """Puts the weights back, from a copy that takes none of the GPU's memory."""
    with contextlib.ExitStack() as undo:
        undo.callback(model.zero_grad)
        for parameter in model.parameters():
            undo.callback(parameter.data.copy_, parameter.detach().to("cpu", copy=True))
        yield


def digest(tensors: Iterable[torch.Tensor]) -> list[int]:
    """A 64-bit hash of each tensor's bits, computed where the tensor is."""
    sums = []
    for tensor in tensors:
        raw = tensor.detach().reshape(-1).view(torch.uint8)
        words = torch.nn.functional.pad(raw, (0, -len(raw) % 8)).view(torch.int64)
        mixed = torch.arange(len(words), device=words.device).mul_(_MIXER).bitwise_xor_(words)
        for _ in range(2):
            mixed.bitwise_xor_(mixed >> 32).mul_(_MIXER)
        sums.append(mixed.sum())
    return torch.stack(sums).tolist()


def load(
    name: str, weights: str, documents: list[str], device: torch.device
) -> tuple[Any, torch.Tensor]:
    """The bf16 model and the tokens. ``weights`` is "tiny", "random", a hub id or a folder.

    Attention is eager, because that is made of GEMMs and is deterministic.
    """
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    text = joined(documents)
    advice = (
        "--model takes one that transformers has, by hub id or folder, or one of "
        f"{', '.join(MODELS)}. A folder needs the model and its tokenizer, as save_pretrained "
        "writes them. For a gated model, accept its terms and run `hf auth login`."
    )
    if name in MODELS and name != ALWAYS_PRETRAINED:
        advice += " --random-weights needs no download."
    with explained(f"{name} cannot be loaded as a causal language model", advice):
        if weights in ("tiny", "random"):
            model = random_model(name, device, tiny=weights == "tiny", attn_implementation="eager")
            return model, torch.tensor(list(text.encode()))
        model, _ = pretrained(weights, dtype=torch.bfloat16, attn_implementation="eager")
        tokenizer = transformers.AutoTokenizer.from_pretrained(weights, trust_remote_code=False)
    if name in MODELS:
        require_shape(name, model.config, weights)
    tokens = torch.tensor(tokenizer(text).input_ids, dtype=torch.int64)
    if len(tokens) < len(text) // 100:
        raise UsageError(f"{weights} has no usable tokenizer. Save it into the same folder.")
    for weight in model.parameters():  # mapped from the file, it is not aligned as on a GPU
        weight.data = weight.data.to(device, copy=True)
    return model.to(device).train(), tokens


def require_trainable(subject: Subject, name: str) -> None:
    """Takes one step, so that a model which cannot is refused before any trial."""
    refusal = (
        f"{name} ({type(subject.model).__name__}) cannot take a training step in bf16, with eager "
        f"attention, on {subject.length:,} tokens"
    )
    advice = "If it has fewer positions, lower --tokens. Otherwise it cannot be evaluated."
    with explained(refusal, advice), inject():
        subject.backward(0)
    subject.model.zero_grad()


def weights_of(name: str, scale: str, folder: Path | None, *, random_weights: bool) -> str:
    """What the command's options mean for ``load``."""
    if random_weights and name == ALWAYS_PRETRAINED:
        raise UsageError(f"{name} always runs with its real weights. Leave out --random-weights.")
    if name not in MODELS:
        if folder is not None:
            raise UsageError("--weights is for a model of eval/models.json. Give --model alone.")
        folder = Path(name).expanduser()
        if random_weights or not folder.is_dir():
            return "random" if random_weights else name
    shrunk = scale == "tiny" and name in MODELS and name != ALWAYS_PRETRAINED
    if folder is None:
        return "tiny" if shrunk else "random" if random_weights else str(MODELS[name]["hub_id"])
    if shrunk:
        raise UsageError("--weights needs --scale full: a tiny model has random weights.")
    if not (folder := folder.expanduser()).is_dir():
        raise UsageError(f"--weights {folder} is not a folder.")
    return str(folder) if folder.is_absolute() else f"./{folder}"


def require_shape(name: str, config: Any, weights: str) -> None:
    """Results are filed under ``name``, so they must not come from another model."""
    for field in ("model_type", "hidden_size", "num_hidden_layers"):
        if (found := getattr(config, field, None)) != (wanted := MODELS[name]["config"][field]):
            raise UsageError(
                f"{weights} is not {name}: its {field} is {found}, not {wanted}. Check --model."
            )


def joined(documents: list[str]) -> str:
    return "\n\n".join(documents)[:CHARACTERS]
