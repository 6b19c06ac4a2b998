"""Joining a coordinator, for the first time or again."""

import asyncio
import logging
import time
from collections.abc import Callable

import aiohttp

from gradnet.errors import ConfigError, DisconnectedError, ProtocolError, UnreachableError
from gradnet.protocol import messages as m
from gradnet.protocol.traffic import Contact
from gradnet.settings.limits import CEILING
from gradnet.settings.models import NodeConfig
from gradnet.transport import routes
from gradnet.transport.channel import Channel, too_slow
from gradnet.transport.client import TRY_SECONDS, Client
from gradnet.transport.identity import machine_id
from gradnet.transport.loop import staggered
from gradnet.transport.server import Server

log = logging.getLogger("gradnet.peer")


def contact_of(config: NodeConfig, server: Server | None) -> Contact:
    """What to tell the coordinator of a node that has this server, if any."""
    rate = config.bandwidth and config.bandwidth / 8
    if not server:
        return Contact(None, rate, None, machine_id())
    host, port = config.advertise or server.address
    try:
        address = (host.encode("idna").decode(), port or server.address.port)
    except UnicodeError:
        raise ConfigError(f"advertise has no valid host: {host!r}") from None
    return Contact(address, rate, server.tls.fingerprint if server.tls else None, machine_id())


async def dial(
    client: Client,
    config: NodeConfig,
    hello: Callable[[], m.Hello],
    before: m.Welcome | None = None,
) -> tuple[Channel, m.Welcome]:
    """Try for `connect_timeout`; or for `reconnect_timeout`, if the node has joined `before`."""
    seconds = config.reconnect_timeout if before else config.connect_timeout
    silence = before.heartbeat_timeout if before else None

    async def introduce() -> tuple[Channel, m.Welcome | m.JoinPending]:
        channel = await _open(client, silence)
        channel.send(hello())
        began = time.monotonic()
        try:
            return channel, await _answer(channel, hello().name, silence)
        except (TimeoutError, aiohttp.ServerDisconnectedError):
            waited = time.monotonic() - began
            if not silence or waited < silence / 2:
                raise
            what = f"it takes connections, but joining didn't get through in {waited:.1f} s"
            raise ConnectionError(f"{what}; {too_slow(silence)}") from None

    while True:
        try:
            channel, answer = await client.keep_trying(introduce, seconds, grace=silence)
        except UnreachableError as error:
            if not before:
                raise
            lost = f"lost the coordinator, and gave up after {seconds:g} s (reconnect_timeout)"
            raise DisconnectedError(f"{lost}: {error}") from None
        if isinstance(answer, m.JoinPending):
            log.warning("%s", answer.reason)
        try:
            while isinstance(answer, m.JoinPending):  # The coordinator bounds this wait.
                answer = await _answer(channel, hello().name, answer.heartbeat_timeout)
        except (TimeoutError, aiohttp.ServerDisconnectedError):
            continue
        return channel, answer


async def _open(client: Client, silence: float | None) -> Channel:
    """Open a channel. While it hangs, further tries begin beside it, twice within `silence`.

    A lost coordinator's address may swallow a connection, and its successor waits for members only
    for `silence`. The earlier tries are kept, as the link may just be slow.
    """
    url = client.config.coordinator + routes.CONTROL

    async def connect() -> aiohttp.ClientWebSocketResponse:
        async with asyncio.timeout(2 * silence if silence else TRY_SECONDS):
            await client.recognise()
            socket: aiohttp.ClientWebSocketResponse = await client.session.ws_connect(
                url, max_msg_size=CEILING.max_message_bytes, **client.options()
            )
        return socket

    return Channel(await staggered(connect, every=silence and silence / 2))


async def _answer(channel: Channel, name: str, silence: float | None) -> m.Welcome | m.JoinPending:
    """The next answer to `Hello`. If this raises, the channel has been closed."""
    try:
        async with asyncio.timeout(silence and 4 * silence):  # Both messages may carry a result.
            message = await channel.receive()
        match message:
            case m.Welcome() | m.JoinPending():
                return message
            case None | m.Dismissed("stopped" | "retry"):
                raise aiohttp.ServerDisconnectedError("it closed the connection")
            case m.Dismissed(code, reason):
                raise m.ERRORS[code](f"{name} can't join: {reason}")
            case _:
                raise ProtocolError(f"the coordinator's {type(message).__name__} is out of turn")
    except BaseException:
        await channel.close()
        raise
