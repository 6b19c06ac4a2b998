import importlib.metadata
import subprocess
import sysconfig
from pathlib import Path

import pytest

from gradnet.cli.main import COMMANDS


def test_the_installed_command_prints_the_packages_version():
    program = Path(sysconfig.get_path("scripts")) / "gradnet"
    printed = subprocess.check_output([program, "--version"], text=True)
    assert printed == f"gradnet {importlib.metadata.version('gradnet')}\n"


@pytest.mark.parametrize(("words", "status"), [([], 2), (["--help"], 0)])
def test_help_lists_the_commands(cli, words, status):
    outcome = cli(*words)
    assert outcome.status == status
    assert COMMANDS.keys() <= set(outcome.stdout.split())


def test_each_start_imports_only_what_it_needs(script):
    process = script("""
        import gc, sys
        from gradnet.cli.main import main
        assert not {"aiohttp", "numpy", "pydantic", "torch"} & sys.modules.keys()
        sys.argv[1:] = ["coordinator", "--min-peers=0"]
        assert main() == 2
        assert not {"autograd", "gradnet.train", "rich", "torch"} & sys.modules.keys()
        assert gc.isenabled()
        assert (main(["launch", "-n1", "--", "true"]), "ray" in sys.modules) == (0, False)
    """)
    assert process.wait() == 0, process.output
