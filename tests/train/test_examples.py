import re
import shlex
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


@pytest.fixture
def example(command):
    """`example(name)` runs the command in that example's docstring, and returns its output."""

    def run(name):
        line = re.search(r"gradnet (launch .*)", (ROOT / "examples" / name).read_text())[1]
        words = [sys.executable if word == "python" else word for word in shlex.split(line)]
        process = command(*words, cwd=ROOT)
        assert process.popen.wait(100) == process.wait() == 0, process.output
        scores = re.findall(r"held-out accuracy ([\d.]+)%", process.stdout)
        assert len(scores) == 3
        assert len(set(scores)) == 1
        return float(scores[0]), process.stdout

    return run


@pytest.mark.slow
def test_the_binary_network_reaches_90_percent(example):
    accuracy, _ = example("binary_network.py")
    assert accuracy >= 90


@pytest.mark.slow
def test_the_search_settles_on_operations_that_pass_the_signal_on(example):
    pytest.importorskip("sklearn")
    accuracy, output = example("operation_search.py")
    choices = set(re.findall(r"layer (\d): (\w+), with probability ([\d.]+)", output))
    assert sorted(layer for layer, _, _ in choices) == ["0", "1", "2"]
    assert all(name != "off" and float(probability) > 0.5 for _, name, probability in choices)
    assert accuracy >= 90
