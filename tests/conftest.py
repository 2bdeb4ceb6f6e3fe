import dataclasses
import os
import threading
import zlib

import hypothesis
import pytest
import torch

from corechecker.checker import Checker
from corechecker.devices import INTERPRET, open_device
from tests import skips

INTERPRETED = os.environ.get(INTERPRET) == "1"

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)


def pytest_addoption(parser):
    parser.addoption(
        "--on", choices=["cpu", "cuda", "emulator"], help="run device tests on this one only"
    )
    parser.addoption("--schedule", type=int, default=0, help="the seed of the emulator's schedules")
    parser.addoption("--all-variants", action="store_true", help="compile every combination")
    parser.addoption("--flash", action="store_true", help="flash-attn's Python layer is importable")


def pytest_configure(config):
    config.pluginmanager.register(skips)
    if config.option.on == "emulator" and (INTERPRETED or torch.cuda.is_available()):
        raise pytest.UsageError(
            "The emulator replaces the CUDA driver and runs compiled kernels. Unset "
            f"TRITON_INTERPRET and {INTERPRET}, and hide any GPU with CUDA_VISIBLE_DEVICES=."
        )
    compiled = config.option.on == "emulator" or torch.cuda.is_available()
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        # Most examples compile a variant of their own.
        max_examples=8 if compiled else 25 if INTERPRETED else 100,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if "torch_device" in metafunc.fixturenames:
        present = ["cpu", "cuda"] if torch.cuda.is_available() and not INTERPRETED else ["cpu"]
        names = [metafunc.config.option.on] if metafunc.config.option.on else present
        places = [torch.device("cuda:0" if name == "cuda" else "cpu") for name in names]
        metafunc.parametrize("torch_device", places, ids=names)


def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that are written for other runs. A skip would hide among real ones."""
    cpu = "emulator" if config.option.on == "emulator" else "interpreter" if INTERPRETED else None

    def belongs(item):
        here = {cpu or ("cuda" if skips.is_on_a_gpu(item) else "simulated")}
        here |= {"flash"} if config.option.flash else set()
        if "emulator" in item.fixturenames and "emulator" not in here:
            return False
        return all(here.intersection(mark.args) for mark in item.iter_markers("on"))

    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    items[:] = filter(belongs, items)


@pytest.fixture(autouse=True)
def emulated(request):
    """Under ``--on=emulator`` its driver, with a schedule of this test's own. Otherwise None."""
    if request.config.option.on != "emulator":
        yield None
        return
    from tests.emulator.device import install

    driver = install()
    driver.reset(zlib.crc32(request.node.name.encode(), request.config.option.schedule))
    yield driver
    if driver.errors:
        pytest.fail(str(driver.errors[0]), pytrace=False)


@pytest.fixture
def emulator(emulated):
    """For a test that runs nowhere else."""
    return emulated


@pytest.fixture
def device(torch_device, emulated):
    """The device that this run is on, with no audits unless a test asks."""
    opened = open_device(torch_device)
    opened.audit_chance = 0
    return opened


@pytest.fixture(autouse=True)
def _fresh_process():
    torch.manual_seed(0)
    for thread in set(threading.enumerate()) - {threading.current_thread()}:
        thread.name = "corechecker-idle"  # an earlier test's, which is not this program's company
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
