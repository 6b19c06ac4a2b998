from tests.sharded.conftest import site  # noqa: F401
from tests.support.group import group, join, relay, size  # noqa: F401
