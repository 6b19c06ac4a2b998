"""Makes each test relay count as a coordinator of this user, so that clear text passes through it.

A peer would otherwise use TLS, as with any tunnel, and the relay could not tell streams apart.
"""

import contextlib
from urllib.parse import urlsplit

from gradnet.transport.home import listening_at
from gradnet.values import Address
from tests.support.relay import Relay


def install():
    start, stop = Relay.__init__, Relay.stop

    def started(relay, *arguments, **options):
        start(relay, *arguments, **options)
        relay.claim = contextlib.ExitStack()
        """Close it to have peers treat the relay as a stranger's."""
        relay.claim.enter_context(listening_at(Address("127.0.0.1", urlsplit(relay.url).port)))

    def stopped(relay):
        with relay.claim:
            stop(relay)

    Relay.__init__, Relay.stop = started, stopped
