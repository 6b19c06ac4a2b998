"""The shell samples are typed into a terminal, but for those that say here why not."""

import json
import re
import subprocess

import pytest
from sklearn.datasets import load_wine

from tests.docs.terminal import Terminal
from tests.job.support import write_csv
from tests.security.authority import Authority
from tests.support.pages import ROOT, sample, samples

TRAIN = """
import gradnet
with gradnet.connect() as peer:
    while peer.step < 3:
        peer.aggregate(1.0)
"""
TOKEN, SERVE = "export GRADNET_TOKEN=a-long-secret", "gradnet coordinator"

# Each is typed in order into one terminal. A string is what the page's text says to do first.
SITTINGS = [
    [sample("README", "python train.py"), sample("README", "wine.csv")],
    [sample("commands", "--min-pears"), "gradnet coordinator --config run.toml"],
    [f"{SERVE} --start-peers 4", sample("commands", "gradnet launch")],
    [sample("compression", SERVE), sample("faulty-peers", SERVE), sample("resilience", SERVE)],
    [sample("logging", SERVE), sample("monitoring", "--watch")],
    [
        sample("dashboard", SERVE),
        "export GRADNET_MONITOR_TOKEN=another-secret",
        sample("monitoring", "/peers"),
        sample("monitoring", "openapi.json"),
    ],
    [sample("metrics", SERVE)],
    [sample("machines", "--listen"), sample("machines", "python train.py")],
    [sample("security", "# on every machine")],
    [
        f"{SERVE} --listen 0.0.0.0:7700",
        sample("scaling", "gradnet reducer"),
        sample("scaling", "GRADNET_LISTEN"),
    ],
    [TOKEN, "export SSL_CERT_FILE=ca.pem", sample("security", "fullchain.pem")],
    [TOKEN, sample("security", "--tls-client-ca")],
    [sample("training", "gradnet predict")],
    [sample("training", "north.csv")],
]
RUN_ELSEWHERE = {
    "deploy": "tests/deploy does what can be done without the engines",
    "proxies": "tests/security/test_nginx.py",
    "ray": "tests/cluster",
}
"""Pages whose commands need another program's set-up."""
FOR_DEVELOPERS = re.compile(
    r"(make|pip|pytest|\S*python -m (benchmarks|tests|tools)|gradnet demo)\b"
)
"""CI itself runs these, or they take minutes."""


@pytest.fixture
def folder(tmp_path):
    """With the files that the pages speak of."""
    wine = load_wine()
    header = [*wine.feature_names, "cultivar"]
    rows = [[*row, kind] for row, kind in zip(wine.data, wine.target, strict=True)]
    for name, part in {"wine": rows, "north": rows[::2], "south": rows[1::2]}.items():
        write_csv(tmp_path / f"{name}.csv", header, part)
    write_csv(tmp_path / "new.csv", header[:-1], wine.data[:5])
    (tmp_path / "train.py").write_text(TRAIN)
    (tmp_path / "run.toml").write_text(sample("commands", "run.toml").text)
    authority = Authority(tmp_path / "ca")
    cert, key = authority.issue("localhost").values()
    files = {
        authority.path: "ca.pem",
        cert: "fullchain.pem hub.pem me.pem",
        key: "key.pem hub.key me.key",
    }
    for source, names in files.items():
        for name in names.split():
            (tmp_path / name).symlink_to(source)
    return tmp_path


def name_of(sitting):
    return "+".join(str(step) for step in sitting if not isinstance(step, str))


@pytest.mark.parametrize("sitting", SITTINGS, ids=name_of)
@pytest.mark.slow
def test_it_works_as_typed(sitting, folder, stopped_later):
    terminal = stopped_later(Terminal(folder))
    for step in sitting:
        terminal.type(getattr(step, "text", step))
    terminal.finish()


def test_no_sample_is_forgotten():
    typed = {step for sitting in SITTINGS for step in sitting} | {sample("commands", "run.toml")}
    typed.add(sample("machines", "ssh -N"))  # tests/security/test_tunnel.py runs it.
    for each in samples("sh", "console", "toml"):
        if each not in typed and each.page not in RUN_ELSEWHERE:
            assert all(map(FOR_DEVELOPERS.match, each.text.splitlines())), f"nothing runs {each}"
    # YAML is run by tests/deploy and tests/observability, and the diff by tests/clients.
    others = {(each.page, each.language) for each in samples("yaml", "nginx", "diff")}
    assert others == {
        ("deploy", "yaml"),
        ("metrics", "yaml"),
        ("proxies", "nginx"),
        ("from-ddp", "diff"),
    }
    known = {"python", "sh", "console", "toml", "yaml", "nginx", "diff", "json", "text", ""}
    assert {each.language for each in samples()} <= known


def test_the_samples_that_are_not_typed_are_sound():
    targets = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    for each in samples("sh"):
        assert subprocess.run(["bash", "-n", "-c", each.text]).returncode == 0, each
        assert set(re.findall(r"^make ([\w-]+)", each.text, re.MULTILINE)) <= set(targets), each
    for each in samples("json"):
        assert json.loads(each.text), each
