"""`gradnet.lightning.GradnetStrategy`, against the same script in one process."""

import csv
from collections import Counter
from pathlib import Path

import pytest
import torch

from tests.clients.peers import assert_one_model, close_to
from tests.clients.scripts.common import ROWS
from tests.clients.scripts.with_lightning import Collecting, InTurns, classify


def logged(folder):
    """The rows of all the loggers' files."""
    files = sorted(folder.rglob("metrics.csv"))
    rows = [row for file in files for row in csv.DictReader(file.read_text().splitlines())]
    rows = [{name: float(value) for name, value in row.items() if value} for row in rows]
    # Lightning's monitor logs the rate for each batch, also while it accumulates.
    return [row for n, row in enumerate(rows) if "lr-AdamW" not in row or row not in rows[:n]]


def checkpoints(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*.ckpt"))


@pytest.mark.parametrize(
    "settings",
    [
        {"max_epochs": 3, "gradient_clip_val": 0.1},
        {
            "max_steps": 7,
            "schedule": "sized",
            "saving": {"every_n_train_steps": 3, "save_top_k": -1},
        },
        {"max_epochs": 2, "schedule": "step", "val_check_interval": 0.5},
        {"max_epochs": 4, "schedule": "plateau", "patience": 9},
        {"max_epochs": 2, "gradient_clip_val": 0.02, "gradient_clip_algorithm": "value"},
        {"max_epochs": 2, "kind": Collecting},
        {"max_epochs": 2, "stream": True},
    ],
    ids=["epochs", "steps", "twice an epoch", "plateau", "by value", "collecting", "stream"],
)
def test_peers_train_log_and_save_as_one_process(runs, tmp_path, settings):
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    own = {"batch": 5, "accumulate_grad_batches": 2}
    a, b = runs.together(classify, tmp_path / "shared", **settings, a=own, b={"batch": 6})
    assert_one_model(a, b, like=alone)
    for key in ("step", "epoch", "validations"):
        assert a[key] == b[key] == alone[key]
    assert a["norms"] == b["norms"] == close_to(alone["norms"])
    assert logged(tmp_path / "shared") == close_to(logged(tmp_path / "alone"))
    assert checkpoints(tmp_path / "shared") == checkpoints(tmp_path / "alone")


def test_a_schedule_sized_by_the_loader_ends_with_the_last_epoch(runs, tmp_path):
    settings = {"max_epochs": 2, "schedule": "sized"}
    alone = runs.alone(classify, tmp_path / "alone", 26, **settings)
    assert_one_model(*runs.together(classify, tmp_path / "equal", 13, **settings), like=alone)
    a, b = runs.together(classify, tmp_path / "unequal", **settings, a={"batch": 1}, b={"batch": 3})
    assert_one_model(a, b)
    rates = [row["lr-AdamW"] for row in logged(tmp_path / "unequal") if "lr-AdamW" in row]
    assert rates == pytest.approx([0.05 * (1 - step / 26) for step in range(26)], abs=0.002)


def test_each_row_comes_once_and_dropout_masks_differ(runs, tmp_path):
    a, b = runs.together(classify, tmp_path, 13, max_epochs=2, shuffle=True, dropout=0.5)
    rows = [row for peer in (a, b) for batch in peer["trained"] for row in batch]
    assert Counter(rows) == dict.fromkeys(range(ROWS), 2)
    assert a["masks"][0] != b["masks"][0]


def test_validation_is_shared_out(runs, tmp_path):
    a, b = runs.together(classify, tmp_path, 8, max_epochs=1, num_sanity_val_steps=0)
    assert sorted(row for batch in a["evaluated"] + b["evaluated"][1:] for row in batch) == [
        *range(22)
    ]
    assert a["metrics"] == b["metrics"]


def test_hooks_see_the_groups_unscaled_gradient_in_mixed_precision(runs, tmp_path):
    settings = {"max_epochs": 1, "gradient_clip_val": 0.1, "scaler": 64.0}
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    a, b = runs.together(classify, tmp_path / "peers", 8, **settings, b={"scaler": 1024.0})
    assert_one_model(a, b, like=alone, tolerance=5e-3)
    assert a["norms"] == b["norms"] == pytest.approx(alone["norms"], rel=0.02)
    a, b = runs.together(classify, tmp_path / "overflow", 8, **settings, b={"scaler": 2.0**19})
    assert_one_model(a, b)
    assert (runs.weights()[0], sum(runs.weights())) == (8, ROWS)


def test_the_leader_is_killed_and_comes_back_and_all_stop_early_together(runs, tmp_path):
    settings = {"max_epochs": 9, "patience": 3, "saving": {"monitor": "held_out"}}
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    assert alone["epoch"] < 9
    a, b = runs.with_a_rejoin(classify, tmp_path / "shared", 8, **settings, dies_at=9)
    assert_one_model(a, b, like=alone)
    for key in ("step", "epoch", "validations"):
        assert a[key] == b[key] == alone[key]
    assert a["best"] == b["best"]
    assert Path(a["best"]).exists()
    assert checkpoints(tmp_path / "shared") == checkpoints(tmp_path / "alone")
    steps = [row["step"] for row in logged(tmp_path / "shared") if "loss_step" in row]
    assert steps == [*range(alone["step"])]


def test_a_peer_with_a_disk_of_its_own_saves_too(runs, tmp_path):
    own = {name: {"folder": tmp_path / name} for name in "ab"}
    runs.together(classify, batch=8, max_epochs=2, **own)
    assert checkpoints(tmp_path / "a") == checkpoints(tmp_path / "b") != []


@pytest.mark.parametrize(
    ("first", "step"), [("peers", 4), ("peers", 6), ("peers' epoch", 4), ("one process", 4)]
)
def test_a_run_resumes_with_its_callbacks_as_if_it_had_not_stopped(runs, tmp_path, first, step):
    saving = {"save_top_k": -1} | ({"every_n_train_steps": 2} if first == "peers" else {})
    settings = {"max_epochs": 3, "saving": saving}
    alone = runs.alone(classify, tmp_path / "one process", 16, **settings)
    if first != "one process":
        runs.together(classify, tmp_path / first, 8, **settings)
    (checkpoint,) = (tmp_path / first).rglob(f"*step={step}.ckpt")
    a, b = runs.together(classify, tmp_path / "second", 8, **settings, resume=checkpoint)
    assert_one_model(a, b, like=alone)
    assert (a["step"], a["epoch"]) == (12, 3)
    assert a["validations"] == 3 - (
        first == "peers" and step == 4
    )  # It was saved before the first.


def test_limit_train_batches_counts_steps_of_the_run(runs, tmp_path):
    a, b = runs.together(classify, tmp_path, 4, max_epochs=2, limit_train_batches=3)
    assert_one_model(a, b)
    assert (a["step"], a["epoch"], a["validations"]) == (6, 2, 2)


def test_optimizers_in_turns(runs, tmp_path):
    alone = runs.alone(classify, tmp_path / "alone", 16, kind=InTurns, max_epochs=2)
    a, b = runs.together(classify, tmp_path / "peers", 8, kind=InTurns, max_epochs=2)
    assert_one_model(a, b, like=alone)
    assert (a["step"], a["validations"]) == (alone["step"], 2)


def test_slurms_other_tasks_are_no_ranks(runs, tmp_path):
    slurm = {"SLURM_NTASKS": "2", "SLURM_JOB_NAME": "gradnet", "SLURM_PROCID": "1"}
    assert_one_model(*runs.together(classify, tmp_path, 8, max_epochs=1, environment=slurm))
    assert logged(tmp_path)


def test_under_a_target_weight_the_steps_are_the_runs(runs, tmp_path):
    runs.serve(target_weight=16)
    scripts = [runs.start(name, classify, tmp_path, 2, max_epochs=2) for name in "ab"]
    a, b = (script.result() for script in scripts)
    assert_one_model(a, b)
    assert (sum(runs.weights()), a["validations"]) == (2 * ROWS, 2)
    steps = [row["step"] for row in logged(tmp_path) if "loss_step" in row]
    assert steps == [*range(len(runs.weights()))]


@pytest.mark.parametrize(
    "peer", [{"local_steps": 3}, {"local_steps": 4, "fragments": 2, "overlap": 1}]
)
@pytest.mark.parametrize("length", [{"max_steps": 11}, {"max_epochs": 3}], ids=str)
def test_diloco_is_one_keyword(runs, tmp_path, peer, length):
    a, b = runs.together(classify, tmp_path, 4, peer=peer, **length)
    assert_one_model(a, b)
    assert a["metrics"]["held_out"] == b["metrics"]["held_out"] < 0.7
    assert len(runs.weights()) < a["step"]
    if "max_epochs" in length:
        saved = torch.load(a["best"])["state_dict"]
        torch.testing.assert_close(
            saved, {f"network.layers.{k}": v for k, v in a["weights"].items()}
        )
