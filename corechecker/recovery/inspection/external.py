"""Recognises checkpoints that others wrote, and finds what damage shows without a manifest."""

import contextlib
import io
import math
import pickle
import re
import zipfile
from collections.abc import Iterable, Iterator, Mapping
from os.path import isfile
from pathlib import Path
from typing import IO, Any

from corechecker.datatypes.fault import is_whole
from corechecker.files import regular
from corechecker.formats import TooLargeError, read_json
from corechecker.record import markers
from corechecker.record.manifest import Contents, Digest
from corechecker.recovery import digests
from corechecker.recovery.inspection import pickles

RESHARDABLE = ("fully_reshardable", "fully_sharded_model_space", "fsdp_dtensor")
"""The formats of Megatron's distributed optimizer that survive a change of TP, PP or EP."""

TRAINER_NAME = re.compile(r"checkpoint-\d+")

Span = tuple[int, int, str]
"""A record's offset and length, and the name of what it holds."""

_TRAINER_STATE = "trainer_state.json"
_WEIGHTS = ("*.safetensors", "*model*.bin", "pytorch_model_fsdp*", "global_step*")
_OPTIMIZER = ("*optimizer.pt*", "optimizer.bin", "optimizer_*", "global_step*")
# Each under its names in Hugging Face's configs and in Megatron's.
_DIMENSIONS = {
    "layers": ("num_hidden_layers", "num_layers"),
    "attention_heads": ("num_attention_heads",),
    "query_groups": ("num_key_value_heads", "num_query_groups"),
    "experts": ("num_moe_experts", "num_experts", "num_local_experts"),
}
MEGATRON_SIZES = {
    "tensor_parallel": ("tensor_model_parallel_size",),
    "pipeline_parallel": ("pipeline_model_parallel_size",),
    "context_parallel": ("context_parallel_size",),
    "expert_parallel": ("expert_model_parallel_size",),
    "virtual_stages": ("virtual_pipeline_model_parallel_size",),
}


def dimensions(config: Mapping[str, Any]) -> dict[str, int]:
    found = numbers(config, _DIMENSIONS)
    if config.get("group_query_attention") is False:  # Megatron-LM then leaves the groups at 1
        found.pop("query_groups", None)
    return found


def numbers(fields: Mapping[str, Any], names: Mapping[str, tuple[str, ...]]) -> dict[str, int]:
    return {
        ours: int(fields[theirs])
        for ours, spellings in names.items()
        for theirs in spellings
        if is_whole(fields.get(theirs), 1)
    }


def step_in_name(folder: Path) -> int | None:
    match = re.search(r"(?:step|iter|checkpoint|ckpt)\D*(\d+)|^(\d+)$", folder.name, re.IGNORECASE)
    return int(match[1] or match[2]) if match else None


def recognise(folder: Path) -> Contents | None:
    """By its files. The name only tells the step of one that does not say, or an empty one."""
    step = step_in_name(folder)
    if _has(folder, _TRAINER_STATE, "rng_state*.pth", "scheduler.pt"):
        return _trainer(folder, step)
    if _has(folder, "common.pt") or (_has(folder, "metadata.json") and _has(folder, "*.distcp")):
        return _megatron(folder, step)
    if _has(folder, "mp_rank_*/model_optim_rng.pt"):
        return Contents(kind="megatron", step=step, pinned="it is in Megatron's legacy format")
    if _has(folder, ".metadata", "*.distcp"):
        return Contents(step=step)
    return _trainer(folder, step) if TRAINER_NAME.fullmatch(folder.name) else None


def _trainer(folder: Path, step: int | None) -> Contents:
    state, config = _json(folder / _TRAINER_STATE), _json(folder / "config.json")
    arguments = _look(folder / "training_args.bin")
    ranks = len(list(folder.glob("rng_state_*.pth"))) or int(_has(folder, "rng_state.pth"))
    factors = [ranks, state.get("train_batch_size"), arguments.get("gradient_accumulation_steps")]
    known = all(is_whole(each, 1) for each in factors) and not arguments.get("parallelism_config")
    deepspeed, lacks = _has(folder, "global_step*"), None
    if not _has(folder, *_OPTIMIZER):
        lacks = f"{folder / 'optimizer.pt'} is missing, so the optimizer would start afresh"
    elif not deepspeed and not _has(folder, "scheduler.pt"):
        lacks = f"{folder / 'scheduler.pt'} is missing, so the optimizer would start afresh"
    return Contents(
        kind="trainer",
        step=state["global_step"] if is_whole(state.get("global_step"), 0) else step,
        global_batch=ranks * state["train_batch_size"] * factors[2] if known else None,
        micro_batch=state["train_batch_size"] if known else None,
        topology={"world_size": ranks} if ranks else {},
        model=dimensions(config),
        lacks=lacks,
        pinned="DeepSpeed saved it" if deepspeed else None,
    )


def _megatron(folder: Path, step: int | None) -> Contents:
    common = _look(folder / "common.pt")
    arguments = _part(common, "args")
    batches = {"global": ("global_batch_size",), "micro": ("micro_batch_size",)}
    sizes = numbers(arguments, batches | {"samples": ("consumed_train_samples",)})
    names = "distrib_optim_sharding_type", "param_state_sharding_type"
    formats = (each for name in names for each in values_of(common, name, depth=4))
    fixed = sorted(each for each in formats if isinstance(each, str) and each not in RESHARDABLE)
    keys = _part(_look(folder / ".metadata"), "state_dict_metadata")
    weights_only = (
        keys
        and "optimizer" not in common
        and not any("optimizer" in k for k in keys if isinstance(k, str))
    )
    return Contents(
        kind="megatron",
        step=common["iteration"] if is_whole(common.get("iteration"), 0) else step,
        samples=sizes.get("samples"),
        global_batch=sizes.get("global"),
        micro_batch=sizes.get("micro"),
        topology=numbers(arguments, {"world_size": ("world_size",), **MEGATRON_SIZES}),
        model=dimensions(arguments),
        lacks=f"{folder / '.metadata'} lists no optimizer state" if weights_only else None,
        pinned=f"its optimizer is in Megatron's {fixed[0]} format" if fixed else None,
    )


