"""Picks the command, and turns its errors into one line and an exit status."""

import os
import sys
from collections.abc import Sequence
from importlib import import_module

from gradnet import __version__
from gradnet.cli.parser import Parser
from gradnet.errors import (
    AuthenticationError,
    ConfigError,
    DataError,
    GradnetError,
    UnreachableError,
)

# Each is a module here with `main(parser, arguments)`, imported only when it is called for.
COMMANDS = {
    "coordinator": "Run the daemon that peers dial.",
    "peer": "Run one worker of the built-in trainer.",
    "launch": "Run N workers here or on a Ray cluster: built-in ones, or your own COMMAND.",
    "reducer": "Lend this machine's bandwidth to a run, without training.",
    "predict": "Apply a saved model to a table, and print the predictions as CSV.",
    "stats": "Show how a run is going.",
    "demo": "Train on handwritten digits with 4 workers, killing one and bringing it back.",
}
_MISTAKES = ConfigError | DataError | UnreachableError | AuthenticationError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    program = "gradnet"
    try:
        command = _command(arguments[:1])
        program += f" {command}"
        parser = Parser(prog=program, description=COMMANDS[command])
        status: int = import_module(f"gradnet.cli.{command}").main(parser, arguments[1:])
        sys.stdout.flush()
    except GradnetError as error:
        from gradnet.logs import complain  # Only now, so that --help needn't wait for logging.

        complain(f"{program}: {' '.join(str(error).splitlines())}")
        return 2 if isinstance(error, _MISTAKES) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python would complain again on its way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _command(first: list[str]) -> str:
    parser = Parser(prog="gradnet", description="Train one model on unequal, unreliable machines.")
    parser.add_argument("--version", action="version", version=f"gradnet {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    if first and not first[0].startswith("-"):
        return parser.choose("command", first[0], COMMANDS)
    parser.parse(first)
    parser.print_help()
    raise SystemExit(2)
