"""Reads ``--data``: a text file, Alpaca-style JSON or JSON Lines, or a data set on the hub."""

import itertools
import json
import pydoc_data.topics
import re
import reprlib
from collections.abc import Iterator
from pathlib import Path

from corechecker.formats import read_bytes
from eval.errors import UsageError, explained

HUB_RECORDS = 5000
MOST_BYTES = 1 << 30
JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
TABLE_SUFFIXES = (".csv", ".tsv", ".parquet", ".arrow", ".xlsx")
FORMS = 'a text file, or JSON or JSON Lines with "instruction" and "output", or with "text"'

_RECORD_START = re.compile(r"[^\s\ufeff,\[\]]")
"""Arrays, JSON Lines and files that were joined end to end differ only in what lies between."""

_LOOKS_LIKE_JSON = re.compile(r'\s*(\[\s*)?\{\s*"')
_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+)?")


def read_documents(source: str | None) -> list[str]:
    """The texts of ``source``; by default Python's language reference, which comes with Python."""
    if source is None:
        return list(pydoc_data.topics.topics.values())
    path = Path(source).expanduser()
    if (suffix := path.suffix.lower()) in TABLE_SUFFIXES:
        raise UsageError(f"{path} is a table, and tables are not read. Give {FORMS}.")
    is_file = path.exists() or suffix in (".txt", ".md", *JSON_SUFFIXES)
    if not is_file and _HUB_NAME.fullmatch(source):
        documents = _from_hub(source)
    else:
        text = _text_of(path)
        is_json = suffix in JSON_SUFFIXES or _LOOKS_LIKE_JSON.match(text)
        documents = list(_from_json(text, path)) if is_json else [text]
    if not (documents := [text for text in documents if text.strip()]):
        raise UsageError(f"{source} holds no text. Give {FORMS}.")
    return documents


def _text_of(path: Path) -> str:
    advice = f"Give {FORMS}, or a hub data set as OWNER/NAME. A large file's start is enough."
    with explained(f"{path} cannot be read", advice):
        raw = read_bytes(path, MOST_BYTES)
    found = json.detect_encoding(raw)  # with no byte order mark it guesses, even for binary data
    encoding = found if found in ("utf-16", "utf-32") else "utf-8"
    try:
        text = raw.decode(encoding)
    except UnicodeDecodeError as error:
        line = raw[: error.start].decode(encoding, "replace").count("\n") + 1
        raise UsageError(
            f"{path}, line {line}: this is not {encoding.upper()} text. Save the file as UTF-8, "
            "uncompressed."
        ) from error
    if "\0" in text:
        raise UsageError(f"{path} holds NUL bytes, so it is not text. Save it as UTF-8.")
    return text.removeprefix("\ufeff").replace("\r\n", "\n").replace("\r", "\n")


def _from_json(text: str, path: Path) -> Iterator[str]:
    """From arrays, or from records that follow each other."""
    decoder, line, counted, end = json.JSONDecoder(strict=False), 1, 0, 0
    gaps = []
    while start := _RECORD_START.search(text, end):
        gaps.append(text[end : start.start()])
        line, counted = line + text.count("\n", counted, start.start()), start.start()
        # A record that was cut short trips the parser only at the next, so both places are named.
        with explained(f"{path}, line {line}, starts a record that is not JSON"):
            record, end = decoder.raw_decode(text, counted)
        yield _document(record, f"{path}, line {line}")
    if (rest := "".join(gaps) + text[end:]).count("[") > rest.count("]"):
        raise UsageError(f"{path}, line {line}, has the last record: an array is never closed.")


def _document(record: object, place: str) -> str:
    if not isinstance(record, dict):
        raise UsageError(f"{place}: a record must be an object, not {reprlib.repr(record)}.")
    fields = {name.strip().lower(): value for name, value in record.items()}

    def field(name: str, *, needed: bool = True) -> str:
        value = fields.get(name)
        if value is None or value != value:  # pandas writes NaN for an empty cell
            if not needed:
                return ""
            raise UsageError(
                f'{place}: the record has no "{name}". It needs "instruction" and "output", or '
                f'"text"; its fields are {reprlib.repr(list(record))}.'
            )
        if isinstance(value, bool) or not isinstance(value, str | int | float):
            raise UsageError(f'{place}: "{name}" must be text, not {reprlib.repr(value)}.')
        if re.search("[\ud800-\udfff]", text := str(value)):
            raise UsageError(f'{place}: "{name}" holds half of a surrogate pair. Remove it.')
        return text

    if "text" in fields and fields.get("instruction") is None:
        return field("text")
    parts = {
        "Instruction": field("instruction"),
        "Input": field("input", needed=False),
        "Response": field("output"),
    }
    return "\n\n".join(f"### {title}:\n{text}" for title, text in parts.items() if text.strip())


def _from_hub(source: str) -> list[str]:
    name, _, subset = source.partition(":")
    missing = f"{source} is no file, and the package for hub data sets is not installed"
    with explained(missing, "Run: pip install datasets", ImportError):
        import datasets
    unknown = f"{source} is no file, and the hub gave no data set of that name with a train split"
    with explained(unknown, "Check the name and the network, or give a file."):
        rows = datasets.load_dataset(name, subset or None, split="train", streaming=True)
        records = list(itertools.islice(rows, HUB_RECORDS))
    return [_document(record, f"{source}, record {i}") for i, record in enumerate(records, 1)]
