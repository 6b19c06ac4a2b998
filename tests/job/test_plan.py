"""What founders agree on, given their tables and their tasks."""

import numpy as np
import pytest

from gradnet.errors import ConfigError
from gradnet.train.config import JobConfig
from gradnet.train.plan import Plan
from gradnet.train.work import Work
from tests.job.support import write_csv


def offer(task):
    return Work.load(JobConfig(data="n.csv", label="y", task=task)).offer


def test_founders_with_one_file_share_it_unless_they_name_different_tasks():
    write_csv("n.csv", "xy", [[row, row % 3] for row in range(100)])
    plan = Plan.agree({"a": offer(None), "b": offer("regression")})
    assert (plan.data.task, len(plan.tables)) == ("regression", 1)
    with pytest.raises(ConfigError, match="'c' has task regression, but peer 'b' has classif"):
        Plan.agree({"a": offer(None), "b": offer("classification"), "c": offer("regression")})


def test_counts_are_regressed_on_even_if_the_training_rows_could_be_classes(alone):
    write_csv("n.csv", "xy", np.c_[np.arange(25), [*range(21), 0, 1, 2, 3]])
    status, stdout, _ = alone("--data=n.csv", "--label=y", "--epochs=1")
    assert status == 0
    assert "held-out RMSE" in stdout
