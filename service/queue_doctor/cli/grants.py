"""The `grants` command."""

import asyncio

from queue_doctor.backends import BACKENDS
from queue_doctor.backends.backend import Backend
from queue_doctor.backends.grants import grants_sql
from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.cli.startup import start
from queue_doctor.db.sql import check_name
from queue_doctor.diagnosis.databases import database_named
from queue_doctor.diagnosis.doctor import Doctor
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.settings.variables import Settings


def print_grants(
    role: str | None, backend: str | None, schema: str | None, database: str | None, *, stats: bool, write: bool
) -> None:
    settings = start(needs_database=False)
    if role is None:
        role = "queue_doctor_writer" if write else "queue_doctor"
    try:
        role, schema = check_name(role), check_name(schema) if schema else settings.schema_
    except ValueError as error:
        raise BadArgumentError(f"--role and --schema take a name, and {error}.") from None
    backend = backend or settings.backend
    if entry := settings.config.databases.get(database or ""):
        backend, schema = backend or entry.backend, schema or entry.schema_
    chosen = next((each for each in BACKENDS if backend in (None, each.name)), None)
    if chosen is None:
        raise BadArgumentError(f"--backend takes one of: {', '.join(each.name for each in BACKENDS)}.")
    found = asyncio.run(_find_schemas(settings.model_copy(update={"schema_": schema, "backend": backend}), database))
    if not found:
        found = [(each.table.schema, MappedTable(each)) for each in settings.config.tables if each.database == database]
    if not found and not chosen.usual_schema:
        raise BadArgumentError(
            "No home-made job table was found. Set QUEUE_DOCTOR_DATABASE_URL to any role that can connect, or "
            "QUEUE_DOCTOR_CONFIG to a file with the table's block, which `queue-doctor map` drafts."
        )
    if not found and not backend and schema:
        chosen = next((each for each in BACKENDS if each.usual_schema == schema), chosen)
    print(grants_sql(role, found or [(schema or chosen.usual_schema, chosen)], with_stats=stats, to_write=write))


async def _find_schemas(settings: Settings, database: str | None) -> list[tuple[str, Backend]]:
    """Empty where the database cannot be read, as is usual before the role exists."""
    async with Doctor(settings) as doctor:
        chosen = database_named(doctor.databases, database) if doctor.databases or database else None
        surveys = [each for each in await doctor.survey() if each.database is chosen]
        return [(source.schema, source.backend) for survey in surveys for source in survey.sources]
