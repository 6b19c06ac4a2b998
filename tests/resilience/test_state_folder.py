"""The state folder is private, and a slow, damaged or deleted one is noticed and costs no peer."""

import asyncio
import contextlib
import os
import shutil
import signal
import sqlite3
import stat
import threading
from pathlib import Path

import pytest

import gradnet
from gradnet.coordinator.folder import Credentials
from gradnet.coordinator.journal import Journal
from gradnet.errors import JournalError
from gradnet.protocol.actions import RecordRun, RecordStep
from tests.support.group import begin, full, step
from tests.support.waiting import WAIT_SECONDS, until, until_async

posix_only = pytest.mark.skipif(os.name != "posix", reason="modes, and deleting open files")
FILES = ("journal.last", "journal.sqlite", "journal.sqlite-wal")
FIRST_RELEASE = Path(__file__).parents[1] / "formats/journal-1.sqlite"


class Disk:
    """While it is stalled, a write to the journal blocks its thread, as in a slow `fsync`."""

    def __init__(self):
        self.working = threading.Event()
        self.working.set()
        self.written = []

    @contextlib.contextmanager
    def stalled(self):
        self.working.clear()
        try:
            yield
        finally:
            self.working.set()


@pytest.fixture
def disk(monkeypatch):
    disk, write = Disk(), Journal.write

    def slow_write(journal, record, entry):
        assert disk.working.wait(WAIT_SECONDS)
        write(journal, record, entry)
        disk.written.append(record)

    monkeypatch.setattr(Journal, "write", slow_write)
    return disk


@pytest.fixture
def umask_022():
    before = os.umask(0o022)
    yield
    os.umask(before)


def mode(path):
    return stat.S_IMODE(path.stat().st_mode)


def make_steps(hub, count, **options):
    with gradnet.connect(hub.url, name="a", **options) as peer:
        for _ in range(count):
            peer.aggregate(full(500, 1))


async def test_a_stalled_disk_delays_the_commit_and_drops_nobody(
    disk, group, join, size, tmp_path, caplog
):
    hub, a, b = await group("ab", state_dir=tmp_path, heartbeat_timeout=1.5, timeout=1.5)
    await step([a, b], [full(size, 1)] * 2)
    with disk.stalled():
        calls = [begin(a, full(size, 1)), begin(b, full(size, 3))]
        await until_async(lambda: hub.stats()["step"] == 2)
        joiner = asyncio.create_task(gradnet.connect_async(hub.url, from_step=2).__aenter__())
        await until_async(lambda: (hub.stats()["waiting"] or {"seconds": 0})["seconds"] > 3.5)
        assert "disk" in hub.stats()["summary"]
        assert hub.get("/healthz")
        assert not any(call.done() for call in (*calls, joiner))
    c = await joiner
    assert [result.gradients[0] for result in await asyncio.gather(*calls)] == [2, 2]
    assert [late.gradients[0] async for late in c.missed()] == [2]
    assert len((await step([a, b, c], [full(size, 1)] * 3))[0].contributors) == 3
    assert {event["kind"] for event in hub.get("/events")} == {"started", "joined"}
    told = {record.name for record in caplog.records if "coordinator's disk" in record.message}
    assert told >= {"gradnet.coordinator", "gradnet.peer"}
    await c.close()


async def test_comings_and_goings_do_not_wait_for_the_disk_nor_pile_up(disk, group, tmp_path):
    hub, a = await group("a", state_dir=tmp_path)
    await a.aggregate(full(2, 1))
    with disk.stalled():
        for number in range(10):
            async with gradnet.connect_async(hub.url, name=f"guest{number}"):
                pass
        await until_async(lambda: hub.stats()["members"] == 1)
        disk.written.clear()
    await a.aggregate(full(2, 1))
    kinds = [type(record) for record in disk.written]
    assert kinds[: kinds.index(RecordStep)] in ([RecordRun], [RecordRun, RecordRun])


async def test_a_stop_waits_for_the_commit_and_the_peers_hear_of_it(
    disk, coordinator, group, tmp_path
):
    hub, a = await group("a", state_dir=tmp_path)
    with disk.stalled():
        call = begin(a, full(2, 1))
        await until_async(lambda: hub.stats()["step"] == 1)
        stopping = asyncio.create_task(asyncio.to_thread(hub.stop))
        await until_async(lambda: hub.stats()["members"] == 0)
    await stopping
    assert (await call).digest == coordinator(state_dir=tmp_path).stats()["digest"]


