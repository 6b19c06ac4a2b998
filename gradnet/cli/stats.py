"""`gradnet stats`."""

import json
import sys
import time

from pydantic import TypeAdapter, ValidationError
from rich.console import Console, Group
from rich.live import Live

from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.tables import peers_table, stats_table
from gradnet.config import ClientConfig
from gradnet.errors import UnreachableError
from gradnet.reports import BackwardPassStats, PeerReport
from gradnet.transport import loop
from gradnet.transport.client import get_json

WATCH_SECONDS = 1.0


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="Print /stats as JSON, on one line.")
    parser.add_argument("--watch", action="store_true", help="Ask again every second.")
    config, _, flags = load(parser, ClientConfig, arguments, url=True)
    # Only a terminal has an edge at which names must be cut short.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    if flags.watch and not flags.json and console.is_terminal:
        with Live(_tables(config), console=console, auto_refresh=False) as live:
            while True:
                time.sleep(WATCH_SECONDS)
                live.update(_tables(config), refresh=True)
    while True:
        if flags.json:
            print(json.dumps(loop.run(get_json(config, "/stats"))), flush=True)
        else:
            console.print(_tables(config))
        if not flags.watch:
            return 0
        time.sleep(WATCH_SECONDS)


def _tables(config: ClientConfig) -> Group:
    stats, peers = (loop.run(get_json(config, path)) for path in ("/stats", "/peers"))
    try:
        return Group(
            stats_table(BackwardPassStats.model_validate(stats)),
            "",
            peers_table(TypeAdapter(list[PeerReport]).validate_python(peers)),
        )
    except ValidationError:
        raise UnreachableError(f"{config.coordinator} doesn't answer as a coordinator") from None
