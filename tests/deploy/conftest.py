import sys

import pytest

from tests.deploy.host import Host


@pytest.fixture
def host(tmp_path, stopped_later):
    if sys.platform != "linux":
        pytest.skip("the deployments run on Linux")
    host = Host(tmp_path, stopped_later)
    yield host
    assert not list(host.folder("read-only").iterdir())
