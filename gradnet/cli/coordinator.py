"""`gradnet coordinator`."""

import logging

from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.process import STOP_SIGNALS, log_to_stderr, on_signals
from gradnet.config import CoordinatorConfig
from gradnet.coordinator.daemon import Coordinator
from gradnet.transport import loop


def main(parser: Parser, arguments: list[str]) -> int:
    config = load(parser, CoordinatorConfig, arguments).config
    log_to_stderr()
    loop.run(_serve(config))
    return 0


async def _serve(config: CoordinatorConfig) -> None:
    coordinator = Coordinator(config)
    on_signals(STOP_SIGNALS, lambda _: coordinator.ended.set())
    async with coordinator:
        print(f"listening on {coordinator.server.url}", flush=True)
        await coordinator.ended.wait()
        logging.getLogger("gradnet.coordinator").info("stopping")
