"""What every reader of a stored format does first. docs/storage.md describes the formats."""

from gradnet.errors import GradnetError


def check_version(what: str, found: object, known: int, error: type[GradnetError]) -> None:
    if found != known:
        raise error(
            f"{what} has format version {found!r}, and this gradnet reads version {known}; "
            "upgrade gradnet"
        )
