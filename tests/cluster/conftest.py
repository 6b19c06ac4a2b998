import pytest

from tests.cli.conftest import cli, refusal  # noqa: F401
from tests.cluster.nodes import HEAD, OTHER, Cluster


@pytest.fixture(scope="module")
def cluster():
    """Two nodes of 4 CPUs. The one that isn't the head claims 2 GPUs, and 2 of `ssd`."""
    pytest.importorskip("ray")
    cluster = Cluster()
    try:
        cluster.add(HEAD, "--num-cpus=4", "--num-gpus=0")
        stray = {"GRADNET_TOKEN_FILE": "/nowhere"}  # It must not reach the workers.
        cluster.add(OTHER, "--num-cpus=4", "--num-gpus=2", '--resources={"ssd": 2}', env=stray)
        yield cluster
    finally:
        cluster.stop()


@pytest.fixture
def launch(cluster, stopped_later):
    """`launch(*words)` starts `gradnet launch --ray` on the head."""
    return lambda *words, **options: stopped_later(cluster.launch(*words, **options))
