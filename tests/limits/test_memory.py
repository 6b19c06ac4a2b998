"""Messages that are made to cost the coordinator much, while its memory is capped."""

import asyncio
import sys

import msgpack
import psutil
import pytest

import gradnet
from tests.support.group import STREAMED, begin, full
from tests.support.processes import Daemon
from tests.support.raw import RawPeer, contribute, encode, hello

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it caps memory with prlimit")

ROOM = 512 * 2**20
"""Beyond what the idle coordinator has mapped."""
SECONDS = 30
MANY = 100_000


def with_raw(message, raw):
    return message.replace(msgpack.packb("HERE"), raw)


def lists(count, item):
    return b"\xdd" + count.to_bytes(4) + item * count


def commit(**changes):
    fields = dict.fromkeys(("weight", "grad_norm", "scale"), 1.0)
    fields |= {"step": 9, "attempt": 1, "contributors": ["raw"], "skipped": False, "checksum": 0}
    fields |= {"previous": "", "digest": "d", "scalars": {}, "layout": [[[], "", "float32", [2]]]}
    return fields | changes


HELLOS = {
    "long name": (lambda: hello(name="n" * 2**20), "1 to 128 printable characters"),
    "long profile": (lambda: hello(profile=bytes(2**22 + 1)), "profile"),
    "terabyte in a commit": (
        lambda: hello(commit=commit(layout=[[[], "", "float32", [2**38]]], compression="int8")),
        "max_gradient_bytes",
    ),
    "short commit": (lambda: hello(commit=commit(data=b"123")), "carries 3 bytes"),
    "endless epoch": (lambda: hello(position=[1, "d", [[9, 0], [[0, 2**60]]]]), "one epoch"),
    "last step": (lambda: hello(from_step=2**63 - 1), "further than any run"),
}
MESSAGES = {
    "long": (lambda: bytes(33 * 2**20), "max_message_bytes"),
    "empty lists": (lambda: lists(300, lists(MANY, b"\x90")), "max_tensors"),
    "empty maps": (lambda: lists(300, lists(MANY, b"\x80")), "max_tensors"),
    "as many lists as may be": (
        lambda: lists(20, lists(MANY, b"\x90"))[:-1] + b"\xc4\x08" + bytes(8),
        "[kind, fields]",
    ),
    "promised lists": (lambda: (b"\xdd" + MANY.to_bytes(4)) * 1000 + bytes(MANY), "max_tensors"),
    "promised lists, short": (lambda: b"\xdc\x1f\x00" * 2700, "nested too deep"),
    "nested": (lambda: b"\x91" * MANY + b"\xc4\x08" + bytes(8), "nested too deep"),
    "tensors": (
        lambda: contribute(0, layout=[[[n], "l", None, []] for n in range(MANY + 1)]),
        "max_tensors",
    ),
    "terabyte": (lambda: contribute(2**38), "max_gradient_bytes"),
    "long key": (lambda: contribute(0, layout=[[["k" * 2**20], "d", None, []]]), "536 characters"),
    "bad tensors": (
        lambda: with_raw(contribute(0, layout="HERE"), lists(MANY, lists(19, b"\xc0"))),
        "malformed Contribute",
    ),
    "bad findings": (
        lambda: with_raw(encode("Probed", findings="HERE"), lists(MANY, lists(19, b"\x90"))),
        "malformed Probed",
    ),
    "bad norms": (
        lambda: with_raw(encode("ShareReduced", norms="HERE"), lists(MANY, lists(19, b"\x90"))),
        "malformed ShareReduced",
    ),
    "scalars": (lambda: contribute(2, scalars=dict.fromkeys(map(str, range(MANY)))), "bad values"),
    "leases": (lambda: contribute(2, leases=[[0, 1]] * (MANY + 1)), "the limit is 100000"),
    "note": (lambda: contribute(2, note=bytes(32 * 2**20)), "max_message_bytes"),
    "sketch": (lambda: contribute(2, sketch=[0, 0, bytes(32 * 2**20)]), "max_message_bytes"),
}


def capped(**settings):
    hub = Daemon(timeout="1h", heartbeat_timeout="1h", **settings)
    assert hub.url
    process = psutil.Process(hub.pid)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + ROOM,) * 2)
    return hub


@pytest.fixture(scope="module")
def hub():
    hub = capped()
    yield hub
    hub.stop()


@pytest.mark.parametrize("name", [*HELLOS, *MESSAGES])
async def test_a_costly_message_is_refused_and_the_run_goes_on(hub, name):
    make, complaint = (HELLOS | MESSAGES)[name]
    async with gradnet.connect_async(hub.url, name="a") as a, RawPeer(hub.url) as raw:
        if name in MESSAGES:
            await raw.join("raw")
        call = begin(a, full(STREAMED, 1))
        async with asyncio.timeout(SECONDS):
            await raw.send(make())
            assert complaint in (await raw.expect("Dismissed"))["reason"]
            assert ((await call).gradients == 1).all()
    assert "Traceback" not in hub.output


async def test_the_largest_gradient_that_may_be_claimed_is_refused_for_want_of_memory(
    stopped_later,
):
    hub = stopped_later(capped())
    async with RawPeer(hub.url) as raw, asyncio.timeout(SECONDS):
        await raw.join("raw")
        for number in range(10):  # More than the framings that are cached.
            await raw.send(contribute(2**34 - number))
            plan = await raw.expect("Plan")
            await raw.upload(plan, bytes(2**21))
            assert "no memory" in (await raw.expect("Refused"))["reason"]
    async with gradnet.connect_async(hub.url) as a:
        assert ((await a.aggregate(full(STREAMED, 1))).gradients == 1).all()
