"""Peers whose only way out is a forward proxy, named by the environment."""

import socket

import pytest

import gradnet
from gradnet.transport.proxies import proxy_for
from tests.security.proxies import Tinyproxy
from tests.support.waiting import until_async

PASSWORD = "pass-of-the-proxy"


@pytest.fixture
def proxy(stopped_later, tmp_path):
    return lambda *lines: stopped_later(Tinyproxy(tmp_path, *lines))


@pytest.mark.parametrize("login", ["", f"ann:{PASSWORD}@"], ids=["open", "password"])
async def test_a_run_goes_through_https_proxy(either_loop, proxy, pinned, monkeypatch, login):
    through, site = proxy(*[f"BasicAuth ann {PASSWORD}"] * bool(login)), await pinned()
    monkeypatch.setenv("HTTPS_PROXY", f"http://{login}{through.address}")
    await site.join("ab", listen=None)
    for _ in range(2):
        await site.step()
    tunnel = f"CONNECT {site.hub.server.address}"
    await until_async(lambda: through.output.count(tunnel) >= 4)  # Control, and shards.
    assert site.hub.stats()["retries"] == 0


async def test_a_pin_is_checked_through_the_tunnel(either_loop, proxy, pinned, monkeypatch):
    site = await pinned()
    monkeypatch.setenv("https_proxy", proxy().address)
    with pytest.raises(gradnet.AuthenticationError, match="its fingerprint is"):
        await site.peer("a", tls_fingerprint="0" * 64)


async def test_a_wrong_password_is_reported_and_not_shown(proxy, pinned, monkeypatch, caplog):
    through, site = proxy("BasicAuth ann another"), await pinned()
    monkeypatch.setenv("HTTPS_PROXY", f"http://ann:{PASSWORD}@{through.address}")
    with pytest.raises(gradnet.UnreachableError, match=r"the proxy failed: HTTP 40[17]") as caught:
        await site.peer("a", connect_timeout="1h")
    assert through.url in str(caught.value)
    assert PASSWORD not in str(caught.value) + caplog.text


async def test_no_proxy_takes_a_host_past_a_proxy_that_refuses_it(proxy, pinned, monkeypatch):
    site = await pinned()
    monkeypatch.setenv("HTTPS_PROXY", proxy("ConnectPort 443").url)
    with pytest.raises(gradnet.UnreachableError, match=r"the proxy failed: HTTP 403.*NO_PROXY"):
        await site.peer("a")
    monkeypatch.setenv("NO_PROXY", "example.test, 127.0.0.1")
    await site.join("ab")
    await site.step()


async def test_a_plain_run_on_one_machine_ignores_http_proxy(proxy, site, monkeypatch):
    site = await site()
    monkeypatch.setenv("HTTP_PROXY", proxy(f"BasicAuth ann {PASSWORD}").url)
    await site.join("ab", listen=None)
    await site.step()


@pytest.mark.parametrize(
    ("exceptions", "host", "direct"),
    [
        ("", "hub.lab.test", False),
        ("*", "hub.lab.test", True),
        ("lab.test", "hub.lab.test", True),
        ("other.test, .LAB.test", "hub.lab.test", True),
        ("*.lab.test", "hub.lab.test", True),
        ("ab.test", "hub.lab.test", False),
        ("hub.lab.test:7700", "hub.lab.test", True),
        ("hub.lab.test:443", "hub.lab.test", False),
        ("192.0.2.0/24", "192.0.2.7", True),
        ("192.0.2.0/30", "192.0.2.7", False),
        ("[2001:db8::1]", "[2001:db8::1]", True),
    ],
)
@pytest.mark.parametrize("scheme", ["http", "https"])
def test_no_proxy_names_domains_ports_and_networks(monkeypatch, scheme, exceptions, host, direct):
    monkeypatch.setenv(f"{scheme.upper()}_PROXY", "proxy.test:3128")
    monkeypatch.setenv("NO_PROXY", exceptions)
    assert proxy_for(f"{scheme}://{host}:7700") == (None if direct else "http://proxy.test:3128")


@pytest.mark.parametrize("value", [f"socks5://ann:{PASSWORD}@127.0.0.1", "127.0.0.1:port"])
async def test_an_unusable_proxy_is_a_config_error(pinned, monkeypatch, value):
    site = await pinned()
    monkeypatch.setenv("HTTPS_PROXY", value)
    with pytest.raises(gradnet.ConfigError, match=r"^HTTPS_PROXY must be an http:// or https:"):
        await site.peer("a")


@pytest.mark.parametrize(
    "login", [f"CORP\\ann:{PASSWORD}", f"ann:12/{PASSWORD}", f"ann:€{PASSWORD}"]
)
async def test_no_odd_login_puts_the_password_in_an_error(monkeypatch, login):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        monkeypatch.setenv("HTTPS_PROXY", f"http://{login}@{address}")
        with pytest.raises(gradnet.GradnetError, match=r"connection refused|Latin-1") as raised:
            await gradnet.connect_async(f"https://{address}", connect_timeout=0.3)
    assert PASSWORD not in str(raised.value)
