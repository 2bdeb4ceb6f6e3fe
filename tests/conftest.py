import os
import tempfile
import threading
import zlib

import hypothesis
import pytest
import torch

from corechecker.checker import Checker
from corechecker.devices import open_device
from tests import skips

os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
# No test, and no process that one starts, sees the user's own list of condemned GPUs.
_STATE = tempfile.TemporaryDirectory()
os.environ["XDG_STATE_HOME"] = _STATE.name
os.environ.pop("CORECHECKER_STATE_DIR", None)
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
    if config.option.on == "emulator" and torch.cuda.is_available():
        raise pytest.UsageError(
            "The emulator replaces the CUDA driver. Hide the GPU with CUDA_VISIBLE_DEVICES=."
        )
    compiled = config.option.on == "emulator" or torch.cuda.is_available()
    hypothesis.settings.register_profile(
        "seeded",
        derandomize=True,
        deadline=None,
        database=None,
        # Most examples compile a variant of their own.
        max_examples=8 if compiled else 100,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    hypothesis.settings.load_profile("seeded")


def pytest_generate_tests(metafunc):
    if "torch_device" in metafunc.fixturenames:
        present = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
        names = [metafunc.config.option.on] if metafunc.config.option.on else present
        places = [torch.device("cuda:0" if name == "cuda" else "cpu") for name in names]
        metafunc.parametrize("torch_device", places, ids=names)


@pytest.hookimpl(tryfirst=True)  # before -m looks at the marks
def pytest_collection_modifyitems(config, items):
    """Leaves out the tests that are written for other runs. A skip would hide among real ones."""
    cpu = "emulator" if config.option.on == "emulator" else None

    def belongs(item):
        here = {cpu or ("cuda" if skips.is_on_a_gpu(item) else "simulated")}
        here |= {"flash"} if config.option.flash else set()
        if "emulator" in item.fixturenames and "emulator" not in here:
            return False
        return all(here.intersection(mark.args) for mark in item.iter_markers("on"))

    for item in items:
        if cpu and item.get_closest_marker("slow_to_emulate"):
            item.add_marker("slow")
    config.hook.pytest_deselected(items=[item for item in items if not belongs(item)])
    # The whole jobs go first, or one worker would still be at them when the others are done.
    items[:] = sorted(
        filter(belongs, items), key=lambda item: item.path.parent.name != "supervisor"
    )


@pytest.fixture(autouse=True)
def emulated(request):
    """Under ``--on=emulator`` its driver, with a schedule of this test's own. Otherwise None."""
    if request.config.option.on != "emulator":
        yield None
        return
    from tools.emulator.device import install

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
