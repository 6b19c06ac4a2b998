"""Certificates for those who have no CA: generated, and known by their fingerprint."""

import base64
import binascii
import hashlib
import re
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gradnet.errors import ConfigError
from gradnet.transport.home import write_private

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", re.DOTALL)
_DAYS = 3650
_NAME = "gradnet"


def fingerprint_of(der: bytes) -> str:
    return f"sha256:{hashlib.sha256(der).hexdigest()}"


def fingerprint_in(path: Path) -> str:
    """That of the first certificate in a PEM file."""
    try:
        if found := _CERTIFICATE.search(path.read_bytes()):
            return fingerprint_of(base64.b64decode(found[1]))
    except (OSError, binascii.Error):
        pass
    raise ConfigError(f"tls_cert {path} holds no PEM certificate")


def generate(cert: Path, key: Path | None) -> None:
    """Write a self-signed certificate, and its key: to `key`, or else to the same file."""
    if key == cert:
        key = None
    if key and key.exists():
        raise ConfigError(f"tls_key {key} exists without {cert}, and won't be overwritten")
    certificate, secret = _self_signed()
    if key:
        write_private(key, secret)
        secret = b""
    write_private(cert, certificate + secret)


def _self_signed() -> tuple[bytes, bytes]:
    """A certificate and its key."""
    from cryptography import x509  # Only now: a run on loopback never needs these.
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, _NAME)])
    builder = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=_DAYS),
    )
    # For programs that can't pin, such as Prometheus. They take it as a CA, and check this name.
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(_NAME)]), False)
    certificate = builder.sign(private, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), secret
