"""A `TcpStream` keeps its promise on every event loop, and with every release of Python."""

import asyncio
import random
import socket

import pytest

from gradnet.transport.loop import new_event_loop
from gradnet.transport.tcp_stream import TcpStream
from tests.portability.proactor import ProactorLoop

SIZE = 2**23  # More than a socket holds.


@pytest.fixture(
    params=[asyncio.new_event_loop, new_event_loop, ProactorLoop],
    ids=["asyncio", "uvloop", "proactor"],
)
def between_streams(request):
    """`between_streams(work)` returns what `await work(near, far)` does."""

    async def main(work):
        connect = asyncio.get_running_loop().create_connection
        near, far = [(await connect(TcpStream, sock=sock))[1] for sock in socket.socketpair()]
        try:
            return await work(near, far)
        finally:
            near.abort()
            far.abort()

    with asyncio.Runner(loop_factory=request.param) as runner:
        yield lambda work: runner.run(main(work))


def test_memory_may_change_once_its_write_has_returned(between_streams):
    async def send(stream):
        memory = bytearray(b"a" * SIZE)
        await stream.write(b"head", memoryview(memory), b"")
        assert stream._transport.get_write_buffer_size() == 0
        memory[:] = b"b" * SIZE
        await stream.write(memoryview(memory))

    async def work(near, far):
        return (await asyncio.gather(send(near), far.read_exactly(4 + 2 * SIZE)))[1]

    received = between_streams(work)
    assert (received[:4], received.count(b"a", 4, 4 + SIZE)) == (b"head", SIZE)
    assert received.count(b"b") == SIZE


def test_reading_on_stops_where_it_is_told_and_loses_nothing(between_streams):
    sent, room, at = random.Random(0).randbytes(SIZE), memoryview(bytearray(SIZE)), 0

    async def read(far):
        for stop in (7, 3000, 3001, SIZE):

            def on_read(count, stop=stop):
                nonlocal at
                at += count
                return room[at : min(stop, at + 100_000)]

            await far.read_on(on_read(0), on_read)
            assert at == stop

    between_streams(lambda near, far: asyncio.gather(near.write(sent), read(far)))
    assert room == sent


def test_reading_on_raises_the_readers_error_and_then_the_end(between_streams):
    async def work(near, far):
        await near.write(b"abc")
        with pytest.raises(ZeroDivisionError):
            await far.read_on(memoryview(bytearray(3)), lambda count: count / 0)
        near.abort()
        with pytest.raises(ConnectionError):
            await far.read_on(memoryview(bytearray(3)), pytest.fail)

    between_streams(work)
