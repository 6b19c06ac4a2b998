"""TLS contexts and generated certificates. A client trusts a CA or one pinned certificate."""

import base64
import binascii
import contextlib
import hashlib
import re
import ssl
import tempfile
from collections.abc import Callable, Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

from gradnet.errors import ConfigError
from gradnet.settings.security import AccessConfig, IdentityConfig
from gradnet.transport.failures import WrongCertificateError
from gradnet.transport.user_folder import write_private

_CERTIFICATE = re.compile(rb"-----BEGIN CERTIFICATE-----(.*?)-----END CERTIFICATE-----", re.DOTALL)
_VALID_DAYS = 3650
_NAME = "gradnet"

_Standard: Any = next(kind for kind in ssl.SSLContext.__mro__ if kind.__module__ == "ssl")


def session_id(tls: ssl.SSLObject | None) -> str | None:
    """A name that is equal at a connection's two ends, unless a proxy ends the TLS between them."""
    binding = tls and tls.get_channel_binding()
    return hashlib.sha256(binding).hexdigest() if binding else None


def records_for(tls: ssl.SSLObject, data: bytes) -> bytes:
    """`data` as encrypted by a server's session, which its transport has let go of."""
    tls.write(data)
    records: bytes = tls.gradnet_outgoing.read()  # type: ignore[attr-defined]
    return records


class _Context(_Standard):  # type: ignore[misc]
    """The standard library's context, even if a library has replaced `ssl.SSLContext`.

    truststore and pip-system-certs install a class that ignores a pin, and that trusts the system's
    CAs in addition to the given ones.
    """

    # The standard class looks these up through `ssl.SSLContext`, and would recurse.
    verify_mode = _Standard.__base__.verify_mode
    minimum_version = _Standard.__base__.minimum_version

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """asyncio and aiohttp take only an instance of the current `ssl.SSLContext`."""
        return ssl.SSLContext

    def wrap_bio(
        self, incoming: ssl.MemoryBIO, outgoing: ssl.MemoryBIO, *more: Any, **options: Any
    ) -> Any:
        tls = _Standard.wrap_bio(self, incoming, outgoing, *more, **options)
        tls.gradnet_outgoing = outgoing
        return tls


def _new_context(protocol: int, kind: Any = _Context) -> ssl.SSLContext:
    context: ssl.SSLContext = kind(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


class ServerTls(NamedTuple):
    context: ssl.SSLContext
    fingerprint: str
    lasting: bool
    """Whether a restart has the same certificate."""


def server_tls(config: AccessConfig, directory: Path | None) -> ServerTls:
    """Serve `tls_cert`, or else a generated certificate. `directory` keeps that for a restart."""
    context = _new_context(ssl.PROTOCOL_TLS_SERVER)
    if config.tls_client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        with _as_config_error("tls_client_ca", config.tls_client_ca):
            context.load_verify_locations(config.tls_client_ca)
    with contextlib.ExitStack() as stack:
        lasting = bool(config.tls_cert or directory)
        if not lasting:  # `ssl` can load a key only from a file.
            try:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            except OSError:
                raise ConfigError("TLS needs a writable temporary folder; set TMPDIR") from None
        cert = config.tls_cert or Path(directory or "", "tls.pem")
        if (config.tls_self_signed or not config.tls_cert) and not cert.exists():
            generate(cert, config.tls_key)
        _load_certificate(context, cert, config.tls_key)
        return ServerTls(context, fingerprint_in(cert), lasting)


def client_tls(config: IdentityConfig, ca: Path | None, pin: str | None) -> ssl.SSLContext:
    """Trust `ca`, the certificate with the fingerprint `pin`, or only what satisfies both.

    With neither, trust the system's CAs, as a library such as truststore may define them.
    """

    def check(found: str) -> None:
        if found != pin:
            raise WrongCertificateError(f"its fingerprint is {found}, not {pin}")

    return _client_tls(config, ca, check if pin else None)


def unverified_tls(config: IdentityConfig, note: Callable[[str], None]) -> ssl.SSLContext:
    """Accept any certificate, and call `note` with its fingerprint. Never send a secret on it."""
    return _client_tls(config, None, note)


def _client_tls(
    config: IdentityConfig, ca: Path | None, check: Callable[[str], None] | None
) -> ssl.SSLContext:
    context = _new_context(ssl.PROTOCOL_TLS_CLIENT, _Context if ca or check else ssl.SSLContext)
    if ca:
        with _as_config_error("tls_ca", ca):
            context.load_verify_locations(ca)
    elif check:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_default_certs()
    if check:
        context.sslobject_class = _checked(check)
    if config.tls_cert:
        _load_certificate(context, config.tls_cert, config.tls_key)
    return context


def _checked(check: Callable[[str], None]) -> type[ssl.SSLObject]:
    class Checked(ssl.SSLObject):
        def do_handshake(self) -> None:
            """The check is part of the handshake, so no byte of a request can come before it."""
            super().do_handshake()
            check(fingerprint_of(self.getpeercert(binary_form=True) or b""))

    return Checked


def _load_certificate(context: ssl.SSLContext, cert: Path, key: Path | None) -> None:
    def no_password() -> str:  # OpenSSL would ask on the terminal.
        raise ConfigError(f"the key in {key or cert} is encrypted; give one that is not")

    for name, path in (("tls_cert", cert), ("tls_key", key or cert)):
        with _as_config_error(name, path):
            path.open("rb").close()
    with _as_config_error("tls_cert", cert):  # Alone first, to tell which file is at fault.
        _new_context(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cert)
    try:
        context.load_cert_chain(cert, key, no_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED", "KEY_TYPE_MISMATCH"):
            raise ConfigError(f"the key in {key or cert} is not that of tls_cert {cert}") from None
        hint = "" if key else "; name its file with tls_key"
        what = error.reason.lower().replace("_", " ") if error.reason else "it holds no PEM key"
        raise ConfigError(f"can't use the key in {key or cert}: {what}{hint}") from None


@contextlib.contextmanager
def _as_config_error(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise ConfigError(f"{name} {path} holds no PEM certificate") from None
    except OSError as error:
        raise ConfigError(f"can't read {name} {path}: {str(error.strerror).lower()}") from None


def fingerprint_of(der: bytes) -> str:
    return f"sha256:{hashlib.sha256(der).hexdigest()}"


def fingerprint_in(path: Path) -> str:
    """The fingerprint of the first certificate in a PEM file."""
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
    """A certificate and its key, as PEM."""
    from cryptography import x509  # Imported late: a run on loopback never needs these.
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
        not_valid_after=now + timedelta(days=_VALID_DAYS),
    )
    # For programs that can't pin, such as Prometheus. They take it as a CA, and check this name.
    builder = builder.add_extension(x509.SubjectAlternativeName([x509.DNSName(_NAME)]), False)
    certificate = builder.sign(private, hashes.SHA256())
    pem = serialization.Encoding.PEM
    secret = private.private_bytes(
        pem, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    )
    return certificate.public_bytes(pem), secret
