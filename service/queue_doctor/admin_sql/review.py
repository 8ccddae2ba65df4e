"""Tells the operator, at start-up, what the SQL endpoint would expose."""

import logging
import time

from queue_doctor.admin_sql.role import hidden_columns, powers_query, readable_elsewhere_query, why_shut
from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.db.address import Address
from queue_doctor.db.direct import DirectTransport
from queue_doctor.db.reader import Reader
from queue_doctor.diagnosis.databases import DEFAULT_DATABASE, Database
from queue_doctor.diagnosis.sources import survey
from queue_doctor.settings.variables import Settings
from queue_doctor.text import prose

logger = logging.getLogger(__name__)


def sql_address(settings: Settings) -> Address | None:
    return (settings.sql_database_url or settings.database_url) if settings.sql_token else None


async def review_role(settings: Settings, address: Address) -> None:
    """Raises `ReadError` if the database is away."""
    transport = DirectTransport(address, settings.statement_timeout_ms)
    reader = Reader(transport, time.monotonic() + settings.deadline_seconds)
    try:
        if reason := why_shut(await reader.row(powers_query(hidden_columns(settings)))):
            logger.error("%s", reason)
        tables = [MappedTable(each) for each in settings.config.tables if each.database in (None, DEFAULT_DATABASE)]
        found = await survey(Database(DEFAULT_DATABASE, address, transport, tables=tables), reader, ())
        elsewhere = await reader.row(readable_elsewhere_query([source.schema for source in found.sources]))
        if names := elsewhere["names"]:
            logger.warning(
                "The SQL endpoint's role can read outside the queue schemas: %s", ", ".join(map(prose.name, names))
            )
    finally:
        await transport.close()
