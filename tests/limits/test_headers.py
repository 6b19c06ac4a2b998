"""A request's headers are bounded before anyone has shown a token."""

import http.client

import pytest


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({f"X-{n}": "v" for n in range(30)}, 200),
        ({f"X-{n}": "v" for n in range(41)}, 400),
        ({"X-Long": "v" * 4000}, 200),
        ({"X-Long": "v" * 4097}, 400),
    ],
    ids=["many", "too many", "long", "too long"],
)
def test_a_request_has_at_most_40_headers_of_4_kib(coordinator, headers, status):
    connection = http.client.HTTPConnection(*coordinator().server.address)
    try:
        connection.request("GET", "/healthz", headers=headers)
        assert connection.getresponse().status == status
    finally:
        connection.close()
