from tests.support.group import group, join, relay  # noqa: F401
