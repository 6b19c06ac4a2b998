import pytest

from tests.sites import training
from tests.sites.ranks import Ranks


@pytest.fixture
def ranks(stopped_later):
    """`ranks(size)` starts so many processes, in one process group."""
    return lambda size, **options: stopped_later(Ranks(size, **options))


@pytest.fixture
def site(ranks):
    """`site(hub, name, "fsdp 3", **options)` gives ranks that have joined."""

    def start(hub, name, form, timeout=None, **options):
        kind, size = form.split()
        started = ranks(int(size), **{"timeout": timeout} if timeout else {})
        started(training.wrap, hub.url, name, kind, **options)
        return started

    return start


@pytest.fixture
def run(coordinator, site):
    """`hub, sites, sizes = run(["ddp 2", "plain 1"], settings, **options)`, named a, bb, ccc…"""

    def start(forms, settings=None, **options):
        hub = coordinator(
            **{"start_peers": len(forms), "heartbeat_timeout": 60, **(settings or {})}
        )
        names = ["abcdef"[number] * (number + 1) for number in range(len(forms))]
        sites = {n: site(hub, n, form, **options) for n, form in zip(names, forms, strict=True)}
        return hub, list(sites.values()), {name: each.size for name, each in sites.items()}

    return start
