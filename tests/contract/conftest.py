import pytest

from tests.contract import support

FUSED = pytest.param("fused", marks=pytest.mark.on("cuda", "emulator", "simulated"))


@pytest.fixture(params=["general", FUSED])
def path(request, monkeypatch):
    """Runs a test of 16-bit products on each path. The interpreter cannot run the fused one."""
    if request.param == "fused":
        monkeypatch.setattr(support, "small_tiling", support.small_fused_tiling)
    return request.param
