"""Who may use which route, and where secrets never go."""

import asyncio
import json
import re
from functools import partial

import aiohttp
import pytest

import gradnet
from gradnet.settings.models import CoordinatorConfig, PeerConfig
from gradnet.transport.server import Server
from tests.sharded.site import GRADIENTS
from tests.sharded.test_reachability import tickets
from tests.support import http
from tests.support.group import STREAMED
from tests.support.raw import RawPeer, contribute, is_refused

TOKEN, MONITOR, WRONG = "a-secret-of-this-run", "only-good-to-watch", "a-secret-of-this-ruN"


request = partial(asyncio.to_thread, http.request)


async def status_of(url, token=None, **headers):
    return (await request(url, token, headers=headers))[0]


async def test_every_route_of_every_kind_of_node_checks_credentials(site, monkeypatch):
    servers, start = [], Server.start
    monkeypatch.setattr(Server, "start", lambda self, r: servers.append(self) or start(self, r))
    site = await site(token=TOKEN, monitor_token=MONITOR)
    await site.peer("a", listen=None)
    site.options["monitor_token"] = MONITOR
    nodes = [await site.wired(site.peer, "b"), await site.wired(site.reducer, "r")]
    await site.step()
    walked = []
    for server, node in zip(servers, [None, *nodes], strict=True):
        tokens = {"wrong": WRONG, "prefix": TOKEN[:-1], "monitor": MONITOR, "token": TOKEN}
        credentials = {kind: {"Authorization": f"Bearer {each}"} for kind, each in tokens.items()}
        credentials["none"] = {}
        credentials["ticket"] = {"Gradnet-Ticket": tickets((node or nodes[0]).front)[0]}
        for route in server.app.router.routes():
            path = re.sub(r"{\w+}", "1", route.resource.canonical)
            if path in ("/healthz", "/v1/proof"):
                expected = set(credentials)
            elif path.startswith("/v1/"):
                expected = {"ticket" if node else "token"}
            else:
                expected = {"monitor", "token"}
                assert route.method in ("GET", "HEAD")
            let_in, url = set(), f"{server.url}{path}?token={TOKEN}"
            for kind, headers in credentials.items():
                answer = await request(url, method=route.method, headers=headers)
                # Past the coordinator's guard, a route of the protocol asks for a channel id.
                if answer[0] not in (401, 403) or (not node and "no member" in str(answer[1])):
                    let_in.add(kind)
                assert answer[0] < 500
            assert let_in == expected, (server.url, route)
            walked.append((node, path))
        assert await status_of(server.url + "/no/such/route") == 401
    assert len(walked) > 20
    assert {"/", "/metrics", "/openapi.json"} <= {path for node, path in walked if not node}
    await site.step()


@pytest.mark.parametrize(
    ("token", "complaint"),
    [(None, "needs a token"), (WRONG, "refused the token"), (MONITOR, "only for monitoring")],
)
async def test_a_peer_is_told_at_once_what_its_token_lacks(site, token, complaint):
    site = await site(token=TOKEN, monitor_token=MONITOR)
    with pytest.raises(gradnet.AuthenticationError, match=complaint):
        await site.peer("a", token=token, connect_timeout="1h")


async def test_no_token_shows_in_logs_stats_urls_errors_or_reprs(site, caplog):
    site = await site(token=TOKEN, monitor_token=MONITOR)
    proxy = site.relay(site.hub.url, upgrades=False)
    nodes = [*await site.join("ab", url=proxy.url), await site.reducer()]
    await site.step()
    shown = [site.hub.get(path) for path in ("/stats", "/peers", "/steps")]
    shown += [await site.stats_of(node) for node in nodes]
    shown += [head.partition(b"\r\n")[0] for head in proxy.requests]
    shown += [nodes, CoordinatorConfig(token=TOKEN, monitor_token=MONITOR), PeerConfig(token=TOKEN)]
    address = site.hub.server.address
    for mistake in (
        {"token": WRONG},
        {"token": MONITOR},
        {"token": f"{TOKEN} \n."},
        {"tokn": TOKEN},
        {"url": f"http://{address}/nothing"},
        {"url": f"http://ann:{TOKEN}@{address}"},
        {"url": f"http://{address}/?token={TOKEN}"},
    ):
        with pytest.raises(gradnet.GradnetError) as caught:
            await site.peer("c", **mistake)
        shown += [caught.value, caught.value.__cause__]
    for malformed in (f"Authorization : Bearer {TOKEN}", f"Authorization: Bearer {TOKEN}\0"):
        reader, writer = await asyncio.open_connection(*address)
        writer.write(f"GET /stats HTTP/1.1\r\nHost: x\r\n{malformed}\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        writer.close()
    text = json.dumps(shown, default=repr) + caplog.text
    assert not [secret for secret in (TOKEN[:-1], MONITOR) if secret in text]


async def test_a_peer_can_neither_speak_for_another_nor_take_its_streams(coordinator):
    hub, data = coordinator(), GRADIENTS[0].tobytes()
    async with RawPeer(hub.url) as a, RawPeer(hub.url) as b:
        await a.join("a")
        await a.send(contribute(STREAMED))
        plan = await a.expect("Plan")
        await b.join("b")
        assert a.channel_id not in str([hub.get(path) for path in ("/stats", "/peers", "/steps")])
        assert await is_refused(await b.upload(plan, data))
        for b.channel_id in ("a", a.channel_id[:-1], ""):
            with pytest.raises(aiohttp.WSServerHandshakeError, match="403"):
                await b.upload(plan, data)
        assert await a.exchange(plan, data) == data
        assert list((await a.expect("Commit"))["contributors"]) == ["a"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({}, 200),
        ({"Host": "localhost:7700", "Origin": "http://localhost:7700"}, 200),
        ({"Host": "[::1]:7700"}, 200),
        ({"Origin": "https://evil.test"}, 403),
        ({"Origin": "null"}, 403),
        ({"Host": "localhost:7700", "Origin": "http://localhost:8000"}, 403),
        ({"Host": "evil.test:7700"}, 403),
        ({"Host": "evil.test:7700", "Origin": "http://evil.test:7700"}, 403),
        ({"Host": "127.0.0.1.evil.test"}, 403),
        ({"Host": "localhost.evil.test"}, 403),
        ({"Host": "[::1"}, 403),
    ],
)
async def test_a_page_from_elsewhere_cannot_use_a_node_without_a_token(site, headers, status):
    site = await site()
    for url in (site.hub.url, (await site.peer("a")).listen_url):
        assert await status_of(url + "/stats", **headers) == status
    assert await status_of(site.hub.url + "/", **headers) == status
    assert (await status_of(site.hub.url + "/v1/control", **headers) == 403) == (status == 403)


async def test_with_a_token_a_node_answers_to_any_name(coordinator):
    assert await status_of(coordinator(token=TOKEN).url + "/stats", TOKEN, Host="hub.test") == 200


@pytest.mark.parametrize(("insecure", "status"), [(False, 403), (True, 200)])
async def test_a_forwarded_request_needs_a_token_or_insecure(coordinator, insecure, status):
    url = coordinator(insecure=insecure).url + "/stats"
    assert await status_of(url, **{"X-Forwarded-For": "192.0.2.1"}) == status


async def test_a_request_has_at_most_40_headers_of_4_kib(coordinator):
    url = coordinator().url + "/healthz"
    for count, length, status in [(30, 1, 200), (41, 1, 400), (1, 4000, 200), (1, 4097, 400)]:
        assert await status_of(url, **{f"X-{n}": "v" * length for n in range(count)}) == status
