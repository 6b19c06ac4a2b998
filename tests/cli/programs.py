"""Commands for launch to run as workers."""

import sys
import textwrap


def python(source):
    """The end of a command line whose workers run `source`, with their name in `NAME`."""
    prelude = "import json, os, signal, subprocess, sys, time\nNAME = os.environ['GRADNET_NAME']\n"
    return ["--", sys.executable, "-c", prelude + textwrap.dedent(source)]


def shell(source):
    return ["--", "sh", "-c", source]


ONE_STEP = """
import gradnet, numpy
with gradnet.connect() as peer:
    print(*peer.aggregate(numpy.ones(2)).contributors)
"""
