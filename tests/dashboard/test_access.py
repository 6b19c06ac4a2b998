"""The page with a token, and behind a proxy."""

import re
import urllib.error
import urllib.request

import pytest
from playwright.async_api import expect

from tests.dashboard.support import column, log_in, tile
from tests.security.authority import Authority
from tests.security.proxies import Nginx
from tests.support import http
from tests.support.group import full

TOKEN, MONITOR = "a-secret-of-this-run", "only-good-to-watch"


async def test_a_stranger_gets_401_and_a_page_that_tells_nothing(group, coordinator):
    hub, peer = await group(["secret-name"], token=TOKEN)
    await peer.aggregate(full(2, 1))
    status, idle = http.request(coordinator().url)
    assert status == 200
    assert http.request(hub.url, TOKEN) == (200, idle)
    with pytest.raises(urllib.error.HTTPError) as caught:
        urllib.request.build_opener(urllib.request.ProxyHandler({})).open(hub.url)
    with caught.value as refusal:
        assert (refusal.status, refusal.read()) == (401, idle)
        assert refusal.headers["WWW-Authenticate"] == "Bearer"
        assert refusal.headers.get_all("Content-Type") == ["text/html; charset=utf-8"]
        policy = refusal.headers["Content-Security-Policy"]
    assert "default-src 'none'" in policy
    assert "unsafe" not in policy


async def test_the_page_takes_an_invitation_for_the_token(group, page):
    hub, _ = await group("a", advertise="127.0.0.1")
    await page.goto(hub.server.local_url)
    await log_in(page, f"invitation {hub.server.invitation.text()}")
    await expect(column(page, 1)).to_have_text(["a"])


async def test_the_page_asks_for_the_token_and_keeps_it_for_the_tab(group, page):
    hub, _ = await group("a", token=TOKEN, monitor_token=MONITOR)
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(hub.url)
    await log_in(page, "wrong")
    await expect(page.locator("#refusal")).to_contain_text("refused")
    await log_in(page, "pass wörd")
    await expect(page.locator("#refusal")).to_contain_text("printable ASCII")
    await expect(page.locator("main")).to_be_hidden()

    await log_in(page, f" {MONITOR} ")
    await expect(column(page, 1)).to_have_text(["a"])
    await page.reload()
    await expect(column(page, 1)).to_have_text(["a"])
    assert await page.context.storage_state() == {"cookies": [], "origins": []}
    asked = {re.sub(r"=\d+$", "", url.removeprefix(hub.url)) for url in [*urls, page.url]}
    routes = {"/", "/stats", "/peers", "/history", "/history?last", "/events"}
    assert asked - {"/events?after"} == routes

    await page.get_by_role("button", name="Forget the token").click()
    await expect(page.locator("main")).to_be_hidden()
    await page.reload()
    await log_in(page, TOKEN)
    await expect(column(page, 1)).to_have_text(["a"])

    hub.stop()
    await group([], listen=str(hub.server.address), token="a-new-token")
    await expect(page.locator("#refusal")).to_contain_text("refused")


async def test_it_works_behind_nginx_under_a_prefix(group, page, stopped_later, tmp_path):
    hub, peer = await group("a", token=TOKEN, monitor_token=MONITOR)
    nginx = stopped_later(Nginx(tmp_path, hub.url, Authority(tmp_path / "ca").issue()))
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    await page.goto(nginx.url)
    await log_in(page, MONITOR)
    await expect(tile(page, "Steps")).to_have_text("0")
    await peer.aggregate(full(2, 1))
    await expect(tile(page, "Steps")).to_have_text("1")
    assert [url for url in urls if not url.startswith(nginx.url)] == []
    await peer.close()
    hub.stop()
    await expect(page.locator("#outage")).to_contain_text("HTTP 502")