def flip_a_bit(wal):
    content = bytearray(wal.read_bytes())
    content[len(content) // 2] ^= 1
    wal.write_bytes(content)


@pytest.mark.parametrize(
    "harm",
    [flip_a_bit, lambda wal: os.truncate(wal, wal.stat().st_size // 2), Path.unlink, None],
    ids=["flipped", "cut", "deleted", "sound"],
)
def test_steps_that_are_lost_with_the_wal_are_named(daemon, coordinator, tmp_path, caplog, harm):
    hub = daemon(state_dir=tmp_path)
    make_steps(hub, 40)
    run_id = hub.stats()["run_id"]
    hub.stop()
    if harm:
        harm(tmp_path / "journal.sqlite-wal")
    held = coordinator(state_dir=tmp_path).stats()["step"]
    if harm:
        assert f"has lost steps {held + 1} to 40 of run {run_id}" in caplog.text
    else:
        assert (held, "has lost" in caplog.text) == (40, False)


def test_a_new_run_is_no_loss(coordinator, tmp_path, caplog):
    for steps in (3, 0, 1, 0):
        hub = coordinator(state_dir=tmp_path)
        make_steps(hub, steps)
        hub.stop()
    assert "lost" not in caplog.text


def test_a_damaged_note_is_named_and_costs_no_step(coordinator, tmp_path, caplog):
    hub = coordinator(state_dir=tmp_path)
    make_steps(hub, 3)
    hub.stop()
    flip_a_bit(tmp_path / "journal.last")
    assert coordinator(state_dir=tmp_path).stats()["step"] == 3
    assert "journal.last is damaged" in caplog.text


@contextlib.contextmanager
def frozen(hub):
    """Else the coordinator may begin to mend while the harm is half done."""
    hub.signal(signal.SIGSTOP)
    os.waitpid(hub.pid, os.WUNTRACED)
    yield
    hub.signal(signal.SIGCONT)


def replace_by_a_copy(folder):
    shutil.copytree(folder, folder.with_name("copy"))
    folder.rename(folder.with_name("moved"))
    folder.with_name("copy").rename(folder)


def replace_the_main_file(folder):
    os.replace(shutil.copy(folder / "journal.sqlite", folder / "copy"), folder / "journal.sqlite")


@posix_only
@pytest.mark.parametrize(
    "harm",
    [
        shutil.rmtree,
        replace_by_a_copy,
        replace_the_main_file,
        *(lambda folder, name=name: (folder / name).unlink() for name in FILES),
    ],
    ids=["deleted", "copied", "main file copied", *FILES],
)
def test_a_journal_that_is_taken_away_is_written_anew(daemon, coordinator, tmp_path, caplog, harm):
    hub = daemon(state_dir=(folder := tmp_path / "state"))
    with gradnet.connect(hub.url, name="a") as peer:
        for value in range(3):
            peer.aggregate(full(500, value))
        with frozen(hub):
            harm(folder)
        hub.expect("was deleted or replaced; it is written anew, and whole up to step 3")
        peer.aggregate(full(500, 3))
    assert [mode(folder), *(mode(folder / name) for name in FILES)] == [0o700, 0o600, 0o600, 0o600]
    with pytest.raises(gradnet.ConfigError, match="another coordinator is using"):
        coordinator(state_dir=folder)
    hub.stop()
    with gradnet.connect(coordinator(state_dir=folder).url, from_step=2) as peer:
        assert [late.gradients[0] for late in peer.missed()] == [1, 2, 3]
    assert "has lost" not in caplog.text


@posix_only
def test_a_folder_that_is_deleted_again_while_it_is_mended_is_mended_again(
    coordinator, tmp_path, monkeypatch, caplog
):
    hub = coordinator(state_dir=(folder := tmp_path / "state"))
    make_steps(hub, 3)
    restore = Credentials.restore

    def delete_again(credentials):
        monkeypatch.setattr(Credentials, "restore", restore)
        shutil.rmtree(folder)

    monkeypatch.setattr(Credentials, "restore", delete_again)
    folder.rename(tmp_path / "moved")
    until(lambda: caplog.text.count("deleted or replaced") == 2)
    hub.stop()
    assert coordinator(state_dir=folder).stats()["step"] == 3


@posix_only
def test_the_invitation_outlives_its_deleted_folder(daemon, tmp_path):
    settings = {"state_dir": tmp_path / "state", "advertise": "127.0.0.1:7700"}
    hub = daemon(**settings)
    invitation = hub.expect(r"invitation (\S+)")[1]
    with frozen(hub):
        shutil.rmtree(tmp_path / "state")
    hub.expect("it is written anew")
    hub.stop()
    assert {mode(file) for file in (tmp_path / "state").iterdir()} == {0o600}
    assert daemon(**settings).expect(r"invitation (\S+)")[1] == invitation


@posix_only
def test_another_runs_journal_is_not_overwritten_and_the_run_goes_on(coordinator, tmp_path, caplog):
    (other := tmp_path / "other").mkdir()
    shutil.copy(FIRST_RELEASE, other / "journal.sqlite")
    (link := tmp_path / "state").symlink_to(tempdir := tmp_path / "first")
    tempdir.mkdir()
    hub = coordinator(state_dir=link)
    with gradnet.connect(hub.url) as peer:
        peer.aggregate(full(2, 1))
        point(link, other)
        until(lambda: "now holds another run" in caplog.text)
        assert peer.aggregate(full(2, 1)).step == 2
        (empty := tmp_path / "empty").mkdir()
        point(link, empty)
        until(lambda: "whole up to step 2" in caplog.text)
    hub.stop()
    assert [coordinator(state_dir=each).stats()["step"] for each in (other, empty)] == [7, 2]


def point(link, target):
    link.with_name("new").symlink_to(target)
    link.with_name("new").replace(link)


@posix_only
@pytest.mark.usefixtures("umask_022")
@pytest.mark.parametrize("before", ["nothing", "an empty folder", "the first release's journal"])
def test_only_the_owner_can_read_the_journal(coordinator, tmp_path, before):
    folder = tmp_path / "above/state"
    if before != "nothing":
        folder.mkdir(parents=True)
    if "journal" in before:
        shutil.copyfile(FIRST_RELEASE, folder / "journal.sqlite")
        (folder / "journal.sqlite-wal").touch()
    make_steps(coordinator(state_dir=folder), 1)
    assert {file.name for file in folder.iterdir()} >= set(FILES)
    assert {mode(file) for file in folder.iterdir()} == {0o600}
    assert (mode(folder), mode(folder.parent)) == (0o700, 0o755)


@posix_only
@pytest.mark.usefixtures("umask_022")
def test_a_folder_with_other_things_in_it_keeps_its_mode(coordinator, tmp_path):
    (folder := tmp_path / "project").mkdir()
    (folder / "train.py").touch()
    make_steps(coordinator(state_dir=folder), 1)
    assert (mode(folder), mode(folder / "train.py")) == (0o755, 0o644)
    assert {mode(folder / name) for name in FILES} == {0o600}


@posix_only
@pytest.mark.usefixtures("umask_022")
def test_a_file_that_is_no_journal_keeps_its_mode(coordinator, tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / "journal.sqlite")) as database:
        database.execute("CREATE TABLE diary (day)")
    with pytest.raises(JournalError, match="not a gradnet journal"):
        coordinator(state_dir=tmp_path)
    assert [(file, mode(file)) for file in tmp_path.iterdir()] == [(path, 0o644)]


def test_a_deleted_wal_is_mended_without_giving_up_the_main_file(coordinator, tmp_path, caplog):
    """A copy would need room, and a failure on the way would lose every step."""
    hub, main = coordinator(state_dir=tmp_path), tmp_path / "journal.sqlite"
    with gradnet.connect(hub.url) as peer:
        peer.aggregate(1.0)
        inode = main.stat().st_ino
        (tmp_path / "journal.sqlite-wal").unlink()
        until(lambda: "whole up to step 1" in caplog.text)
        peer.aggregate(1.0)
    assert main.stat().st_ino == inode
    assert (tmp_path / "journal.sqlite-wal").stat().st_size
