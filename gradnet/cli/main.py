"""Picks the command, and turns its errors into one line and an exit status."""

import gc
import json
import os
import sys
from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from gradnet import __version__
from gradnet.cli.parser import Parser
from gradnet.errors import (
    MASK,
    AuthenticationError,
    ConfigError,
    DataError,
    GradnetError,
    UnreachableError,
    without_invitations,
)

# Each command is a module with `main(parser, arguments)`, which is imported only when it is run.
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
_USER_MISTAKES = ConfigError | DataError | UnreachableError | AuthenticationError
_TRUE_ARGUMENTS = "_GRADNET_ARGUMENTS"
_SECRET_FLAGS = ("--token", "--monitor-token")


def main(argv: Sequence[str] | None = None) -> int:
    arguments = _hide_secrets() if argv is None else list(argv)
    program = "gradnet"
    try:
        command = _choose_command(arguments[:1])
        program += f" {command}"
        parser = Parser(prog=program, description=COMMANDS[command])
        status: int = _import_command(command, argv is None).main(parser, arguments[1:])
        sys.stdout.flush()
    except GradnetError as error:
        from gradnet.logs import complain  # Imported late, so that --help starts fast.

        complain(f"{program}: {' '.join(str(error).splitlines())}")
        return 2 if isinstance(error, _USER_MISTAKES) else 1
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:  # As under `| head`. Python's flush at exit would fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    return status


def _hide_secrets() -> list[str]:
    """Take secrets out of the process list, where all users see them. Return the true arguments.

    The process replaces itself with the same command, in which each secret is masked. The true
    arguments go along in a variable, which only the same user can read.
    """
    if handed_over := os.environ.pop(_TRUE_ARGUMENTS, None):
        return list(json.loads(handed_over))
    arguments = sys.argv[1:]
    masked = [_masked(word, before) for before, word in zip(sys.argv, arguments, strict=False)]
    unaltered = sys.orig_argv[-len(arguments) :] == arguments
    # On Windows `exec` makes a new process, and other users can't read a command line anyway.
    if masked != arguments and unaltered and sys.platform != "win32":
        command = [sys.executable, *sys.orig_argv[1 : -len(arguments)], *masked]
        os.execve(sys.executable, command, os.environ | {_TRUE_ARGUMENTS: json.dumps(arguments)})
    return arguments


def _masked(word: str, before: str) -> str:
    flag, equals, _ = word.partition("=")
    if before in _SECRET_FLAGS:
        return MASK
    return f"{flag}={MASK}" if equals and flag in _SECRET_FLAGS else without_invitations(word)


def _import_command(command: str, own_process: bool) -> ModuleType:
    """Imports make many objects and little garbage, so the garbage collector skips them."""
    module = "gradnet.cli.launch.command" if command == "launch" else f"gradnet.cli.{command}"
    if not own_process:
        return import_module(module)
    gc.disable()
    try:
        return import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _choose_command(first: list[str]) -> str:
    parser = Parser(prog="gradnet", description="Train one model on unequal, unreliable machines.")
    parser.usage = "%(prog)s COMMAND ..."
    parser.epilog = "New here? Try gradnet demo. gradnet COMMAND --help lists a command's settings."
    version = f"gradnet {__version__}"
    parser.add_argument("--version", action="version", version=version, help="Show the version.")
    commands = parser.add_argument_group("commands")
    for name, summary in COMMANDS.items():  # Only so that --help lists them.
        commands.add_argument(name, nargs="?", help=summary)
    if first and not first[0].startswith("-"):
        return parser.choose("command", first[0], COMMANDS)
    parser.parse(first)
    parser.print_help()
    raise SystemExit(2)
