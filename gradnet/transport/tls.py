"""TLS contexts. A client trusts a CA or one pinned certificate, and never just anyone."""

import contextlib
import ssl
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from gradnet.errors import ConfigError
from gradnet.security import AccessConfig, IdentityConfig
from gradnet.transport.certificates import fingerprint_in, fingerprint_of, generate
from gradnet.transport.failures import WrongCertificateError


class Serving(NamedTuple):
    context: ssl.SSLContext
    fingerprint: str
    lasting: bool
    """Whether a restart has the same certificate."""


def server_tls(config: AccessConfig, needed: bool, directory: Path | None) -> Serving | None:
    """How to serve, unless in plain. A generated certificate is kept in `directory`, if any."""
    if not (config.tls_cert or config.tls_self_signed or needed):
        if config.tls_client_ca:
            raise ConfigError("tls_client_ca needs tls_cert or tls_self_signed")
        return None
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if config.tls_client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        with _explained("tls_client_ca", config.tls_client_ca):
            context.load_verify_locations(config.tls_client_ca)
    with contextlib.ExitStack() as stack:
        lasting = bool(config.tls_cert or directory)
        if not lasting:  # `ssl` takes a key from nowhere but a file.
            directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        cert = config.tls_cert or Path(directory or "", "tls.pem")
        if (config.tls_self_signed or not config.tls_cert) and not cert.exists():
            generate(cert, config.tls_key)
        _load(context, cert, config.tls_key)
        return Serving(context, fingerprint_in(cert), lasting)


def client_tls(config: IdentityConfig, ca: Path | None, pin: str | None) -> ssl.SSLContext:
    """With `pin` alone, that certificate is trusted under any name."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    if ca:
        with _explained("tls_ca", ca):
            context.load_verify_locations(ca)
    elif pin:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_default_certs()
    if pin:
        context.sslobject_class = _pinned(pin)
    if config.tls_cert:
        _load(context, config.tls_cert, config.tls_key)
    return context


def _pinned(pin: str) -> type[ssl.SSLObject]:
    class Pinned(ssl.SSLObject):
        def do_handshake(self) -> None:
            """The check is part of the handshake, so no byte of a request can come before it."""
            super().do_handshake()
            if (found := fingerprint_of(self.getpeercert(binary_form=True) or b"")) != pin:
                raise WrongCertificateError(f"its fingerprint is {found}, not {pin}")

    return Pinned


def _load(context: ssl.SSLContext, cert: Path, key: Path | None) -> None:
    def no_password() -> str:  # OpenSSL would ask on the terminal.
        raise ConfigError(f"the key in {key or cert} is encrypted; give one that is not")

    for name, path in (("tls_cert", cert), ("tls_key", key or cert)):
        with _explained(name, path):
            path.open("rb").close()
    with _explained("tls_cert", cert):  # Loading both at once wouldn't tell which is at fault.
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(cert)
    try:
        context.load_cert_chain(cert, key, no_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED", "KEY_TYPE_MISMATCH"):
            raise ConfigError(f"the key in {key or cert} is not that of tls_cert {cert}") from None
        hint = "" if key else "; name its file with tls_key"
        what = error.reason.lower().replace("_", " ") if error.reason else "it holds no PEM key"
        raise ConfigError(f"can't use the key in {key or cert}: {what}{hint}") from None


@contextlib.contextmanager
def _explained(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise ConfigError(f"{name} {path} holds no PEM certificate") from None
    except OSError as error:
        raise ConfigError(f"can't read {name} {path}: {str(error.strerror).lower()}") from None
