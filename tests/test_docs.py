"""The manual's Python examples run, its links lead somewhere, and its commands exist."""

import importlib
import itertools
import multiprocessing
import os
import re
import shlex
import tempfile
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import transformers
import typer

from corechecker.cli import make_app
from tests.models import tiny, tokens
from tests.processes import on_ranks

ROOT = Path(__file__).parent.parent
PAGES = sorted([ROOT / "README.md", ROOT / "hf_patches/README.md", *ROOT.glob("docs/*.md")])
EXAMPLE = re.compile(r"(?:<!-- from: (\S+) -->\n+)?```python\n(.*?)```", re.DOTALL)


def text_of(page):
    return page.read_text(encoding="utf-8")


def name_of(page):
    return str(page.relative_to(ROOT))


def examples(*, excerpts):
    return {
        f"{name_of(page)}, example {number}": (source, code)
        for page in PAGES
        for number, (source, code) in enumerate(EXAMPLE.findall(text_of(page)), start=1)
        if bool(source) == excerpts
    }


def test_excerpts_are_part_of_the_files_that_other_tests_run():
    for name, (source, code) in examples(excerpts=True).items():
        lines = {"", *(line.strip() for line in text_of(ROOT / source).splitlines())}
        assert [line for line in code.splitlines() if line.strip() not in lines] == [], name


def test_the_examples_run(tmp_path):
    (statuses,) = on_ranks(1, run_examples, tmp_path)
    assert len(statuses) > 5
    assert [name for name, status in statuses.items() if status] == []


def run_examples(folder):
    """Each in a process of its own, as an example may set a log level or a metric for good."""
    dist.destroy_process_group()
    for name in ("RANK", "LOCAL_RANK", "WORLD_SIZE"):
        del os.environ[name]
    importlib.import_module("corechecker.hf_patches")  # once for all
    tiny()
    statuses = {}
    for name, (_, code) in examples(excerpts=False).items():
        process = multiprocessing.get_context("fork").Process(
            target=run_example, args=(code, tempfile.mkdtemp(dir=folder))
        )
        process.start()
        process.join()
        statuses[name] = process.exitcode
    return statuses


def run_example(code, folder):
    os.chdir(folder)
    model, batches = tiny(layers=1), [tokens(seed, (2, 16)) for seed in range(2)]
    before = model.lm_head.weight.clone()
    names = {
        "model": model,
        "loader": [{"input_ids": ids, "labels": ids} for ids in batches],
        "optimizer": torch.optim.AdamW(model.parameters()),
        "dataset": [{"input_ids": row, "labels": row} for row in torch.cat(batches)],
        "args": transformers.TrainingArguments(
            "out", max_steps=2, use_cpu=True, report_to=[], disable_tqdm=True
        ),
        "__name__": "example",
    }
    exec(compile(code, "example", "exec"), names)
    if re.search(r"optimizer\.step\(|\.train\(\)|\.fit\(", code):
        assert not torch.equal(model.lm_head.weight, before)


def anchors(page):
    headings = re.findall(r"^#+ (.*)", text_of(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    broken = []
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", text_of(page)):
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(f"{path}#{anchor}")
    assert broken == []


def test_the_commands_shown_exist_with_their_options():
    commands = typer.main.get_command(make_app()).commands
    shown = {
        line
        for page in PAGES
        for block in re.findall(r"```(?:sh|console)\n(.*?)```", text_of(page), re.DOTALL)
        for line in re.findall(r"\bcorechecker (?!corechecker)([a-z][^\n#|)]*)", block)
    }
    assert len(shown) > 5
    for name, *words in map(shlex.split, shown):
        known = {option for parameter in commands[name].params for option in parameter.opts}
        words = itertools.takewhile("--".__ne__, words)
        assert {word.partition("=")[0] for word in words if word.startswith("--")} <= known


def test_every_option_of_every_command_is_in_the_manual():
    shown = set(re.findall(r"--[a-z-]+", " ".join(map(text_of, PAGES))))
    missing = [
        f"{name} {parameter.opts[0]}"
        for name, command in typer.main.get_command(make_app()).commands.items()
        for parameter in command.params
        if parameter.param_type_name == "option"
        and not (parameter.hidden or shown & {*parameter.opts, *parameter.secondary_opts})
    ]
    assert missing == []


def test_the_readme_leads_to_every_page():
    readme = text_of(ROOT / "README.md")
    assert [name for name in map(name_of, PAGES) if f"]({name})" not in readme] == ["README.md"]
