"""A client that speaks the peers' protocol without gradnet's code, and so can speak it badly."""

import contextlib
import itertools
import struct

import aiohttp
import msgpack
from xxhash import xxh3_64_digest, xxh3_64_intdigest

from gradnet.transport.user_folder import local_token

VERSION = 2
EXCHANGE, RESULTS, TAKE_STATE = 2, 4, 6
_BLOCK = 32 * 1024
_PIECE = 32 * 1024


def encode(kind, **fields):
    """Its last eight bytes are room for the check, which `RawPeer.send` fills in."""
    return msgpack.packb([kind, fields | {"check": bytes(8)}])


def hello(name="raw", **fields):
    return encode("Hello", **{"name": name, "version": VERSION} | fields)


def header(kind, first=0, second=0):
    """What a request on a stream begins with."""
    fields = struct.pack("!BQQ", kind, first, second)
    return fields + xxh3_64_digest(fields)


def checksum_of(result):
    starts = range(0, len(result), _BLOCK)
    return sum(xxh3_64_intdigest(result[at : at + _BLOCK], at) for at in starts) % 2**64


def contribute(size, **changes):
    """A contribution of one float32 vector to step 1. Without `data` its bytes are to follow."""
    layout = [[[], "", "float32", [size]]]
    fields = {"step": 1, "previous": "", "weight": 1.0, "layout": layout}
    return encode("Contribute", **fields | changes)


class RawPeer:
    """Use it with `async with`."""

    def __init__(self, url):
        self.url = url
        self.channel_id = ""
        self.bearer = {"Authorization": f"Bearer {local_token()}"}
        self._streams = []  # Else one that its test has no use for would close.
        self._numbers = itertools.count()

    async def __aenter__(self):
        self._session = aiohttp.ClientSession(self.url, headers=self.bearer)
        self._socket = await self._session.ws_connect("/v1/control")
        return self

    async def __aexit__(self, *exception):
        await self._socket.close()
        await self._session.close()

    async def join(self, name):
        await self.send(hello(name))
        self.channel_id = (await self.expect("Welcome"))["channel_id"]

    async def send(self, message):
        """Its last eight bytes give way to a check, so the coordinator takes it as meant."""
        body = message[:-8]
        sealed = body + xxh3_64_digest(body, next(self._numbers))
        if len(sealed) <= _PIECE:
            return await self.send_frame(sealed)
        starts = range(0, len(sealed), _PIECE)
        for at in starts:
            await self.send_frame(bytes([0xC1, at == starts[-1]]) + sealed[at : at + _PIECE])
        return None

    async def send_frame(self, frame):
        await (self._socket.send_str if isinstance(frame, str) else self._socket.send_bytes)(frame)

    async def expect(self, kind):
        """The fields of the next message, which must be a `kind`. Notices are passed over."""
        while True:
            found, fields = msgpack.unpackb(await self._socket.receive_bytes())
            if found not in ("Notice", "Heartbeat"):
                assert found == kind, (found, fields)
                return fields

    async def is_hung_up_on(self):
        return (await self._socket.receive()).type is not aiohttp.WSMsgType.BINARY

    async def stream(self, *request):
        """A new stream, in a WebSocket, on which that request has been made."""
        socket = await self._session.ws_connect(
            "/v1/stream", headers={"Gradnet-Channel": self.channel_id}
        )
        self._streams.append(socket)
        await socket.send_bytes(header(*request))
        return socket

    async def upload(self, plan, data, checksum=None):
        """Send a share and its checksum. Returns the stream, on which the result comes."""
        socket = await self.stream(EXCHANGE, plan["step"], plan["attempt"])
        data += xxh3_64_digest(data) if checksum is None else checksum
        with contextlib.suppress(OSError):
            for at in range(0, len(data), _PIECE):
                await socket.send_bytes(data[at : at + _PIECE])
        return socket

    async def exchange(self, plan, data):
        """Upload a whole gradient, take its provisional result, and say so."""
        return await self.download(plan, await self.upload(plan, data), len(data))

    async def download(self, plan, socket, nbytes):
        result = b""
        while len(result) < nbytes:
            result += await socket.receive_bytes()
        key = {"step": plan["step"], "attempt": plan["attempt"]}
        await self.send(encode("Downloaded", **key, checksum=checksum_of(result)))
        return result


async def is_refused(socket):
    """Whether a stream ends without a byte."""
    return (await socket.receive()).type is not aiohttp.WSMsgType.BINARY
