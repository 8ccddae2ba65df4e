"""The one connection that can write. It is opened for an action, and closed after it."""

import re
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass

import psycopg

from queue_doctor.db import sql
from queue_doctor.db.address import Address
from queue_doctor.db.connections import Connection, connection_options
from queue_doctor.db.direct import hang_up_after, limits
from queue_doctor.db.driver_errors import connect_error
from queue_doctor.db.raw_text import fetch_as_bytes
from queue_doctor.db.sql import Query, Row
from queue_doctor.model.errors import (
    BatchError,
    ConnectionLostError,
    ContentionError,
    ReadError,
    TooSlowError,
    UnreachableError,
    WriteError,
)
from queue_doctor.text.untrusted import excerpt

APPLICATION_NAME = "queue-doctor-actions"
_SILENCE_GRACE_SECONDS = 2
_LONGEST_SERVER_MESSAGE = 200
_WRITES = re.compile(r"^(?!SELECT|WITH)|\b(INSERT INTO|DELETE FROM|SET \w+ =)")
_ABOUT_A_ROW = ("22", "23", "P0")
"""A bad value, a constraint, or a trigger that raises."""


class _TimedOutError(WriteError):
    """The statement ran into its timeout."""


@dataclass(frozen=True)
class _OpenTransaction:
    connection: "Writable"
    is_dry_run: bool

    async def rows(self, purpose: str, text: str) -> list[Row]:
        return await self.run(sql.query(purpose, text))

    async def run(self, query: Query) -> list[Row]:
        # Only a statement that reads can be wrapped, and only those return a job's text.
        if self.connection.holds_raw_bytes and not _WRITES.search(query.text):
            return await fetch_as_bytes(self.connection.execute, query)
        return await self.connection.execute(query)


class Writable:
    """Also a transport, so that the catalog can be read as the role that will write."""

    kind = "direct"
    is_rate_limited = False
    limitations: Sequence[str] = ()

    def __init__(self, connection: Connection, address: Address, statement_timeout_ms: int) -> None:
        self.address = str(address)
        self.statement_seconds = statement_timeout_ms / 1000
        self._connection = connection
        self._timeout_ms = statement_timeout_ms
        self.holds_raw_bytes = connection.info.parameter_status("server_encoding") == "SQL_ASCII"

    @classmethod
    async def open(cls, address: Address, setting: str, statement_timeout_ms: int) -> "Writable":
        """`setting` says where the address was given."""
        try:
            connection = await Connection.connect(**connection_options(address, APPLICATION_NAME))
        except (psycopg.Error, UnicodeError) as error:
            reason = connect_error(address, str(error))
            raise UnreachableError(f"Nothing was changed. {setting}: {reason}") from None
        return cls(connection, address, statement_timeout_ms)

    async def close(self) -> None:
        await self._connection.close()

    @asynccontextmanager
    async def transaction(self, *, is_dry_run: bool) -> AsyncIterator[_OpenTransaction]:
        """Commits unless it is a dry run. Row locks are checked again on the latest version, hence READ COMMITTED."""
        mode = "READ ONLY" if is_dry_run else "READ WRITE"
        await self.execute(Query("begin", f"BEGIN ISOLATION LEVEL READ COMMITTED {mode}"))
        try:
            for limit in limits(self._timeout_ms):
                await self.execute(Query("set the timeouts", limit))
            yield _OpenTransaction(self, is_dry_run)
        except BaseException:
            with suppress(WriteError):
                await self.execute(Query("roll back", "ROLLBACK"))
            raise
        try:
            await self.execute(Query("commit", "ROLLBACK" if is_dry_run else "COMMIT"))
        except ConnectionLostError as error:
            error.may_have_committed = not is_dry_run
            raise

    async def execute(self, query: Query) -> list[Row]:
        try:
            with hang_up_after(self._connection, self._timeout_ms / 1000 + _SILENCE_GRACE_SECONDS):
                cursor = await self._connection.execute(query.text.encode(), query.params, binary=True)
                return await cursor.fetchall() if cursor.description else []
        except psycopg.Error as error:
            if self._connection.closed:
                raise ConnectionLostError("The connection to the database was lost.") from None
            raise _write_error(query.purpose, error) from None

    async def fetch(self, query: Query, within_seconds: float) -> list[Row]:
        try:
            async with self.transaction(is_dry_run=True) as transaction:
                return await transaction.run(query)
        except ConnectionLostError as error:
            raise UnreachableError(str(error)) from None
        except _TimedOutError as error:
            raise TooSlowError(str(error)) from None
        except WriteError as error:
            raise ReadError(str(error)) from None

    async def wait_for_background_turn(self) -> None:
        """A connection is not rationed."""


def _write_error(purpose: str, error: psycopg.Error) -> WriteError:
    # Only the primary message: the detail quotes the row.
    said = excerpt(error.diag.message_primary or str(error), _LONGEST_SERVER_MESSAGE)
    lead = f"Could not {purpose}:" if not purpose.startswith("the ") else f"Could not read {purpose}:"
    match error.sqlstate:
        case "55P03" | "40P01" | "40001":
            return ContentionError(f"{lead} another session holds a lock that this needs. Try again shortly.")
        case "23505" | "23P01":
            return ContentionError(f"{lead} another job has its place under the queue's policy ({said}).")
        case "42501":
            return WriteError(f"{lead} {said}. `queue-doctor grants --write` prints the grants that are needed.")
        case "25006" | "0A000":
            return WriteError(f"{lead} {said}. The write URL must name the primary.")
        case "57014":
            return _TimedOutError(
                f"{lead} {said}. Check the database's load, or raise QUEUE_DOCTOR_STATEMENT_TIMEOUT_MS."
            )
    kind = BatchError if (error.sqlstate or "")[:2] in _ABOUT_A_ROW else WriteError
    return kind(f"{lead} {said} (SQLSTATE {error.sqlstate or 'unknown'}).")
