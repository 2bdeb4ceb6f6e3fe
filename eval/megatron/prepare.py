"""Converts a Hugging Face model to a Megatron distributed checkpoint, and tokenises the data.

DIR gets checkpoint/ and data/. Each appears whole or not at all, and neither is made twice.
"""

import argparse
import contextlib
import errno
import hashlib
import importlib.metadata
import json
import secrets
import shutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import huggingface_hub
import transformers
from huggingface_hub.errors import GatedRepoError

from corechecker.formats import Format, NewerFormatError, read_json
from eval import tables
from eval.arguments import DATA_HELP, run
from eval.data import read_documents
from eval.errors import UsageError, explained
from eval.files import claimed, replace_file
from eval.megatron.architecture import pretrain_arguments, require_convertible
from eval.megatron.ranks import Ranks
from eval.models import MODELS

FORMAT = Format("corechecker-prepared")

NAMES = ("llama3.1-8b", "qwen2.5-7b", "qwen3-8b", "smollm2-135m")
CHECKPOINT, DATA, STAMP = "checkpoint", "data", "prepared.json"
HUGGING_FACE = f"{CHECKPOINT}/huggingface"
"""The config and the tokenizer."""

TOKENS = f"{DATA}/text_document"
DEFAULT_FOLDER = tables.FOLDER / "prepared"


def megatron_version() -> str:
    with explained("This needs Megatron-Core", "Run: pip install megatron-core"):
        return importlib.metadata.version("megatron-core")


def prepare(name: str, weights: Path | None, data: str | None, out: Path) -> dict[str, Any]:
    """Makes what ``out`` lacks. What is not given stays as it was made, or else is the default.

    Returns the stamp of each part.
    """
    hub_id = MODELS[name]["hub_id"]
    megatron_version()
    with claimed(out):
        checkpoint, tokens = read_stamp(out / CHECKPOINT), read_stamp(out / DATA)
        origin = _origin(weights.expanduser() if weights else hub_id)
        if checkpoint and (weights or checkpoint.get("hub")) and checkpoint["id"] != origin["id"]:
            raise UsageError(
                f"{out / CHECKPOINT} was converted from {checkpoint['source']}, and these are "
                "other weights, or have changed since. Remove it, or prepare in another folder."
            )
        text = {
            "source": data or "Python's language reference",
            "id": _data_id(data),
            "checkpoint": (checkpoint or origin)["id"],  # whose tokenizer it is
        }
        asked = ("checkpoint", "id") if data else ("checkpoint",)
        has_tokens = tokens is not None and all(tokens.get(key) == text[key] for key in asked)
        # Read first, so that a typo does not wait for a download.
        documents = [] if has_tokens else read_documents(data)
        if checkpoint is None:
            _convert(_fetch(hub_id) if weights is None else weights.expanduser(), origin, out)
        if documents:
            _tokenise(documents, text, out)
        elif checkpoint:
            print(f"{out} is up to date.", file=sys.stderr)
        return {part: read_stamp(out / part) for part in (CHECKPOINT, DATA)}


def read_stamp(folder: Path) -> dict[str, Any] | None:
    """What ``folder`` was made from. None if it has not been made."""
    if not folder.exists():
        return None
    advice = "It was left as it is: move it away, or prepare in another folder."
    try:
        stamp = read_json(folder / STAMP)
        FORMAT.check(stamp, folder)
        files, _, _ = stamp["files"], stamp["source"], stamp["id"]
        for name, size in files.items():
            if not (folder / name).is_file() or (folder / name).stat().st_size != size:
                raise UsageError(f"{folder / name} is missing, or has changed in size. {advice}")
    except NewerFormatError as error:
        raise UsageError(f"{error} {advice}") from error
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise UsageError(f"{folder} has no readable {STAMP} ({error!r}). {advice}") from error
    return dict(stamp)


def _origin(source: str | Path) -> dict[str, Any]:
    if isinstance(source, str):
        return {"source": source, "hub": True, "id": source}
    if not source.is_dir():
        raise UsageError(f"--weights {source} is not a folder.")
    files = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in _weights(source)]
    digest = hashlib.sha256(repr(files).encode()).hexdigest()[:16]
    return {"source": str(source), "hub": False, "id": digest}


def _weights(source: Path) -> list[Path]:
    return sorted(file for file in source.glob("model*.safetensors") if file.exists())


def _data_id(data: str | None) -> str:
    """A file goes by its content. A data set on the hub goes by its name, to need no network."""
    if not data:
        return "default"
    path = Path(data).expanduser()
    with contextlib.suppress(OSError):
        if path.is_fifo():  # it can be read only once
            return secrets.token_hex(8)
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    return data


