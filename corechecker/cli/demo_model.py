"""The demo's model and text."""

import os
import pydoc_data.topics
from dataclasses import dataclass
from pathlib import Path

import huggingface_hub
import torch
import transformers
from huggingface_hub import errors
from torch import nn

from corechecker.cli.terminal import console
from corechecker.cli.usage import UsageError, blaming_input

HUB_PATIENCE_S = 10
CHARACTERS = 200_000


@dataclass(frozen=True)
class Subject:
    name: str
    model: nn.Module
    tokens: torch.Tensor


def load(name: str, *, is_default: bool) -> Subject:
    """A model from a folder, the cache or the hub; a random one if the hub is out of reach."""
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    folder = Path(os.path.expanduser(name))
    try:
        return _pretrained(str(folder) if folder.is_dir() else name, local=True)
    except (OSError, ValueError) as error:
        if folder.exists() or name.startswith((".", "/", "~")):
            raise UsageError(
                f"{name!r} is not a folder with a causal language model and its tokenizer, as "
                f"save_pretrained writes them: {error}"
            ) from error
    try:
        # One quick question first: a download retries for minutes before it gives up.
        url = huggingface_hub.hf_hub_url(name, "config.json")
        huggingface_hub.get_hf_file_metadata(url, timeout=HUB_PATIENCE_S)
    except Exception as error:  # the network's errors are those of the hub's current HTTP library
        refusals = (
            errors.HFValidationError,
            errors.RepositoryNotFoundError,
            errors.EntryNotFoundError,
        )
        if isinstance(error, refusals) and not is_default:
            raise UsageError(
                f"{name!r} is neither a folder nor a model that the hub gives you. Check the "
                "name; for a gated model, accept its terms and run `hf auth login`."
            ) from error
        console(stderr=True).print(
            f"The hub is out of reach ({type(error).__name__}), so the demo uses a small random "
            f"model instead of {name}."
        )
        return random_model(hidden=128, layers=2)
    console(stderr=True).print(f"Downloading {name}.")
    lead = f"{name!r} cannot be loaded as a causal language model: "
    with blaming_input(OSError, ValueError, lead=lead):
        return _pretrained(name, local=False)


def random_model(*, hidden: int, layers: int) -> Subject:
    """A Llama that reads bytes."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(
        "llama",
        vocab_size=256,
        hidden_size=hidden,
        intermediate_size=2 * hidden,
        num_hidden_layers=layers,
        num_attention_heads=2,
    )
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    return Subject("a small random Llama", model, torch.tensor(list(_text().encode())))


def _pretrained(name: str, *, local: bool) -> Subject:
    # Eager attention is made of GEMMs, so it is checked too, and it is deterministic.
    model = transformers.AutoModelForCausalLM.from_pretrained(
        name, dtype=torch.float32, attn_implementation="eager", local_files_only=local
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, local_files_only=local)
    tokens = torch.tensor(tokenizer(_text()).input_ids)
    if len(tokens) < CHARACTERS // 20:
        raise ValueError("its tokenizer is missing, or drops most of the text")
    return Subject(name, model, tokens)


def _text() -> str:
    """Python's language reference, which comes with Python."""
    return "\n".join(pydoc_data.topics.topics.values())[:CHARACTERS]
