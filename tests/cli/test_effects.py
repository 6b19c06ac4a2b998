"""The trainer's settings, given as flags, reach the training."""

import re

import pytest

from tests.job.support import DATA, write_blobs


def model(net, x):
    def layer(h):
        print("ran a block")
        return net.sign(h @ net.param("a", (x.shape[1], 8)))

    hidden = net.block(layer, x)
    return net.choice(hidden @ net.param("b", (8, 4))) @ net.param("c", (4, net.outputs))


@pytest.fixture
def train(cli, coordinator, tmp_path, monkeypatch):
    """`train(*flags)` gives the output of a few steps on a coordinator of their own."""
    monkeypatch.chdir(tmp_path)
    write_blobs("a.csv")

    def run(*flags):
        words = [*DATA, f"--model={__name__}:model", "--epochs=2", *flags]
        status, stdout, stderr = cli("peer", coordinator().url, "--name=a", *words)
        assert status == 0, stderr
        return stdout

    return run


def hash_in(output):
    return re.search(r"model hash (\w+)", output)[1]


def test_each_flag_gives_another_model(train):
    flags = [
        *("--lr=0.01", "--weight-decay=0.5", "--beta1=0.5", "--beta2=0.5", "--eps=0.1"),
        *("--gradient-clip=1e-4", "--grad-clip=1e-4", "--batch-size-per-device=8", "--seed=1"),
        *("--no-straight-through", "--gumbel-temperature=3", "--held-out=0.5", "--ignore=n"),
        *("--optimizer=sgd", "--optimizer=sgd --momentum=0"),
        "--optimizer=sgd --accumulation-steps=2",
        "--optimizer=sgd --accumulation-steps=2 --scaling=sum",
    ]
    flags_by_hash = {hash_in(train()): "none"}
    assert hash_in(train()) in flags_by_hash
    for flag in flags:
        assert flags_by_hash.setdefault(hash_in(train(*flag.split())), flag) == flag


def test_checkpointing_runs_blocks_again_for_the_same_model(train):
    again, once = train(), train("--no-gradient-checkpointing")
    assert hash_in(again) == hash_in(once)
    assert again.count("ran a block") > once.count("ran a block")


def test_progress_interval_spaces_the_lines(train):
    every, few = (
        re.findall(r"^step (\d+),", train(f"--progress-interval={interval}"), re.MULTILINE)
        for interval in ("1e-9", "1h")
    )
    assert every == [str(step + 1) for step in range(len(every))]
    assert few == ["1", every[-1]] != every
