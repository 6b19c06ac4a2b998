"""Certificates for those who have no CA: generated, and known by their fingerprint."""

import base64
import binascii
import hashlib
import os
import re
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gradnet.errors import ConfigError

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", re.DOTALL)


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
    from cryptography import x509  # Only now, as most nodes never need it.
    from cryptography.hazmat.primitives import hashes, serialization
    from cryptography.hazmat.primitives.asymmetric import ec

    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gradnet")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=3650),
    ).sign(private, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    if key and key != cert:
        if key.exists():
            raise ConfigError(f"tls_key {key} exists without {cert}, and won't be overwritten")
        _write(key, secret)
        secret = b""
    _write(cert, certificate.public_bytes(pem) + secret)


def _write(path: Path, content: bytes) -> None:
    """Whole or not at all, and for the owner's eyes alone."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        os.replace(file.name, path)
    except OSError as error:
        raise ConfigError(f"can't write {path}: {str(error.strerror).lower()}") from None
