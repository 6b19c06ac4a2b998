"""Certificates for those who have no CA: generated, and known by their fingerprint."""

import base64
import binascii
import hashlib
import os
import re
import shutil
import subprocess
import sys
import tempfile
from datetime import UTC, datetime, timedelta
from pathlib import Path

from gradnet.errors import ConfigError

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", re.DOTALL)
_DAYS = 3650
# Without an extension, older releases would write a certificate of X.509 version 1.
_REQUEST = b"""[req]
prompt = no
distinguished_name = name
x509_extensions = extensions
[name]
CN = gradnet
[extensions]
subjectKeyIdentifier = hash
"""
_OPENSSL_WORDS = (
    f"req -x509 -config request -sha256 -days {_DAYS} -out cert -nodes -keyout key "
    "-newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -pkeyopt ec_param_enc:named_curve"
)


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
    openssl = shutil.which("openssl") if sys.platform != "win32" else None
    certificate, secret = _by_openssl(openssl) if openssl else _by_cryptography()
    if key:
        _write(key, secret)
        secret = b""
    _write(cert, certificate + secret)


def _by_openssl(program: str) -> tuple[bytes, bytes]:
    """A certificate and its key. The system's command saves a dependency of 18 MB."""
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "request").write_bytes(_REQUEST)
        command = [program, *_OPENSSL_WORDS.split()]
        try:
            done = subprocess.run(command, cwd=folder, input=b"", capture_output=True)
            if not done.returncode:
                return (folder / "cert").read_bytes(), (folder / "key").read_bytes()
            why = done.stderr.decode(errors="replace").strip() or f"status {done.returncode}"
        except OSError as error:
            why = str(error.strerror).lower()
    raise ConfigError(f"{program} can't generate a certificate: {why}")


def _by_cryptography() -> tuple[bytes, bytes]:
    try:
        from cryptography import x509
        from cryptography.hazmat.primitives import hashes, serialization
        from cryptography.hazmat.primitives.asymmetric import ec
    except ImportError:
        raise ConfigError(
            "generating a certificate takes the openssl command or the Python package "
            "cryptography; install either, or name a certificate with tls_cert"
        ) from None

    private, now = ec.generate_private_key(ec.SECP256R1()), datetime.now(UTC)
    name = x509.Name([x509.NameAttribute(x509.NameOID.COMMON_NAME, "gradnet")])
    certificate = x509.CertificateBuilder(
        issuer_name=name,
        subject_name=name,
        public_key=private.public_key(),
        serial_number=x509.random_serial_number(),
        not_valid_before=now - timedelta(days=1),
        not_valid_after=now + timedelta(days=_DAYS),
    ).sign(private, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), secret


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
