"""Finds the queue systems in a database, by shape. Done afresh for every answer, so migrations are noticed."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from queue_doctor.backends import BACKENDS
from queue_doctor.backends.backend import Backend
from queue_doctor.backends.contract import Refusal
from queue_doctor.backends.operator import Operator
from queue_doctor.backends.reader.installation import Installation
from queue_doctor.backends.table.catalog import why_not_found
from queue_doctor.db.catalog import Catalog, catalog_query, parse_catalog
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import Row
from queue_doctor.diagnosis.databases import DEFAULT_DATABASE, Database, Sighting
from queue_doctor.model.errors import ReadError, UnsupportedError
from queue_doctor.model.remedies import Proof, Remedy, ServerProof, ServerRemedy
from queue_doctor.model.report import Command
from queue_doctor.model.server import REMOVAL_REPORTED_FOR, Presence
from queue_doctor.model.snapshot import Sections
from queue_doctor.postgres import commands
from queue_doctor.postgres.sections import server_sections
from queue_doctor.postgres.statement import vitals_query
from queue_doctor.text import prose


@dataclass(frozen=True)
class Source:
    """One queue system in one schema of one database."""

    name: str
    database: str
    """Its name in the config file."""
    schema: str
    backend: Backend
    installation: Installation
    catalog: Catalog
    reader: Reader
    vitals: Row | ReadError | None = None
    """PostgreSQL's vital signs for the source's whole database. Only a diagnosis reads them."""
    removed_at: datetime | None = None
    """When it was first found to be gone. Nothing can be read from it then."""

    @property
    def server_sections(self) -> Sections:
        presence: Sections = {Presence: Presence(self.schema, self.removed_at)}
        if self.vitals is None:
            return presence
        tables, job_table = self.installation.schema.tables, self.backend.job_table
        vitals = server_sections(self.vitals, self.schema, tables, job_table, is_standby=self.catalog.standby)
        return {**vitals, **presence}

    @property
    def operator(self) -> Operator | None:
        return self.backend.operator(self.installation.schema) if self.backend.operator else None

    def commands_for(self, remedy: Remedy) -> Sequence[Command]:
        if isinstance(remedy, ServerRemedy):
            return [commands.command_for(self.schema, remedy)]
        return self.installation.commands_for(remedy)

    def query_for(self, proof: Proof | ServerProof) -> str:
        if isinstance(proof, ServerProof):
            return commands.query_for(self.schema, proof)
        return self.installation.query_for(proof)


@dataclass(frozen=True)
class UnreadableSource:
    """A source that cannot be read, or a database in which none could be found."""

    source: str | None
    error: ReadError
    schema: str | None = None
    backend: Backend | None = None
    dialect: str | None = None


@dataclass(frozen=True)
class Discovery:
    database: Database
    catalog: Catalog | None
    """None where the database could not be read at all."""
    sources: Sequence[Source]
    obstacles: Sequence[UnreadableSource]
    reader: Reader
    removed: Sequence[Source] = ()
    """Queue systems that were here, and have lately gone. Only a diagnosis speaks of them."""

    def with_removed(self) -> "Discovery":
        """With those as sources too. They explain an obstacle that only says that no queue was found."""
        obstacles = [each for each in self.obstacles if each.backend or not self.removed]
        return replace(self, sources=[*self.sources, *self.removed], obstacles=obstacles)


async def survey(
    database: Database, reader: Reader, ignored_schemas: Collection[str], *, with_vitals: bool = False
) -> Discovery:
    backends = [backend for backend in BACKENDS if database.backend in (None, backend.name)]
    tables = tables_of([*backends, *database.tables])
    # Only a home-made table needs its enums and domains looked up, which costs buffers and requests.
    catalog_read = catalog_query(tables, with_user_types=bool(database.tables))
    vitals: Row | ReadError | None = None
    try:
        if with_vitals:
            row, vitals = await reader.row_and_extra(catalog_read, vitals_query(tables))
        else:
            row = await reader.row(catalog_read)
    except ReadError as error:
        lost = [UnreadableSource(name, error, last.schema) for name, last in sorted(database.seen.items())]
        return Discovery(database, None, [], lost or [UnreadableSource(None, _about(database, error))], reader)

    catalog = parse_catalog(row)
    reader.holds_raw_bytes = catalog.holds_raw_bytes
    recognised = list(_recognise(catalog, [*database.tables, *backends]))
    schemas = list(dict.fromkeys(schema for schema, _, _ in recognised))
    wanted = database.schema or (backends[0].usual_schema if database.backend else None)
    if wanted and wanted not in schemas and wanted.lower() in schemas:
        # Libraries pass the name to PostgreSQL unquoted, which folds it.
        wanted = wanted.lower()

    sources, obstacles, present = [], [], set()
    for schema, backend, found in recognised:
        if backend not in database.tables and (schema != wanted if wanted else schema in ignored_schemas):
            continue
        name = database.name_for(schema, backend)
        present.add(name)
        if isinstance(found, Refusal):
            obstacles.append(UnreadableSource(name, UnsupportedError(found.reason), schema, backend, found.dialect))
            database.seen.setdefault(name, Sighting(schema, backend, None))
        else:
            sources.append(Source(name, database.name, schema, backend, found, catalog, reader, vitals))
            database.seen[name] = Sighting(schema, backend, found)
    for mapped in (each for each in database.tables if all(each is not backend for _, backend, _ in recognised)):
        schema = mapped.mapping.table.schema
        present.add(name := database.name_for(schema, mapped))
        obstacles.append(UnreadableSource(name, await why_not_found(reader, catalog, mapped.mapping), schema, mapped))
    removed = []
    for name in sorted(database.seen.keys() - present):
        last = database.seen.pop(name)
        since = last.missing_since or catalog.now
        if last.installation and last.schema not in ignored_schemas and catalog.now - since < REMOVAL_REPORTED_FOR:
            database.seen[name] = replace(last, missing_since=since)
            was = (last.schema, last.backend, last.installation)
            removed.append(Source(name, database.name, *was, catalog, reader, None, since))
    if not sources and not obstacles:
        error_text = _nothing_found(catalog, backends, wanted, schemas)
        obstacles.append(
            UnreadableSource(
                database.source_name(wanted) if wanted else None, _about(database, ReadError(error_text)), wanted
            )
        )
    return Discovery(database, catalog, sources, obstacles, reader, removed)


def tables_of(backends: Sequence[Backend]) -> list[str]:
    return sorted({table for each in backends for table in each.sought_tables})


def _about(database: Database, error: ReadError) -> ReadError:
    """With no source to name, the message must say which of several databases it is about."""
    return error if database.name == DEFAULT_DATABASE else type(error)(f"[databases.{database.name}] {error}")


def _recognise(catalog: Catalog, backends: Sequence[Backend]) -> Iterator[tuple[str, Backend, Installation | Refusal]]:
    for schema in catalog.schemas.values():
        # Systems can share a schema, but not a table: a second one that claims it has mistaken the first for itself.
        claimed: set[str] = set()
        for backend in (variant for each in backends for variant in each.variants(schema)):
            if claimed.isdisjoint(backend.tables) and (found := backend.recognise(schema)):
                claimed.update(backend.tables)
                yield schema.name, backend, found


def _nothing_found(catalog: Catalog, backends: Sequence[Backend], wanted: str | None, elsewhere: list[str]) -> str:
    place = f'database "{prose.name(catalog.database)}"'
    if wanted:
        place = f'schema "{prose.name(wanted)}" of {place}'
    lead = f"No job queue was found in {place}"
    lead += "." if backends[1:] else f" (looked for {backends[0].title})."
    if not elsewhere:
        return (
            f"{lead} Check that the URL names the right database, and that the application has started once. "
            + "".join(f"{each.where_else} " for each in backends if each.where_else)
            + "For a job table of your own, `queue-doctor check` names those that look like one."
        )
    setting = "QUEUE_DOCTOR_SCHEMA" if wanted else "QUEUE_DOCTOR_IGNORE_SCHEMAS"
    return f"{lead} There is one in {prose.listing(map(prose.name, elsewhere[:5]))}: check {setting}."
