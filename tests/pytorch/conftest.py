import pytest
import torch

from tests.pytorch.support import Learner
from tests.resilience.programs import program  # noqa: F401


@pytest.fixture(autouse=True)
def _one_thread_for_each_peer():
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def learner(stopped_later):
    """`learner(hub, name, **options)` gives a `Learner` that leaves when the test ends."""
    return lambda hub, name="a", **options: stopped_later(Learner(hub, name, **options))


@pytest.fixture
def team(coordinator, learner):
    """`hub, a, b = team("ab", settings, **options)` gives a coordinator and its founders."""

    def start(names, settings=None, **options):
        hub = coordinator(start_peers=len(names), heartbeat_timeout=60, **settings or {})
        return hub, *[learner(hub, name, **options) for name in names]

    return start
