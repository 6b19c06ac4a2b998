"""The fuzz targets, on their seeds and on a fixed series of changes to those."""

from random import Random

import pytest

from tests.fuzz.inputs import with_bytes_changed, with_values_changed
from tests.fuzz.targets import TARGETS


@pytest.mark.parametrize("name", TARGETS)
def test_changed_input_is_handled_or_refused_with_our_own_error(name):
    target, make_seeds = TARGETS[name]
    random, seeds = Random(name), make_seeds()
    assert seeds
    for data in seeds:
        target(data)
    for change in (with_values_changed, with_values_changed, with_bytes_changed) * 100:
        target(change(random.choice(seeds), random))
