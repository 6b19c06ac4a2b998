import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradnet.data import split
from gradnet.errors import ConfigError
from tests.data.tables import agreed, labelled


def rows(table):
    return table.features.ravel().astype(int).tolist()


def held_out(labels, *args, **options):
    return rows(split(labelled(labels), *args, **options)[1])


@pytest.mark.parametrize("seed", range(5))
def test_each_class_gives_its_share(seed):
    y = np.random.default_rng(0).permutation(np.repeat([0, 1, 2, 3], [703, 250, 37, 10]))
    counts = np.bincount(y[held_out(y, 0.2, seed=seed)])
    assert counts.sum() == 200
    assert np.abs(counts - 0.2 * np.bincount(y)).max() <= 1


def test_a_target_is_held_out_over_its_whole_range():
    y = np.random.default_rng(0).permutation(1000) + 0.5
    assert np.histogram(y[held_out(y)], 10, (0, 1000))[0].tolist() == [20] * 10


def test_the_seed_and_the_content_alone_choose_the_rows():
    y = [10, 2, 2] * 20
    assert held_out(y, seed=1) == held_out([f" {label}.0" for label in y], seed=1)
    assert held_out(y, seed=1) != held_out(y, seed=2)


@given(
    labels=st.lists(st.integers(0, 9), min_size=1, max_size=15),
    fraction=st.floats(0, 1, exclude_max=True),
    seed=st.integers(),
)
def test_tiny_tables_lose_no_row_and_train_on_every_class(labels, fraction, seed):
    train, held = split(labelled(labels), fraction, seed=seed)
    assert sorted(rows(train) + rows(held)) == list(range(len(labels)))
    assert train.labels.values.tolist() == [labels[row] for row in rows(train)]
    assert set(train.labels.values) == set(labels)


def test_many_rare_classes_all_train_when_the_task_says_they_are_classes():
    assert held_out(range(100), task="classification") == []
    assert len(held_out(range(100))) == 20


def test_scaling_comes_from_the_training_rows_alone():
    train, _ = split(labelled([0, 1] * 10))
    assert (agreed(train).rows, agreed(train).means) == (16, (np.mean(rows(train)),))


def test_no_held_out_rows_encode_to_empty_arrays():
    train, held = split(labelled(["u", "v"]))
    assert [part.shape for part in agreed(train).encode(held)] == [(0, 1), (0,)]


@pytest.mark.parametrize("fraction", [-0.1, 1, float("nan")])
def test_a_fraction_out_of_range_is_refused(fraction):
    with pytest.raises(ConfigError, match="at least 0 and below 1"):
        held_out([0, 1], fraction)
