"""Commands for launch to run as workers, and helpers for the processes that tests start."""

import sys
import textwrap

import psutil


def python(source):
    """The end of a command line whose workers run `source`, with their name in `NAME`."""
    prelude = "import json, os, signal, subprocess, sys, time\nNAME = os.environ['GRADNET_NAME']\n"
    return ["--", sys.executable, "-c", prelude + textwrap.dedent(source)]


def shell(source):
    return ["--", "sh", "-c", source]


def alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


# Runs `gradnet *argv` on a terminal. The hang-up is what ends it when this program is killed, so
# it must not inherit an ignored SIGHUP from nohup.
IN_TERMINAL = """
import os, pty, signal, sys
signal.signal(signal.SIGHUP, signal.SIG_DFL)
os.environ.update(TERM="xterm", LINES="24", PYTHONIOENCODING="utf-8")
sys.exit(os.waitstatus_to_exitcode(pty.spawn([sys.executable, "-m", "gradnet", *sys.argv[1:]])))
"""
ONE_STEP = """
import gradnet, numpy
with gradnet.connect() as peer:
    print(*peer.aggregate(numpy.ones(2)).contributors)
"""
