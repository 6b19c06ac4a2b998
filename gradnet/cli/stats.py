"""`gradnet stats`."""

import json
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from pydantic import ValidationError
from rich.console import Console
from rich.live import Live

from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.tables import RunReports, full_view, outage, screen_view
from gradnet.errors import UnreachableError
from gradnet.settings.models import ClientConfig
from gradnet.transport import loop
from gradnet.transport.client import Client, get_json

T = TypeVar("T")

WATCH_SECONDS = 1.0
_ROUTES = {
    "stats": "/stats",
    "peers": "/peers",
    "history": "/history",
    "recent": "/history?last=20",
    "events": "/events",
}


def main(parser: Parser, arguments: list[str]) -> int:
    parser.add_argument("--json", action="store_true", help="Print /stats as JSON, on one line.")
    parser.add_argument("--watch", action="store_true", help="Ask again every second.")
    config, _, flags = load(parser, ClientConfig, arguments, url=True)
    # Long names are cut short only on a terminal.
    console = Console(width=None if sys.stdout.isatty() else 10_000)
    if flags.json:
        for answer in _answers(lambda: loop.run(get_json(config, "/stats")), flags.watch):
            if isinstance(answer, UnreachableError):
                print(f"gradnet stats: {answer}; trying on", file=sys.stderr)
            else:
                print(json.dumps(answer), flush=True)
        return 0
    answers = _answers(lambda: loop.run(_fetch_reports(config)), flags.watch)
    if flags.watch and console.is_terminal:
        with Live(console=console, auto_refresh=False) as live:
            for each in answers:
                view = screen_view(each, console) if isinstance(each, RunReports) else outage(each)
                live.update(view, refresh=True)
    for each in answers:
        with console.capture() as page:
            console.print(full_view(each) if isinstance(each, RunReports) else outage(each))
        print(*map(str.rstrip, page.get().splitlines()), sep="\n", flush=True)  # Rows are padded.
    return 0


def _answers(ask: Callable[[], T], watch: bool) -> Iterator[T | UnreachableError]:
    """Only the first request may raise. A later outage is yielded once, as it may be a restart."""
    yield ask()
    reachable = True
    while watch:
        time.sleep(WATCH_SECONDS)
        try:
            answer = ask()
        except UnreachableError as error:
            if reachable:
                yield error
            reachable = False
        else:
            reachable = True
            yield answer


async def _fetch_reports(config: ClientConfig) -> RunReports:
    async with Client(config) as client:
        answers: dict[str, Any] = {key: await client.get_json(r) for key, r in _ROUTES.items()}
    try:
        return RunReports.model_validate(answers)
    except ValidationError:
        raise UnreachableError(f"{config.coordinator} doesn't answer as a coordinator") from None
