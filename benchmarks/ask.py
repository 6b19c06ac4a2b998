"""Prints a coordinator's answers to monitoring routes. It runs where that coordinator is reachable.

The arguments are the invitation or the URL, and then the routes.
"""

import asyncio
import json
import sys

from gradnet.peer.options import peer_config
from gradnet.transport.client import get_json


def main() -> None:
    url, *routes = sys.argv[1:]
    print(
        json.dumps([asyncio.run(get_json(peer_config(url), route)) for route in routes]), flush=True
    )
