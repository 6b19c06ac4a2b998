"""The settings of `connect`, from its keywords and the environment."""

from pathlib import Path
from typing import Any, TypedDict

from gradnet.settings import reader
from gradnet.settings.models import PeerConfig


class Options(TypedDict, total=False):
    """The further keywords of `connect`: the settings of `gradnet peer` that concern its node."""

    job: str | None
    advertise: str | None
    bandwidth: float | str | None
    insecure: bool
    connect_timeout: float | str | None
    reconnect_timeout: float | str | None
    token_file: str | Path | None
    monitor_token: str | None
    monitor_token_file: str | Path | None
    tls_ca: str | Path | None
    tls_fingerprint: str | None
    tls_cert: str | Path | None
    tls_key: str | Path | None
    tls_self_signed: bool
    tls_client_ca: str | Path | None
    max_connections: int
    handshake_timeout: float | str
    log_level: str | None
    log_format: str | None


_GROUPS = (*reader.TOKEN_GROUPS, {"tls_ca", "tls_fingerprint"}, {"tls_cert", "tls_key"})


def peer_config(url: str | None, **given: Any) -> PeerConfig:
    """The settings for `connect`: its arguments, else the variables, else the defaults."""
    arguments = {
        key: (value, "url" if key == "coordinator" else key)
        for key, value in {"coordinator": url, **given}.items()
        if value is not None
    }
    variables = reader.from_variables(PeerConfig.model_fields)
    return reader.validated(PeerConfig, reader.merged(variables, arguments, groups=_GROUPS))
