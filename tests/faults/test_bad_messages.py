"""A client that breaks the protocol gets a clear error, and the run goes on."""

import aiohttp
import msgpack
import numpy as np
import pytest

from tests.support.group import STREAMED, begin, full
from tests.support.raw import RESULTS, RawPeer, contribute, encode, hello, is_refused
from tests.support.waiting import until_async

TWO = full(2, 9).tobytes()
LARGE = full(STREAMED, 3).tobytes()
HELLO = hello()
CHECK = bytes(8)

BAD_HELLOS = {
    "garbage": (b"\xc1\xff" + CHECK, "not valid msgpack"),
    "truncated": (HELLO[:-3], "not valid msgpack"),
    "other version": (hello(version=99), "version 99"),
    "no name": (hello(name=None), "name"),
    "no hello": (contribute(2, data=TWO), "Hello comes first"),
}
BAD_MESSAGES = {
    "no pair": (msgpack.packb({"check": CHECK}), "expected [kind, fields]"),
    "unknown": (encode("Explode"), "unknown message 'Explode'"),
    "truncated": (contribute(2, data=TWO)[:-1], "not valid msgpack"),
    "two in a frame": (HELLO + HELLO, "not valid msgpack"),
    "second hello": (HELLO, "Hello is out of turn"),
    "the coordinator's": (encode("CaughtUpAck"), "CaughtUpAck is out of turn"),
    "future step": (contribute(2, data=TWO, step=7), "step 7 is out of turn"),
    "other history": (contribute(2, data=TWO, previous="beef"), "another result"),
    "negative weight": (contribute(2, data=TWO, weight=-1.0), "weight"),
    "nan weight": (contribute(2, data=TWO, weight=np.nan), "weight"),
    "short data": (contribute(2, data=TWO[:5]), "carries 5 bytes"),
    "too much inline": (contribute(STREAMED, data=LARGE), "a message may carry"),
    "no layout": (contribute(2, data=TWO, layout=None), "layout"),
    "integers": (contribute(2, data=TWO, layout=[[[], "", "int32", [2]]]), "float32"),
    "no checksum": (encode("Downloaded", step=1, attempt=1), "checksum"),
    "absurd size": (contribute(2**50), "larger than the limit"),
}


@pytest.fixture
async def run(group):
    """A coordinator, its sound member `a`, and a raw client that has yet to say hello."""
    hub, a = await group("a", timeout="1h", heartbeat_timeout="1h")
    async with RawPeer(hub.url) as raw:
        yield hub, a, raw


@pytest.fixture
async def planned(run):
    """A streamed step is under way: the call of `a`, the raw client and its plan."""
    _, a, raw = run
    await raw.join("raw")
    call = begin(a, full(STREAMED, 1))
    await raw.send(contribute(STREAMED))
    return call, raw, await raw.expect("Plan")


async def finish(call, raw, plan, stream=None):
    """The raw client's contribution counts, once."""
    stream = stream or await raw.upload(plan, LARGE)
    assert await raw.download(plan, stream, len(LARGE)) == full(STREAMED, 2).tobytes()
    result = await call
    assert (result.contributors, result.weight) == (["a", "raw"], 2)
    assert (result.gradients == 2).all()


@pytest.mark.parametrize(
    ("member", "frame", "complaint"),
    [pytest.param(False, *case, id=f"first: {name}") for name, case in BAD_HELLOS.items()]
    + [pytest.param(True, *case, id=f"later: {name}") for name, case in BAD_MESSAGES.items()],
)
async def test_a_bad_message_dismisses_only_its_sender(run, member, frame, complaint):
    _, a, raw = run
    if member:
        await raw.join("raw")
    call = begin(a, full(2, 1))
    await raw.send(frame)
    assert complaint in (await raw.expect("Dismissed"))["reason"]
    assert await raw.is_hung_up_on()
    assert list((await call).gradients) == [1, 1]


@pytest.mark.parametrize("frame", [b"", "text", contribute(2, data=TWO), HELLO], ids=len)
async def test_a_frame_without_its_check_is_hung_up_on_and_never_used(run, frame, caplog):
    hub, _, raw = run
    await raw.join("raw")
    await raw.send_frame(frame)
    assert await raw.is_hung_up_on()
    assert (hub.stats()["lost_peers"], hub.get("/steps")) == (0, [])
    assert "raw lost its connection to a damaged message" in caplog.messages


async def test_a_client_that_never_says_hello_is_dismissed(coordinator):
    async with RawPeer(coordinator(heartbeat_timeout="100ms").url) as raw:
        assert "no Hello" in (await raw.expect("Dismissed"))["reason"]


async def test_a_duplicated_upload_counts_once(planned):
    call, raw, plan = planned
    first = await raw.upload(plan, LARGE)
    assert await is_refused(await raw.upload(plan, full(STREAMED, 100).tobytes()))
    await finish(call, raw, plan, first)


@pytest.mark.parametrize("changes", [{"step": 2}, {"attempt": 2}])
async def test_an_upload_out_of_turn_disturbs_nothing(planned, changes):
    call, raw, plan = planned
    await raw.upload(plan | changes, full(1000, 100).tobytes())
    await finish(call, raw, plan)


@pytest.mark.parametrize("kind", [0, 7, 8, 255])
async def test_a_request_of_no_known_kind_is_hung_up_on(planned, kind):
    call, raw, plan = planned
    assert await is_refused(await raw.stream(kind, 1, 1))
    await finish(call, raw, plan)


async def test_only_members_have_streams_and_only_contributors_upload(planned):
    call, raw, plan = planned
    async with RawPeer(raw.url) as other:
        with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
            await other.stream(RESULTS, 1, 1)
        await other.join("other")
        assert await is_refused(await other.upload(plan, LARGE))
    await finish(call, raw, plan)


@pytest.mark.parametrize("value", [3, np.nan, 3e38])
async def test_an_upload_that_fails_its_checksum_is_asked_for_again(planned, value):
    call, raw, plan = planned
    await raw.upload(plan, full(STREAMED, value).tobytes(), checksum=CHECK)
    await finish(call, raw, await raw.expect("Plan"))


async def test_uploads_that_keep_ending_early_leave_nothing_in_the_result(planned):
    call, raw, plan = planned
    for answer in ("Plan", "Plan", "Refused"):
        stream = await raw.upload(plan, LARGE, checksum=b"")
        await stream.close()
        plan = await raw.expect(answer)
    assert "bytes short" in plan["reason"]
    assert ((await call).gradients == 1).all()


async def test_claiming_the_result_early_does_not_commit_a_partial_sum(run, planned):
    hub, (call, raw, plan) = run[0], planned
    await raw.send(encode("Downloaded", step=1, attempt=plan["attempt"], checksum=0))
    await until_async(lambda: hub.stats()["waiting"]["peers"] == ["raw"])
    await raw.upload(plan, LARGE)
    assert ((await call).gradients == 2).all()
