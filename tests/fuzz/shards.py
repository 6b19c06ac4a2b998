"""Bulk traffic: a stream's handshake and requests, plans, orders, and the stream of results."""

import asyncio
import contextlib
import io
from dataclasses import replace
from functools import cache
from types import SimpleNamespace

import msgpack
import numpy as np
from xxhash import xxh3_64_digest

from gradnet.errors import OutOfStepError, ProtocolError
from gradnet.peer.exchange import Exchanger
from gradnet.peer.result import make_result
from gradnet.protocol import messages as m
from gradnet.protocol.fields import Share
from gradnet.reducer.remote import RemoteReducer
from gradnet.settings.values import Address
from gradnet.tensors.framing import framing_of
from gradnet.tensors.packing import Packed
from gradnet.tensors.rules import Rule
from gradnet.tensors.tree import NonGradient
from gradnet.transport import routes
from gradnet.transport.headers import HeaderKind, StreamHeader
from gradnet.transport.named_tasks import NamedTasks
from gradnet.transport.requests import Requests
from gradnet.transport.serving import serve_requests
from gradnet.transport.stream import STREAM_ERRORS, Stream
from gradnet.transport.tcp import DialAddress, _upgrade, head
from tests.fuzz.inputs import items_in, message_in, plain
from tests.protocol.test_wire import COMMIT

COMPRESSIONS = ("none", "bf16", "fp16", "int8", "int4", "topk:0.1", "topk:1.0")
GRADIENT, _ = Packed.from_tree(
    {"w": np.ones(9000, np.float32), "h": np.ones(3, np.float16), "b": NonGradient(np.ones(2))}
)
LAYOUT = GRADIENT.layout


class _Stream(Stream):
    """It gives `data`, then `nbytes` of `filling` with their checksum, and then ends."""

    closed = False

    def __init__(self, data, filling=b"", nbytes=0):
        more = repeated(filling, nbytes).tobytes()
        self._bytes = io.BytesIO(data + more + (xxh3_64_digest(more) if more else b""))

    async def read_into(self, view):
        return self._bytes.readinto(view[:5000])

    async def write(self, *pieces):
        pass

    def abort(self):
        self.closed = True


def repeated(filling, nbytes):
    return np.resize(np.frombuffer(filling, np.uint8), nbytes)


@cache
def _loop():
    return asyncio.new_event_loop()


def _run(work, *allowed):
    with contextlib.suppress(*allowed), np.errstate(all="ignore"):
        _loop().run_until_complete(work)


def handshake_seeds():
    answers = ("HTTP/1.1 101 Switching Protocols", "HTTP/1.0 403 Forbidden", "SSH-2.0")
    return [head(first, {routes.PROOF_HEADER: "proof"}) for first in answers]


def handshake(data):
    """Nothing passes without the proof."""

    async def dial():
        await _upgrade(_Stream(data), DialAddress(Address("127.0.0.1", 1), None, {}, "proof"))
        assert b"proof" in data

    _run(dial(), OSError, ProtocolError)


def reducer_seeds():
    mean = Rule((1.0, 0.5, 0.0), 1.5)
    rules = mean, Rule((1.0, 1.0, 1.0), 3.0, mean, trim=1, scales=(1.0, 0.5, 0.0), measured=True)
    orders = [
        m.Assign(1, 1, LAYOUT, Share(3, 0, 2), (1, 2, 4), rule, compression)
        for compression in COMPRESSIONS
        for rule in rules
    ]
    return [
        msgpack.packb([plain(order), StreamHeader(HeaderKind.EXCHANGE, 1, 1).pack(), b"\1\2\3\x3c"])
        for order in orders
    ]


def reducer(data):
    """An order, and then each contributor's stream. What the reducer reports can be read."""

    async def serve(order, header, filling):
        remote = RemoteReducer(None, lambda report: message_in(plain(report)), NamedTasks(print))
        remote.receive(order)
        size = remote._reducer.pipeline.size
        streams = {node: _Stream(header, filling, size) for node in order.contributors[:9]}
        handlers = {HeaderKind.EXCHANGE: remote._exchange}
        tasks = [
            asyncio.create_task(serve_requests(p, handlers, key)) for key, p in streams.items()
        ]
        for _ in range(20):  # After a failure the streams stand still, by design.
            await asyncio.sleep(0)
        remote._reducer.report_progress(1.0)
        remote.receive(m.Unassign(order.step, order.attempt))
        await asyncio.gather(*tasks)

    match items_in(data):
        case [raw, bytes(header), bytes(filling)] if order := _valid(raw, m.Assign):
            _run(_unless_refused(serve(order, header, filling), "Assign"))


def plan_seeds():
    shares = (Share(1, 0, 1, 4096, 1024), Share(2, 1, 2))
    plans = [m.Plan(1, 1, LAYOUT, shares, compression, 0.5) for compression in COMPRESSIONS]
    return [msgpack.packb([plain(plan), b"\1\2\3\x3c"]) for plan in plans]


def plan(data):
    """A plan, and the bytes that its reducers send back."""

    async def follow(order, filling):
        requests = _requests(lambda: _Stream(b"", filling, order.layout.nbytes * 2))
        exchanger = Exchanger(requests, SimpleNamespace(own_stream=lambda *_: None))
        await exchanger.run(order, GRADIENT, lambda *_: None)

    match items_in(data):
        case [raw, bytes(filling)] if order := _valid(raw, m.Plan):
            _run(follow(order, filling), ProtocolError)


def results_seeds():
    seeds, done = [], StreamHeader(HeaderKind.DONE).pack()
    for compression in COMPRESSIONS:
        framing = framing_of(LAYOUT, compression)
        checksum = framing.checksum(np.zeros(framing.nbytes, np.uint8), framing.blocks)
        commit = replace(COMMIT, layout=LAYOUT, compression=compression, checksum=checksum)
        skipped = replace(commit, step=2, skipped=True, checksum=0)
        seeds.append(msgpack.packb([plain(commit), framing.nbytes, plain(skipped), done]))
    return seeds


def results(data):
    """The body is a list's items: bytes as they are, a number of zeros, or a framed message."""

    async def fetch():
        content, number = b"", 0
        for item in items_in(data)[:10]:
            if isinstance(item, list):
                _valid(item, m.Commit, strict=True)  # A node would trust a far larger layout.
                body = msgpack.packb([item[0], item[1] | {"check": bytes(8)}])[:-8]
                item = StreamHeader(HeaderKind.RESULT, len(body) + 8).pack() + body
                item, number = item + xxh3_64_digest(body, number), number + 1
            if isinstance(item, bytes | int):
                content += item if isinstance(item, bytes) else bytes(item % 2**20)
        deliveries = _requests(lambda: _Stream(content)).fetch(range(1, 3), bool)
        async with contextlib.aclosing(deliveries):
            async for delivery in deliveries:
                make_result(delivery, False, None)

    _run(fetch(), OutOfStepError, *STREAM_ERRORS)


def _requests(dial):
    requests = Requests(SimpleNamespace(config=SimpleNamespace(coordinator="")))
    requests.pool = SimpleNamespace(timeout=None, request=lambda *_: contextlib.nullcontext(dial()))
    return requests


def _valid(raw, kind, strict=False):
    with contextlib.suppress(*() if strict else (ProtocolError,)):
        return message if isinstance(message := message_in(raw), kind) else None


async def _unless_refused(work, kind):
    """Any other `ProtocolError` is about what the node itself has said."""
    try:
        await work
    except ProtocolError as error:
        if not str(error).startswith(f"malformed {kind}"):
            raise
