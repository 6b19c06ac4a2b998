"""The journal: an SQLite file from which a restarted coordinator goes on.

A write returns once the kernel has it, so it outlives `kill -9` without waiting for the disk.
After a power cut the last commits may be missing; the peers then bring the newest back.

docs/storage.md describes the format, and `rows.py` says how it may change.
"""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import xxhash

from gradnet.coordinator import rows
from gradnet.errors import ConfigError, GradnetError, JournalError
from gradnet.formats import check_version
from gradnet.protocol.actions import RecordRun, RecordStep
from gradnet.protocol.coordinator.succession import Past
from gradnet.tensors.layout import Layout

VERSION = 1
FILE_NAME = "journal.sqlite"

_APPLICATION_ID = int.from_bytes(b"grad")
_TABLES = ("run", "layouts", "steps", "results")
_MAX_RESULT_BYTES = 2**29  # SQLite refuses a value of 10**9 bytes.


class Journal:
    """Each table holds rows of a key, a body and the body's hash."""

    def __init__(self, directory: Path, retain_steps: int) -> None:
        self._path = directory / FILE_NAME
        self._retain_steps = retain_steps
        self._run_id = ""
        self._layouts: dict[Layout, int] = {}  # Their keys.
        self._last_uses: dict[Layout, int] = {}  # The last step that has each.
        try:
            directory.mkdir(parents=True, exist_ok=True)
            self._db = sqlite3.connect(self._path, timeout=1, check_same_thread=False)
        except (OSError, sqlite3.Error) as error:
            cause = str(getattr(error, "strerror", error)).lower()
            raise ConfigError(f"can't keep a journal in {directory}: {cause}") from None
        try:
            with self._explained():
                self._prepare()
        except BaseException:
            self._db.close()
            raise

    def read(self) -> Past | None:
        """The run that it holds, if that has committed a step."""
        with self._explained():
            if self._db.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
                raise ValueError("SQLite's check fails")
            runs, layouts, steps, results = (dict(self._rows(table)) for table in _TABLES)
            if not runs:
                return None
            past = Past(rows.unpack_run(runs[0]), [], [])
            by_key = {key: rows.unpack_layout(body) for key, body in layouts.items()}
            self._run_id = past.run.run_id
            self._layouts = {layout: key for key, layout in by_key.items()}
            for number, body in steps.items():
                delivery, entry = rows.unpack_step(body, by_key, results.get(number))
                commit = delivery.commit
                self._last_uses[commit.layout] = number
                if past.deliveries and past.deliveries[-1].commit.digest != commit.previous:
                    past.deliveries.clear()  # The run was rebuilt from a peer, further on.
                past.deliveries.append(delivery)
                past.entries.extend([entry] if entry else [])
            return past if steps else None

    def write(self, record: RecordRun | RecordStep) -> None:
        with self._explained(), self._db:
            if isinstance(record, RecordStep):
                self._write_step(record)
                return
            if record.run_id != self._run_id:
                for table in _TABLES:
                    self._db.execute(f"DELETE FROM {table}")
                self._run_id, self._layouts, self._last_uses = record.run_id, {}, {}
            self._put("run", 0, rows.pack_run(record))

    def close(self) -> None:
        with contextlib.suppress(sqlite3.Error):
            self._db.close()

    def _prepare(self) -> None:
        db = self._db
        db.execute("PRAGMA locking_mode = EXCLUSIVE")  # Held until this process ends, however.
        db.execute("BEGIN EXCLUSIVE")
        version, ours = (
            db.execute(f"PRAGMA {name}").fetchone()[0]
            for name in ("user_version", "application_id")
        )
        if not db.execute("SELECT 1 FROM sqlite_master").fetchone():
            for table in _TABLES:
                db.execute(f"CREATE TABLE {table} (key INTEGER PRIMARY KEY, body BLOB, hash BLOB)")
            db.execute(f"PRAGMA application_id = {_APPLICATION_ID}")
            db.execute(f"PRAGMA user_version = {VERSION}")
        elif ours != _APPLICATION_ID:
            raise ValueError("it is not a gradnet journal")
        else:
            check_version(f"the journal {self._path}", version, VERSION, JournalError)
        db.commit()
        db.execute("PRAGMA journal_mode = WAL")
        db.execute("PRAGMA synchronous = NORMAL")

    def _write_step(self, record: RecordStep) -> None:
        commit, payload = record.delivery
        oldest = commit.step - max(self._retain_steps, 2) + 1
        if commit.layout not in self._layouts:
            self._add_layout(commit.layout, oldest)
        self._last_uses[commit.layout] = commit.step
        body = rows.pack_step(commit, self._layouts[commit.layout], record.entry)
        self._put("steps", commit.step, body)
        if payload is not None and commit.nbytes <= _MAX_RESULT_BYTES:
            self._put("results", commit.step, memoryview(payload))
        self._db.execute("DELETE FROM steps WHERE key < ?", [oldest])
        self._db.execute("DELETE FROM results WHERE key < ?", [record.retained_from])

    def _add_layout(self, layout: Layout, oldest: int) -> None:
        """Also delete those that no step from `oldest` on has: `None`s may differ in every step."""
        key = max(self._layouts.values(), default=-1) + 1
        for unused in [each for each in self._layouts if self._last_uses.get(each, 0) < oldest]:
            self._last_uses.pop(unused, None)
            self._db.execute("DELETE FROM layouts WHERE key = ?", [self._layouts.pop(unused)])
        self._layouts[layout] = key
        self._put("layouts", key, rows.pack_layout(layout))

    def _put(self, table: str, key: int, body: bytes | memoryview) -> None:
        row = (key, body, xxhash.xxh3_64_digest(body, key))
        self._db.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?, ?)", row)

    def _rows(self, table: str) -> Iterator[tuple[int, Any]]:
        for key, body, digest in self._db.execute(f"SELECT * FROM {table} ORDER BY key"):
            if xxhash.xxh3_64_digest(body, key) != digest:
                raise ValueError(f"row {key} of its table {table} has changed")
            yield key, body

    @contextlib.contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except JournalError:
            raise
        except (sqlite3.Error, GradnetError, ValueError, TypeError, LookupError) as error:
            code = getattr(error, "sqlite_errorcode", 0) & 0xFF
            if code == sqlite3.SQLITE_BUSY:
                raise ConfigError(f"another coordinator is using {self._path.parent}") from None
            if code not in (0, sqlite3.SQLITE_ERROR, sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB):
                raise JournalError(
                    f"can't write the journal {self._path}: {error}. Make room or mend the disk, "
                    "and start the coordinator again: its peers wait for it"
                ) from error
            raise JournalError(
                f"the journal {self._path} is damaged: {str(error).splitlines()[0]}. Start the "
                "coordinator with an empty directory, and the run is rebuilt from its peers"
            ) from error
