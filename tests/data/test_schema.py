"""Peers agree on what one process would make of their joined data."""

import statistics
from itertools import permutations
from pathlib import Path

import numpy as np
import pytest

import gradnet
from gradnet.errors import ConfigError
from gradnet.train.data import Schema, Summary, Table, read_table, split
from tests.data.tables import agreed, labelled, refusal


def random_table(rows, seed, offset=0.0):
    rng = np.random.default_rng(seed)
    x = offset + seed + rng.normal(size=(rows, 3)) * [1, 10, 0.1]
    return Table.from_arrays(x, offset + rng.normal(size=rows))


@pytest.mark.parametrize("offset", [0, 1e9])
def test_pooled_scaling_is_that_of_the_joined_rows(offset):
    tables = [random_table(rows, seed, offset) for seed, rows in enumerate((1, 7, 100))]
    schema = agreed(*tables, tables[1])
    joined = np.vstack([np.column_stack([t.features, t.labels.values]) for t in tables]).T.tolist()
    means = [*(column.mean for column in schema.columns), schema.target_mean]
    assert means == pytest.approx([statistics.mean(column) for column in joined], rel=1e-14)
    deviations = [column.deviation for column in schema.columns]
    exact = [statistics.pstdev(column) for column in joined]
    assert [*deviations, schema.target_scale] == pytest.approx(exact, 1e-14 + offset * 1e-15)
    assert schema.rows == 108


def test_copies_of_one_table_count_once():
    table = labelled(list("aab"))
    assert agreed(table, table, table) == agreed(table)
    assert agreed(table, table).rows == 3


def test_the_order_of_the_summaries_changes_no_bit():
    summaries = [(name, Summary.of(random_table(9, seed))) for seed, name in enumerate("abc")]
    assert (
        len({Schema.agree(dict(order)).model_dump_json() for order in permutations(summaries)}) == 1
    )


def test_columns_are_matched_by_name(saved):
    first = read_table(saved("b,a,y\n0,10,u\n"), label="y")
    second = read_table(saved("Y;A;B\nv;30;2\n"), label="y")
    schema = agreed(first, second)
    assert [(column.name, column.mean) for column in schema.columns] == [("b", 1), ("a", 20)]
    assert schema.inputs(second).tolist() == [[1, 1]]


@pytest.mark.parametrize(
    ("columns", "label", "expected"),
    [
        (["age"], "y", "peer 'b' has no column 'mass', which peer 'a' has"),
        (["age", "mas"], "y", "if its 'mas' is the same, rename that"),
        (["age", "mass", "id"], "y", "peer 'b' has a column 'id', which peer 'a' lacks"),
        (["age", "mass"], "z", "peer 'b' has the label 'z'"),
    ],
)
def test_a_mismatch_names_peer_and_column(columns, label, expected):
    first = Table.from_arrays([[1, 2]], [0], columns=["age", "mass"], label="y")
    second = Table.from_arrays(np.ones((1, len(columns))), [1], columns=columns, label=label)
    assert expected in refusal(agreed, first, second)


def test_classes_are_the_union_in_the_users_spelling():
    tables = [labelled(["1.0", "10", "1"]), labelled([1, 2]), labelled(["Other", "02"])]
    schema = agreed(*tables, labelled(["OTHER"]))
    assert schema.class_names == ("1.0", "2", "10", "Other")
    assert [schema.targets(table).tolist() for table in tables] == [[0, 2, 0], [0, 1], [3, 1]]
    assert schema.balanced_weights().tolist() == pytest.approx([8 / 12, 1, 2, 1])
    assert schema.decode(np.eye(4)[[3, 0]]).tolist() == ["Other", "1.0"]


def test_case_tells_symbols_apart_but_not_words_and_either_is_logged(caplog):
    assert agreed(labelled(["Yes", "no", "yes", "NO"])).class_names == ("no", "Yes")
    assert "row 3, column 'label': 'yes' is taken for the label 'Yes'" in caplog.text
    assert agreed(labelled(["a", "A"])).class_names == ("A", "a")
    assert "'A' and 'a' look alike" in caplog.text


@pytest.mark.parametrize(
    ("peers", "task"),
    [
        ([["cat"], ["dog"]], "classification"),
        ([[-1, 1]], "classification"),
        ([[0, 1, 2]], "classification"),
        ([[3, 5, 8] * 2], "classification"),
        ([["1", "2", "3+"]], "classification"),
        ([[0.5, 1.5] * 9], "regression"),
        ([[250, 310, 199]], "regression"),
        ([[*range(15)] * 3, [*range(15, 30)] * 3], "regression"),
        ([[0, 1] * 5, np.arange(5000)], "regression"),
    ],
)
def test_the_task_is_inferred_from_all_peers_together(peers, task):
    assert agreed(*map(labelled, peers)).task == task


def test_a_given_task_overrules_the_inferred_one():
    assert agreed(labelled(range(100)), task="classification").outputs == 100
    assert agreed(labelled([0, 1]), task="regression").target_mean == 0.5
    with pytest.raises(ConfigError, match="task must be"):
        agreed(labelled([0, 1]), task="ranking")


