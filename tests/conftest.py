import dataclasses
import os

import hypothesis
import pytest
import torch

from corechecker.checker import Checker
from corechecker.devices import INTERPRET, open_device

INTERPRETED = os.environ.get(INTERPRET) == "1"

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    # On a GPU most examples compile a variant of their own.
    max_examples=8 if torch.cuda.is_available() else 25 if INTERPRETED else 100,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--on", choices=["cpu", "cuda"], help="run device tests on this one only")
    parser.addoption("--all-variants", action="store_true", help="compile every combination")


def pytest_generate_tests(metafunc):
    if "where" in metafunc.fixturenames:
        present = ["cpu", "cuda"] if torch.cuda.is_available() and not INTERPRETED else ["cpu"]
        names = [metafunc.config.option.on] if metafunc.config.option.on else present
        places = [torch.device(name, 0 if name == "cuda" else None) for name in names]
        metafunc.parametrize("where", places, ids=names)


@pytest.fixture
def device(where):
    """The simulated device, the interpreter or a GPU, with no audits unless a test asks."""
    opened = open_device(where)
    opened.audit_chance = 0
    return opened


@pytest.fixture(autouse=True)
def _fresh_process():
    torch.manual_seed(0)
    yield
    if Checker._open is not None:
        Checker._open.close()


@pytest.fixture
def deterministic():
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture(scope="session", autouse=INTERPRETED)
def _quicker_interpreter():
    """Triton patches its language at every call of a device function. Once a launch will do."""
    from triton.runtime import interpreter

    patch, launch, done = interpreter._patch_lang, interpreter.GridExecutor.__call__, set()

    # Its overflow checks are a third of its time, and report nothing outside debug mode.
    builder, quiet = interpreter.interpreter_builder, {"sanitize_overflow": False}

    def patch_once(function):
        if (key := function.__module__.partition(".")[0]) in done:
            return None
        done.add(key)
        return patch(function)

    def launch_afresh(self, *args, **kwargs):
        done.clear()
        return launch(self, *args, **kwargs)

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(interpreter, "_patch_lang", patch_once)
        patches.setattr(builder, "options", dataclasses.replace(builder.options, **quiet))
        patches.setattr(interpreter.GridExecutor, "__call__", launch_afresh)
        yield
