"""A dedicated reducer: it lends a machine's link to a coordinator's runs, and trains nothing."""

import asyncio
import contextlib
import logging
import secrets
from collections.abc import Callable

from aiohttp import web

from gradnet.errors import ProtocolError
from gradnet.monitor.reports import ReducerStats
from gradnet.protocol import messages as m
from gradnet.protocol.traffic import ToReducer
from gradnet.reducer.remote import RemoteReducer
from gradnet.settings.models import ReducerConfig
from gradnet.transport.channel import Channel
from gradnet.transport.client import Client
from gradnet.transport.dial import contact_of, dial, redial
from gradnet.transport.named_tasks import NamedTasks
from gradnet.transport.requests import Requests
from gradnet.transport.responses import json_response
from gradnet.transport.server import Server

log = logging.getLogger("gradnet.reducer")


async def lend(config: ReducerConfig, name: str, on_ready: Callable[[str], object]) -> None:
    """Serve until cancelled, or until the coordinator is stopped for good."""
    server = Server(config.listen, config, config.encrypted)
    async with contextlib.AsyncExitStack() as resources:
        resources.push_async_callback(server.stop)
        client = await resources.enter_async_context(Client(config))
        contact = contact_of(config, server)
        hello = m.Hello(name, instance=secrets.token_hex(8), contact=contact, spare=True)
        spare = DedicatedReducer(config, hello, client)
        remote_reducer, stats = spare.remote_reducer, [web.get("/stats", spare.stats)]
        await server.start(
            {server.guard.monitor: stats, remote_reducer.caller_of: remote_reducer.routes()}
        )
        channel, welcome = await dial(client, config, lambda: hello)
        on_ready(server.url)
        if server.tls:
            log.info("fingerprint %s", server.tls.fingerprint)
        while reason := await spare.serve(channel, welcome):
            log.warning("%s is dialling the coordinator again: %s", name, reason)
            channel, welcome = await redial(client, config, lambda: hello, welcome)
        log.info("the coordinator was stopped")


class DedicatedReducer:
    def __init__(self, config: ReducerConfig, hello: m.Hello, client: Client):
        self._config = config
        self._name = hello.name
        self._channel: Channel | None = None
        self._tasks = NamedTasks(self._end)
        self._requests = Requests(client)
        self.remote_reducer = RemoteReducer(self._requests, self._tell, self._tasks.run)

    async def serve(self, channel: Channel, welcome: m.Welcome) -> str | None:
        """Serve one control channel. Returns why it must dial again, unless its work is over."""
        self._channel = channel
        self._ended: asyncio.Future[str | None] = asyncio.get_running_loop().create_future()
        self._requests.use(welcome)
        self.remote_reducer.use(welcome)
        self._tasks.run("read", self._read(channel))
        self._tasks.run("beat", self._beat(channel, welcome))
        try:
            return await self._ended
        except asyncio.CancelledError:
            self._tell(m.Leave())
            raise
        finally:
            self._channel = None
            self.remote_reducer.use(None)
            await self._tasks.close()
            self._requests.paths.close()
            await channel.close()

    async def stats(self, request: web.Request) -> web.Response:
        stats = ReducerStats(
            name=self._name,
            coordinator=self._config.coordinator,
            connected=self._channel is not None,
            shares_reduced=self.remote_reducer.shares_reduced,
        )
        return json_response(stats)

    async def _read(self, channel: Channel) -> None:
        while message := await channel.receive():
            match message:
                case m.Dismissed("retry", reason):
                    return self._end(reason)
                case m.Dismissed("stopped"):
                    return self._end(None)
                case m.Dismissed(code, reason):
                    raise m.ERRORS[code](f"{self._name} was dismissed: {reason}")
                case _ if isinstance(message, ToReducer):
                    self.remote_reducer.receive(message)
                case m.Heartbeat():
                    pass
                case _:
                    raise ProtocolError(
                        f"the coordinator's {type(message).__name__} is out of turn"
                    )
        return self._end(channel.why_closed)

    async def _beat(self, channel: Channel, welcome: m.Welcome) -> None:
        while not (reason := channel.beat(welcome)):
            await asyncio.sleep(welcome.heartbeat_interval)
            self._tell(m.Heartbeat())
        self._end(reason)

    def _tell(self, message: m.FromPeer) -> None:
        if self._channel:
            self._channel.send(message)

    def _end(self, outcome: str | BaseException | None) -> None:
        if self._ended.done():
            pass
        elif isinstance(outcome, BaseException):
            self._ended.set_exception(outcome)
        else:
            self._ended.set_result(outcome)
