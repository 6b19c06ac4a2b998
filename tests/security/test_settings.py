"""Tokens and certificates as people give them: in files, variables and flags, and with mistakes."""

import json
import sys

import pytest
from cryptography.hazmat.primitives import serialization

import gradnet
from tests.support import http

TOKEN = "a-secret-of-this-run"
WORKER = """
import numpy as np, gradnet
with gradnet.connect(listen="127.0.0.1:0") as peer:
    result = peer.aggregate(np.ones(200_000, np.float32))
    print(peer.listen_url, len(result.contributors), result.gradients.mean())
"""


@pytest.fixture
def files(authority, tmp_path, monkeypatch):
    """Works in a directory with good and bad files."""
    good, other = authority.issue(), authority.issue("other")
    key = serialization.load_pem_private_key(good["tls_key"].read_bytes(), None)
    locked = key.private_bytes(
        serialization.Encoding.PEM,
        serialization.PrivateFormat.PKCS8,
        serialization.BestAvailableEncryption(b"password"),
    )
    contents = {"cert": good["tls_cert"].read_bytes(), "key": good["tls_key"].read_bytes()}
    contents |= {"other": other["tls_key"].read_bytes(), "locked": locked, "empty": b""}
    contents |= {"text": b"two words", "token": TOKEN.encode()}
    contents["broken"] = b"-----BEGIN CERTIFICATE-----\nAAAA\n-----END CERTIFICATE-----\n"
    for name, content in contents.items():
        (tmp_path / name).write_bytes(content)
    monkeypatch.chdir(tmp_path)


def test_a_tilde_in_a_files_name_is_home(files, coordinator, monkeypatch, tmp_path):
    for variable in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(variable, str(tmp_path))
    hub = coordinator(token_file="~/token", tls_cert="~/cert", tls_key="~/key")
    with gradnet.connect(hub.url, token=TOKEN, tls_fingerprint=hub.server.tls.fingerprint) as peer:
        assert peer.step == 0


@pytest.mark.parametrize(
    ("settings", "complaint"),
    [
        ({"tls_cert": "absent"}, "can't read tls_cert absent: no such file"),
        ({"tls_cert": "."}, "can't read tls_cert .: is a directory"),
        ({"tls_cert": "text"}, "tls_cert text holds no PEM certificate"),
        ({"tls_cert": "broken", "tls_key": "key"}, "tls_cert broken holds no PEM certificate"),
        ({"tls_cert": "key", "tls_key": "cert"}, "tls_cert key holds no PEM certificate"),
        ({"tls_cert": "cert"}, "no PEM key; name its file with tls_key"),
        ({"tls_cert": "cert", "tls_key": "absent"}, "can't read tls_key absent"),
        ({"tls_cert": "cert", "tls_key": "other"}, "the key in other is not that of tls_cert"),
        ({"tls_cert": "cert", "tls_key": "locked"}, "the key in locked is encrypted"),
        ({"tls_key": "key"}, "tls_key needs tls_cert"),
        ({"tls_client_ca": "cert"}, "tls_client_ca needs tls_cert or tls_self_signed"),
        ({"tls_self_signed": True, "tls_client_ca": "text"}, "tls_client_ca text holds no PEM"),
        ({"tls_self_signed": True, "tls_cert": "new", "tls_key": "key"}, "won't be overwritten"),
        ({"tls_self_signed": True, "tls_cert": "text/new"}, "can't write text/new"),
        ({"token_file": "absent"}, "can't read token_file absent: no such file"),
        ({"token_file": "empty"}, "must hold one token"),
        ({"token_file": "text"}, "must hold one token"),
        ({"token_file": "token", "token": "another"}, "token and token_file differ"),
        ({"monitor_token": "watch"}, "monitor_token needs token"),
        ({"token": TOKEN, "monitor_token_file": "token"}, "must differ"),
    ],
)
def test_a_coordinators_mistake_is_named(files, coordinator, settings, complaint):
    with pytest.raises(gradnet.ConfigError, match=complaint):
        coordinator(**settings)


