"""Network errors, and their causes in a few words for the user."""

import asyncio
import errno
import os
import ssl
import sys

import aiohttp

from gradnet.transport.sockets import descriptor_limit

NETWORK_ERRORS = (aiohttp.ClientError, OSError, asyncio.IncompleteReadError)


class WrongCertificateError(ssl.SSLCertVerificationError):
    """The other end's certificate is not the one that was pinned."""


class UnprovenError(ssl.SSLCertVerificationError):
    """The other end has not shown that it knows the token, so it was not sent the token."""


def cause_of(error: BaseException) -> str:
    """The cause in a few words. They never quote a request, which may hold a secret."""
    inner = _unwrapped(error)
    if isinstance(error, aiohttp.ClientResponseError):
        return f"HTTP {error.status} {error.message}"
    if isinstance(error, aiohttp.InvalidURL):
        return "the URL, or that of the proxy, is not valid"
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return "no such host"
    if isinstance(inner, WrongCertificateError):  # The coordinator gave the pin.
        return "something else answers there, with another certificate"
    if why := distrust_in(error):
        return f"its certificate is not trusted: {why}"
    if answers_in_clear(error):
        return "TLS failed: it answers without TLS"
    if isinstance(inner, ssl.SSLError):
        reason = getattr(inner, "reason", None) or "no reason"
        return f"TLS failed: {reason.lower().replace('_', ' ')}"
    if isinstance(error, OSError) and error.errno == errno.EMFILE:
        return f"this process is at its limit of {descriptor_limit()} open files; raise ulimit -n"
    if isinstance(error, OSError) and error.errno and error.errno > 0:
        if sys.platform == "win32":  # There `os.strerror` knows none of the sockets' numbers.
            return str(error.strerror).rstrip(".").lower()
        return os.strerror(error.errno).lower()
    if isinstance(error, TimeoutError):
        return "no answer"
    return " ".join(str(error).split()) or type(error).__name__


def answers_in_clear(error: BaseException) -> bool:
    """Whether a TLS handshake failed because the other end speaks no TLS."""
    reason = getattr(_unwrapped(error), "reason", None)
    return reason in ("WRONG_VERSION_NUMBER", "RECORD_LAYER_FAILURE")


def distrust_in(error: BaseException) -> str | None:
    """Why the other end's certificate was refused, if it was."""
    inner = _unwrapped(error)
    if isinstance(inner, WrongCertificateError):
        return (
            f"{inner.args[0]}. Get the invitation or the fingerprint again: they change when the "
            "coordinator loses its --state-dir, and --tls-self-signed needs one to keep them"
        )
    if isinstance(inner, ssl.SSLCertVerificationError):
        return str(getattr(inner, "verify_message", inner)).rstrip(".")
    return None


def _unwrapped(error: BaseException) -> BaseException:
    """The `ssl` error that an error of aiohttp wraps, or else `error` itself."""
    wraps = isinstance(error, aiohttp.ClientError) and isinstance(error.__cause__, ssl.SSLError)
    return error.__cause__ if wraps and error.__cause__ else error
