"""`LeaseLoader`: data without a length."""

# ruff: noqa: F811
import itertools

import pytest
import torch

import gradnet
from gradnet.torch import DiLoCo, LeaseLoader
from tests.pytorch.counting import SAMPLES, assert_counts, counter, hub, trained_on  # noqa: F401
from tests.pytorch.support import each


class Rows(torch.utils.data.IterableDataset):
    def __iter__(self):
        return iter(range(SAMPLES))

    def __len__(self):
        return SAMPLES


def write(folder, *lengths):
    folder.mkdir()
    rows, paths = itertools.count(), [folder / f"{n}.txt" for n in range(len(lengths))]
    for path, length in zip(paths, lengths, strict=True):
        path.write_text("".join(f"{row}\n" for row in itertools.islice(rows, length)))
    return paths


def lines(path):
    with open(path) as file:
        yield from map(int, file)


@pytest.mark.parametrize("shards", [1, 2, 7, 120])
def test_peers_share_the_shards(coordinator, counter, shards):
    hub = coordinator(aggregation="sum", start_peers=3)
    sizes = zip("abc", (3, 8, 13), strict=True)
    peers = [counter(hub, name, size=size).stream_shards(shards) for name, size in sizes]
    assert_counts(2, *each(peers, lambda peer: peer.train(2)))
    assert trained_on(hub) == 2 * SAMPLES
    assert hub.stats()["samples_left"] is None


def test_a_peer_alone_opens_each_shard_once_and_fills_its_batches(hub, counter):
    a = counter(hub, size=10).stream_shards(7).train(2)
    first, second = a.opened[:7], a.opened[7:]
    assert sorted(first) == sorted(second) == list(range(7))
    assert first != second
    assert [record["weight"] for record in hub.get("/steps")] == 2 * ([10] * 10 + [3])


@pytest.mark.parametrize(
    "source", [lambda: (row for row in range(SAMPLES)), Rows(), range(SAMPLES)], ids=type
)
def test_each_kind_of_source_is_read(hub, counter, source):
    a = counter(hub, size=40).stream(source, collate_fn=lambda rows: torch.tensor(rows).flip(0))
    assert_counts(2, a.train(2))


def test_an_endless_stream_is_shared_without_gaps(coordinator, counter):
    def work(peer):
        for rows in peer.loader:
            peer.step(rows)
            if peer.optimizer.global_step == 6:
                break
        return peer.counts.tolist()

    hub = coordinator(aggregation="sum", start_peers=2)
    peers = [counter(hub, name).stream(itertools.count) for name in "ab"]
    assert each(peers, work) == 2 * [[1] * 60 + [0] * (SAMPLES - 60)]


def test_diloco_reads_each_record_once(coordinator, counter):
    hub = coordinator(aggregation="sum", start_peers=2)
    options = {"wrap": DiLoCo, "local_steps": 4, "outer_lr": 1, "outer_momentum": 0}
    peers = [counter(hub, name, **options).stream_shards(5) for name in "ab"]
    assert_counts(2, *each(peers, lambda peer: peer.train(2)))


def test_a_checkpoint_resumes_within_a_file_in_another_folder(hub, coordinator, counter, tmp_path):
    lengths = 40, 0, 33, 30
    a = counter(hub).stream(write(tmp_path / "a", *lengths), read=lines)
    for rows in itertools.islice(a.loader, 11):
        a.step(rows)
    b = counter(coordinator(aggregation="sum"), "b", size=9)
    b.stream(write(tmp_path / "b", *lengths), read=lines)
    b.model.load_state_dict(a.model.state_dict())
    b.optimizer.load_state_dict(a.optimizer.state_dict())
    assert_counts(1, b.train(1))


@pytest.mark.slow
def test_the_place_outlives_the_coordinator(daemon, counter, tmp_path):
    hub = daemon(aggregation="sum", state_dir=tmp_path)
    a = counter(hub).stream_shards(4)
    for number, rows in enumerate(a.batches(1)):
        if number == 7:
            hub.stop()
            daemon(listen=hub.url.partition("//")[2], aggregation="sum", state_dir=tmp_path)
        a.step(rows)
    assert_counts(1, a)


def test_a_skipped_batch_is_seen_and_one_that_overflows_comes_round_again(hub, counter):
    a, skipped = counter(hub, size=10).stream_shards(1), []
    for number, rows in enumerate(a.batches(1)):
        if number in (0, 11):
            skipped += rows.tolist()
            continue
        scaler = torch.amp.GradScaler("cpu", torch.inf if number == 4 else 4.0)
        scaler.scale(-a.model(rows).sum()).backward()
        scaler.step(a.optimizer)
        a.optimizer.zero_grad()
    assert a.counts.tolist() == [row not in skipped for row in range(SAMPLES)]
    assert (len(skipped), a.opened) == (13, [0])


def test_a_shard_that_fails_is_read_again_from_where_it_failed(hub, counter):
    failures = [OSError("the network is down")]

    def rows():
        for row in range(SAMPLES):
            if row == 52 and failures:
                raise failures.pop()
            yield row

    a = counter(hub, size=20).stream(rows)
    with pytest.raises(OSError, match="network"):
        a.train(1)
    assert_counts(1, a.train(1))


def test_other_files_are_refused(hub, counter, tmp_path):
    files = write(tmp_path / "a", 40, 63)
    a = counter(hub).stream(files, read=lines)
    a.step(next(iter(a.loader)))
    for other in (files[::-1], files[:1], write(tmp_path / "b", 40, 62)):
        with pytest.raises(gradnet.ConfigError, match=r"the run's has 2 shards.*the same files"):
            a.stream(other, read=lines).train(1)


def test_a_shard_that_proves_shorter_is_refused(hub, counter):
    a = counter(hub).stream(lambda: range(SAMPLES))
    for rows in itertools.islice(a.loader, 3):
        a.step(rows)
    with pytest.raises(gradnet.ConfigError, match="ends after 7 records, but another peer"):
        a.stream(lambda: range(7)).train(1)
    assert a.optimizer.epoch == 0


def test_sources_that_cannot_be_read_again_are_refused(hub, counter):
    a, once = counter(hub, size=60), iter(range(SAMPLES))
    for source, options, cure in [
        (once, {}, "the function that makes it"),
        ("rows.txt", {"read": lines}, "a list of files"),
        ({"train": []}, {}, "one split"),
        ([], {"read": lines}, "a list of 1 to"),
        (3, {}, "needs a data set"),
    ]:
        with pytest.raises(gradnet.ConfigError, match=cure):
            LeaseLoader(a.optimizer, source, 5, **options)
    with pytest.raises(gradnet.ConfigError, match="a new iterator each time"):
        a.stream(lambda: once).train(2)


def test_a_source_without_records_is_refused(hub, counter):
    with pytest.raises(gradnet.ConfigError, match="has no records"):
        counter(hub).stream(list).train(1)
