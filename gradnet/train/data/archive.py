"""Tables from .npz files."""

import tokenize
import zipfile
from collections.abc import Iterator
from dataclasses import replace
from itertools import groupby
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gradnet.errors import DataError
from gradnet.train.data.arrays import (
    categories_of,
    column_names,
    features_of,
    labels_of,
    same_length,
)
from gradnet.train.data.categories import CategoryReader
from gradnet.train.data.files import File, unsupported
from gradnet.train.data.names import Selection, ignoring, name_key, positions, quoted, tidy
from gradnet.train.data.numbers import Numbers
from gradnet.train.data.table import Table


def read_archive(file: File, selection: Selection) -> Table:
    source = file.name
    arrays = dict(_load(file, selection))
    label = None
    if selection.label is not None:
        label = list(arrays)[positions(source, list(arrays), [selection.label])[0]]
        arrays[label] = arrays.pop(label)  # Last, so that it sets the number of rows.

    origins = [
        (column, name, index)
        for name, values in arrays.items()
        for index, column in enumerate(column_names(name, () if name == label else values.shape))
    ]
    names = [column for column, _, _ in origins]
    # An ignored array was never loaded, so what is left to ignore are single columns.
    whole = set(map(name_key, _members(file)))
    ignore = [name for name in selection.ignore if name_key(name) not in whole - selection.named()]
    chosen, _ = replace(selection, ignore=ignore).apply(source, names, source)
    used = {origins[index][1] for index in chosen} | {label}
    rows = same_length(source, {name: arrays[name] for name in arrays if name in used})

    columns = tuple(names[index] for index in chosen)
    categorical = selection.categories_among(source, columns)
    features, categories = np.empty((rows, len(chosen))), {}
    numbers = Numbers(selection)

    def run_of(at: int) -> tuple[str, int | None]:
        """Neighbours from one array are copied together, and a column of categories alone."""
        return origins[chosen[at]][1], at if at in categorical else None

    for (name, alone), run in groupby(range(len(chosen)), run_of):
        places = list(run)
        indices = [origins[chosen[at]][2] for at in places]
        values = arrays[name].reshape(rows, -1)
        if indices != list(range(values.shape[1])):
            values = values[:, indices]
        if alone is None:
            span = slice(places[0], places[-1] + 1)
            features_of(source, columns[span], values, numbers, features[:, span])
        else:
            reader, out = CategoryReader(numbers, not selection.columns), features[:, alone]
            categories[alone] = categories_of(source, columns[alone], values, reader, out)
    labels = None if label is None else labels_of(source, label, arrays[label])
    return Table(source, columns, features, labels, categories)


def _members(file: File) -> dict[str, str]:
    """Each array's name, and that of its member in the archive."""
    with file.binary() as stream, zipfile.ZipFile(stream) as archive:
        members = archive.namelist()
    if not members or not all(member.endswith(".npy") for member in members):
        raise unsupported(file.name, "a workbook or a ZIP archive of something else than arrays")
    return {tidy(member.removesuffix(".npy")): member for member in members}


def _load(file: File, selection: Selection) -> Iterator[tuple[str, NDArray[Any]]]:
    members = _members(file)
    named = selection.named()
    needed = named | {key.rpartition("[")[0] for key in named}
    ignored = set(map(name_key, selection.ignore)) - named
    with file.binary() as stream, zipfile.ZipFile(stream) as archive:
        for name, member in members.items():
            key = name_key(name)
            if key in ignored:
                continue
            try:
                with archive.open(member) as content:
                    yield name, np.lib.format.read_array(content, allow_pickle=False)
            except (ValueError, MemoryError, RuntimeError, tokenize.TokenError) as error:
                if selection.columns is not None and key not in needed:
                    continue
                problem = f"can't be read ({error})"
                if "allow_pickle" in str(error):
                    problem = "holds pickled objects; save it with .astype(float) or .astype(str)"
                raise DataError(
                    f"{file.name}: array {quoted(name)} {problem}, or {ignoring(name)}"
                ) from None
