"""`LeaseLoader` on Hugging Face's `datasets`, from local files."""

# ruff: noqa: F811
import json
import os

import pytest
import torch

import gradnet
from tests.pytorch.counting import SAMPLES, assert_counts, counter, hub, trained_on  # noqa: F401
from tests.pytorch.support import each

os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")

import datasets
from datasets.distributed import split_dataset_by_node


@pytest.fixture
def load(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)

    def write_and_load(files, **options):
        paths = [tmp_path / f"{n}.jsonl" for n in range(files)]
        for n, path in enumerate(paths):
            rows = range(n, SAMPLES, files)
            path.write_text("".join(json.dumps({"row": row}) + "\n" for row in rows))
        options |= {"data_files": list(map(str, paths)), "cache_dir": str(tmp_path / "cache")}
        return datasets.load_dataset("json", split="train", **options)

    return write_and_load


def rows_of(records):
    return torch.tensor([int(record["row"]) for record in records])


KINDS = {
    "rows": lambda load: load(3),
    "rows as a stream": lambda load: load(1).to_iterable_dataset(4),
    "one file": lambda load: load(1, streaming=True),
    "files": lambda load: load(5, streaming=True).map(dict).with_format("torch"),
    "shuffled": lambda load: load(25, streaming=True).shuffle(seed=1, buffer_size=8),
}


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_counts_once_through_a_checkpoint(coordinator, counter, load, kind):
    def peer(hub, name):
        return counter(hub, name).stream(KINDS[kind](load), collate_fn=rows_of)

    first = peer(coordinator(aggregation="sum"), "first")
    for rows in first.loader:
        first.step(rows)
        if first.optimizer.global_step == 7:
            break
    hub = coordinator(aggregation="sum", start_peers=2)
    peers = []
    for name in "ab":
        peers.append(resumed := peer(hub, name))
        resumed.model.load_state_dict(first.model.state_dict())
        resumed.optimizer.load_state_dict(first.optimizer.state_dict())
    assert_counts(2, *each(peers, lambda peer: peer.train(2)))


def test_rows_that_are_held_out_by_skip_stay_held_out(hub, counter, load):
    stream = load(5, streaming=True)
    held_out = rows_of(stream.take(10))
    a = counter(hub).stream(stream.skip(10).map(dict), collate_fn=rows_of).train(1)
    assert a.counts.tolist() == [row not in held_out for row in range(SAMPLES)]


def test_a_stream_that_is_split_by_rank_is_refused(hub, counter, load):
    with pytest.raises(gradnet.ConfigError, match="remove split_dataset_by_node"):
        counter(hub).stream(split_dataset_by_node(load(4, streaming=True), 0, 2))
