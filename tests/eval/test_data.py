import gzip
import json
import sys
import types

import pytest

from eval.data import read_documents
from eval.errors import UsageError

RECORDS = [
    {"instruction": "Add.", "input": "1 and 2", "output": "3"},
    {"instruction": "Greet.", "output": "Grüß\u2028dich"},
]
TEXTS = [
    "### Instruction:\nAdd.\n\n### Input:\n1 and 2\n\n### Response:\n3",
    "### Instruction:\nGreet.\n\n### Response:\nGrüß\u2028dich",
]
FIRST, SECOND = (json.dumps(record, ensure_ascii=False) for record in RECORDS)
LINES = f"{FIRST}\n{SECOND}\n"


def read(tmp_path, name, content):
    (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_documents(str(tmp_path / name))


SAVED_AS = {
    "lines": ("a.jsonl", LINES),
    "array": ("a.json", json.dumps(RECORDS, indent=2)),
    "lines-named-json": ("a.json", LINES),
    "lines-named-txt": ("a.txt", LINES),
    "windows": ("A.JSONL", "\ufeff" + LINES.replace("\n", "\r\n")),
    "powershell": ("a.jsonl", LINES.encode("utf-16")),
    "blank-lines": ("a.jsonl", f"\n{FIRST}\n \n\n{SECOND}"),
    "joined-files": ("a.jsonl", f"\ufeff{FIRST}\n\ufeff{SECOND}\n"),
    "trailing-comma": ("a.json", f"[{FIRST},\n{SECOND},\n]"),
    "null-input": ("a.jsonl", LINES.replace('"Greet.",', '"Greet.", "input": null,')),
    "pandas": (
        "a.jsonl",
        LINES.replace('"Greet.",', '"Greet.", "input": NaN,').replace('"3"', "3"),
    ),
    "capitals": ("a.jsonl", LINES.replace('"input"', '"Input"')),
}


@pytest.mark.parametrize(("name", "content"), SAVED_AS.values(), ids=SAVED_AS)
def test_records_read_the_same_however_they_were_saved(tmp_path, name, content):
    assert read(tmp_path, name, content) == TEXTS


def test_text_stays_text(tmp_path):
    assert read(tmp_path, "a.txt", "\ufeff[1] One\r\n\r\n{two}") == ["[1] One\n\n{two}"]
    assert read(tmp_path, "a.jsonl", '{"text": "plain"}') == ["plain"]


BAD = {
    "no-output": (
        "a.jsonl",
        LINES + '\n{"instruction": "x"}',
        'line 4: the record has no "output"',
    ),
    "in-array": ("a.json", f'[\n{FIRST},\n{{\n"output": "x"}}]', 'line 3: .* no "instruction"'),
    "cut-short": ("a.jsonl", f"{FIRST}\n{FIRST[:-1]}\n{SECOND}", "line 2, .*not JSON"),
    "stray-word": ("a.jsonl", '{"text": oops}', "line 1, .*not JSON.* line 1 column 10 "),
    "unclosed": ("a.json", f"[{FIRST},\n{SECOND}\n", "line 2, .*never closed"),
    "unclosed-and-joined": ("a.json", f"[{FIRST},\n[{SECOND}]", "never closed"),
    "no-object": ("a.jsonl", f"{FIRST}\n7", "line 2: a record must be an object"),
    "nested": ("a.jsonl", '{"text": ["a"]}', 'line 1: "text" must be text'),
    "surrogate": ("a.jsonl", '{"text": "\\ud83d"}', "line 1: .*surrogate"),
    "latin-1": ("a.txt", "one\nGrüße".encode("latin-1"), "line 2: this is not UTF-8"),
    "binary": ("a.txt", b"\x01\0\x02\0", "NUL bytes"),
    "compressed": ("a.jsonl.gz", gzip.compress(LINES.encode()), "uncompressed"),
    "table": ("a.csv", "instruction,output\n", "is a table"),
    "empty": ("a.json", "[]", "holds no text"),
}


@pytest.mark.parametrize(("name", "content", "message"), BAD.values(), ids=BAD)
def test_bad_data_is_named_by_its_line(tmp_path, name, content, message):
    with pytest.raises(UsageError, match=message):
        read(tmp_path, name, content)


def test_a_mistyped_file_is_not_looked_for_on_the_hub():
    with pytest.raises(UsageError, match=r"train\.jsonl cannot be read"):
        read_documents("data/train.jsonl")


def test_hub_data_set(monkeypatch):
    def load_dataset(name, subset, *, split, streaming):
        if (name, subset, split, streaming) != ("owner/name", "part", "train", True):
            raise FileNotFoundError(name)
        return iter(RECORDS)

    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(load_dataset=load_dataset))
    assert read_documents("owner/name:part") == TEXTS
    with pytest.raises(UsageError, match="hub gave no data set"):
        read_documents("owner/other")
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(UsageError, match="not installed"):
        read_documents("owner/name")
