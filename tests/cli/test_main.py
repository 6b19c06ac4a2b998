import importlib.metadata
import re
import subprocess
import sysconfig
from pathlib import Path

import pytest

from gradnet.cli.main import COMMANDS
from gradnet.cli.models import LaunchConfig
from gradnet.cli.options import flag_of
from gradnet.train.config import JobConfig


def test_the_installed_command_prints_the_packages_version():
    program = Path(sysconfig.get_path("scripts")) / "gradnet"
    printed = subprocess.check_output([program, "--version"], text=True)
    assert printed == f"gradnet {importlib.metadata.version('gradnet')}\n"


@pytest.mark.parametrize(("words", "status"), [([], 2), (["--help"], 0)])
def test_help_lists_the_commands(cli, words, status):
    outcome = cli(*words)
    assert outcome.status == status
    assert {"coordinator", "peer", "launch", "stats", "demo"} <= set(outcome.stdout.split())


@pytest.mark.parametrize("name", COMMANDS)
def test_each_command_has_help(cli, name):
    status, stdout, _ = cli(name, "--help")
    assert status == 0
    assert stdout.startswith(f"usage: gradnet {name}")


def test_help_explains_each_setting_and_gives_its_default(cli):
    text = " ".join(cli("coordinator", "--help").stdout.split())
    assert "Port 0 picks a free one. Default: 127.0.0.1:7700." in text


def test_the_reference_has_a_row_for_each_setting_of_coordinator_and_launch():
    page = (Path(__file__).parents[2] / "docs" / "commands.md").read_text()
    documented = set(re.findall(r"^\| (?:`-\w`, )?`(--[\w-]+)", page, re.MULTILINE))
    keys = LaunchConfig.model_fields.keys() - JobConfig.model_fields.keys()
    assert documented == {flag_of(key) for key in keys}


def test_the_coordinator_needs_neither_torch_nor_autograd(script):
    source = "import sys, gradnet.cli.coordinator; print({'torch', 'autograd'} & set(sys.modules))"
    process = script(source)
    assert (process.wait(), process.stdout) == (0, "set()\n")
