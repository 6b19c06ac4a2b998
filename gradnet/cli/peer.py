"""`gradnet peer`."""

from rich.console import Console

from gradnet.cli.models import WorkerConfig
from gradnet.cli.options import load
from gradnet.cli.parser import Parser
from gradnet.cli.process import exit_on_signals, log_to_stderr
from gradnet.cli.progress import ProgressDisplay
from gradnet.peer.arguments import check_joining
from gradnet.peer.blocking import Peer
from gradnet.train.job import train


def main(parser: Parser, arguments: list[str]) -> int:
    config = load(parser, WorkerConfig, arguments, url=True).config
    log_to_stderr("%(message)s")
    exit_on_signals()
    with Peer(check_joining(config)) as peer:
        if peer.listen_url:
            print(f"listening on {peer.listen_url}", flush=True)
        with ProgressDisplay(Console()) as progress:

            def report(step: int, epochs: float, loss: float) -> None:
                text = f"step {step}, epoch {epochs:.1f} of {config.epochs}, loss {loss:.4f}"
                progress.update(epochs / config.epochs, text)

            outcome = train(config, peer, report)
    print(f"held-out accuracy {outcome.accuracy:.1%}, model hash {outcome.model_hash}")
    return 0
