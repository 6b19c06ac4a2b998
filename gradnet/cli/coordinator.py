"""`gradnet coordinator`."""

import logging

from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.process import STOP_SIGNALS, allow_many_files, on_signals
from gradnet.coordinator.daemon import Coordinator
from gradnet.logs import log_as_command
from gradnet.settings.models import CoordinatorConfig
from gradnet.transport import loop

log = logging.getLogger("gradnet.coordinator")


def main(parser: Parser, arguments: list[str]) -> int:
    config = load(parser, CoordinatorConfig, arguments).config
    log_as_command(config)
    allow_many_files()
    loop.run(_serve(config))
    return 0


async def _serve(config: CoordinatorConfig) -> None:
    coordinator = Coordinator(config)
    coordinator.expect_restart()  # Peers wait for it, as the user may run this command again.
    on_signals(STOP_SIGNALS, lambda _: coordinator.ended.set())
    async with coordinator:
        server = coordinator.server
        print(f"listening on {server.url}", flush=True)
        if server.tls and (config.tls_cert or config.tls_self_signed):
            print(f"fingerprint {server.tls.fingerprint}", flush=True)
            if not server.tls.lasting:
                log.warning("a restart will change the fingerprint; --state-dir would keep it")
        if server.invitation:
            print(f"invitation {server.invitation.text()}", flush=True)
        elif config.token and server.tls:
            log.info("there is no invitation, as a token was given; peers need that and the URL")
        elif config.insecure and not (config.token or config.tls_client_ca):
            log.warning("insecure is set, and no token: whoever reaches this port can join")
        await coordinator.ended.wait()
        log.info("stopping")
