from tests.support.group import group, join, size  # noqa: F401
