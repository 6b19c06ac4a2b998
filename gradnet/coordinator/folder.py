"""The state folder: who may read it, and the last-step file that lies beside the journal."""

import contextlib
import json
import logging
import os
import stat
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import xxhash

from gradnet.errors import JournalError, check_version
from gradnet.transport.user_folder import write_private

log = logging.getLogger("gradnet.coordinator")

JOURNAL = "journal.sqlite"
WAL = f"{JOURNAL}-wal"
LAST_STEP = "journal.last"
FILES = (JOURNAL, WAL, LAST_STEP)

_JOURNAL_FILES = {*FILES, f"{JOURNAL}-shm", f"{JOURNAL}-journal"}
_CREDENTIALS = {"tls.pem", "token.json", "invitation.json"}  # The server writes these.
_LAST_STEP_VERSION = 1
_LAST_STEP_BYTES = 160  # Padded to this, each text is as long as the one that it overwrites.


def create(directory: Path) -> None:
    """Make the folder and an empty journal, for their owner alone, unless they exist.

    SQLite gives its further files the mode of the first.
    """
    directory.mkdir(0o700, parents=True, exist_ok=True)
    # Never open one that exists: closing a file drops every lock that the process has on it.
    with contextlib.suppress(FileExistsError):
        (directory / JOURNAL).touch(0o600, exist_ok=False)


def make_private(directory: Path) -> None:
    """Shut others out of the journal's files, and out of a folder that holds nothing else."""
    try:
        names = set(os.listdir(directory))
        for name in names & _JOURNAL_FILES:
            (directory / name).chmod(0o600)
    except OSError as error:
        log.warning("others may be able to read the journal in %s: %s", directory, error.strerror)
        return
    # A folder that is shared, or another user's, keeps its mode. The files' own mode suffices.
    with contextlib.suppress(OSError):
        if names <= _JOURNAL_FILES | _CREDENTIALS and not directory.stat().st_mode & stat.S_ISVTX:
            directory.chmod(0o700)


def identities(directory: Path, names: Iterable[str] = FILES) -> dict[str, tuple[int, int]]:
    """The device and inode of each of these files that exists."""
    found = {}
    for name in names:
        with contextlib.suppress(OSError):
            status = (directory / name).stat()
            found[name] = status.st_dev, status.st_ino
    return found


class Credentials:
    """A copy of the token and certificate. If they were lost, a restart would shut peers out."""

    def __init__(self, directory: Path) -> None:
        self._contents: dict[Path, bytes] = {}
        for name in _CREDENTIALS:
            with contextlib.suppress(OSError):
                self._contents[directory / name] = (directory / name).read_bytes()

    def restore(self) -> None:
        for path, content in self._contents.items():
            write_private(path, content, replace=False)


class LastStep(NamedTuple):
    run_id: str = ""
    step: int = 0


class LastStepFile:
    """How far the journal has got, in a file of its own.

    SQLite takes damage in the `-wal` file for its end, and drops the later commits without a word.
    Only a number that is kept elsewhere can show that they are missing.
    """

    def __init__(self, directory: Path) -> None:
        self._path = directory / LAST_STEP
        flags = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0)
        self._file = os.fdopen(os.open(self._path, flags, 0o600), "r+b", buffering=0)

    def read(self) -> LastStep | None:
        """The last step that was written, or `None` if the file is damaged."""
        self._file.seek(0)
        text, digest = self._file.read(_LAST_STEP_BYTES), self._file.read(16)
        if not text:
            return LastStep()
        if xxhash.xxh3_64_hexdigest(text).encode() != digest:
            return None
        fields = json.loads(text)
        check_version(str(self._path), fields["version"], _LAST_STEP_VERSION, JournalError)
        return LastStep(fields["run_id"], fields["step"])

    def write(self, last: LastStep) -> None:
        fields = {"version": _LAST_STEP_VERSION, "run_id": last.run_id, "step": last.step}
        text = json.dumps(fields).ljust(_LAST_STEP_BYTES)
        self._file.seek(0)
        self._file.write(f"{text}{xxhash.xxh3_64_hexdigest(text.encode())}".encode())

    def close(self) -> None:
        self._file.close()
