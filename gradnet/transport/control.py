"""The control connection of a peer or dedicated reducer: one channel after another."""

import asyncio
from typing import Protocol

from gradnet.protocol import messages as m
from gradnet.settings.models import NodeConfig
from gradnet.transport.channel import CLOSE_SECONDS
from gradnet.transport.client import Client
from gradnet.transport.dial import dial
from gradnet.transport.named_tasks import NamedTasks
from gradnet.transport.requests import Requests


class ControlHandler(Protocol):
    def hello(self) -> m.Hello:
        """What to say when dialling again."""

    def rejoined(self, welcome: m.Welcome) -> None: ...

    def receive(self, message: m.Message) -> None: ...

    def heartbeat(self, downloaded: int) -> None:
        """Time to send one. `downloaded` bytes have come on streams since the last."""

    def disconnected(self, reason: str) -> None:
        """The channel is closed or silent. Call `redial` when ready. It may be said repeatedly."""

    def crashed(self, cause: BaseException) -> None:
        """A task has raised, or dialling again has failed for good."""


class ControlConnection:
    """Call `join`, then `start`, and in the end `close`."""

    def __init__(self, client: Client, config: NodeConfig) -> None:
        self.connected = False
        self.reconnects = 0
        self.requests = Requests(client)
        self.tasks = NamedTasks(lambda cause: self._handler.crashed(cause))
        """They are cancelled when the channel ends, and the streams of `requests` are closed."""
        self._client = client
        self._config = config

    async def join(self, hello: m.Hello) -> m.Welcome:
        self._channel, self._welcome = await dial(self._client, self._config, lambda: hello)
        return self._welcome

    def start(self, handler: ControlHandler) -> None:
        self._handler, self.connected = handler, True
        self.requests.use(self._welcome)
        self.tasks.run("read", self._read())
        self.tasks.run("heartbeat", self._beat())

    def send(self, message: m.FromPeer) -> None:
        if self.connected:
            self._channel.send(message)

    def redial(self) -> None:
        self.connected = False
        self.tasks.cancel_all()
        self.requests.paths.close()
        self.tasks.run("dial", self._redial())

    def stop_dialling(self) -> None:
        self.tasks.run("dial", None)

    async def close(self) -> None:
        """Send `Leave` first. This waits a moment for the coordinator to act on it and hang up."""
        self.connected = False
        try:
            if reader := self.tasks.get("read"):
                await asyncio.wait([reader], timeout=CLOSE_SECONDS)
        finally:
            await self.tasks.close()
            self.requests.paths.close()
            await self._channel.close()

    async def _read(self) -> None:
        while message := await self._channel.receive():
            if self.connected:
                self._handler.receive(message)
        if self.connected:
            self._handler.disconnected(self._channel.why_closed)

    async def _beat(self) -> None:
        reported = self.requests.bytes_received
        while self.connected:
            await asyncio.sleep(self._welcome.heartbeat_interval)
            downloaded = self.requests.bytes_received - reported
            reported += downloaded
            if self.connected and (reason := self._channel.beat(self._welcome, downloaded > 0)):
                self._handler.disconnected(reason)
            self._handler.heartbeat(downloaded)

    async def _redial(self) -> None:
        await self._channel.close(wait=False)
        hello, before = self._handler.hello, self._welcome
        self._channel, self._welcome = await dial(self._client, self._config, hello, before)
        self.reconnects += 1
        self.start(self._handler)
        self._handler.rejoined(self._welcome)
