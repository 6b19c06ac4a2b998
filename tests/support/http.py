"""Plain HTTP requests, by a client that shares no code with gradnet."""

import json
import urllib.error
import urllib.request

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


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
        return reply.status, json.loads(body) if is_json else body


def get(url, token=None):
    status, body = request(url, token)
    assert status == 200, (status, body)
    return body
