"""TLS contexts. A client trusts a CA or one pinned certificate, and never just anyone."""

import contextlib
import ssl
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from gradnet.errors import ConfigError
from gradnet.settings.security import AccessConfig, IdentityConfig
from gradnet.transport.certificates import fingerprint_in, fingerprint_of, generate
from gradnet.transport.failures import WrongCertificateError

_Standard: Any = next(kind for kind in ssl.SSLContext.__mro__ if kind.__module__ == "ssl")


class _Context(_Standard):  # type: ignore[misc]
    """The standard library's context, even where another class has taken the name `ssl.SSLContext`.

    truststore and pip-system-certs put one there that ignores a pin, and that adds the system's CAs
    to those that it was given.
    """

    # The standard class finds these by way of that name, and would recurse.
    verify_mode = _Standard.__base__.verify_mode
    minimum_version = _Standard.__base__.minimum_version

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """asyncio and aiohttp take only an instance of whichever class has that name."""
        return ssl.SSLContext


def _new_context(protocol: int, kind: Any = _Context) -> ssl.SSLContext:
    context: ssl.SSLContext = kind(protocol)
    context.minimum_version = ssl.TLSVersion.TLSv1_2
    return context


class Serving(NamedTuple):
    context: ssl.SSLContext
    fingerprint: str
    lasting: bool
    """Whether a restart has the same certificate."""


def server_tls(config: AccessConfig, directory: Path | None) -> Serving:
    """With `tls_cert`, or else a generated certificate, which is kept in `directory`, if any."""
    context = _new_context(ssl.PROTOCOL_TLS_SERVER)
    if config.tls_client_ca:
        context.verify_mode = ssl.CERT_REQUIRED
        with _explained("tls_client_ca", config.tls_client_ca):
            context.load_verify_locations(config.tls_client_ca)
    with contextlib.ExitStack() as stack:
        lasting = bool(config.tls_cert or directory)
        if not lasting:  # `ssl` takes a key from nowhere but a file.
            try:
                directory = Path(stack.enter_context(tempfile.TemporaryDirectory()))
            except OSError:
                raise ConfigError("TLS needs a writable temporary folder; set TMPDIR") from None
        cert = config.tls_cert or Path(directory or "", "tls.pem")
        if (config.tls_self_signed or not config.tls_cert) and not cert.exists():
            generate(cert, config.tls_key)
        _load(context, cert, config.tls_key)
        return Serving(context, fingerprint_in(cert), lasting)


def client_tls(config: IdentityConfig, ca: Path | None, pin: str | None) -> ssl.SSLContext:
    """With `pin` alone, that certificate is trusted under any name. With neither, the system's CAs
    are, and a library that has replaced `ssl.SSLContext` is left to say which those are."""

    def check(found: str) -> None:
        if found != pin:
            raise WrongCertificateError(f"its fingerprint is {found}, not {pin}")

    return _client_tls(config, ca, check if pin else None)


def unverified_tls(config: IdentityConfig, note: Callable[[str], None]) -> ssl.SSLContext:
    """Takes any certificate, and has its fingerprint noted. No secret may be sent with this."""
    return _client_tls(config, None, note)


def _client_tls(
    config: IdentityConfig, ca: Path | None, check: Callable[[str], None] | None
) -> ssl.SSLContext:
    context = _new_context(ssl.PROTOCOL_TLS_CLIENT, _Context if ca or check else ssl.SSLContext)
    if ca:
        with _explained("tls_ca", ca):
            context.load_verify_locations(ca)
    elif check:
        context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    else:
        context.load_default_certs()
    if check:
        context.sslobject_class = _checked(check)
    if config.tls_cert:
        _load(context, config.tls_cert, config.tls_key)
    return context


def _checked(check: Callable[[str], None]) -> type[ssl.SSLObject]:
    class Checked(ssl.SSLObject):
        def do_handshake(self) -> None:
            """The check is part of the handshake, so no byte of a request can come before it."""
            super().do_handshake()
            check(fingerprint_of(self.getpeercert(binary_form=True) or b""))

    return Checked


def _load(context: ssl.SSLContext, cert: Path, key: Path | None) -> None:
    def no_password() -> str:  # OpenSSL would ask on the terminal.
        raise ConfigError(f"the key in {key or cert} is encrypted; give one that is not")

    for name, path in (("tls_cert", cert), ("tls_key", key or cert)):
        with _explained(name, path):
            path.open("rb").close()
    with _explained("tls_cert", cert):  # Loading both at once wouldn't tell which is at fault.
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
def _explained(name: str, path: Path) -> Iterator[None]:
    try:
        yield
    except ssl.SSLError:
        raise ConfigError(f"{name} {path} holds no PEM certificate") from None
    except OSError as error:
        raise ConfigError(f"can't read {name} {path}: {str(error.strerror).lower()}") from None
