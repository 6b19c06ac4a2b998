"""What a peer tells the others about its table."""

from collections.abc import Callable
from typing import Annotated, Self

import numpy as np
from numpy.typing import ArrayLike
from pydantic import Field, model_validator

from gradnet.errors import DataError
from gradnet.train.data.documents import Count, Mean, Spread, Strict, all_distinct, require
from gradnet.train.data.labels import FEW_CLASSES, MAX_CLASSES, Labels, is_whole
from gradnet.train.data.names import name_key
from gradnet.train.data.numbers import Floats
from gradnet.train.data.table import Table


class Moments(Strict):
    count: Annotated[int, Field(ge=0, le=2**53)]  # Of the cells that are no gaps.
    mean: Mean
    variance: Spread


class Class(Strict):
    key: float | str
    spelling: str
    count: Annotated[int, Field(ge=0, le=2**53)]  # Of training rows; 0 if all are held out.


class Summary(Strict):
    """Of one table. Its size doesn't grow with the rows."""

    fingerprint: Annotated[str, Field(pattern=r"^[0-9a-f]{32}$")]
    rows: Count
    columns: Annotated[tuple[str, ...], Field(min_length=1)]
    contents: tuple[Moments | tuple[str, ...], ...]  # Of each column: moments, or categories.
    label: str
    classes: Annotated[tuple[Class, ...], Field(max_length=MAX_CLASSES)]  # () if too many.
    target: Moments | None  # None if any label is text.
    first_text: str | None  # The place and content of the first such label.

    @classmethod
    def of(cls, table: Table, whole: Table | None = None) -> Self:
        """`table` has the training rows, and `whole` the held-out ones as well.

        The latter only say which labels there are, so that the task and the classes fit them too.
        """
        labels = table.labelled()
        if not len(table):
            raise DataError(f"{table.source} has no rows")
        target = None if labels.keys else _moments(table, labels.values[:, None])[0]
        return cls(
            fingerprint=table.fingerprint(),
            rows=len(table),
            columns=table.columns,
            contents=_contents(table),
            label=labels.name,
            classes=_classes(labels if whole is None else whole.labelled(), labels),
            target=target,
            first_text=labels.first_text,
        )

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        keys = [each.key for each in self.classes]
        require(len(self.contents) == len(self.columns), "each column needs its contents")
        require(all_distinct([*map(name_key, (*self.columns, self.label))]), "names repeat")
        require(all_distinct(keys), "classes repeat")
        require((self.target is None) != (self.first_text is None), "labels are numbers or text")
        if self.target is not None:
            require(not any(isinstance(key, str) for key in keys), "a numeric label is text")
        if self.classes or self.target is None:
            require(sum(each.count for each in self.classes) == self.rows, "counts don't add up")
        return self


def _contents(table: Table) -> tuple[Moments | tuple[str, ...], ...]:
    contents: list[Moments | tuple[str, ...]] = [*_moments(table, table.features)]
    for at, categories in table.categories.items():
        codes = np.unique(table.features[:, at])
        contents[at] = tuple(categories[int(code)] for code in codes[~np.isnan(codes)])
    return tuple(contents)


def _moments(table: Table, values: Floats) -> tuple[Moments, ...]:
    """In two passes, around the least value: an offset costs no digits, and a constant gives 0."""
    origin = np.nan_to_num(np.fmin.reduce(values))

    def total(term: Callable[[Floats], ArrayLike]) -> Floats:
        sums = np.zeros(values.shape[1])
        for rows in table.batches():
            sums += np.nansum(term(values[rows] - origin), axis=0)
        return sums

    counts = total(np.isfinite)
    shift = total(lambda batch: batch) / np.maximum(counts, 1)
    variances = total(lambda batch: (batch - shift) ** 2) / np.maximum(counts, 1)
    columns = zip(counts.tolist(), (origin + shift).tolist(), variances.tolist(), strict=True)
    return tuple(Moments(count=int(n), mean=mean, variance=var) for n, mean, var in columns)


def _classes(labels: Labels, training: Labels) -> tuple[Class, ...]:
    if (found := labels.classes()) is None:
        return ()
    keys, _ = found
    if not labels.keys and len(keys) > FEW_CLASSES and not all(map(is_whole, keys)):
        return ()  # Measurements, which the other peers have no need to see.
    indices = np.searchsorted(np.unique(labels.values), training.values)
    counts = np.bincount(indices, minlength=len(keys))
    return tuple(
        Class(key=key, spelling=labels.spelling(key), count=count)
        for key, count in zip(keys, counts.tolist(), strict=True)
    )
