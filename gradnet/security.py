"""The settings for tokens and TLS. docs/security.md tells what they defend against."""

import os
from pathlib import Path
from typing import Any, Self

from pydantic import Field, model_validator

from gradnet.settings import Settings
from gradnet.values import File, Fingerprint, Token

_MAX_TOKEN_BYTES = 4096


class IdentityConfig(Settings):
    """How a node or a client shows who it is."""

    token: Token | None = Field(default=None, repr=False)
    """The run's bearer token. Prefer GRADNET_TOKEN or a file: other users can see a flag."""
    token_file: File | None = None
    """A file that holds the run's token."""
    tls_cert: File | None = None
    """A PEM certificate, with its chain. It is served, and shown to nodes that ask for one."""
    tls_key: File | None = None
    """The private key of tls_cert, unencrypted. By default it is in the same file."""

    @model_validator(mode="before")
    @classmethod
    def _read_tokens(cls, values: Any) -> Any:
        for key in ("token", "monitor_token") if isinstance(values, dict) else ():
            if (path := values.get(f"{key}_file")) and key in cls.model_fields:
                token = _read_token(Path(os.path.expanduser(str(path))), f"{key}_file")
                if values.get(key) not in (None, token):
                    raise ValueError(f"{key} and {key}_file differ; give only one")
                values = values | {key: token}
        return values

    @model_validator(mode="after")
    def _check_key(self) -> Self:
        if self.tls_key and not self.tls_cert:
            raise ValueError("tls_key needs tls_cert")
        return self


class TrustConfig(IdentityConfig):
    """How whoever dials a coordinator knows that it is the right one."""

    tls_ca: File | None = None
    """PEM certificates of the CAs to trust for the coordinator, in place of the system's."""
    tls_fingerprint: Fingerprint | None = None
    """Trust the one certificate that has this SHA-256 fingerprint, as the coordinator prints it."""


class AccessConfig(IdentityConfig):
    """Whom a node that listens lets in."""

    monitor_token: Token | None = Field(default=None, repr=False)
    """A second token, which is good only for reading /stats and the other monitoring routes."""
    monitor_token_file: File | None = None
    """A file that holds the monitor token."""
    tls_self_signed: bool = False
    """Serve TLS with a generated certificate, whose fingerprint peers pin."""
    tls_client_ca: File | None = None
    """Let in only those who show a certificate from these CAs (PEM)."""
    insecure: bool = False
    """Allow listening beyond loopback without a token or tls_client_ca."""

    @model_validator(mode="after")
    def _check_access(self) -> Self:
        if self.monitor_token and not self.token:
            raise ValueError("monitor_token needs token: without that, every route is open")
        if self.monitor_token and self.monitor_token == self.token:
            raise ValueError("monitor_token must differ from token")
        return self


def _read_token(path: Path, key: str) -> str:
    try:
        with path.open("rb") as file:
            content = file.read(_MAX_TOKEN_BYTES + 1)
    except (OSError, ValueError) as error:
        cause = str(getattr(error, "strerror", error)).lower()
        raise ValueError(f"can't read {key} {path}: {cause}") from None
    wide = content.startswith((b"\xff\xfe", b"\xfe\xff"))  # As Windows PowerShell saves text.
    token = content.decode("utf-16" if wide else "utf-8-sig", errors="replace").strip()
    if not token or len(content) > _MAX_TOKEN_BYTES or len(token.split()) > 1:
        raise ValueError(f"{key} {path} must hold one token and nothing else")
    return token
