"""Which forward proxy, if any, the environment names for a URL.

aiohttp's `trust_env` would also take credentials from `.netrc`, which clash with the token.
"""

import contextlib
import ipaddress
import urllib.request
from urllib.parse import urlsplit

from gradnet.errors import ConfigError
from gradnet.values import is_loopback


def proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    host, proxy = parts.hostname or "", proxies.get(parts.scheme)
    # A run on one machine must work where HTTP_PROXY is set for everything else.
    if not proxy or (parts.scheme == "http" and is_loopback(host)):
        return None
    exceptions = [entry.strip().lower() for entry in proxies.get("no", "").split(",")]
    if any(_covers(entry, host, parts.netloc.lower()) for entry in exceptions if entry):
        return None
    proxy = proxy if "://" in proxy else f"http://{proxy}"
    with contextlib.suppress(ValueError):
        if (found := urlsplit(proxy)).scheme in ("http", "https") and found.hostname:
            found.port  # noqa: B018  It raises if that is no number.
            return proxy
    raise ConfigError(f"{parts.scheme.upper()}_PROXY must be an http:// or https:// URL")


def without_password(proxy: str) -> str:
    parts = urlsplit(proxy)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _covers(entry: str, host: str, with_port: str) -> bool:
    """Whether an entry of `NO_PROXY` does: a name with those below it, an address or a network."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    name = entry.lstrip("*.")
    return entry == "*" or any(n == name or n.endswith(f".{name}") for n in (host, with_port))
