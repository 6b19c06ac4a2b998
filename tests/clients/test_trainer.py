"""`gradnet.transformers.distribute`, against the same script in one process."""

import json
from collections import Counter

import peft
import pytest
import torch
from safetensors.torch import load_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tests.clients.peers import assert_one_model, close_to
from tests.clients.scripts.common import ROWS
from tests.clients.scripts.with_trainer import classify, fine_tune

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}
BEST = {**EVALUATING, "load_best_model_at_end": True, "metric_for_best_model": "loss"}


def figures(result):
    """The log, without what depends on the time or on padding."""
    unlike = ("runtime", "per_second", "total_flos")
    return [{k: v for k, v in e.items() if not k.endswith(unlike)} for e in result["log"]]


def checkpoints(folder):
    return sorted(int(path.name.split("-")[1]) for path in folder.glob("checkpoint-*"))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_train_epochs": 2, "warmup_steps": 2, "max_grad_norm": 0.1, **EVALUATING},
        {"num_train_epochs": 1.5, "warmup_steps": 0.3, "lr_scheduler_type": "cosine"},
        {"max_steps": 7, "max_grad_norm": 0, "logging_steps": 3},
        {"num_train_epochs": 2, "eval_strategy": "epoch", "logging_strategy": "epoch"},
        {"max_steps": 3, "stream": True},
    ],
    ids=["epochs", "fractions", "steps", "by epoch", "stream"],
)
def test_peers_train_and_log_as_one_process(runs, tmp_path, settings):
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    a, b = runs.together(
        classify,
        tmp_path / "shared",
        **settings,
        a={"batch": 5, "gradient_accumulation_steps": 2},
        b={"batch": 6},
    )
    assert_one_model(a, b, like=alone)
    assert a["output"].global_step == alone["output"].global_step
    assert a["output"].training_loss == pytest.approx(alone["output"].training_loss, rel=1e-5)
    if "stream" in settings:  # Nobody knows how long its epoch is.
        assert [e["loss"] for e in a["log"][:-1]] == close_to(e["loss"] for e in alone["log"][:-1])
    else:
        assert figures(a) == figures(b) == close_to(figures(alone))
    assert checkpoints(tmp_path / "shared") == checkpoints(tmp_path / "alone")


def test_sft_with_lora_weighs_by_tokens_and_ends_in_an_adapter(runs, tmp_path):
    settings = {"num_train_epochs": 2, "include_num_input_tokens_seen": "non_padding", **EVALUATING}
    alone = runs.alone(fine_tune, tmp_path / "alone", 16, shuffle_dataset=False, **settings)
    a, b = runs.together(
        fine_tune, tmp_path / "shared", 4, gradient_accumulation_steps=2, **settings
    )
    assert_one_model(a, b, like=alone, tolerance=2e-4)
    assert len(set(runs.weights())) > 2, "the weights are no counts of tokens"
    for ours, theirs in zip(figures(a), figures(alone), strict=True):
        exact = {k for k in theirs if k not in ("entropy", "mean_token_accuracy")}
        assert {k: ours[k] for k in exact} == pytest.approx({k: theirs[k] for k in exact}, rel=1e-3)
        assert ours.keys() == theirs.keys()
    assert figures(a) == figures(b)
    torch.testing.assert_close(peft.load_peft_weights(str(tmp_path / "shared")), a["weights"])


def test_default_settings_give_each_row_once_and_other_dropout_masks(runs, tmp_path):
    settings = {"train_sampling_strategy": "random", "num_train_epochs": 2, "dropout": 0.5}
    a, b = runs.together(classify, tmp_path, 13, **settings, b={"seed": 0})
    rows = [row for peer in (a, b) for batch in peer["trained"] for row in batch]
    assert Counter(rows) == dict.fromkeys(range(ROWS), 2)
    assert a["trained"][0] != sorted(a["trained"][0]), "it isn't shuffled"
    assert a["masks"][0] != b["masks"][0]


