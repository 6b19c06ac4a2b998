"""A coordinator with listening peers and dedicated reducers, any of them behind relays."""

import asyncio
import contextlib
from typing import NamedTuple
from unittest import mock

import numpy as np

import gradnet
from gradnet.protocol.planning import probing
from gradnet.reducer.dedicated import serve_as_reducer
from gradnet.settings.models import ReducerConfig
from gradnet.transport import way_search
from gradnet.transport.loop import cancel
from tests.support import http
from tests.support.group import STREAMED, assert_one_answer, noise, step
from tests.support.hosted import Hosted
from tests.support.relay import Relay
from tests.support.waiting import WAIT_SECONDS, until_async

ANY_PORT = "127.0.0.1:0"
GRADIENTS = [noise(STREAMED, seed) for seed in range(4)]
_MEANS = np.cumsum(GRADIENTS, axis=0, dtype=np.float64) / np.arange(1, 5)[:, None]
WITHIN_A_SHARE = STREAMED // 2
"""So many bytes are an eighth of a gradient, and more than any request's head."""


class DedicatedReducer(NamedTuple):
    listen_url: str
    task: asyncio.Task

    async def close(self):
        await cancel(self.task)


class Wired(NamedTuple):
    """A node of which every connection goes through one of two relays."""

    node: gradnet.AsyncPeer | DedicatedReducer
    front: Relay
    """What others dial."""
    uplink: Relay
    """To the coordinator."""

    def die(self):
        self.uplink.unplug()
        self.front.unplug()

    def freeze(self):
        self.uplink.frozen = self.front.frozen = True

    def mend(self):
        for relay in (self.front, self.uplink):
            relay.frozen = False
            relay.plug_in()


class Site:
    """Use it with `async with`. Keywords are the coordinator's settings, unless `hub` is given."""

    def __init__(self, hub=None, **settings):
        self._servers, self._nodes = contextlib.ExitStack(), contextlib.AsyncExitStack()
        self._settings = settings
        # All nodes dial on one busy event loop, and tests expect each path in the first plan.
        hold = max(probing.HOLD_SECONDS, 5.0)
        self._servers.enter_context(mock.patch.object(probing, "HOLD_SECONDS", hold))
        self._servers.enter_context(mock.patch.object(way_search, "_LOCAL_PATIENCE_SECONDS", 2.0))
        self.hub = hub or self._stopped_later(Hosted(**settings))
        self.peers = []
        self.options = {"token": self.hub.token}
        """Every node's, unless it is given others."""

    async def __aenter__(self):
        return self

    async def __aexit__(self, *exception):
        with self._servers:
            await self._nodes.aclose()

    def restart(self):
        """Stop or kill the coordinator, and serve on its port from here."""
        address = self.hub.url.partition("://")[2]
        self.hub.stop()
        self.hub = self._stopped_later(Hosted(listen=address, **self._settings))

    def relay(self, target=None, upgrades=True):
        return self._stopped_later(Relay(target, upgrades))

    async def peer(self, name, url=None, listen=ANY_PORT, **options):
        joining = gradnet.connect_async(
            url or self.hub.url, name=name, listen=listen or "none", **self.options | options
        )
        self.peers.append(await self._nodes.enter_async_context(joining))
        return self.peers[-1]

    async def join(self, names, **options):
        return [await self.peer(name, **options) for name in names]

    async def reducer(self, name="dedicated", url=None, **options):
        config = ReducerConfig(coordinator=url or self.hub.url, **self.options | options)
        ready = []
        task = asyncio.create_task(serve_as_reducer(config, name, ready.append))
        self._nodes.push_async_callback(cancel, task)
        await until_async(lambda: ready or (task.done() and task.result()))
        return DedicatedReducer(ready[0], task)

    async def wired(self, start, name, **options):
        """`start` is `self.peer` or `self.reducer`."""
        front, uplink = self.relay(), self.relay(self.hub.url)
        node = await start(name, uplink.url, advertise=front.address, **options)
        front.target = node.listen_url
        wired = Wired(node, front, uplink)
        self._nodes.callback(wired.mend)  # Else leaving would wait for an answer.
        return wired

    async def step(self, peers=None):
        """Make a step, and check that it holds the gradient of every peer."""
        peers = peers or self.peers
        gradients = GRADIENTS[: len(peers)]
        async with asyncio.timeout(WAIT_SECONDS):
            results = await step(peers, gradients)
        assert_one_answer(results)
        assert results[0].contributors == sorted(peer.name for peer in peers)
        assert np.abs(results[0].gradients - _MEANS[len(peers) - 1]).max() < 1e-6
        return results[0]

    async def step_until(self, condition):
        async with asyncio.timeout(WAIT_SECONDS):
            while await self.step() and not condition():
                pass

    def shares(self):
        """By name, for those that have one."""
        shares = self.hub.stats()["plan"]["shares"]
        return {share["name"]: share["fraction"] for share in shares if share["fraction"]}

    def unreachable(self):
        return {entry["name"]: entry for entry in self.hub.stats()["plan"]["unreachable"]}

    def detours(self):
        return {(d["peer"], d["reducer"]): d["way"] for d in self.hub.stats()["plan"]["detours"]}

    async def stats_of(self, node):
        return await asyncio.to_thread(http.get, node.listen_url + "/stats", self.hub.token)

    def _stopped_later(self, server):
        self._servers.callback(server.stop)
        return server
