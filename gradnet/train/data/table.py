"""A clean table in memory."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Self

import numpy as np
import xxhash
from numpy.typing import ArrayLike, NDArray

from gradnet.errors import DataError
from gradnet.train.data.arrays import column_names, features_of, labels_of, same_length
from gradnet.train.data.labels import Labels
from gradnet.train.data.names import Selection, name_key, tidy
from gradnet.train.data.numbers import Floats, Numbers

_BATCH_CELLS = 2**16


@dataclass(frozen=True, eq=False)
class Table:
    """float64 `features` of shape (rows, columns), and perhaps a label for each row.

    A feature is finite, or NaN for a gap. In a column whose position is among `categories`, it is
    an index into that column's categories.
    """

    source: str
    columns: tuple[str, ...]
    features: Floats
    labels: Labels | None = None
    categories: Mapping[int, tuple[str, ...]] = field(default_factory=dict)
    blank_rows: Sequence[int] = ()  # The file's rows that were skipped, with data below them.

    @classmethod
    def from_arrays(
        cls,
        x: ArrayLike,
        y: ArrayLike | None = None,
        *,
        columns: Sequence[str] | None = None,
        label: str = "label",
        source: str = "the data",
    ) -> Self:
        """The columns are named as those of an array `x` in a .npz file, unless names are given."""
        arrays = {"x": np.asarray(x)} | ({} if y is None else {"y": np.asarray(y)})
        same_length(source, arrays)
        names = column_names("x", arrays["x"].shape)
        if columns is not None:
            if len(columns) != len(names) or not all(map(tidy, columns)):
                raise DataError(f"{source} needs a name for each of its {len(names)} columns")
            names = list(map(tidy, columns))
        if y is None:
            Selection().apply(source, names, source)
        else:
            Selection(label).apply(source, [*names, label], source)
        values = arrays["x"].reshape(len(arrays["x"]), -1)
        features = features_of(source, names, values, Numbers(Selection()))
        labels = None if y is None else labels_of(source, label, arrays["y"])
        return cls(source, tuple(names), features, labels)

    def __len__(self) -> int:
        return len(self.features)

    def take(self, rows: NDArray[np.intp]) -> Self:
        labels = None if self.labels is None else self.labels.take(rows)
        return replace(self, features=self.features[rows], labels=labels)

    def labelled(self) -> Labels:
        if self.labels is None:
            raise DataError(f"{self.source} was read without a label; name its column with --label")
        return self.labels

    def batches(self) -> Iterator[slice]:
        """Runs of rows, short enough that a temporary copy of one costs nothing."""
        step = max(1, _BATCH_CELLS // len(self.columns))
        return (slice(start, start + step) for start in range(0, len(self), step))

    def fingerprint(self) -> str:
        """Equal for the same rows in the same order, however the columns are ordered and spelt."""
        keys = [name_key(name) for name in self.columns]
        order = sorted(range(len(keys)), key=keys.__getitem__)
        digest = xxhash.xxh3_128(json.dumps([len(self), sorted(keys)]).encode())
        for rows in self.batches():
            values = np.nan_to_num(self.features[rows, order], nan=np.inf)  # NaN has many forms.
            digest.update((values + 0.0).astype("<f8").tobytes())
        digest.update(json.dumps([self.categories.get(at) for at in order]).encode())
        if labels := self.labels:
            digest.update(json.dumps([name_key(labels.name), labels.keys]).encode())
            digest.update(labels.values.astype("<f8").tobytes())
        return digest.hexdigest()