def _fetch(hub_id: str) -> Path:
    print(f"Fetching {hub_id}", file=sys.stderr)
    wanted = ["model*.safetensors", "*.json", "merges.txt", "tokenizer.model"]
    try:
        return Path(huggingface_hub.snapshot_download(hub_id, allow_patterns=wanted))
    except GatedRepoError as error:
        raise UsageError(
            f"{hub_id} is gated. Accept its terms at https://huggingface.co/{hub_id}, and run "
            "`hf auth login` with the same account. Or give a copy with --weights DIR."
        ) from error
    except Exception as error:  # the hub's HTTP and storage libraries have errors of their own
        if getattr(error, "errno", 0) in (errno.ENOSPC, errno.EDQUOT) or "No space" in str(error):
            raise UsageError(
                f"The disk that holds {huggingface_hub.constants.HF_HUB_CACHE} is full, so "
                f"{hub_id} cannot be fetched. Free some space, or set HF_HOME to another disk."
            ) from error
        raise UsageError(
            f"{hub_id} cannot be fetched ({type(error).__name__}: {error}). Check the network, "
            "or give a copy with --weights DIR."
        ) from error


def read_description(source: Path) -> tuple[Any, Any]:
    """The config and the tokenizer."""
    advice = "Give a folder with the model and its tokenizer, as save_pretrained writes them."
    with explained(f"{source} cannot be loaded", advice):
        config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
        require_convertible(config, str(source))
        tokenizer = transformers.AutoTokenizer.from_pretrained(source, trust_remote_code=False)
        # With its files missing, a tokenizer loads all the same and has next to no tokens.
        if tokenizer.eos_token_id is None or not tokenizer.tokenize("the text"):
            raise ValueError("it has no usable tokenizer")
        if len(tokenizer) > config.vocab_size:
            raise ValueError("its tokenizer has more tokens than its embedding")
    return config, tokenizer


def _convert(source: Path, origin: dict[str, Any], out: Path) -> None:
    config, tokenizer = read_description(source)
    print(f"Converting {origin['source']}", file=sys.stderr)
    size = sum(file.stat().st_size for file in _weights(source))
    with _made_whole(out / CHECKPOINT, origin, size) as draft:
        for each in (config, tokenizer):
            each.save_pretrained(draft / Path(HUGGING_FACE).name)
        (draft / "arguments.txt").write_text("\n".join(pretrain_arguments(config)) + "\n")
        with Ranks(1) as rank:
            rank.call("eval.megatron.convert:write_checkpoint", source, config, draft)


def _tokenise(documents: list[str], text: dict[str, Any], out: Path) -> None:
    _, tokenizer = read_description(out / HUGGING_FACE)
    print(f"Tokenising {text['source']}", file=sys.stderr)
    with _made_whole(out / DATA, text, sum(map(len, documents))) as draft, Ranks(1) as rank:
        prefix = draft / Path(TOKENS).name
        rank.call("eval.megatron.convert:write_tokens", documents, tokenizer, prefix)


@contextlib.contextmanager
def _made_whole(folder: Path, stamp: dict[str, Any], size: int) -> Iterator[Path]:
    """Gives a draft of about ``size`` bytes to fill, which then takes the place of ``folder``."""
    draft, old = (folder.with_name(f".{folder.name}.{kind}") for kind in ("draft", "old"))

    def tidy() -> None:
        for each in (draft, old):
            shutil.rmtree(each, ignore_errors=True)

    tidy()  # after a run that was killed
    try:
        if shutil.disk_usage(folder.parent).free < size:
            raise OSError(errno.ENOSPC, "No space left on device")
        draft.mkdir()
        yield draft
        files = sorted(file for file in draft.rglob("*") if file.is_file())
        sizes = {str(file.relative_to(draft)): file.stat().st_size for file in files}
        record = {**FORMAT.header, **stamp, "files": sizes}
        replace_file(draft / STAMP, json.dumps(record, indent=1) + "\n")
        if folder.exists():
            folder.rename(old)
        draft.rename(folder)
    except Exception as error:
        # The tokenizers library reports a failed write as a bare Exception.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        tidy()
        raise UsageError(
            f"{folder} cannot be written: {error}. It needs about {size / 1e6:,.0f} MB, and the "
            f"disk has {shutil.disk_usage(folder.parent).free / 1e6:,.0f} MB free. Nothing was "
            "left half written. Free some space or quota, or prepare in another folder."
        ) from error
    finally:
        tidy()


def _command(options: argparse.Namespace) -> int:
    out = options.out or DEFAULT_FOLDER / options.model
    prepare(options.model, options.weights, options.data, out)
    print(f"--load {out / CHECKPOINT}\n--data-path {out / TOKENS}")
    print(f"--tokenizer-type HuggingFaceTokenizer\n--tokenizer-model {out / HUGGING_FACE}")
    return 0


def main(arguments: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(prog="python -m eval.megatron.prepare", description=__doc__)
    add = parser.add_argument
    add("--model", required=True, choices=NAMES)
    add("--out", type=Path, metavar="DIR", help="by default eval/results/prepared/MODEL")
    add("--weights", type=Path, metavar="DIR", help="in place of the hub's")
    add("--data", help=DATA_HELP)
    return run(parser, arguments, _command)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