@pytest.mark.parametrize(
    ("labels", "task", "expected"),
    [
        (["1.5", "2.5", "oops"], None, "row 3, column 'label': 'oops' is not a number"),
        (["0", "1", "NA"], None, "row 3, column 'label': 'NA'"),
        ([f"${n}" for n in range(30)] * 5, None, "'$0' is not a number"),
        ([f"user-{n}" for n in range(30)], None, "another --label"),
        (["1", "two"], "regression", "row 2, column 'label': 'two'"),
        (np.arange(30) / 7, "classification", "--task regression"),
        (["cat", "cat"], None, "needs 2 to 4096 classes"),
    ],
)
def test_labels_that_fit_no_task_are_refused(labels, task, expected):
    assert expected in refusal(agreed, labelled(labels), task=task)


@pytest.mark.parametrize(
    ("name", "task", "outputs"),
    [
        ("wine", "classification", 3),
        ("breast_cancer", "classification", 2),
        ("diabetes", "regression", 1),
    ],
)
def test_real_tables_get_their_task_and_scikit_learns_scaling(name, task, outputs):
    datasets = pytest.importorskip("sklearn.datasets")
    from sklearn.preprocessing import StandardScaler

    x, y = getattr(datasets, f"load_{name}")(return_X_y=True)
    table = Table.from_arrays(x, y)
    schema = agreed(*map(table.take, np.array_split(np.argsort(y), 3)))
    assert (schema.task, schema.outputs) == (task, outputs)
    expected = StandardScaler().fit_transform(x)
    usual = np.abs(expected) <= 6
    np.testing.assert_allclose(schema.inputs(table)[usual], expected[usual], atol=1e-6)


def test_the_digits_border_pixels_stay_small():
    path = Path(gradnet.__file__).parent / "train" / "datasets" / "digits.csv.gz"
    digits = np.loadtxt(path, delimiter=",")
    table = Table.from_arrays(digits[:, :-1], digits[:, -1])
    schema = agreed(split(table)[0])
    x, y = schema.inputs(table), schema.targets(table)
    assert (x.dtype, x.shape, y.dtype) == (np.float32, (1797, 64), np.int64)
    assert np.abs(x).max() < 12
    assert np.array_equal(y, digits[:, -1])


def test_a_constant_column_is_zero_whatever_it_holds_later():
    schema = agreed(
        Table.from_arrays([[0.1, 0.3]] * 7, [2.5] * 7),
        Table.from_arrays([[0.1, 0.1 + 0.2]] * 3, [2.5] * 3),
    )
    later = Table.from_arrays([[1e9, -4]], [2.5])
    x, y = schema.inputs(later), schema.targets(later)
    assert (x.tolist(), y.tolist()) == ([[0, 0]], [[0]])


def test_far_values_stay_finite_and_in_order():
    x = agreed(labelled([0, 1])).inputs(Table.from_arrays([-1e100, -9, 0, 3.5, 9, 1e9, 1e100]))
    assert np.all(np.diff(x.ravel()) > 0)
    assert np.abs(x).max() < 250


def test_targets_are_standardised_and_decoded_to_their_units():
    table = random_table(50, 1, offset=1e6)
    schema = agreed(table)
    y = schema.targets(table)
    assert (y.dtype, y.shape) == (np.float32, (50, 1))
    assert (y.mean(), y.std()) == pytest.approx((0, 1), abs=1e-6)
    np.testing.assert_allclose(schema.decode(y), table.labels.values, rtol=0, atol=1e-6)
    assert "shape (rows, 1)" in refusal(schema.decode, np.ones((50, 2)))
    assert "'n' is not a number" in refusal(schema.targets, labelled(["n"]))


def test_prediction_needs_the_features_and_nothing_else(saved):
    schema = agreed(read_table(saved("a,b,y\n0,10,u\n2,30,v\n"), label="y"))
    path = saved("name,B,y,a\nAnn,30,,0\n")
    assert schema.inputs(read_table(path, columns=schema.column_names)).tolist() == [[-1, 1]]
    wider = Table.from_arrays([[5, 30, 0]], columns="cba")
    assert schema.inputs(wider).tolist() == [[-1, 1]]
    assert "no column 'b'" in refusal(schema.inputs, Table.from_arrays([1], columns=["a"]))


def test_an_unknown_class_is_named_with_the_known_ones():
    message = refusal(agreed(labelled(["cat", "dog"])).targets, labelled(["cat", "Emu"]))
    assert "'Emu' is not one of the model's classes, which are 'cat', 'dog'" in message


@pytest.mark.parametrize("table", [random_table(30, 3), labelled(["1", "2.0", "é"])])
def test_a_schema_survives_json_to_the_bit(table):
    schema = agreed(table)
    assert Schema.model_validate_json(schema.model_dump_json()) == schema


def test_a_summary_does_not_list_measured_targets():
    assert len(Summary.of(random_table(3000, 0)).model_dump_json()) < 600
