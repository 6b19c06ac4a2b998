import pytest


@pytest.fixture
def saved(tmp_path):
    """`saved(content)` writes text or bytes to a file, and returns its path."""

    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return path

    return save
