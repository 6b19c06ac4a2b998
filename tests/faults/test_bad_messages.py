"""A client that breaks the protocol gets a clear error, and the run goes on."""

import asyncio

import msgpack
import numpy as np
import pytest

from tests.support.group import STREAMED, begin, full, handed_in
from tests.support.raw import RawPeer, contribute, encode
from tests.support.waiting import until_async

TWO = full(2, 9).tobytes()
LARGE = full(STREAMED, 3).tobytes()
HELLO = encode("Hello", name="raw", version=1)

BAD_GREETINGS = {
    "garbage": (b"\xc1\xff", "not valid msgpack"),
    "empty": (b"", "not valid msgpack"),
    "truncated": (HELLO[:-3], "not valid msgpack"),
    "text": ("hello", "not text"),
    "other version": (encode("Hello", name="raw", version=99), "version 99"),
    "no name": (encode("Hello", version=1), "name"),
    "no hello": (contribute(2, data=TWO), "Hello comes first"),
}
BAD_MESSAGES = {
    "no pair": (msgpack.packb({"kind": 1}), "expected [kind, fields]"),
    "unknown": (encode("Explode"), "unknown message 'Explode'"),
    "truncated": (contribute(2, data=TWO)[:-1], "not valid msgpack"),
    "two in a frame": (HELLO + HELLO, "not valid msgpack"),
    "second hello": (HELLO, "Hello is out of turn"),
    "the coordinator's": (encode("Awaited"), "Awaited is out of turn"),
    "future step": (contribute(2, data=TWO, step=7), "step 7 is out of turn"),
    "other history": (contribute(2, data=TWO, previous="beef"), "another result"),
    "negative weight": (contribute(2, data=TWO, weight=-1.0), "weight"),
    "nan weight": (contribute(2, data=TWO, weight=np.nan), "weight"),
    "short data": (contribute(2, data=TWO[:5]), "carries 5 bytes"),
    "too much inline": (contribute(STREAMED, data=LARGE), "a message may carry"),
    "no layout": (contribute(2, data=TWO, layout=None), "layout"),
    "integers": (contribute(2, data=TWO, layout=[[[], "", "int32", [2]]]), "float32"),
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


async def finish(call, raw, plan):
    """The raw client's contribution counts, once."""
    assert await raw.download(plan) == full(STREAMED, 2).tobytes()
    result = await call
    assert (result.contributors, result.weight) == (["a", "raw"], 2)
    assert (result.gradients == 2).all()


@pytest.mark.parametrize(
    ("member", "frame", "complaint"),
    [pytest.param(False, *case, id=f"first: {name}") for name, case in BAD_GREETINGS.items()]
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


async def test_a_client_that_never_says_hello_is_dismissed(coordinator):
    async with RawPeer(coordinator(heartbeat_timeout="100ms").url) as raw:
        assert "no Hello" in (await raw.expect("Dismissed"))["reason"]


async def test_a_duplicated_contribution_counts_once_and_a_stale_one_never(run):
    hub, a, raw = run
    await raw.join("raw")
    for value in (3, 100):
        await raw.send(contribute(2, data=full(2, value).tobytes()))
    assert "the first one stands" in (await raw.expect("Refused"))["reason"]
    assert list((await a.aggregate(full(2, 1))).gradients) == [2, 2]
    call = begin(a, full(2, 1))
    await handed_in(hub, "a", 2)
    await raw.send(contribute(2, data=TWO))
    await raw.send(encode("Leave"))
    assert list((await call).gradients) == [1, 1]


async def test_a_duplicated_upload_counts_once(planned):
    call, raw, plan = planned
    assert (await raw.upload(plan, LARGE))[0] == 204
    status, body = await raw.upload(plan, full(STREAMED, 100).tobytes())
    assert (status, b"a second upload" in body) == (409, True)
    await finish(call, raw, plan)


@pytest.mark.parametrize("changes", [{"step": 2}, {"attempt": 2}])
async def test_an_upload_out_of_turn_is_refused_and_disturbs_nothing(planned, changes):
    call, raw, plan = planned
    status, body = await raw.upload(plan | changes, LARGE)
    assert (status, b"not under way" in body) == (409, True)
    await raw.upload(plan, LARGE)
    await finish(call, raw, plan)


async def test_only_contributors_may_use_the_streams(planned):
    call, raw, plan = planned
    async with RawPeer(raw.url) as other:
        assert (await other.upload(plan, LARGE))[0] == 403
        assert (await other.request("GET", "/v1/results/1/1"))[0] == 403
        await other.join("other")
        status, body = await other.upload(plan, LARGE)
        assert (status, b"not a contributor" in body) == (409, True)
    await raw.upload(plan, LARGE)
    await finish(call, raw, plan)


async def chunked():
    yield LARGE


@pytest.mark.parametrize(
    "body", [lambda: LARGE[:-4], lambda: LARGE + TWO, chunked], ids=["short", "long", "unstated"]
)
async def test_an_upload_of_the_wrong_length_is_refused_and_may_be_sent_again(planned, body):
    call, raw, plan = planned
    status, answer = await raw.upload(plan, body())
    assert (status, f"not {len(LARGE)}" in answer.decode()) == (400, True)
    plan = await raw.expect("Plan")
    await raw.upload(plan, LARGE)
    await finish(call, raw, plan)


async def test_uploads_that_keep_ending_early_leave_nothing_in_the_result(planned):
    call, raw, plan = planned
    for answer in ("Plan", "Plan", "Refused"):
        await raw.upload_truncated(plan, LARGE[:200_000], len(LARGE))
        plan = await raw.expect(answer)
    assert "bytes short" in plan["reason"]
    assert ((await call).gradients == 1).all()


async def test_claiming_the_result_early_does_not_commit_a_partial_sum(run, planned):
    hub, (call, raw, plan) = run[0], planned
    await raw.send(encode("Downloaded", step=1, attempt=plan["attempt"]))
    await until_async(lambda: hub.stats()["waiting"]["peers"] == ["raw"])
    await asyncio.gather(raw.upload(plan, LARGE), call)
    assert ((await call).gradients == 2).all()
