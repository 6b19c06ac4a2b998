"""The settings of `connect`, from its keywords and the environment."""

import os
from pathlib import Path
from typing import Any, TypedDict

from gradnet.settings.base import ENV_PREFIX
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


_GROUPS = (
    {"token", "token_file"},
    {"monitor_token", "monitor_token_file"},
    {"tls_ca", "tls_fingerprint"},
    {"tls_cert", "tls_key"},
)
"""An argument overrules the variables of its whole group."""


def peer_config(url: str | None, **given: Any) -> PeerConfig:
    """The settings for `connect`: its arguments, else the environment, else the defaults."""
    values = {
        key: value for key, value in {"coordinator": url, **given}.items() if value is not None
    }
    origins = {"coordinator": "url"}
    overruled = set(values).union(*(group for group in _GROUPS if group & values.keys()))
    for key in PeerConfig.model_fields:
        if key not in overruled and (value := os.environ.get(variable := ENV_PREFIX + key.upper())):
            values[key], origins[key] = value, variable
    return PeerConfig._from_sources(values, origins)
