import numpy as np
import pytest

from gradnet.errors import DataError
from gradnet.train.data import Schema, Summary, Table


def refusal(call, *args, **options):
    """The one line of the `DataError` that the call raises."""
    with pytest.raises(DataError) as caught:
        call(*args, **options)
    (line,) = str(caught.value).splitlines()
    return line


def labelled(labels):
    """A table whose one feature is the row's index."""
    return Table.from_arrays(np.arange(len(labels)), labels)


def agreed(*tables, task=None):
    """The schema of peers a, b, ... after their summaries have travelled as JSON."""
    sent = [Summary.of(table).model_dump_json() for table in tables]
    received = map(Summary.model_validate_json, sent)
    return Schema.agree(dict(zip("abcdefgh", received, strict=False)), task)


def spelt(table):
    keys, indices = table.labels.classes()
    return [table.labels.spelling(keys[index]) for index in indices]
