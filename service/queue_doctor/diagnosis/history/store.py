"""Opens the history. A file that cannot be used is left as it is, and memory takes its place until it can.

Exit codes and readiness do not depend on the file. Each process checks the whole of it when it starts, which on a full
one can lock the others out for a diagnosis.
"""

import logging
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple, TypeVar

from queue_doctor.diagnosis.history.events import copy_actions

logger = logging.getLogger(__name__)

FORMAT = 2
_MIGRATIONS = {
    1: [
        f"ALTER TABLE events ADD {column}"
        for column in ("jobs INTEGER", "wait_seconds INTEGER", "error TEXT", "cause_id TEXT")
    ]
}
"""For each earlier format, the statements that make it the next."""
_APPLICATION_ID = b"QDoc"
_LOCK_SECONDS = 1
_DAMAGED = "is damaged. Move it away to start afresh"
_UNWRITABLE = "cannot be written. Check that its directory exists, and that this user may write to both"
_CAUSES = {
    "SQLITE_BUSY": "is locked by another process",
    "SQLITE_FULL": "is on a full disk",
    **dict.fromkeys(("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR", "SQLITE_PERM"), _UNWRITABLE),
}
# SQLite checks the structure of its pages, but not the values in them.
_BAD_VALUES = (ValueError, TypeError, LookupError, OverflowError)

Result = TypeVar("Result")


class _UnusableError(Exception):
    """Completes "The history file ..."."""


class _Stamp(NamedTuple):
    inode: int
    commits: int
    size: int
    changed_at: int

    def follows(self, earlier: "_Stamp | None") -> bool:
        """Whether the file is as it was, or has been written through SQLite, by a process that checked it too."""
        return (
            earlier is not None and self.inode == earlier.inode and (self == earlier or self.commits > earlier.commits)
        )


class Store:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.problem: str | None = None
        """Why the file is not in use, if it is not."""
        self._memory: sqlite3.Connection | None = None
        self._sound_as: _Stamp | None = None
        """The file's stamp when it was last known to be sound."""
        self._is_due_a_trial = True
        self._logged: str | None = None
        self._lock = threading.Lock()

    def try_again(self) -> None:
        """Called once for each diagnosis, so that one does not wait for the same lock several times."""
        self._is_due_a_trial = True

    def check(self) -> str | None:
        """Tries the file now, and returns the problem with it."""
        self.try_again()
        self.run(lambda _db: None)
        return self.problem

    def run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """In one transaction, so that a kill leaves all of its changes or none. Keep it short: others wait."""
        with self._lock:
            if self.path and (self._is_due_a_trial or not self.problem):
                is_trial, self._is_due_a_trial = self._is_due_a_trial, False
                try:
                    result = self._in_file(self.path, work, is_trial=is_trial)
                except (sqlite3.Error, OSError, _UnusableError, *_BAD_VALUES) as error:
                    self._set_aside(error)
                else:
                    self.problem = None
                    return result
            if self._memory is None:
                self._memory = _connect(":memory:")
                _create(self._memory)
            with self._memory:
                return work(self._memory)

    def close(self) -> None:
        with self._lock:
            self._drop_memory()

    def _drop_memory(self) -> None:
        if self._memory:
            self._memory.close()
        self._memory = None

    def _in_file(self, path: Path, work: Callable[[sqlite3.Connection], Result], *, is_trial: bool) -> Result:
        stamp = _check_header(path)
        # Opened afresh each time, so that a file which has been replaced or moved away is noticed.
        with closing(_connect(path)) as file:
            if is_trial:
                _try_writing(file)
            with file:
                file.execute("BEGIN IMMEDIATE")
                self._check_contents(file, stamp)
                result = work(file)
                if (has_written := file.total_changes > 0) and self._memory:
                    copy_actions(self._memory, file)
        self._sound_as = _read_header(path)[1]
        if has_written:
            self._drop_memory()
            if self._logged:
                logger.info("The history file is in use again.")
            self._logged = None
        return result

    def _check_contents(self, file: sqlite3.Connection, stamp: _Stamp) -> None:
        """Under the write lock, since another process may be creating the file."""
        [(version, tables)] = file.execute("SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_user_version")
        _check_version(version)
        if not tables:
            _create(file)
            # By itself, so that the header is on the disk before anything else can be.
            file.commit()
            file.execute("BEGIN IMMEDIATE")
        elif not stamp.follows(self._sound_as) and file.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise _UnusableError(_DAMAGED)
        elif version < FORMAT:
            for statement in (each for older in range(version, FORMAT) for each in _MIGRATIONS[older]):
                file.execute(statement)
            file.execute(f"PRAGMA user_version = {FORMAT}")

    def _set_aside(self, error: Exception) -> None:
        if isinstance(error, _UnusableError):
            cause = str(error)
        elif isinstance(error, OSError):
            cause = _UNWRITABLE
        else:
            cause = _CAUSES.get("_".join(getattr(error, "sqlite_errorname", "").split("_")[:2]), _DAMAGED)
        self.problem = f"The history file (QUEUE_DOCTOR_HISTORY) is not in use: it {cause}."
        if self.problem != self._logged:
            logger.warning("%s The path is %s.", self.problem, self.path, exc_info=isinstance(error, _BAD_VALUES))
        self._logged = self.problem
        if cause == _DAMAGED:
            self._sound_as = None


def _connect(path: Path | str) -> sqlite3.Connection:
    connection = sqlite3.connect(path, timeout=_LOCK_SECONDS, check_same_thread=False)
    # A container with a read-only root has nowhere to put temporary files.
    connection.execute("PRAGMA temp_store = MEMORY")
    return connection


def _read_header(path: Path) -> tuple[bytes, _Stamp]:
    """Never while SQLite has the file open: closing it here would release SQLite's locks."""
    with path.open("rb") as file:
        header, status = file.read(100), path.stat()
    return header, _Stamp(status.st_ino, int.from_bytes(header[24:28]), status.st_size, status.st_mtime_ns)


def _check_header(path: Path) -> _Stamp:
    """Without SQLite, which would replay another program's journal into its file, or take one byte for none."""
    if not path.exists():
        path.touch(0o600)
    if not path.is_file():
        raise _UnusableError("is a directory or a device. Give the path of a file, such as history.db in a directory")
    header, stamp = _read_header(path)
    if not header:
        return stamp
    if not header.startswith(b"SQLite format 3\0") or len(header) < 100:
        raise _UnusableError("is damaged, or is not a history. Move it away to start afresh")
    if header[68:72] != _APPLICATION_ID:
        raise _UnusableError("belongs to another program. Choose another path")
    _check_version(int.from_bytes(header[60:64]))
    return stamp


def _check_version(version: int) -> None:
    if version > FORMAT:
        raise _UnusableError(f"has format {version}, and this release reads up to {FORMAT}. Upgrade queue-doctor")


def _try_writing(file: sqlite3.Connection) -> None:
    """Only a write shows that the file, or the directory that takes its journal, is read-only."""
    file.execute("BEGIN EXCLUSIVE")
    file.execute(f"PRAGMA user_version = {FORMAT}")
    file.rollback()


def _create(connection: sqlite3.Connection) -> None:
    marks = f"PRAGMA application_id = {int.from_bytes(_APPLICATION_ID)};\nPRAGMA user_version = {FORMAT}"
    schema = files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
    # One by one, because executescript would first commit, and so give up the lock.
    for statement in f"{schema}{marks}".split(";\n"):
        connection.execute(statement)
