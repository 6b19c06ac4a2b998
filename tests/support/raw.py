"""A client that speaks the peers' protocol without gradnet's code, and so can speak it badly."""

import asyncio

import aiohttp
import msgpack

from gradnet.transport.home import local_token


def encode(kind, **fields):
    return msgpack.packb([kind, fields])


def contribute(size, **changes):
    """A contribution of one float32 vector to step 1. Without `data` its bytes are to follow."""
    layout = [[[], "", "float32", [size]]]
    fields = {"step": 1, "previous": "", "weight": 1.0, "layout": layout}
    return encode("Contribute", **fields | changes)


class RawPeer:
    """Use it with `async with`."""

    def __init__(self, url):
        self.url = url
        self.link = ""
        self.bearer = {"Authorization": f"Bearer {local_token()}"}

    async def __aenter__(self):
        self._session = aiohttp.ClientSession(self.url, headers=self.bearer)
        self._socket = await self._session.ws_connect("/v1/control")
        return self

    async def __aexit__(self, *exception):
        await self._socket.close()
        await self._session.close()

    async def join(self, name):
        await self.send(encode("Hello", name=name, from_step=None, version=1))
        self.link = (await self.expect("Welcome"))["link"]

    async def send(self, frame):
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

    async def request(self, method, path, data=None):
        """The status and the body."""
        headers = {"Gradnet-Link": self.link}
        async with self._session.request(method, path, data=data, headers=headers) as reply:
            return reply.status, await reply.read()

    async def upload(self, plan, data):
        return await self.request("POST", _path(plan, "contribution"), data)

    async def upload_truncated(self, plan, data, promised):
        """Send `data` as the start of `promised` bytes, and hang up."""
        host, port = self.url.removeprefix("http://").split(":")
        _, writer = await asyncio.open_connection(host, port)
        head = (
            f"POST {_path(plan, 'contribution')} HTTP/1.1\r\nHost: {host}\r\n"
            f"Authorization: {self.bearer['Authorization']}\r\n"
            f"Gradnet-Link: {self.link}\r\nContent-Length: {promised}\r\n\r\n"
        )
        writer.write(head.encode() + data)
        writer.close()
        await writer.wait_closed()

    async def download(self, plan):
        """Fetch the provisional result, and say so."""
        status, body = await self.request("GET", _path(plan, "result"))
        assert status == 200, body
        await self.send(encode("Downloaded", step=plan["step"], attempt=plan["attempt"]))
        return body


def _path(plan, what):
    return f"/v1/steps/{plan['step']}/attempts/{plan['attempt']}/{what}"
