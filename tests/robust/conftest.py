from tests.support.group import group, join  # noqa: F401
