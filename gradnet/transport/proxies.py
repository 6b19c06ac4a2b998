"""Which forward proxy, if any, the environment names for a URL.

aiohttp's `trust_env` would also take credentials from `.netrc`, which clash with the token.
"""

import contextlib
import ipaddress
import urllib.request
from urllib.parse import quote, unquote, urlsplit

from gradnet.errors import ConfigError
from gradnet.settings.values import is_loopback


def proxy_for(url: str) -> str | None:
    parts, proxies = urlsplit(url), urllib.request.getproxies_environment()
    host, proxy = parts.hostname or "", proxies.get(parts.scheme)
    # A run on one machine must work where HTTP_PROXY is set for everything else.
    if not proxy or (parts.scheme == "http" and is_loopback(host)):
        return None
    exceptions = [entry.strip().lower() for entry in proxies.get("no", "").split(",")]
    if any(_covers(entry, host, parts.netloc.lower()) for entry in exceptions if entry):
        return None
    scheme, _, rest = (proxy if "://" in proxy else f"http://{proxy}").partition("://")
    login, _, address = rest.rpartition("@")
    user, _, password = map(unquote, login.partition(":"))
    with contextlib.suppress(ValueError):
        found = urlsplit(f"{scheme}://{address}")
        if found.scheme in ("http", "https") and found.hostname and found.port != 0:
            # People leave a backslash or a slash in the login unescaped, which URL parsers refuse.
            login = ":".join(quote(part, safe="") for part in (user, password))
            if ":" not in user and max(user + password, default="") <= "\xff":
                return f"{found.scheme}://{f'{login}@' if user else ''}{found.netloc}"
    raise ConfigError(
        f"{parts.scheme.upper()}_PROXY must be an http:// or https:// URL; a user and password "
        "in it must be Latin-1, with no colon in the user"
    )


def without_password(proxy: str) -> str:
    parts = urlsplit(proxy)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}"


def _covers(entry: str, host: str, with_port: str) -> bool:
    """Whether an entry of `NO_PROXY` (a domain, an address or a network) includes the host."""
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip("[]"), strict=False)
    name = entry.lstrip("*.")
    return entry == "*" or any(n == name or n.endswith(f".{name}") for n in (host, with_port))
