"""The self-test's table of hooks, tried on the libraries that are installed."""

import contextlib
import importlib
import itertools
import sys
import warnings
from collections.abc import Sequence
from typing import NamedTuple

from corechecker.cli.terminal import say
from corechecker.intercept import table
from corechecker.intercept.hooks import ABSENT, FAILURES, Hook, try_hook


class HookRow(NamedTuple):
    library: str
    version: str | None
    target: str
    check: str
    state: str
    failed: bool


def try_all() -> list[HookRow]:
    hooks = *table.CHECKPOINTS, *table.OTHERS
    # Libraries print and warn as they load, and standard output may have to be JSON.
    with contextlib.redirect_stdout(sys.stderr), warnings.catch_warnings(action="ignore"):
        for module in dict.fromkeys(x for hook in hooks for x in (hook.module, hook.caller) if x):
            with contextlib.suppress(Exception):  # then no program here can use it
                importlib.import_module(module)
        return sorted(map(_try, hooks), key=lambda row: (row.state == ABSENT, row.library))


def _try(hook: Hook) -> HookRow:
    trial = try_hook(hook._replace(probe=hook.slow_probe or hook.probe))
    packages = list(itertools.accumulate(hook.module.split("."), "{}.{}".format))
    versions = (getattr(sys.modules.get(name), "__version__", None) for name in packages)
    version = next(map(str, filter(None, versions)), None)
    failed = trial.state in FAILURES
    return HookRow(packages[0], version, trial.target, hook.check.name, trial.state, failed)


def show(rows: Sequence[HookRow]) -> None:
    used = [row for row in rows if row.state != ABSENT]
    width = max(len(row.check) for row in used)
    for (library, version), alike in itertools.groupby(used, lambda row: row[:2]):
        say(f"Hooks in {library} {version or ''}", "bold")
        for row in alike:
            state = f"FAILED, {row.state}:" if row.failed else row.state
            line = f"  {state:8} {row.check:{width}}  {row.target.removeprefix(f'{library}.')}"
            say(line, "red" if row.failed else None)
    if absent := sorted({row.library for row in rows} - {row.library for row in used}):
        say(f"Not installed, or cannot be imported: {', '.join(absent)}.")
