import pytest

from corechecker.launch.gemm import DeviceLauncher


class Routes(list):
    """For each GEMM that may share: whether it reused an encoding, and if it was transposed."""

    launcher = None

    @property
    def held(self):
        """How many encodings are live, and their bytes."""
        return len(self.launcher.encodings.live), self.launcher.encodings.bytes


@pytest.fixture
def routes(monkeypatch):
    routes, share = Routes(), DeviceLauncher.share

    def recording(launcher, form, a, b, versions):
        route, reused, published = share(launcher, form, a, b, versions)
        if versions:  # not the self-test
            routes.launcher = launcher
            routes.append((route.flavour.reuses, route.plan.transposed))
        return route, reused, published

    monkeypatch.setattr(DeviceLauncher, "share", recording)
    return routes
