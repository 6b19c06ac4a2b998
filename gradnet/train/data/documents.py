"""JSON that peers exchange and store, checked when it is read."""

from collections.abc import Hashable, Sequence
from typing import Annotated, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from gradnet.errors import DataError

Count = Annotated[int, Field(ge=1, le=2**53)]
Mean = Annotated[float, Field(ge=-1e101, le=1e101)]
Spread = Annotated[float, Field(ge=0, le=1e203)]


class Strict(BaseModel):
    model_config = ConfigDict(frozen=True, strict=True, extra="forbid", allow_inf_nan=False)


class Document(Strict):
    """Its `version`, which subclasses declare as their first field, covers all that it holds."""

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        kind = cls.__name__.lower()
        try:
            document = cls.model_validate_json(text)
        except ValidationError as error:
            problems = error.errors()
            for problem in problems:
                if problem["loc"] == ("version",):
                    raise DataError(
                        f"the {kind} has version {str(problem['input'])[:20]}, which this gradnet "
                        "can't read; use the gradnet that wrote it"
                    ) from None
            field = ".".join(map(str, problems[0]["loc"]))
            reason = f"{field[:80]!r}: {problems[0]['msg']}" if field else problems[0]["msg"]
            raise DataError(f"the {kind} is damaged: {reason}") from None
        if "version" not in document.model_fields_set:
            raise DataError(f"the {kind} is damaged: it has no version")
        return document


def require(condition: bool, problem: str) -> None:
    if not condition:
        raise ValueError(problem)


def all_distinct(items: Sequence[Hashable]) -> bool:
    return len(set(items)) == len(items)
