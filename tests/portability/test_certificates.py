"""A certificate is generated with whichever of two tools the system has."""

import ssl
import stat
import sys

import pytest
from cryptography import x509

from gradnet import ConfigError
from gradnet.transport.certificates import generate
from tests.support.programs import program


@pytest.fixture(params=["openssl", "cryptography"])
def one_tool(request, monkeypatch):
    if request.param == "openssl":
        program("openssl")
        monkeypatch.setitem(sys.modules, "cryptography", None)
    else:
        monkeypatch.setenv("PATH", "")


@pytest.mark.parametrize("key_name", ["cert.pem", "key.pem"])
def test_either_tool_gives_a_private_pair_for_ten_years(one_tool, monkeypatch, tmp_path, key_name):
    cert, key = tmp_path / "cert.pem", tmp_path / key_name
    generate(cert, key)
    monkeypatch.undo()
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key)
    assert (b"PRIVATE KEY" in cert.read_bytes()) == (cert == key)
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    made = x509.load_pem_x509_certificate(cert.read_bytes())
    assert (made.version, made.subject.rfc4514_string()) == (x509.Version.v3, "CN=gradnet")
    assert made.public_key().curve.name == "secp256r1"
    assert (made.not_valid_after_utc - made.not_valid_before_utc).days >= 3650


def test_without_either_the_error_names_both(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setitem(sys.modules, "cryptography", None)
    with pytest.raises(ConfigError, match=r"openssl.*cryptography.*tls_cert"):
        generate(tmp_path / "cert.pem", None)


def test_an_openssl_that_fails_is_quoted_and_leaves_no_file(tmp_path, monkeypatch):
    broken = tmp_path / "openssl"
    broken.write_text("#!/bin/sh\necho no such curve >&2\nexit 1\n")
    broken.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(ConfigError, match="openssl can't generate a certificate: no such curve"):
        generate(tmp_path / "cert.pem", tmp_path / "key.pem")
    assert list(tmp_path.iterdir()) == [broken]