@pytest.mark.parametrize(
    ("scheme", "options", "complaint"),
    [
        ("https", {"tls_ca": "absent"}, "can't read tls_ca absent"),
        ("https", {"tls_ca": "text"}, "tls_ca text holds no PEM certificate"),
        ("https", {"tls_fingerprint": "sha256:abc"}, "64 hexadecimal digits"),
        ("https", {"tls_cert": "cert", "tls_key": "other"}, "is not that of tls_cert"),
        ("https", {"tls_fingerprnt": "0" * 64}, "did you mean tls_fingerprint"),
        ("http", {"tls_ca": "cert"}, "tls_ca needs an https:// URL"),
        ("http", {"tls_fingerprint": "0" * 64}, "tls_fingerprint needs an https:// URL"),
    ],
)
def test_a_peers_mistake_is_named(files, coordinator, scheme, options, complaint):
    with pytest.raises(gradnet.ConfigError, match=complaint):
        gradnet.connect(f"{scheme}://{coordinator().server.address}", **options)


@pytest.mark.parametrize("encoding", ["ascii", "utf-8-sig", "utf-16"])
def test_a_token_comes_from_a_file_as_editors_save_it(coordinator, tmp_path, monkeypatch, encoding):
    (path := tmp_path / "token").write_text(f"{TOKEN}\r\n", encoding)
    hub = coordinator(token_file=path)
    assert [http.request(hub.url + "/stats", token)[0] for token in (None, TOKEN)] == [401, 200]
    monkeypatch.setenv("GRADNET_TOKEN_FILE", str(path))
    with gradnet.connect(hub.url, name="a"):
        assert [peer["name"] for peer in http.get(hub.url + "/peers", TOKEN)] == ["a"]


def test_a_flag_for_the_token_overrules_its_variable(files, coordinator, command):
    hub = coordinator(token=TOKEN)
    stats = command("stats", hub.url, "--json", "--token-file=token", env={"GRADNET_TOKEN": "old"})
    assert stats.wait() == 0, stats.output


def test_the_printed_fingerprint_serves_every_command(command, tmp_path):
    env = {"GRADNET_TOKEN": TOKEN, "GRADNET_MONITOR_TOKEN": "only-to-watch"}
    hub = command("coordinator", "--listen=127.0.0.1:0", "--tls-self-signed", env=env)
    env["GRADNET_COORDINATOR"] = hub.expect(r"listening on (https://\S+)")[1]
    env["GRADNET_TLS_FINGERPRINT"] = hub.expect(r"fingerprint (sha256:\w+)")[1]
    hub.expect("a restart will change the fingerprint")
    reducer = command("reducer", env=env)
    launch = command("launch", "-n1", "--", sys.executable, "-c", WORKER, env=env)
    reducer.expect("listening on https://")
    assert launch.wait() == 0, launch.output
    stats = command("stats", "--json", env=env | {"GRADNET_TOKEN": "only-to-watch"})
    assert stats.wait() == 0, stats.output
    assert json.loads(stats.stdout)["committed_steps"] == 1
    assert not any(TOKEN in each.output for each in (hub, reducer, launch, stats))


@pytest.mark.parametrize("mutual", [False, True])
def test_launch_hands_its_workers_all_that_they_need(files, command, authority, mutual):
    flags = ["--tls-cert=cert", "--tls-key=key", f"--tls-client-ca={authority.path}"]
    flags = ["--token-file=token", *(flags if mutual else ["--tls-self-signed"])]
    words = [*flags, "--", sys.executable, "-c", "import os; os.chdir('/')" + WORKER]
    launch = command("launch", "-n2", *words, env={"HTTPS_PROXY": "socks5://127.0.0.1"})
    assert launch.wait() == 0, launch.output
    assert launch.stdout.count("https://") == launch.stdout.count(" 2 1.0") == 2
