"""A loopback TCP relay in front of a node, with faults at exact byte counts.

A fault hits one kind of traffic. The caller sends `upload`, `donation`, `share` and `control`.
It gets `download` (the provisional result), `fetch` (retained results), `state` and `replies`
(control messages). A stream's handshake counts as an `upload` and a `download`. `after` counts the
bytes of one request or answer since the fault was set.
"""

import asyncio
import collections
import contextlib
import re
import threading
import time
from urllib.parse import urlsplit

from gradnet.peer.thread import LoopThread
from gradnet.settings.values import Address
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.user_folder import listening_at

_UPGRADE = rb"Upgrade: gradnet-stream"
_REQUESTS = {  # The stream's name on the way up, and on the way down.
    rb"GET \S*/v1/control": ("control", "replies"),
    rb"GET \S*/v1/stream": ("upload", "download"),
    rb"ECHO|EXCHANGE": ("upload", "download"),
    rb"SHARE": ("share", None),
    rb"RESULTS": (None, "fetch"),
    rb"GIVE_STATE": ("donation", None),
    rb"TAKE_STATE": (None, "state"),
}
_HEADER_BYTES = len(StreamHeader(0).pack())
_CHUNK = 64 * 1024
_THROTTLED_CHUNK = 8 * 1024


def request_in(data):
    """The HTTP head that `data` begins with, or the kind of a stream's header, or nothing."""
    if data.startswith(b"GET "):
        return data.partition(b"\r\n\r\n")[0]
    if data.startswith(bytes([0x82, 0x80 + _HEADER_BYTES])):  # A masked WebSocket frame.
        data = bytes(byte ^ data[2 + at % 4] for at, byte in enumerate(data[6 : 6 + _HEADER_BYTES]))
    header = StreamHeader(*map(int.from_bytes, (data[:1], data[1:9], data[9:17])))
    return HeaderKind(header.kind).name.encode() if data.startswith(header.pack()) else b""


def names_of(request):
    """What its stream is called on the way up and on the way down, if it is a request."""
    return next((names for start, names in _REQUESTS.items() if re.match(start, request)), None)


class Fault:
    def __init__(self, action, after, times):
        self.action, self.after, self.times = action, after, times
        self.hits = 0
        """How many streams have reached it."""
        self.released = threading.Event()

    def release(self):
        """Let a stalled stream flow again."""
        self.released.set()


class _Flow:
    """One direction of one connection."""

    def __init__(self):
        self._due = 0.0
        self.begin(None)

    async def take(self, seconds):
        """Sleep for so long, less what earlier sleeps overran."""
        began, self._due = time.monotonic(), self._due + seconds
        await asyncio.sleep(max(self._due, 0))
        self._due -= time.monotonic() - began

    def begin(self, stream):
        self.stream = stream
        self.passed = collections.Counter()  # By fault.


class Relay:
    """Give callers `url` instead of the target's. Faults may be set from any thread.

    Without `upgrades` it is like a proxy that passes no upgrade but a WebSocket's.
    """

    def __init__(self, target=None, upgrades=False):
        self.target = target
        """A URL. It may be set later, for a node that is to advertise the relay."""
        self.requests = []
        """The head of each HTTP request, and the kind of each request on a stream."""
        self.refused = [] if upgrades else [_UPGRADE]
        """The relay hangs up on a request that matches one of these patterns."""
        self.frozen = False
        """While set, nothing passes and no connection ends."""
        self._faults = {}
        self._rates = {}
        self._connections = set()
        self._plugged = True
        self._thread = LoopThread()
        self._server = self._thread.call(asyncio.start_server(self._serve, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"
        self.url = f"http://{self.address}"
        self.claim = contextlib.ExitStack()
        """Close it to make the port look like another user's, to which peers speak only TLS."""
        self.claim.enter_context(listening_at(Address(*self._server.sockets[0].getsockname())))

    def stall(self, stream, after=0):
        """Stop reading until the fault is released."""
        return self._set(stream, Fault("stall", after, 1))

    def swallow(self, stream, after=0):
        """Drop all further bytes, but pass on the connection's end."""
        return self._set(stream, Fault("swallow", after, 1))

    def cut(self, stream, after=0, times=1):
        """Close the connection at both ends."""
        return self._set(stream, Fault("cut", after, times))

    def damage(self, stream, after, times=1):
        """Invert one byte."""
        return self._set(stream, Fault("damage", after, times))

    def throttle(self, stream, bytes_per_second):
        self._rates[stream] = bytes_per_second

    def unplug(self):
        """Close every connection, and each new one until `plug_in`."""
        self._plugged = False
        self._thread.call(self._close_connections())

    def plug_in(self):
        self._plugged = True

    def stop(self):
        self.claim.close()
        self._thread.soon(self._server.close)
        self.unplug()
        self._thread.stop()

    async def _close_connections(self):
        for task in self._connections:
            task.cancel()
        await asyncio.gather(*self._connections, return_exceptions=True)

    def _set(self, stream, fault):
        self._faults[stream] = fault
        return fault

    async def _serve(self, from_peer, to_peer):
        self._connections.add(asyncio.current_task())
        with contextlib.suppress(OSError, asyncio.CancelledError), contextlib.ExitStack() as ends:
            ends.callback(to_peer.close)
            if not self._plugged:
                return
            target = urlsplit(self.target)
            from_target, to_target = await asyncio.open_connection(target.hostname, target.port)
            ends.callback(to_target.close)
            up, down = _Flow(), _Flow()
            pumps = [
                asyncio.create_task(self._pump(from_peer, to_target, up, down)),
                asyncio.create_task(self._pump(from_target, to_peer, down)),
            ]
            for pump in pumps:
                ends.callback(pump.cancel)
            await asyncio.wait(pumps, return_when=asyncio.FIRST_COMPLETED)
            await self._thaw()

    async def _thaw(self):
        while self.frozen:
            await asyncio.sleep(0.005)

    async def _pump(self, reader, writer, flow, answers=None):
        with contextlib.suppress(OSError, RuntimeError):  # uvloop's error for a closed transport.
            while data := await reader.read(_THROTTLED_CHUNK if self._rates else _CHUNK):
                await self._thaw()
                if answers and (names := names_of(head := request_in(data))):
                    self.requests.append(head)
                    if any(re.search(refused, head) for refused in self.refused):
                        return
                    flow.begin(names[0])
                    answers.begin(names[1])
                if rate := self._rates.get(flow.stream):
                    await flow.take(len(data) / rate)
                writer.write(await self._apply_fault(flow, data, reader, writer))
                await writer.drain()

    async def _apply_fault(self, flow, data, reader, writer):
        """What is left to send of `data`."""
        fault = self._faults.get(flow.stream)
        if not fault or fault.hits == fault.times:
            return data
        position = fault.after - flow.passed[fault]
        flow.passed[fault] += len(data)
        if not 0 <= position < len(data):
            return data
        writer.write(data[:position])
        fault.hits += 1
        if fault.action == "damage":
            return bytes([data[position] ^ 0xFF]) + data[position + 1 :]
        if fault.action == "stall":
            while not fault.released.is_set():
                await asyncio.sleep(0.005)
            await self._thaw()
            return data[position:]
        while fault.action == "swallow" and await reader.read(_CHUNK):
            pass
        raise ConnectionAbortedError
