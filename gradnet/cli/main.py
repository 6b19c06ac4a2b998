"""Picks the command, and turns its errors into one line and an exit status."""

import gc
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from gradnet import __version__
from gradnet.cli.parser import Parser
from gradnet.cli.process_list import own_arguments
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
    "invite": "Print the invitation of a coordinator on this machine again.",
    "peer": "Train as one peer of a run, with the built-in trainer.",
    "launch": "Run N workers here or on a Ray cluster: built-in ones, or your own COMMAND.",
    "reducer": "Lend this machine's bandwidth to a run, without training.",
    "predict": "Apply a saved model to a table, and print the predictions as CSV.",
    "stats": "Show how a run is going.",
    "demo": "Train on handwritten digits with 4 workers, killing one and bringing it back.",
}
_MISTAKES = ConfigError | DataError | UnreachableError | AuthenticationError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = own_arguments() if argv is None else list(argv)
    program = "gradnet"
    try:
        command = _command(arguments[:1])
        program += f" {command}"
        parser = Parser(prog=program, description=COMMANDS[command])
        status: int = _imported(command, argv is None).main(parser, arguments[1:])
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


def _imported(command: str, own_process: bool) -> ModuleType:
    """Imports leave little garbage, so the collector is kept from searching their objects."""
    module = "gradnet.cli.launch.command" if command == "launch" else f"gradnet.cli.{command}"
    if not own_process:
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _command(first: list[str]) -> str:
    parser = Parser(prog="gradnet", description="Train one model on unequal, unreliable machines.")
    parser.usage = "%(prog)s COMMAND ..."
    parser.epilog = "New here? Try gradnet demo. gradnet COMMAND --help lists a command's settings."
    version = f"gradnet {__version__}"
    parser.add_argument("--version", action="version", version=version, help="Show the version.")
    commands = parser.add_argument_group("commands")
    for name, summary in COMMANDS.items():  # Only to be listed.
        commands.add_argument(name, nargs="?", help=summary)
    if first and not first[0].startswith("-"):
        return parser.choose("command", first[0], COMMANDS)
    parser.parse(first)
    parser.print_help()
    raise SystemExit(2)
