"""A dedicated reducer: it lends a machine's link to a coordinator's runs, and trains nothing."""

import asyncio
import logging
import secrets
from collections.abc import Callable

from gradnet.errors import ProtocolError
from gradnet.monitor.reports import ReducerStats
from gradnet.protocol import messages as m
from gradnet.reducer.remote import RemoteReducer
from gradnet.settings.models import ReducerConfig
from gradnet.transport.client import Client
from gradnet.transport.control import ControlConnection
from gradnet.transport.ports import contact_of
from gradnet.transport.server import Server

log = logging.getLogger("gradnet.reducer")


async def serve_as_reducer(
    config: ReducerConfig, name: str, on_ready: Callable[[str], object]
) -> None:
    """Serve until cancelled, or until the coordinator is stopped for good."""
    server = Server(config.listen, config, config.encrypted)
    try:
        async with Client(config) as client:
            contact, instance = contact_of(config, server), secrets.token_hex(8)
            hello = m.Hello(name, instance=instance, contact=contact, dedicated_reducer=True)
            await DedicatedReducer(config, hello, client).serve(server, on_ready)
            log.info("the coordinator was stopped")
    finally:
        await server.stop()


class DedicatedReducer:
    """The `ControlHandler` of a node that only reduces."""

    def __init__(self, config: ReducerConfig, hello: m.Hello, client: Client) -> None:
        self._config = config
        self._hello = hello
        self._control = control = ControlConnection(client, config)
        self._reducer = RemoteReducer(control.requests, control.send, control.tasks)
        self._stopped: asyncio.Future[None] = asyncio.get_running_loop().create_future()

    async def serve(self, server: Server, on_ready: Callable[[str], object]) -> None:
        await self._reducer.listen(server, self._stats, {})
        self._reducer.start(await self._control.join(self.hello))
        self._control.start(self)
        try:
            on_ready(server.url)
            if server.tls:
                log.info("fingerprint %s", server.tls.fingerprint)
            await self._stopped
        finally:
            self._reducer.stop()
            self._control.send(m.Leave())
            await self._control.close()

    def hello(self) -> m.Hello:
        return self._hello

    def on_rejoin(self, welcome: m.Welcome) -> None:
        self._reducer.start(welcome)

    def on_message(self, message: m.Message) -> None:
        match message:
            case _ if self._stopped.done():
                pass
            case m.Dismissed("retry", reason):
                self.on_disconnect(reason)
            case m.Dismissed("stopped"):
                self._stopped.set_result(None)
            case m.Dismissed(code, reason):
                raise m.ERRORS[code](f"{self._hello.name} was dismissed: {reason}")
            case _ if isinstance(message, m.ToReducer):
                self._reducer.receive(message)
            case _ if not isinstance(message, m.Heartbeat):
                raise ProtocolError(f"the coordinator's {type(message).__name__} is out of turn")

    def on_heartbeat_due(self, downloaded: int) -> None:
        self._control.send(m.Heartbeat())

    def on_disconnect(self, reason: str) -> None:
        if not self._stopped.done():
            log.warning("%s is dialling the coordinator again: %s", self._hello.name, reason)
            self._reducer.stop()
            self._control.redial()

    def on_crash(self, cause: BaseException) -> None:
        if not self._stopped.done():
            self._stopped.set_exception(cause)

    def _stats(self) -> ReducerStats:
        return ReducerStats(
            name=self._hello.name,
            coordinator=self._config.coordinator,
            connected=self._control.connected,
            shares_reduced=self._reducer.shares_reduced,
        )
