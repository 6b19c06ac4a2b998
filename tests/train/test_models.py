import sys

import pytest

import gradnet
from gradnet.train.models import load_model

FILES = {
    "mine.py": "from neighbour import model\nwidth = 3\n",
    "neighbour.py": "def model(net, x):\n    return 'found'\n",
    "nets/inner.py": "def model(net, x):\n    return 'found'\n",
    "broken.py": "x = 1\n1 / 0\n",
    "unparsable.py": "def model(:\n",
    "needy.py": "import not_installed_anywhere\n",
    "json.py": "",
}


@pytest.fixture(autouse=True)
def _working_directory(tmp_path, monkeypatch):
    (tmp_path / "nets").mkdir()
    for name, source in FILES.items():
        (tmp_path / name).write_text(source)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    for name in ("mine", "neighbour", "nets", "nets.inner", "inner"):
        sys.modules.pop(name, None)


@pytest.mark.parametrize("source", ["mine", "mine.py", "nets.inner", "nets/inner.py"])
def test_a_model_is_found_from_the_working_directory(source):
    assert load_model(f"{source}:model")(None, None) == "found"


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("absent:model", "no module absent in "),
        ("nets.absent:model", "no module nets.absent in "),
        ("absent.py:model", "can't find the model's file"),
        (".mine:model", "can't be imported"),
        ("mine:modle", "mine.py has no function modle; did you mean model"),
        ("mine:width", "of type int, not a function"),
        ("broken:model", r"ZeroDivisionError.*broken.py, line 2"),
        ("unparsable:model", r"SyntaxError.*unparsable.py, line 1"),
        ("needy:model", "importing needy failed.*not_installed_anywhere"),
        ("json:model", "name of another module, json; rename it"),
    ],
)
def test_a_model_that_cannot_be_loaded_is_explained(name, message):
    with pytest.raises(gradnet.ConfigError, match=message):
        load_model(name)
