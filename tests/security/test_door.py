"""Closing a server's door."""

import asyncio
import socket

from gradnet.limits import ConnectionLimits
from gradnet.transport.door import Door


async def test_a_connection_that_comes_as_it_closes_is_not_taken_and_forgotten(caplog):
    with socket.create_server(("127.0.0.1", 0)) as listener:
        door = Door(listener, asyncio.Protocol, None, ConnectionLimits())
        await asyncio.sleep(0)
        with socket.create_connection(listener.getsockname()):
            await asyncio.sleep(0)  # The loop has seen it, and would accept it next.
            await door.close()
    assert [record for record in caplog.records if record.levelname == "ERROR"] == []
