"""Runs a caller's statement on a connection of its own, which ends with the request.

A read-only transaction alone is not enough. It allows a second statement after COMMIT, or one that gains from a lifted
timeout, so only the extended protocol is used. It allows `set_config` to turn read-only off, and `pg_notify`, large
objects and EXPLAIN ANALYZE CREATE TABLE, so it is always rolled back. The role can do nothing that outlives that.
"""

import asyncio
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import aclosing, suppress
from dataclasses import dataclass
from functools import partial
from time import monotonic

import psycopg

from queue_doctor.admin_sql.byte_limit import ByteLimit
from queue_doctor.admin_sql.raw_rows import StatementError, raw_rows
from queue_doctor.admin_sql.refusals import RefusalError, refusal_for, rejected, timed_out
from queue_doctor.admin_sql.role import powers_query, why_shut
from queue_doctor.admin_sql.statement import Statement
from queue_doctor.admin_sql.values import forms_by_type, row_json
from queue_doctor.db import endpoint_contract as contract
from queue_doctor.db.address import Address
from queue_doctor.db.connections import Connection, connect
from queue_doctor.db.direct import hang_up_after, read_only
from queue_doctor.db.driver_errors import connect_error
from queue_doctor.db.sql import Row

APPLICATION_NAME = "queue-doctor-sql"
LARGEST_ANSWER_BYTES = 4 * 2**20
_OVERSIZED = "queue-doctor: row too large"
_CLEANUP_SECONDS = 2
_SLOW_ROW_BYTES = 65_536
# One thread, because the allocator keeps for each thread the most memory that it ever used.
_SLOW_ROWS = ThreadPoolExecutor(1)
_TOO_MUCH = (
    f"The server sent over {LARGEST_ANSWER_BYTES:,} bytes in one error, plan or setting, or in notices, so the "
    "statement was stopped. Shorten the values that it works on with left()."
)

_SESSION = """
    SELECT pg_backend_pid()::text AS pid, now()::text AS began_at,
           ARRAY(SELECT typarray::int8 FROM pg_catalog.pg_type WHERE typtype IN ('e', 'd')) AS array_types
"""
_USUAL_FORMS = "SET LOCAL TimeZone = 'UTC'; SET LOCAL DateStyle = ISO; SET LOCAL bytea_output = hex"
# Behind a pooler the process may have moved on to another client, which the start time would show.
_TERMINATE = """
    SELECT pg_terminate_backend(pid) FROM pg_catalog.pg_stat_activity
    WHERE pid = $1::text::int AND xact_start = $2::text::timestamptz
"""


@dataclass
class Result:
    rows: list[bytes]
    """Each already in JSON."""
    truncated: bool = False


async def execute(address: Address, statement: Statement, hidden_columns: Sequence[str]) -> Result:
    try:
        connection = await connect(address, APPLICATION_NAME)
    except (psycopg.Error, UnicodeError) as error:
        raise RefusalError(500, "server_error", str(connect_error(address, str(error)))) from None
    session: Row | None = None
    result: Result | None = None
    limit = ByteLimit(connection, LARGEST_ANSWER_BYTES)
    try:
        async with limit, read_only(connection, contract.TIMEOUT_MS, lock_timeout_ms=contract.TIMEOUT_MS):
            powers = powers_query(hidden_columns)
            [rights] = await (await connection.execute(powers.text.encode(), powers.params)).fetchall()
            if reason := why_shut(rights):
                raise RefusalError(503, "endpoint_shut", reason)
            await connection.execute(_USUAL_FORMS)
            [session] = await (await connection.execute(_SESSION)).fetchall()
            await connection.execute("SAVEPOINT before_caller")
            try:
                result = await _run(connection, statement, session["array_types"], limit)
            finally:
                # Advisory locks outlive a rollback, and behind a pooler they outlive our connection too.
                if not connection.closed:
                    await connection.execute("ROLLBACK TO before_caller; SELECT pg_advisory_unlock_all()")
    except (StatementError, psycopg.Error) as error:
        if not (limit.is_exceeded or (limit.was_hung_up and session and not error.sqlstate)):
            raise refusal_for(error) from None
    except TimeoutError:
        raise timed_out() from None
    except ValueError:
        raise RefusalError(500, "server_error", "A value is not in its type's usual form. Select it as text.") from None
    finally:
        await connection.close()
    if limit.was_hung_up and session:
        # PL/pgSQL can catch a cancel and carry on, but not this.
        await _terminate(address, session)
    # Rows that were on their way when the answer was full may have run into the limit. That spoils nothing.
    if result is None:
        raise rejected(_TOO_MUCH) if limit.is_exceeded else timed_out()
    return result


async def _run(connection: Connection, statement: Statement, array_types: list[int], limit: ByteLimit) -> Result:
    text, deadline = statement.text, monotonic() + contract.TIMEOUT_MS / 1000
    if statement.can_be_subquery:
        # Proves that it parses alone, so that it cannot close our bracket and step outside the size check.
        await anext(raw_rows(connection, f"DECLARE alone CURSOR FOR {text}", statement.params), None)
        # The server measures each row, so that one too large ends the answer without being sent.
        size = "octet_length(ROW(answer.*)::text)"
        text = (
            f"SELECT answer.* FROM (SELECT * FROM ({text}\n) AS asked LIMIT {contract.MOST_ROWS + 1}) AS answer "
            f"WHERE CASE WHEN {size} <= {LARGEST_ANSWER_BYTES} THEN true ELSE ('{_OVERSIZED} ' || {size})::bool END"
        )
    forms = forms_by_type(array_types)
    result, bytes_left = Result([]), LARGEST_ANSWER_BYTES
    async with aclosing(raw_rows(connection, text, statement.params)) as rows:
        try:
            async for cells in rows:
                limit.renew()
                write = partial(row_json, cells, forms, bytes_left, deadline)
                is_slow = sum(len(value or b"") for _, value in cells.values()) > _SLOW_ROW_BYTES
                row = await asyncio.wrap_future(_SLOW_ROWS.submit(write)) if is_slow else write()
                if row is None or len(result.rows) == contract.MOST_ROWS:
                    result.truncated = True
                    break
                result.rows.append(row)
                bytes_left -= len(row)
        except StatementError as error:
            if _OVERSIZED not in error.message:
                raise
            result.truncated = True
    if result.truncated and not result.rows:
        raise rejected(f"The first row is over the limit of {LARGEST_ANSWER_BYTES:,} bytes. Shorten it with left().")
    return result


async def _terminate(address: Address, session: Row) -> None:
    with suppress(psycopg.Error, TimeoutError):
        async with asyncio.timeout(_CLEANUP_SECONDS):
            connection = await connect(address, APPLICATION_NAME)
        async with connection:
            with hang_up_after(connection, _CLEANUP_SECONDS):
                await connection.execute(_TERMINATE, [session["pid"], session["began_at"]])