def test_peers_that_begin_with_other_weights_count_no_step_for_that(runs, tmp_path):
    a, b = runs.together(classify, tmp_path, 8, max_steps=3, b={"seed": 1})
    assert_one_model(a, b)
    assert [entry["step"] for entry in b["log"]] == [entry["step"] for entry in a["log"]]
    assert len(runs.weights()) == 3


def test_evaluation_is_shared_out(runs, tmp_path):
    a, b = runs.together(classify, tmp_path, 8, max_steps=2, **EVALUATING)
    assert a["evaluated"][0] == b["evaluated"][0]
    assert sorted(row for batch in a["evaluated"] + b["evaluated"][1:] for row in batch) == [
        *range(22)
    ]


def test_peers_with_other_evaluation_batches_agree_all_the_same(runs, tmp_path):
    own = {"per_device_eval_batch_size": 5}
    a, b = runs.together(classify, tmp_path, 8, max_steps=2, **EVALUATING, b=own)
    assert figures(a) == figures(b)
    assert sum(map(len, a["evaluated"])) == sum(map(len, b["evaluated"])) == 22


def test_each_peer_has_its_own_loss_scale_and_an_overflow_loses_no_row(runs, tmp_path):
    settings = {"num_train_epochs": 1, "max_grad_norm": 0.1}
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings, scaler=64.0)
    a, b = runs.together(classify, tmp_path, 8, **settings, scaler=64.0, b={"scaler": 1024.0})
    assert_one_model(a, b, like=alone, tolerance=5e-3)
    a, b = runs.together(classify, tmp_path, 8, **settings, scaler=64.0, b={"scaler": 2.0**19})
    assert_one_model(a, b)
    assert runs.weights()[0] == 8
    assert sum(runs.weights()) == ROWS


@pytest.mark.parametrize("resume", [None, True])
def test_the_leader_is_killed_and_comes_back_with_the_same_command(runs, tmp_path, resume):
    settings = {"num_train_epochs": 3, "report_to": "tensorboard", **EVALUATING}
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    folder = tmp_path / "shared"
    a, b = runs.with_a_rejoin(classify, folder, 8, **settings, resume=resume, dies_at=5)
    assert_one_model(a, b, like=alone)
    assert figures(a) == figures(b) == close_to(figures(alone))
    assert checkpoints(folder) == checkpoints(tmp_path / "alone")
    for step in checkpoints(folder):
        state = json.loads((folder / f"checkpoint-{step}/trainer_state.json").read_text())
        assert state["global_step"] == step
    boards = [EventAccumulator(str(file)).Reload() for file in folder.rglob("events.*")]
    steps = [
        event.step
        for board in boards
        if "train/loss" in board.Tags()["scalars"]
        for event in board.Scalars("train/loss")
    ]
    assert len(boards) == 2, "one for each leader"
    assert len(steps) == len(set(steps))
    assert set(steps) >= set(range(6, 13))


def test_early_stopping_and_the_best_model_reach_a_joiner_with_its_own_disk(runs, tmp_path):
    settings = {"num_train_epochs": 9, "patience": 3, "save_total_limit": 1, **BEST}
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    assert (alone["state"].best_global_step, alone["state"].global_step) == (2, 8)
    runs.serve(min_peers=2)
    survivor = runs.start("a", classify, tmp_path / "a", 8, **settings)
    runs.start("b", classify, tmp_path / "b", 8, **settings, dies_at=5).was_killed()
    joiner = runs.start("c", classify, tmp_path / "c", 8, **settings)
    assert_one_model(survivor.result(), joiner.result(), like=alone)
    assert joiner.result()["state"].global_step == 8
    saved = [load_file(tmp_path / name / "model.safetensors") for name in ("c", "alone")]
    torch.testing.assert_close(*saved, rtol=0, atol=2e-5)


