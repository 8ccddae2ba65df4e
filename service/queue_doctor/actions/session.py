"""Opens the writable connection for one action, having checked that it is safe to use."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from datetime import datetime
from weakref import WeakKeyDictionary

from queue_doctor.backends.contract import Refusal
from queue_doctor.backends.operator import Operator
from queue_doctor.backends.privileges import require_privileges
from queue_doctor.db.catalog import Schema, catalog_query, parse_catalog
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import query
from queue_doctor.db.writable import Writable
from queue_doctor.diagnosis.sources import Source, tables_of
from queue_doctor.logs.audit import CallRecord
from queue_doctor.model.callers import Caller
from queue_doctor.model.changes import Action
from queue_doctor.model.errors import DeniedError, ReadError, RefusedError, UnsupportedError
from queue_doctor.settings.variables import PREFIX, Settings, WriteUrl

MOST_AT_ONCE = 2
LONGEST_SECONDS = 100
"""Under the time that the bridge waits, so that the caller hears how far a large action got."""
OUT_OF_TIME = f"One call may take {LONGEST_SECONDS} seconds."

_turns: WeakKeyDictionary[asyncio.AbstractEventLoop, asyncio.Semaphore] = WeakKeyDictionary()
_IDENTITY = "SELECT system_identifier::text AS cluster FROM pg_control_system()"


@dataclass(frozen=True)
class Request:
    action: Action
    source: Source
    queue: str
    caller: Caller
    record: CallRecord
    is_dry_run: bool


@dataclass(frozen=True)
class Session:
    request: Request
    connection: Writable
    operator: Operator
    now: datetime
    """The primary's clock."""
    deadline: float


@asynccontextmanager
async def open_session(request: Request, settings: Settings) -> AsyncIterator[Session]:
    source, deadline = request.source, time.monotonic() + LONGEST_SECONDS
    _operator_for(source.installation.schema, request)
    url = _write_url(source, settings)
    turns = _turns.setdefault(asyncio.get_running_loop(), asyncio.Semaphore(MOST_AT_ONCE))
    try:
        async with asyncio.timeout(settings.deadline_seconds):
            await turns.acquire()
    except TimeoutError:
        raise RefusedError("Other actions are still running, so nothing was changed. Try again shortly.") from None
    try:
        connection = await Writable.open(url.address, url.setting, settings.statement_timeout_ms)
        try:
            schema, now = await _as_the_writer_sees_it(source, Reader(connection, deadline), url, settings)
            operator = _operator_for(schema, request)
            async with connection.transaction(is_dry_run=True) as transaction:
                await require_privileges(transaction, schema, request.action, operator.privileges)
            yield Session(request, connection, operator, now, deadline)
        finally:
            await connection.close()
    finally:
        turns.release()


def _write_url(source: Source, settings: Settings) -> WriteUrl:
    if url := settings.write_urls.get(source.database):
        return url
    fix = f"Set {PREFIX}WRITE_DATABASE_URL to"
    if source.database in settings.config.databases:
        fix = f"In [databases.{source.database}], have writeUrl, writeUrlEnv or writeUrlFile give"
    raise RefusedError(
        f"The database of {source.name} has no write URL, so nothing was changed. {fix} the URL of the role that "
        f"`queue-doctor grants --write --database {source.database}` prints."
    )


def _operator_for(schema: Schema, request: Request) -> Operator:
    backend = request.source.backend
    operator = backend.operator(schema) if backend.operator else None
    reason = operator.why_not(request.action) if operator else backend.why_no_actions
    if reason or not operator:
        raise UnsupportedError(f"{request.source.name} ({backend.title}): {reason}")
    return operator


async def _as_the_writer_sees_it(
    source: Source, writer: Reader, url: WriteUrl, settings: Settings
) -> tuple[Schema, datetime]:
    catalog = parse_catalog(await writer.row(catalog_query(tables_of([source.backend]))))
    reader = Reader(source.reader.transport, time.monotonic() + settings.deadline_seconds)
    clusters = {await _cluster(each) for each in (writer, reader)} - {None}
    # Ids are often small numbers, so another database would have other jobs under the same ones.
    if catalog.database != source.catalog.database or len(clusters) > 1:
        raise RefusedError(
            f"{url.setting} is not the database that {source.name} is read from, so nothing was changed. Point it at "
            "that one. Each database in the config file takes a write URL of its own."
        )
    if catalog.standby:
        raise RefusedError(f"{url.setting} names a standby. Point it at the primary.")
    schema = catalog.schemas.get(source.schema)
    installation = source.backend.recognise(schema) if schema else None
    if schema is None or installation is None or isinstance(installation, Refusal):
        raise RefusedError(f"The schema of {source.name} has just changed, so nothing was done. Try again.")
    try:
        version = await installation.read_version(writer)
    except DeniedError:
        raise RefusedError(
            f"The write role cannot read the schema version of {source.name}, so nothing was changed. "
            "`queue-doctor grants --write` prints the grants that are needed."
        ) from None
    newest = max(source.backend.verified_versions, default=None)
    if newest is not None and (version is None or version > newest):
        raise RefusedError(
            f"The schema of {source.name} is at version {version}, and actions are verified up to {newest}. A write "
            "could miss something that the library now does. Use the library's own API, or upgrade queue-doctor."
        )
    return schema, catalog.now


async def _cluster(reader: Reader) -> str | None:
    """The server's identity. Some hosts refuse it, each in its own words, and then only database names are compared."""
    row = await reader.row_or_refusal(query("the server's identity", _IDENTITY))
    return None if isinstance(row, ReadError) else str(row["cluster"])
