import pytest

from tests.contract import support


@pytest.fixture(params=["general", "fused"])
def path(request, monkeypatch):
    """Runs a test of 16-bit products on each path."""
    if request.param == "fused":
        monkeypatch.setattr(support, "small_tiling", support.small_fused_tiling)
    return request.param