def test_peers_that_share_a_folder_all_load_the_best_model(runs, tmp_path):
    settings = {"num_train_epochs": 9, "patience": 2, "save_total_limit": 1, **BEST}
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    assert_one_model(*runs.together(classify, tmp_path / "shared", 8, **settings), like=alone)
    assert checkpoints(tmp_path / "shared") == [2]


@pytest.mark.parametrize("first", ["peers", "one process"])
def test_a_run_resumes_as_if_it_had_not_stopped(runs, tmp_path, first):
    settings = {"num_train_epochs": 3, "save_steps": 2}
    alone = runs.alone(classify, tmp_path / "alone", 16, **settings)
    checkpoint = tmp_path / "alone/checkpoint-4"  # Only the run's checkpoints hold its leases.
    if first == "peers":
        runs.together(classify, tmp_path / "first", 8, **settings)
        checkpoint = tmp_path / "first/checkpoint-6"
    a, b = runs.together(classify, tmp_path / "second", 8, **settings, resume=str(checkpoint))
    assert_one_model(a, b, like=alone)
    assert a["output"].global_step == 12


def test_resuming_passes_over_a_checkpoint_that_was_cut_short(runs, tmp_path):
    runs.together(classify, tmp_path, 8, max_steps=4, save_steps=2)
    (tmp_path / "checkpoint-4/trainer_state.json").write_text("{")
    a, _ = runs.together(classify, tmp_path, 8, max_steps=4, save_steps=2, resume=True)
    assert len(a["trained"]) == 2
    a, _ = runs.together(classify, tmp_path, 8, max_steps=4, save_steps=2, resume=True)
    assert not a["trained"]


def test_one_peer_reports_to_wandb(runs, tmp_path):
    runs.together(classify, tmp_path, 8, max_steps=2, report_to="wandb")
    assert len(list(tmp_path.glob("wandb/offline-run-*"))) == 1


def test_under_a_target_weight_the_steps_are_the_runs(runs, tmp_path):
    runs.serve(target_weight=16)
    scripts = [runs.start(n, classify, tmp_path, 2, num_train_epochs=2, **EVALUATING) for n in "ab"]
    a, b = (script.result() for script in scripts)
    assert_one_model(a, b)
    assert sum(runs.weights()) == 2 * ROWS
    assert [e["step"] for e in a["log"] if "loss" in e] == [*range(1, len(runs.weights()) + 1)]
    assert figures(a) == figures(b)


@pytest.mark.parametrize(
    "peer", [{"local_steps": 3}, {"local_steps": 4, "fragments": 2, "overlap": 1}]
)
@pytest.mark.parametrize("length", [{"max_steps": 11}, {"num_train_epochs": 3}], ids=str)
def test_diloco_is_one_keyword(runs, tmp_path, peer, length):
    a, b = runs.together(classify, tmp_path, 4, peer=peer, **length, **EVALUATING)
    assert_one_model(a, b)
    losses = [[e["eval_loss"] for e in each["log"] if "eval_loss" in e] for each in (a, b)]
    assert losses[0] == losses[1]
    assert losses[0][-1] < losses[0][0]
    assert len(runs.weights()) < a["output"].global_step
    saved = load_file(tmp_path / f"checkpoint-{a['output'].global_step}/model.safetensors")
    torch.testing.assert_close(saved, {f"layers.{k}": v for k, v in a["weights"].items()})


def test_a_diloco_worker_comes_back(runs, tmp_path):
    settings = {"peer": {"local_steps": 3}, "num_train_epochs": 3, "resume": True, **EVALUATING}
    assert_one_model(*runs.with_a_rejoin(classify, tmp_path, 4, **settings, dies_at=7))
    assert sum(runs.weights()) == 3 * ROWS


def test_a_misspelt_keyword_is_refused_even_without_a_coordinator(runs, tmp_path):
    error = runs.start(None, classify, tmp_path, 8, peer={"local_step": 3}).error()
    assert "local_steps" in error.splitlines()[-1]