def damage(folder: Path, contents: Contents, *, read: bool) -> str | None:
    """Missing and short files and, with ``read``, wrong CRCs. Safetensors files have no CRC."""
    needed = set()
    if contents.kind == "trainer":
        needed.add(_TRAINER_STATE)  # the Trainer writes it last
        if not _has(folder, *_WEIGHTS):
            needed.add("model.safetensors")
        for index in folder.glob("*.index.json"):
            needed.update(map(str, _part(_json(index), "weight_map").values()))
    elif contents.kind == "megatron" and not _has(folder, "mp_rank_*"):
        needed.update(("metadata.json", "common.pt"))
    flaws = [f"{folder / name} is missing" for name in needed if not isfile(folder / name)]
    paths = [path for path in (*folder.glob("*"), *folder.glob("*/*")) if path.is_file()]
    for sharded in {p.parent for p in paths if p.suffix == ".distcp" or p.name == ".metadata"}:
        flaws += _shard_flaws(sharded, read)
    for path in paths:
        try:
            _open(path, read)
        except Exception as error:  # each library has errors of its own for a damaged file
            flaws.append(f"{path} is damaged: {error}")
    return digests.listed(flaws)


def _open(path: Path, read: bool) -> None:
    if path.suffix == ".json" and not path.name.startswith(markers.PREFIX):
        _test_json(path)
    elif path.suffix == ".safetensors":
        import safetensors

        with safetensors.safe_open(path, "pt"):  # compares the header with the file's size
            pass
    elif path.suffix in (".pt", ".pth", ".bin"):
        with path.open("rb") as file:
            # A bare pickle has nothing to go by, and a .bin file may be anything.
            start = file.peek(2)[:2]
            if start in (b"", b"PK") or (path.suffix != ".bin" and start[0] != pickle.PROTO[0]):
                _test_zip(file, read)


def shards(folder: Path) -> dict[Path, list[Span]]:
    """A shard of torch.distributed.checkpoint is a row of records, and each is a zip archive."""
    records: dict[Path, list[Span]] = {}
    try:
        for index, stored in pickles.look(folder / ".metadata")["storage_data"].items():
            spans = records.setdefault(folder / stored["relative_path"], [])
            spans.append((int(stored["offset"]), int(stored["length"]), str(index["fqn"])))
    except (AttributeError, KeyError, TypeError) as error:
        raise ValueError(f"{folder / '.metadata'} is damaged: {error!r}") from error
    return records


def archives(path: Path, spans: Iterable[Span]) -> Iterator[tuple[str, io.BytesIO]]:
    with path.open("rb") as file:
        for offset, length, name in sorted(spans):
            file.seek(offset)
            if (data := file.read(length)).startswith(b"PK"):
                yield name, io.BytesIO(data)


def _shard_flaws(folder: Path, read: bool) -> Iterator[str]:
    try:
        records = shards(folder)
    except ValueError as error:
        yield str(error)
        return
    for path, spans in records.items():
        size = max(offset + length for offset, length, _ in spans)
        if flaw := digests.flaw(path, Digest(size, ""), read=False):
            yield flaw
        elif read:
            try:
                for _, archive in archives(path, spans):
                    _test_zip(archive, read)
            except Exception as error:
                yield f"{path} is damaged: {error}"


def _test_json(path: Path) -> None:
    """A long run's log history may be past the limits, and sound. Then its end must do."""
    try:
        read_json(path)
    except TooLargeError as error:
        with path.open("rb") as file:
            file.seek(max(0, path.stat().st_size - 64))
            if not file.read().rstrip().endswith((b"}", b"]")):
                raise ValueError(f"{error}, and does not end as JSON does") from error


def _test_zip(file: IO[bytes], read: bool) -> None:
    with zipfile.ZipFile(file) as archive:
        # torch can be told to leave every CRC at zero.
        if read and any(each.CRC for each in archive.infolist()) and archive.testzip():
            raise ValueError("a record's CRC differs")


def _has(folder: Path, *patterns: str) -> bool:
    return any(next(folder.glob(pattern), None) for pattern in patterns)


def _json(path: Path) -> dict[str, Any]:
    """Empty if it cannot be read: ``damage`` says why."""
    with contextlib.suppress(OSError, ValueError, AttributeError):
        return dict(read_json(regular(path)).items())
    return {}


def _look(path: Path) -> dict[Any, Any]:
    with contextlib.suppress(ValueError):
        return pickles.look(path)
    return {}


def _part(fields: Mapping[Any, Any], name: str) -> dict[Any, Any]:
    part = fields.get(name)
    return part if isinstance(part, dict) else {}


def values_of(nest: Any, name: str, depth: float = math.inf) -> Iterator[Any]:
    """Under this key, in nested dicts. Somebody else's may hold itself, and so needs a depth."""
    if depth and isinstance(nest, dict):
        for key, value in nest.items():
            yield from [value] if key == name else values_of(value, name, depth - 1)
