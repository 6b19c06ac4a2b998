"""Finds the outside programs that some tests run. `.ci/run` installs them all."""

import os
import shutil
from pathlib import Path

import pytest

_ELSEWHERE = os.pathsep.join([str(Path(__file__).parents[2] / ".tools/bin"), "/usr/sbin"])


def program(name):
    """The path of a program. Without it the test is skipped, or with REQUIRE_PROGRAMS fails."""
    if not (path := shutil.which(name) or shutil.which(name, path=_ELSEWHERE)):
        (pytest.fail if os.environ.get("REQUIRE_PROGRAMS") else pytest.skip)(f"needs {name}")
    return path
