import json
import os
import signal
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

from gradnet.train import files
from gradnet.train.saved import OutDirectory
from tests.job.support import CHECKPOINT, DATA, MODEL, endings, one_ending, stored, write_blobs
from tests.support.waiting import until

JOB = [*DATA, "--out=out"]


def contents():
    return {path.name: path.read_bytes() for path in Path("out").glob("*.safetensors")}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda n: n.name)
def test_a_stopped_run_resumes_to_the_very_model_of_an_unbroken_one(
    alone, command, coordinator, number
):
    server = coordinator()
    often = ["--checkpoint-interval=1ms"] * (number == signal.SIGKILL)
    stopped = command("peer", server.url, *JOB, "--epochs=1000000", *often)
    until(lambda: server.stats()["step"] > 4)
    stopped.signal(number)
    assert stopped.wait() in (128 + number, -number)
    step = stored(CHECKPOINT)[0]["position"]["step"]
    assert step >= 4
    epochs = f"--epochs={step // 3 + 2}"
    resumed = alone(*JOB, epochs)
    assert f"at step {step}\n" in resumed.stderr
    assert endings(resumed.stdout) == endings(alone(*DATA, epochs).stdout) != []


def test_a_finished_run_says_so_without_a_coordinator_and_more_epochs_go_on(alone, cli, dead_url):
    first = endings(alone(*JOB, "--epochs=2").stdout)
    before = contents()
    MODEL.unlink()
    for words in (["peer", dead_url], ["launch", "-n2"]):
        status, stdout, _ = cli(*words, *JOB, "--epochs=2")
        assert (status, endings(stdout)) == (0, first)
        assert "already finished after 2 epochs" in stdout
    assert stored(MODEL)[0]["step"] == 6
    assert contents()[CHECKPOINT.name] == before[CHECKPOINT.name]
    assert endings(alone(*JOB, "--epochs=4").stdout) == endings(alone(*DATA, "--epochs=4").stdout)
    assert stored(MODEL)[0]["step"] == 12


def test_a_peer_without_the_checkpoint_follows_the_one_that_has_it(alone, command, coordinator):
    alone(*JOB, "--epochs=2")
    server = coordinator(start_peers=2)
    fresh = command("peer", server.url, *DATA, "--epochs=4")
    until(lambda: server.stats()["members"])
    one_ending(fresh, command("peer", server.url, *JOB, "--epochs=4"))
    assert "has taken the group's state at step 6" in fresh.stderr


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def from_the_future(path):
    header, tensors = stored(path)
    save_file(tensors, path, {"gradnet": json.dumps(header | {"version": 2})})


@pytest.mark.parametrize("path", [CHECKPOINT, MODEL], ids=lambda path: path.stem)
def test_a_damaged_or_unknown_file_is_named_and_left_alone(alone, refusal, dead_url, path):
    alone(*JOB, "--epochs=1")
    sound = path.read_bytes()
    for spoil, said in [
        (flip_a_bit, "checksum doesn't match"),
        (lambda path: path.write_bytes(sound.replace(b"adamw", b"adamx")), "checksum"),
        (lambda path: path.write_bytes(sound[:-9]), "damaged or cut short"),
        (lambda path: path.write_bytes(b""), "damaged or cut short"),
        (lambda path: save_file({"w": np.ones(2)}, path), "is no gradnet"),
        (from_the_future, "format version 2"),
    ]:
        path.write_bytes(sound)
        spoil(path)
        before = contents()
        line = refusal("peer", dead_url, *JOB, "--epochs=2")
        assert f"{path} " in line
        assert said in line
        assert contents() == before


def test_the_directory_of_another_job_is_named_and_left_alone(alone, refusal):
    alone(*JOB, "--epochs=1")
    write_blobs("b.csv", first=500)
    before = contents()
    assert f"has lr 0.1, but {CHECKPOINT} has 0.001" in refusal("launch", "-n2", *JOB, "--lr=0.1")
    other = [*JOB, "--data=b.csv", "--epochs=1"]
    assert f"{CHECKPOINT} is of a job with other data" in refusal("launch", "-n2", *other)
    assert alone(*other).status == 2
    assert contents() == before


def test_a_peer_that_is_behind_never_sets_the_files_back(alone):
    alone(*JOB, "--epochs=1")
    earlier = OutDirectory(Path("out")).open()
    alone(*JOB, "--epochs=2")
    before = contents()
    OutDirectory(Path("out")).save(earlier, model=True)
    assert contents() == before


def test_a_write_that_fails_leaves_the_last_checkpoint_whole(alone, monkeypatch):
    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    alone(*JOB, "--epochs=1")
    before = contents()
    monkeypatch.setattr(os, "fsync", full_disk)
    status, _, stderr = alone(*JOB, "--epochs=2", "--checkpoint-interval=1e-6")
    assert status == 1
    assert "no checkpoint was written" in stderr
    assert stderr.endswith("can't write to out: no space left on device\n")
    assert contents() == before


def test_arrays_of_any_memory_order_are_stored_as_they_read():
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    arrays = {"turned": grid.T, "strided": grid[:, ::2], "scalar": np.array(2, np.float32)}
    files.write(Path("file"), "model", {}, arrays)
    np.testing.assert_equal(stored("file")[1], arrays)
    assert files.read(Path("file"), "model")[1]["scalar"].shape == ()
