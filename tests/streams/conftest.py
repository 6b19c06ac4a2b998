from tests.support.group import group, join, relay, size  # noqa: F401
