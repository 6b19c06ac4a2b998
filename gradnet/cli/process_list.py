"""Takes a secret that was typed as an argument out of the process list, where all users see it.

The process replaces itself with the same command, in which each secret is masked. The true
arguments go along in a variable, which only the same user can read.
"""

import json
import os
import sys

from gradnet.errors import MASK, without_invitations

_VARIABLE = "_GRADNET_ARGUMENTS"
_SECRET_FLAGS = ("--token", "--monitor-token")


def own_arguments() -> list[str]:
    """This process's arguments. If they hold a secret, the process first starts afresh."""
    if handed_over := os.environ.pop(_VARIABLE, None):
        return list(json.loads(handed_over))
    arguments = sys.argv[1:]
    masked = [_masked(word, before) for before, word in zip(sys.argv, arguments, strict=False)]
    typed = sys.orig_argv[-len(arguments) :] == arguments
    # On Windows `exec` makes a new process, and other users can't read a command line anyway.
    if masked != arguments and typed and sys.platform != "win32":
        command = [sys.executable, *sys.orig_argv[1 : -len(arguments)], *masked]
        os.execve(sys.executable, command, os.environ | {_VARIABLE: json.dumps(arguments)})
    return arguments


def _masked(word: str, before: str) -> str:
    flag, equals, _ = word.partition("=")
    if before in _SECRET_FLAGS:
        return MASK
    return f"{flag}={MASK}" if equals and flag in _SECRET_FLAGS else without_invitations(word)
