"""Becoming a member."""

import aiohttp

from gradnet.config import PeerConfig
from gradnet.errors import ProtocolError
from gradnet.protocol import messages as m
from gradnet.protocol.wire import MAX_MESSAGE_BYTES
from gradnet.transport import routes
from gradnet.transport.channel import Channel
from gradnet.transport.client import keep_trying


async def dial(
    session: aiohttp.ClientSession, config: PeerConfig, hello: m.Hello
) -> tuple[Channel, m.Welcome]:
    """Join, trying for `connect_timeout` while the coordinator may still be starting."""
    return await keep_trying(
        lambda: _introduce(session, config, hello), config, config.connect_timeout
    )


async def _introduce(
    session: aiohttp.ClientSession, config: PeerConfig, hello: m.Hello
) -> tuple[Channel, m.Welcome]:
    url = config.coordinator + routes.CONTROL
    channel = Channel(await session.ws_connect(url, max_msg_size=MAX_MESSAGE_BYTES))
    try:
        channel.send(hello)
        match await channel.receive():
            case m.Welcome() as welcome:
                return channel, welcome
            case None | m.Dismissed("stopped"):
                raise aiohttp.ServerDisconnectedError("it closed the connection")
            case m.Dismissed(code, reason):
                raise m.ERRORS[code](f"{hello.name} can't join: {reason}")
            case other:
                raise ProtocolError(f"the coordinator's {type(other).__name__} is out of turn")
    except BaseException:
        await channel.close()
        raise
