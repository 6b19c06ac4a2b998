"""What `launch --ray` says before it has a cluster."""

import sys

import pytest

from gradnet.cli.models import LaunchConfig
from gradnet.errors import ConfigError


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("--ray local", "expected auto, or the head's HOST:PORT"),
        ("--ray ray://127.0.0.1:10001", "run launch on a node of the cluster"),
        ("--gpus-per-worker 1", "--gpus-per-worker needs --ray"),
        ("--ray auto --gpus-per-worker 1.5", "a whole number, or a fraction"),
        ("--ray auto --cpus-per-worker 0.00001", "a whole number, or a fraction"),
        ("--ray auto --resources-per-worker GPU=1", "of its own, --gpus-per-worker"),
        ("--ray auto --resources-per-worker memory=1", "not a custom resource"),
        ("--ray auto --resources-per-worker ssd=0", "greater than 0"),
    ],
)
def test_a_bad_setting_is_explained(refusal, monkeypatch, words, message):
    monkeypatch.setitem(sys.modules, "ray", None)  # Whatever happens, no cluster is looked for.
    assert message in refusal("launch", "-n1", *words.split(), "--", "true")


def test_without_the_extra_it_says_how_to_get_it(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", None)
    monkeypatch.setenv("GRADNET_RAY", "auto")
    assert "pip install '.[ray]'" in refusal("launch", "-n1", "--", "true")


def test_auto_does_not_follow_a_client_url_in_the_environment(refusal, monkeypatch):
    pytest.importorskip("ray")
    monkeypatch.setenv("RAY_ADDRESS", "ray://127.0.0.1:1")
    assert "RAY_ADDRESS" in refusal("launch", "-n1", "--ray", "auto", "--", "true")


@pytest.mark.parametrize("setting", [{"coordinator": "localhost"}, {"listen": "127.0.0.1:7700"}])
def test_loopback_is_refused_only_on_a_cluster_of_several_machines(setting):
    connection = pytest.importorskip("gradnet.cli.launch.cluster.connection")
    config = LaunchConfig(workers=2, ray="auto", **setting)
    connection.check_reachable(config, ["192.0.2.1", "192.0.2.1"])
    with pytest.raises(ConfigError, match="other nodes can't reach"):
        connection.check_reachable(config, ["192.0.2.1", "192.0.2.2"])
