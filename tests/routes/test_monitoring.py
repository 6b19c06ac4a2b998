"""The coordinator's JSON routes."""

import time

import numpy as np
import pytest

import gradnet
from tests.support import http
from tests.support.group import begin, full, handed_in, step


def test_an_idle_coordinator_answers_on_every_route(coordinator):
    hub = coordinator(timeout="2m")
    assert hub.get("/healthz") == {"status": "ok"}
    assert hub.get("/peers") == hub.get("/steps") == []
    stats = hub.stats()
    assert gradnet.BackwardPassStats(**stats).total_steps == 0
    assert (stats["state"], stats["waiting"], stats["config"]["timeout"]) == ("idle", None, 120)


async def test_stats_tell_the_last_step_and_count_its_bytes_once(group, size):
    hub, *peers = await group("ab")
    result, _ = await step(peers, [full(size, 1)] * 2, [2, 3])
    expected = {"bytes_received": 2 * 4 * size, "total_gradient_bytes": 0, "total_weight": 5}
    expected |= {"step": 1, "digest": result.digest, "grad_norm": result.grad_norm}
    assert expected.items() <= hub.stats().items()


async def test_an_open_step_says_for_whom_it_waits(group):
    hub, a, *others = await group("abc")
    call = begin(a, full(10, 1), weight=4)
    await handed_in(hub, "a")
    stats, record = hub.stats(), hub.get("/steps/1")
    assert stats["total_gradient_bytes"] == 40
    assert (stats["waiting"]["step"], stats["waiting"]["peers"]) == (1, ["b", "c"])
    assert stats["waiting"]["reason"] == "waiting for b, c to hand in"
    assert (record["status"], record["committed"], record["digest"]) == ("pending", False, None)
    assert [peer["status"] for peer in record["peers"].values()] == ["received"] + ["pending"] * 2
    await step(others, [full(10, 1)] * 2)
    await call
    assert hub.stats()["waiting"] is None


async def test_a_record_has_weights_timings_norms_and_the_digest(group, size):
    hub, a, b = await group("ab", gradient_clipping=1)
    gradients = {"layer": {"w": full(size, 2), "b": np.array([3.0, 4.0])}, "unused": None}
    call = begin(a, gradients, weight=2, scalars={"loss": 0.5})
    result = await b.aggregate(gradients, weight=6)
    await call
    record = hub.get("/steps/1")
    assert hub.get("/steps") == [record | {"layer_norms": {}}]
    expected = {"step": 1, "status": "completed", "committed": True, "attempts": 1, "weight": 8}
    expected |= {"digest": result.digest, "scalars": {"loss": 0.5}}
    assert expected.items() <= record.items()
    assert record["layer_norms"] == pytest.approx({"layer.w": 2 * size**0.5, "layer.b": 5})
    assert record["grad_norm"] == pytest.approx((4 * size + 25) ** 0.5)
    assert record["opened_at"] == pytest.approx(time.time(), abs=120)
    for peer, weight in zip(record["peers"].values(), [2, 6], strict=True):
        assert (peer["status"], peer["weight"]) == ("aggregated", weight)
        assert 0 <= peer["handed_in_after"] <= peer["received_after"] <= record["seconds"]


async def test_peers_lists_members_and_those_that_left(group):
    hub, b, a = await group("ba")
    await step([a, b], [full(2, 1), full(2, np.nan)])
    await a.close()
    keys = ["name", "state", "address", "contributions", "failures", "last_step"]
    assert [[peer[key] for key in keys] for peer in hub.get("/peers")] == [
        ["a", "left", "127.0.0.1", 1, 0, 1],
        ["b", "active", "127.0.0.1", 0, 1, None],
    ]


async def test_records_are_bounded_and_counters_are_not(group):
    hub, a = await group("a", retain_steps=3)
    for _ in range(5):
        await a.aggregate(full(2, 1))
    for query, steps in [("", [3, 4, 5]), ("?limit=2", [4, 5]), ("?limit=0", [])]:
        assert [record["step"] for record in hub.get("/steps" + query)] == steps
    assert hub.stats()["total_steps"] == 5
    status, body = http.request(hub.url + "/steps/2")
    assert (status, body) == (404, {"error": "step 2 is no longer kept (retain_steps)"})


async def test_a_norm_beyond_the_largest_float_is_null(group):
    hub, a = await group("a")
    await a.aggregate(np.full(4, 1.5e308))
    assert hub.stats()["grad_norm"] is hub.get("/steps/1")["grad_norm"] is None


@pytest.mark.parametrize(
    ("path", "status", "complaint"),
    [
        ("/steps/1", 404, "step 1 has not opened"),
        ("/steps/first", 400, "whole number"),
        ("/steps/-1", 400, "whole number"),
        ("/steps/" + "9" * 5000, 400, "whole number"),
        ("/steps?limit=all", 400, "limit must be a whole number"),
        ("/history?last=-1", 400, "last must be a whole number"),
        ("/events?after=1.5", 400, "after must be a whole number"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_bad_request_gets_its_reason_as_json(coordinator, path, status, complaint):
    answer = http.request(coordinator().url + path)
    assert answer[0] == status
    assert complaint in answer[1]["error"]


def test_a_request_that_fits_no_route_is_refused(coordinator):
    url = coordinator().url
    requests = [("GET", "/stat"), ("POST", "/stats"), ("GET", "/v1/control")]
    statuses = [http.request(url + path, method=method)[0] for method, path in requests]
    assert statuses == [404, 405, 401]
