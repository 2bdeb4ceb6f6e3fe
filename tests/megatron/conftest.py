import pytest

import tests.processes  # noqa: F401 - has the fork server import Megatron once for all ranks
from eval.megatron.ranks import Ranks


class SharedRanks:
    """Four ranks, which all tests share until one of them fails."""

    ranks = None

    def __call__(self, name, *args):
        return self.call(f"tests.megatron.jobs:{name}", *args)

    def call(self, *args, **kwargs):
        self.ranks = self.ranks or Ranks(4)
        try:
            return self.ranks.call(*args, **kwargs)
        except BaseException:
            self.close()
            raise

    def close(self):
        if self.ranks is not None:
            self.ranks.close()
        self.ranks = None


@pytest.fixture(scope="package")
def on_four():
    yield (shared := SharedRanks())
    shared.close()
