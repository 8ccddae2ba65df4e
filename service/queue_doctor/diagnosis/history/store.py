"""Opens the history. A file that cannot be used is left as it is, and memory takes its place until it can."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from contextlib import closing
from importlib.resources import files
from pathlib import Path
from typing import TypeVar

logger = logging.getLogger(__name__)

FORMAT = 1
_APPLICATION_ID = int.from_bytes(b"QDoc")
_LOCK_SECONDS = 1
_CAUSES = {
    "SQLITE_BUSY": "is locked by another process. Give each replica a file of its own",
    "SQLITE_CORRUPT": "is damaged. Move it away to start afresh",
    "SQLITE_NOTADB": "is damaged, or is not a history. Move it away to start afresh",
    "SQLITE_FULL": "is on a full disk",
}
_UNWRITABLE = "cannot be written. Check that its directory exists, and that this user may write to both"

Result = TypeVar("Result")


class _UnusableError(Exception):
    """Completes "The history file ..."."""


class Store:
    def __init__(self, path: Path | None) -> None:
        self.path = path
        self.problem: str | None = None
        """Why the file is not in use, if it is not."""
        self._memory: sqlite3.Connection | None = None
        self._is_sound = False
        self._is_set_aside = False
        self._lock = threading.Lock()

    def try_again(self) -> None:
        """Called once for each diagnosis, so that one does not wait for the same lock several times."""
        self._is_set_aside = False

    def run(self, work: Callable[[sqlite3.Connection], Result]) -> Result:
        """In one transaction, so that a kill leaves all of its changes or none."""
        with self._lock:
            if self.path and not self._is_set_aside:
                try:
                    result = self._in_file(self.path, work)
                except (sqlite3.Error, OSError, _UnusableError) as error:
                    self._set_aside(error)
                else:
                    self.problem = None
                    return result
            if self._memory is None:
                self._memory = _create(sqlite3.connect(":memory:", check_same_thread=False))
            with self._memory:
                return work(self._memory)

    def close(self) -> None:
        with self._lock:
            if self._memory:
                self._memory.close()
            self._memory = None

    def _in_file(self, path: Path, work: Callable[[sqlite3.Connection], Result]) -> Result:
        if not path.exists():
            path.touch(0o600)
        # Opened afresh each time, so that a file which has been replaced or moved away is noticed.
        with closing(sqlite3.connect(path, timeout=_LOCK_SECONDS)) as file:
            self._check(file)
            with file:
                file.execute("BEGIN IMMEDIATE")
                return work(file)

    def _check(self, file: sqlite3.Connection) -> None:
        marks = "SELECT *, (SELECT count(*) FROM sqlite_master) FROM pragma_application_id, pragma_user_version"
        application, version, objects = file.execute(marks).fetchone()
        if (application, version, objects) == (0, 0, 0):
            _create(file)
        elif application != _APPLICATION_ID:
            raise _UnusableError("belongs to another program. Choose another path")
        elif version > FORMAT:
            raise _UnusableError(f"has format {version}, and this release reads up to {FORMAT}. Upgrade queue-doctor")
        elif not self._is_sound and file.execute("PRAGMA quick_check(1)").fetchone() != ("ok",):
            raise _UnusableError(_CAUSES["SQLITE_CORRUPT"])
        self._is_sound = True

    def _set_aside(self, error: Exception) -> None:
        code = "_".join(getattr(error, "sqlite_errorname", "").split("_")[:2])
        is_of_the_disk = isinstance(error, OSError) or code in ("SQLITE_CANTOPEN", "SQLITE_READONLY", "SQLITE_IOERR")
        cause = str(error) if isinstance(error, _UnusableError) else _CAUSES.get(code, _CAUSES["SQLITE_CORRUPT"])
        problem = (
            f"The history file (QUEUE_DOCTOR_HISTORY) is not in use: it {_UNWRITABLE if is_of_the_disk else cause}."
        )
        if problem != self.problem:
            logger.warning("%s", problem)
        self.problem, self._is_set_aside = problem, True
        self._is_sound &= code == "SQLITE_BUSY"


def _create(connection: sqlite3.Connection) -> sqlite3.Connection:
    marks = f"PRAGMA application_id = {_APPLICATION_ID}; PRAGMA user_version = {FORMAT};"
    schema = files(__package__).joinpath("schema.sql").read_text(encoding="utf-8")
    connection.executescript(f"BEGIN IMMEDIATE; {schema} {marks} COMMIT;")
    return connection
