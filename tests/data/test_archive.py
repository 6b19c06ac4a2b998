"""Tables from .npz files."""

import zipfile
from contextlib import suppress

import numpy as np
import pytest

from gradnet.errors import DataError
from gradnet.train.data import read_table
from tests.data.tables import refusal, spelt

X = np.arange(12).reshape(3, 2, 2)
Y = np.array(["u", "v", "u"])


@pytest.fixture
def archive(tmp_path):
    def save(**arrays):
        np.savez_compressed(tmp_path / "data.npz", **arrays)
        return (tmp_path / "data.npz").rename(tmp_path / "data.csv")

    return save


def test_vectors_are_columns_and_higher_arrays_are_several(archive):
    path = archive(y=Y, x=np.asfortranarray(X), on=[True, False, True])
    table = read_table(path, label="Y")
    assert table.columns == ("x[0]", "x[1]", "x[2]", "x[3]", "on")
    assert table.features.tolist() == [[0, 1, 2, 3, 1], [4, 5, 6, 7, 0], [8, 9, 10, 11, 1]]
    assert spelt(table) == ["u", "v", "u"]


@pytest.mark.parametrize("y", [[1, 0], [1.0, -0.0], [[1], [0]], [b"1", b"0"], [True, False]])
def test_an_archive_equals_the_text_file_with_its_content(archive, saved, y):
    text = read_table(saved("a,y\n0.5,1\n0,0\n", "text.csv"), label="y")
    path = archive(A=np.array([0.5, -0.0], np.float32), y=y)
    assert read_table(path, label="y").fingerprint() == text.fingerprint()


def test_arrays_and_single_columns_can_be_ignored_or_picked(archive):
    path = archive(x=X, y=Y, names=["p", "q"], extra=np.array([{}], object))
    table = read_table(path, label="y", ignore=["names", "extra", "x[1]"])
    assert table.features[0].tolist() == [0, 2, 3]
    assert read_table(path, columns=["x[3]", "x[0]"]).features[0].tolist() == [3, 0]


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"x": np.array([1, "a", None], object)}, "'x' holds pickled objects"),
        ({"x": [[1, 2], [3, np.nan], [5, 6]]}, "row 2, column 'x[1]': 'nan'"),
        ({"x": X, "y": [1, 2, np.inf]}, "row 3, column 'y': 'inf'"),
        ({"x": ["1", "b", "3"]}, "row 2, column 'x': 'b' is not a number"),
        ({"x": [1j, 2, 3]}, "row 1, column 'x': '1j' is not a number"),
        ({"x": X, "z": [1, 2]}, "'z' has shape (2,), but 'y' has 3 rows"),
        ({"x": X, "z": 5}, "--ignore z"),
        ({"x": X, "y": np.eye(3)}, "one label a row"),
        ({"x": [], "y": []}, "no rows"),
        ({}, "no column left"),
    ],
)
def test_a_faulty_array_is_named(archive, arrays, expected):
    assert expected in refusal(read_table, archive(**{"y": Y} | arrays), label="y")


def test_a_wrong_label_gets_the_nearest_array(archive):
    assert "nearest is 'labels'" in refusal(read_table, archive(x=X, labels=Y), label="label")


def test_a_cut_archive_and_a_workbook_are_told_apart(archive, saved, tmp_path):
    assert "cut short" in refusal(read_table, saved(archive(x=X).read_bytes()[:-30]))
    with zipfile.ZipFile(path := tmp_path / "book.xlsx", "w") as book:
        book.writestr("xl/workbook.xml", "")
    assert "workbook" in refusal(read_table, path)


def test_no_damaged_byte_crashes_the_reader_or_changes_a_number(archive, saved):
    intact = archive(x=X).read_bytes()
    for at in range(len(intact)):
        with suppress(DataError):
            table = read_table(saved(intact[:at] + b"\x7f" + intact[at + 1 :]))
            assert np.array_equal(table.features, X.reshape(3, 4))
