import asyncio

import pytest

from tests.resilience.learners import Learner, Model
from tests.resilience.programs import program  # noqa: F401
from tests.support.group import INLINE, group, join, relay, size  # noqa: F401


@pytest.fixture
async def learner(join):  # noqa: F811
    """`await learner(url, name, size)` joins with a fresh `Model` as its state.

    Give `model=` for another, `state=None` to keep it to itself, or any option of `connect`. It
    only dials out, so that a state crosses the relays that tests put before the coordinator.
    """
    made = []

    async def make(url, name, size=INLINE, model=None, **options):  # noqa: F811
        model = model or Model(size)
        made.append(
            Learner(await join(url, name, **{"state": model, "listen": "none"} | options), model)
        )
        return made[-1]

    yield make
    tasks = [each.task for each in made if each.task]
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


@pytest.fixture
def restart(coordinator):
    """`restart(hub, **settings)` kills a daemon, if need be, and serves on its port from here."""

    def start(hub, **settings):
        address = hub.url.removeprefix("http://")
        hub.stop()
        return coordinator(listen=address, **settings)

    return start
