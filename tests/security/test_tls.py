"""Whom a node trusts, and that runs work the same under TLS."""

import asyncio
import contextlib
import hashlib
import json
import ssl
from http.client import HTTPSConnection

import pytest
from cryptography import x509

import gradnet
from tests.resilience.learners import Learner, Model, assert_one_model, finish, train
from tests.security.authority import Authority
from tests.support import http
from tests.support.group import STREAMED
from tests.support.waiting import until_async

pytestmark = pytest.mark.usefixtures("either_loop")

WRONG_PIN = "sha256:" + "0" * 64


def fingerprint_served_at(url):
    host, port = url.removeprefix("https://").split(":")
    der = ssl.PEM_cert_to_DER_cert(ssl.get_server_certificate((host, int(port))))
    return f"sha256:{hashlib.sha256(der).hexdigest()}"


@pytest.mark.parametrize("kind", ["private", "self-signed"])
async def test_an_unknown_certificate_is_refused_by_default(site, authority, kind):
    certificate = authority.issue() if kind == "private" else {"tls_self_signed": True}
    site = await site(insecure=True, **certificate)  # It has no token by which to be recognised.
    with pytest.raises(gradnet.AuthenticationError, match=r"not trusted.*tls_ca.*tls_fingerprint"):
        await site.peer("a", connect_timeout="1h")


async def test_the_systems_cas_are_trusted_unless_one_is_named(
    site, authority, monkeypatch, tmp_path
):
    site = await site(insecure=True, **authority.issue())
    monkeypatch.setenv("SSL_CERT_FILE", str(authority.path))
    await site.peer("a")
    await site.step()
    with pytest.raises(gradnet.AuthenticationError, match="not trusted"):
        await site.peer("b", tls_ca=Authority(tmp_path / "other").path)


async def test_a_certificate_for_another_host_is_refused(site, authority):
    site = await site(**authority.issue("elsewhere.test"))
    with pytest.raises(gradnet.AuthenticationError, match=r"mismatch.*127\.0\.0\.1"):
        await site.peer("a", tls_ca=authority.path)


@pytest.mark.parametrize("with_ca", [False, True])
async def test_a_server_that_fails_the_pin_is_sent_no_byte_of_a_request(authority, with_ca):
    context, heard = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), []
    context.load_cert_chain(*authority.issue().values())

    async def serve(reader, writer):
        data = b""
        with contextlib.closing(writer), contextlib.suppress(OSError):
            await writer.start_tls(context)
            data = await reader.read(1)
        heard.append(data)

    with contextlib.closing(await asyncio.start_server(serve, "127.0.0.1", 0)) as server:
        url = f"https://127.0.0.1:{server.sockets[0].getsockname()[1]}"
        trust = {"tls_fingerprint": WRONG_PIN, "tls_ca": authority.path if with_ca else None}
        complaint = f"fingerprint is .* not {WRONG_PIN}.*--state-dir"
        with pytest.raises(gradnet.AuthenticationError, match=complaint):
            await gradnet.connect_async(url, token="secret", **trust)
        assert set(await until_async(lambda: heard)) == {b""}


async def test_client_certificates_let_in_only_those_of_the_ca(site, authority, tmp_path):
    site = await site(**authority.issue(), tls_client_ca=authority.path)
    site.options["tls_ca"] = authority.path
    for identity in ({}, Authority(tmp_path / "other").issue("mallory")):
        with pytest.raises(gradnet.GradnetError, match=r"client certificate.*tls_cert"):
            await site.peer("m", listen=None, connect_timeout=1, **identity)
    for name in "ab":
        await site.peer(name, tls_client_ca=authority.path, **authority.issue(name))
    await site.step()
    context = http.trusting()
    context.load_cert_chain(*authority.issue("monitor").values())
    with contextlib.closing(HTTPSConnection(*site.hub.server.address, context=context)) as monitor:
        monitor.request("GET", "/stats", headers={"Host": "hub.test"})
        shares = json.load(monitor.getresponse())["plan"]["shares"]
    assert {share["name"] for share in shares if share["fraction"]} == {"a", "b"}


async def test_a_connection_cut_in_mid_upload_is_unseen_by_the_callers(pinned):
    site = await pinned()
    proxy = site.relay(site.hub.url)
    await site.join("ab", url=f"https://{proxy.address}", listen=None)
    cut = proxy.cut(None, STREAMED)  # The relay can't tell encrypted streams apart.
    await site.step()
    assert (cut.hits, site.hub.stats()["retries"]) == (1, 1)


@pytest.mark.parametrize("place", ["state_dir", "tls_cert", "tls_cert and tls_key"])
async def test_a_generated_certificate_outlives_a_restart(pinned, tmp_path, place):
    site = await pinned(**{key: tmp_path / key for key in ["state_dir", *place.split(" and ")]})
    await site.join("ab")
    await site.step()
    await asyncio.to_thread(site.restart)
    assert (await site.step()).step == 2
    assert fingerprint_served_at(site.hub.url) == site.options["tls_fingerprint"]
    keys = [p for p in tmp_path.rglob("*") if p.is_file() and b"PRIVATE KEY" in p.read_bytes()]
    assert [path.stat().st_mode & 0o777 for path in keys] == [0o600]
    made = x509.load_pem_x509_certificate(next(tmp_path.rglob("tls[._][pc]*")).read_bytes())
    assert (made.not_valid_after_utc - made.not_valid_before_utc).days >= 3650


async def test_peers_and_a_dedicated_reducer_share_steps_with_no_further_set_up(pinned):
    site = await pinned(bandwidth="100Mbit")
    nodes = await site.join("abcd", bandwidth="100Mbit")
    nodes.append(await site.reducer("r", bandwidth="100Mbit"))
    for _ in range(3):
        await site.step()
    assert site.shares().keys() == {"coordinator", "r", *"abcd"}
    assert site.hub.stats()["retries"] == 0
    for node in nodes:
        assert node.listen_url.startswith("https://")
        assert (await site.stats_of(node))["shares_reduced"] == 3


async def train_with_a_joiner(site, **options):
    learners = []
    for name in "abc":
        model = Model(STREAMED, value=7) if name == "c" else Model(STREAMED)
        learners.append(Learner(await site.peer(name, state=model, **options), model))
        if name == "b":
            await train(learners, 2)
    await finish([each.start() for each in learners])
    assert_one_model(learners)
    assert model.loads == 1


async def test_a_joiner_fetches_the_state_straight_from_a_donor(pinned, monkeypatch):
    monkeypatch.setattr("gradnet.transport.requests.Requests.upload_bytes", None)
    await train_with_a_joiner(await pinned())


async def test_a_node_with_another_certificate_is_not_taken_for_the_reducer(pinned):
    site = await pinned()
    a, _ = await site.join("ab")
    await site.reducer("r", advertise=a.listen_url.removeprefix("https://"))
    await site.step()
    detour, _ = site.hub.stats()["plan"]["detours"]
    assert (detour["reducer"], detour["way"]) == ("r", "reversed")
    assert "something else answers there" in detour["reason"]


async def test_a_node_may_serve_tls_in_a_plain_run(site):
    site = await site()
    await site.join("ab", tls_self_signed=True)
    await site.step()
    assert site.shares().keys() == {"a", "b"}


async def test_the_wrong_scheme_is_named(site):
    site = await site(tls_self_signed=True)
    with pytest.raises(gradnet.UnreachableError, match="begins with https://"):
        await site.peer("a", f"http://{site.hub.server.address}", insecure=True, connect_timeout=1)
