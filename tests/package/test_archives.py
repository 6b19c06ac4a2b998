import tarfile
import zipfile
from pathlib import PurePosixPath

import pytest

from benchmarks.footprint import ROOT

pytestmark = pytest.mark.timeout(600)

SDIST = {
    *("benchmarks", "deploy", "docs", "examples", "gradnet", "tests", "tools"),
    *(".gitignore", "docker-compose.yml", "LICENSE", "Makefile", "PKG-INFO", "pyproject.toml"),
    *("README.md", ".dockerignore"),
}


def test_the_wheel_has_every_file_of_the_package_and_the_licence(archives):
    with zipfile.ZipFile(archives[1]) as wheel:
        names = set(wheel.namelist())
    files = [path for path in (ROOT / "gradnet").rglob("*") if path.is_file()]
    expected = {path.relative_to(ROOT).as_posix() for path in files if path.suffix != ".pyc"}
    assert {name for name in names if ".dist-info/" not in name} == expected
    assert {
        "gradnet/py.typed",
        "gradnet/monitor/dashboard/page.html",
        "gradnet/train/datasets/digits.csv.gz",
        "gradnet/train/datasets/README.md",
    } <= names
    assert any(name.endswith(".dist-info/licenses/LICENSE") for name in names)
    assert archives[1].name.endswith("-py3-none-any.whl")


def test_the_sdist_has_the_sources_and_nothing_generated(archives):
    with tarfile.open(archives[0]) as sdist:
        paths = [PurePosixPath(name).parts[1:] for name in sdist.getnames()]
    assert {parts[0] for parts in paths} == SDIST
    assert not [parts for parts in paths if "__pycache__" in parts]
    assert not [parts for parts in paths if parts[-1] in (".env", "tokens.env")]
    assert archives[0].stat().st_size < 3 * 10**6
