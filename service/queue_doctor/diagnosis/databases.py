"""Which databases the settings name, and the way to each."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import datetime

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.reader.installation import Installation
from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.db.address import Address
from queue_doctor.db.direct import DirectTransport
from queue_doctor.db.http_sql import HttpSqlTransport
from queue_doctor.db.reader import Transport
from queue_doctor.model.errors import BadArgumentError
from queue_doctor.settings.variables import Settings
from queue_doctor.text import prose

DEFAULT_DATABASE = "default"


@dataclass(frozen=True)
class Endpoint:
    url: str
    token: str = field(repr=False)


@dataclass(frozen=True)
class Sighting:
    """A queue system as it was when it was last there."""

    schema: str
    backend: Backend
    installation: Installation | None
    """None for one that has only been seen in a layout that we refuse."""
    missing_since: datetime | None = None


@dataclass(frozen=True)
class Database:
    name: str
    route: Address | Endpoint
    transport: Transport
    backend: str | None = None
    schema: str | None = None
    tables: Sequence[MappedTable] = ()
    """The home-made job tables that the config file describes."""
    seen: dict[str, Sighting] = field(default_factory=dict)
    """By source name, the queue systems that have been found, so that losing one does not pass for health."""

    def source_name(self, schema: str) -> str:
        return schema if self.name == DEFAULT_DATABASE else f"{self.name}.{schema}"

    def name_for(self, schema: str, backend: Backend) -> str:
        """The first queue system in a schema is named after it. Another adds its own name, and each keeps its name."""
        neighbours = {each.backend.label: name for name, each in self.seen.items() if each.schema == schema}
        plain = self.source_name(schema)
        is_first = backend.is_named_after_its_schema and plain not in neighbours.values()
        return neighbours.get(backend.label, plain if is_first else f"{plain}:{backend.label}")


def database_named(databases: Sequence[Database], name: str | None) -> Database:
    """With no name, the first."""
    if found := next((each for each in databases if name in (None, each.name)), None):
        return found
    nearest = prose.did_you_mean(str(name), (each.name for each in databases))
    raise BadArgumentError(f'There is no database "{prose.name(str(name))}".{nearest}')


def databases_for(settings: Settings, earlier: Sequence[Database] = ()) -> list[Database]:
    """Keeps what has not changed of an earlier list: a full server would not give the connection back."""
    wanted: dict[str, tuple[Address | Endpoint, str | None, str | None]] = {}
    if settings.http_sql_url and settings.http_sql_token:
        endpoint = Endpoint(settings.http_sql_url, settings.http_sql_token)
        wanted[DEFAULT_DATABASE] = (endpoint, settings.backend, settings.schema_)
    elif settings.database_url:
        wanted[DEFAULT_DATABASE] = (settings.database_url, settings.backend, settings.schema_)
    for name, entry in settings.config.databases.items():
        wanted[name] = (entry.url, entry.backend, entry.schema_)

    databases = []
    for name, (route, backend, schema) in wanted.items():
        before = next((database for database in earlier if database.name == name), None)
        if before and before.route == route:
            transport = before.transport
        elif isinstance(route, Endpoint):
            transport = HttpSqlTransport(route.url, route.token)
        else:
            transport = DirectTransport(route, settings.statement_timeout_ms)
        seen = before.seen if before and (before.backend, before.schema) == (backend, schema) else {}
        blocks = [each for each in settings.config.tables if (each.database or next(iter(wanted))) == name]
        # A table whose block was taken out has not gone missing.
        dropped = [each for each in (before.tables if before else ()) if each.mapping not in blocks]
        seen = {source: last for source, last in seen.items() if last.backend not in dropped}
        kept = [each for each in (before.tables if before else ()) if each not in dropped]
        tables = [
            next((each for each in kept if each.mapping == block), None) or MappedTable(block) for block in blocks
        ]
        databases.append(Database(name, route, transport, backend, schema, tables, seen))
    return databases
