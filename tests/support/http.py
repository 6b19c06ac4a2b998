"""Plain HTTP requests, by a client that shares no code with gradnet."""

import json
import ssl
import urllib.error
import urllib.request


def trusting():
    """A TLS context that takes any certificate."""
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    return context


_opener = urllib.request.build_opener(
    urllib.request.ProxyHandler({}), urllib.request.HTTPSHandler(context=trusting())
)


def request(url, token=None, method="GET", data=None, headers=None):
    """The status, and the body: decoded if it is JSON, else bytes."""
    headers = {**(headers or {}), **({"Authorization": f"Bearer {token}"} if token else {})}
    try:
        reply = _opener.open(urllib.request.Request(url, data, headers, method=method), timeout=60)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        body = reply.read()
        is_json = reply.headers.get_content_type() == "application/json"
        return reply.status, json.loads(body) if is_json and body else body


def get(url, token=None):
    status, body = request(url, token)
    assert status == 200, (status, body)
    return body
