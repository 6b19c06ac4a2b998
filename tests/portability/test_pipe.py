"""A pipe keeps its promise on every event loop, and with every release of Python."""

import asyncio
import socket

import pytest

from gradnet.transport.loop import new_event_loop
from gradnet.transport.pipe import Pipe
from tests.portability.proactor import ProactorLoop

SIZE = 2**23  # More than a socket holds.


@pytest.mark.parametrize(
    "factory",
    [asyncio.new_event_loop, new_event_loop, ProactorLoop],
    ids=["asyncio", "uvloop", "proactor"],
)
def test_memory_may_change_once_its_write_has_returned(factory):
    async def send(pipe):
        memory = bytearray(b"a" * SIZE)
        await pipe.write(b"head", memoryview(memory), b"")
        assert pipe._transport.get_write_buffer_size() == 0
        memory[:] = b"b" * SIZE
        await pipe.write(memoryview(memory))

    async def main():
        connect = asyncio.get_running_loop().create_connection
        near, far = [(await connect(Pipe, sock=sock))[1] for sock in socket.socketpair()]
        try:
            return (await asyncio.gather(send(near), far.read_exactly(4 + 2 * SIZE)))[1]
        finally:
            near.abort()
            far.abort()

    with asyncio.Runner(loop_factory=factory) as runner:
        received = runner.run(main())
    assert (received[:4], received.count(b"a", 4, 4 + SIZE)) == (b"head", SIZE)
    assert received.count(b"b") == SIZE
