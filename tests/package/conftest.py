"""`make test-package`. Installing needs a package index."""

import pytest

from benchmarks import footprint
from tests.support.processes import Process, program


@pytest.fixture(scope="session")
def archives(tmp_path_factory):
    """The sdist, and the wheel that was built from it."""
    return footprint.build(tmp_path_factory.mktemp("dist"))


@pytest.fixture(scope="session", params=["wheel", "git"])
def environment(request, tmp_path_factory):
    """A new virtual environment with the base install. The git URL gives the last commit."""
    if request.param == "wheel":
        requirement = str(request.getfixturevalue("archives")[1])
    else:
        program("git")
        if not (footprint.ROOT / ".git").exists():
            pytest.skip("needs a git checkout")
        requirement = f"git+{footprint.ROOT.as_uri()}"
    return footprint.install(requirement, tmp_path_factory.mktemp(request.param))


@pytest.fixture
def installed(environment, stopped_later, tmp_path, monkeypatch):
    """`installed("gradnet", "demo")` starts a program of that environment, in an empty folder."""
    monkeypatch.delenv("PYTHONPATH", raising=False)
    return lambda name, *words: stopped_later(
        Process([environment / "bin" / name, *words], cwd=tmp_path)
    )
