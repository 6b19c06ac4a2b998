"""What the peers agreed on: how a table becomes a model's input, and its output an answer."""

import contextlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self, get_args

import numpy as np
from numpy.typing import ArrayLike, NDArray
from pydantic import Field, model_validator

from gradnet.data import agreement
from gradnet.data.documents import Count, Document, Mean, Spread, all_distinct, require
from gradnet.data.labels import Key, Labels, Task, text_key
from gradnet.data.names import ignoring, name_key, positions, quoted
from gradnet.data.profile import Class, Profile
from gradnet.data.table import Table
from gradnet.errors import ConfigError, DataError
from gradnet.spelling import nearest

# Beyond this many deviations a feature grows as a logarithm. A column that is nearly always the
# same would otherwise turn its rare other values into inputs in the hundreds.
LINEAR_RANGE = 6.0


class Schema(Document):
    version: Literal[1] = 1
    task: Task
    columns: Annotated[tuple[str, ...], Field(min_length=1)]
    means: tuple[Mean, ...]
    deviations: tuple[Spread, ...]  # 0 for a constant column.
    label: str
    classes: tuple[Class, ...] = ()
    target_mean: Mean = 0.0
    target_scale: Annotated[Spread, Field(gt=0)] = 1.0
    rows: Count  # Over all peers, with copies of one table counted once.
    shared: bool  # Whether all peers hold the same table.

    @classmethod
    def agree(cls, profiles: Mapping[str, Profile], task: Task | None = None) -> Self:
        """Merge the profiles, given by peer name. Their order has no bearing on any bit."""
        if task is not None and task not in get_args(Task):
            raise ConfigError(f"task must be 'classification' or 'regression', not {task!r}")
        if not profiles:
            raise DataError("no peer has any data")
        profiles = dict(sorted(profiles.items()))
        agreement.check_columns(profiles)
        profiles = agreement.without_copies(profiles)
        first = next(iter(profiles.values()))
        task = task or agreement.infer_task(profiles)
        means, deviations = zip(*agreement.pool_columns(profiles, first.columns), strict=True)
        mean, deviation = agreement.pool_target(profiles) if task == "regression" else (0.0, 1.0)
        return cls(
            task=task,
            columns=first.columns,
            means=means,
            deviations=deviations,
            label=first.label,
            classes=agreement.pool_classes(profiles) if task == "classification" else (),
            target_mean=mean,
            target_scale=deviation or 1.0,
            rows=sum(profile.rows for profile in profiles.values()),
            shared=len(profiles) == 1,
        )

    def to_json(self) -> str:
        return self.model_dump_json()

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        return cls._parse(text)

    @property
    def outputs(self) -> int:
        """The width of the model's last layer."""
        return len(self.classes) or 1

    @property
    def class_names(self) -> tuple[str, ...]:
        return tuple(each.spelling for each in self.classes)

    def balanced_weights(self) -> NDArray[np.float32]:
        """rows / (classes * count) for each class, so that all classes weigh the same."""
        weights = [self.rows / (len(self.classes) * (each.count or 1)) for each in self.classes]
        return np.array(weights, np.float32)

    def weights_by_name(self, weights: Mapping[str, float]) -> list[float]:
        """A weight for each class, and 1 where `weights` names none. Names match as labels do."""
        places: dict[Key, int] = {}
        for index, each in enumerate(self.classes):
            places[each.key] = places[text_key(each.spelling)] = index
        ordered = [1.0] * len(self.classes)
        for name, weight in weights.items():
            place = places.get(text_key(name))
            with contextlib.suppress(ValueError):
                place = places.get(float(name), place)
            if place is None:
                raise ConfigError(
                    f"class_weights names {quoted(name)}, which is no class; "
                    f"the nearest is {quoted(nearest(name, self.class_names) or '')}"
                )
            ordered[place] = weight
        return ordered

    def check_columns(self, table: Table) -> None:
        """Raise `DataError` unless `table` has exactly these features, and this label."""
        label = table.labelled().name
        if name_key(label) != name_key(self.label):
            raise DataError(
                f"the label is {quoted(label)}, but the group's is {quoted(self.label)}"
            )
        known = positions(table.source, table.columns, self.columns)
        if extra := sorted({*range(len(table.columns))} - {*known}):
            name = table.columns[extra[0]]
            raise DataError(
                f"{table.source} has a column {quoted(name)}, which the group lacks; "
                + ignoring(name)
            )

    def encode(self, table: Table) -> tuple[NDArray[np.float32], NDArray[Any] | None]:
        """`inputs(table)` and `targets(table)`, with None for the latter if there is no label."""
        return self.inputs(table), None if table.labels is None else self.targets(table)

    def inputs(self, table: Table) -> NDArray[np.float32]:
        """The schema's columns, in its order and standardised. Other columns are passed over."""
        order = np.array(positions(table.source, table.columns, self.columns))
        means = np.array(self.means)
        # A model has learnt nothing about a constant column, so that stays 0 whatever it holds.
        scales = np.array([deviation or np.inf for deviation in self.deviations])
        x = np.empty((len(table), len(order)), np.float32)
        for rows in table.batches():
            z = (table.features[rows, order] - means) / scales
            far = np.abs(z) > LINEAR_RANGE
            z[far] = np.sign(z[far]) * (LINEAR_RANGE + np.log1p(np.abs(z[far]) - LINEAR_RANGE))
            x[rows] = z
        return x

    def targets(self, table: Table) -> NDArray[Any]:
        """int64 class indices of shape (rows,), or standardised float32 of shape (rows, 1)."""
        labels = table.labelled()
        if self.task == "classification":
            return self._class_indices(table.source, labels)
        if labels.keys:
            raise DataError(f"{labels.first_text} is not a number to regress on")
        return ((labels.values - self.target_mean) / self.target_scale).astype(np.float32)[:, None]

    def decode(self, outputs: ArrayLike) -> NDArray[Any]:
        """For each row of a model's outputs, the label as it was spelt, or the float64 target."""
        values = np.asarray(outputs)
        if values.ndim == 1 and self.task == "regression":
            values = values[:, None]
        if values.shape[1:] != (self.outputs,):
            raise DataError(f"expected outputs of shape (rows, {self.outputs}), not {values.shape}")
        if self.task == "classification":
            likeliest: NDArray[np.intp] = values.argmax(axis=1)
            return np.array(self.class_names, object)[likeliest]
        return np.asarray(values[:, 0], np.float64) * self.target_scale + self.target_mean

    def _class_indices(self, source: str, labels: Labels) -> NDArray[np.int64]:
        where = f"{source}, column {quoted(labels.name)}"
        if (found := labels.classes()) is None:
            raise DataError(f"{where}: too many distinct labels for {self.outputs} classes")
        keys, indices = found
        known = {each.key: index for index, each in enumerate(self.classes)}
        for key in keys:
            if key not in known:
                listing = ", ".join(map(quoted, self.class_names[:10]))
                raise DataError(
                    f"{where}: {quoted(labels.spelling(key))} is not one of the model's classes, "
                    f"which are {listing}{', ...' if self.outputs > 10 else ''}"
                )
        return np.array([known[key] for key in keys], np.int64)[indices]

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        lengths = {len(self.columns), len(self.means), len(self.deviations)}
        require(len(lengths) == 1, "each column needs a mean and a deviation")
        require(all_distinct([*map(name_key, (*self.columns, self.label))]), "names repeat")
        require(all_distinct([each.key for each in self.classes]), "classes repeat")
        fitting = len(self.classes) > 1 if self.task == "classification" else not self.classes
        require(fitting, "the classes don't fit the task")
        return self
