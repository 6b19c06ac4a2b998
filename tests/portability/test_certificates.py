"""A certificate is generated without any program of the system."""

import ssl
import stat

import pytest
from cryptography import x509

from gradnet.transport.tls import generate


@pytest.mark.parametrize("key_name", ["cert.pem", "key.pem"])
def test_it_is_a_private_pair_for_ten_years(monkeypatch, tmp_path, key_name):
    cert, key = tmp_path / "cert.pem", tmp_path / key_name
    monkeypatch.setenv("PATH", "")
    generate(cert, key)
    ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key)
    assert (b"PRIVATE KEY" in cert.read_bytes()) == (cert == key)
    assert stat.S_IMODE(key.stat().st_mode) == 0o600
    made = x509.load_pem_x509_certificate(cert.read_bytes())
    assert (made.version, made.subject.rfc4514_string()) == (x509.Version.v3, "CN=gradnet")
    assert made.public_key().curve.name == "secp256r1"
    assert (made.not_valid_after_utc - made.not_valid_before_utc).days >= 3650
