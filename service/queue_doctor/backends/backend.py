"""A queue system as a whole: how it is recognised, and what follows from its declaration."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterable, Mapping, Sequence
from enum import Enum, auto
from types import MappingProxyType

from queue_doctor.backends.contract import Refusal
from queue_doctor.backends.declaration import System
from queue_doctor.backends.operator import Operator
from queue_doctor.backends.reader.installation import Installation, sections_of
from queue_doctor.db.catalog import Schema, Table, is_among
from queue_doctor.model.snapshot import Section
from queue_doctor.text import prose


class Records(Enum):
    """What a system may store that some tools cannot do without."""

    JOBS = auto()
    FLOWS = auto()


class Backend(ABC):
    name: str
    title: str
    usual_schema: str
    required_columns: Mapping[str, str]
    """For each table or view that it must be able to read, its columns with spaces between them."""
    optional_columns: Mapping[str, str] = MappingProxyType({})
    """The same for what only some installations have. Without a grant on it, only what needs it is unchecked."""
    ungranted_columns: Mapping[str, str] = MappingProxyType({})
    """The same for the tables that tell layouts apart, or that are read only where someone has opted in.
    A name with * in it is a pattern."""
    landmark: str | None = None
    """A `table.column`. If given, its patterns are looked for only in the schemas that have it."""
    views: Collection[str] = ()
    job_table: str
    """The table that workers must write to in order to take a job. It may be a pattern."""
    payload_columns: Sequence[str]
    """The columns, in any of its tables, that hold what a job was given or returned."""
    gaps: Mapping[type[Section], str] = MappingProxyType({})
    """Why it cannot fill a section that a user would expect of it. Any other is taken not to apply."""
    limitations: Sequence[str] = ()
    verified_versions: Mapping[int, str] = MappingProxyType({})
    """Schema versions that the tests run against, with the release that made each."""
    verified_against: str
    """For people: the releases, or the fixture, that the tests use."""
    installation: type[Installation] = Installation
    operator: type[Operator] | None = None
    where_else: str | None = None
    """Where to look when a database shows no queue, for a system that is often kept in another."""
    is_named_after_its_schema = True
    """Whether the first such system in a schema takes the schema's name alone for its source."""
    why_no_actions: str = "It is read-only. The steps of each finding give the SQL."

    def __init__(self) -> None:
        self.tables = tuple(self.required_columns)
        self.optional_tables = tuple(table for table in self.optional_columns if table not in self.tables)
        every = (self.required_columns, self.optional_columns, self.ungranted_columns)
        columns = {table: " ".join(each.get(table, "") for each in every) for some in every for table in some}
        self.known_tables = tuple(columns)
        self.sought_tables = [f"{self.landmark}/{name}" if self.landmark and "*" in name else name for name in columns]
        tables = {table: Table(frozenset(names.split())) for table, names in columns.items()}
        fullest = self.describe(Schema(self.usual_schema, tables))
        self.sections = [kind for kind in sections_of(fullest) if kind not in self.gaps]
        """The sections that an installation with every optional table can fill."""
        self.records = {kind for kind, has in {Records.JOBS: fullest.rows, Records.FLOWS: fullest.flows}.items() if has}

    @property
    def label(self) -> str:
        """What tells it from the other queue systems in one schema."""
        return self.name

    def has_table(self, name: str) -> bool:
        return is_among(name, self.known_tables)

    def variants(self, schema: Schema) -> Iterable["Backend"]:
        """Where users choose the names of its tables: a backend, with a label of its own, for each set in a schema."""
        return [self]

    @abstractmethod
    def describe(self, schema: Schema) -> System: ...

    def looks_like(self, schema: Schema) -> bool:
        """Whether the schema is this system's, in any version. By default, if its job table has half of the columns."""
        expected = self.required_columns[self.job_table].split()
        return 2 * sum(schema.has(self.job_table, column) for column in expected) >= len(expected)

    def old_layout(self, schema: Schema) -> Refusal | None:
        """A known layout that is not supported. Its reason completes "Schema x holds ..."."""
        return None

    def recognise(self, schema: Schema) -> Installation | Refusal | None:
        where = f'Schema "{prose.name(schema.name)}"'
        if not self.looks_like(schema):
            return None
        if old := self.old_layout(schema):
            return Refusal(old.dialect, f"{where} holds {old.reason}")
        missing = []
        for table, columns in self.required_columns.items():
            if table in schema.tables:
                missing += [f"{table}.{column}" for column in columns.split() if not schema.has(table, column)]
            else:
                missing.append(f"the {'view' if table in self.views else 'table'} {table}")
        if missing:
            return Refusal(
                f"unknown {self.title} layout",
                f"{where} looks like {self.title}, but lacks {prose.listing(missing)}. If a migration or a restore is "
                "running, try again after it. If it is something else, list it in QUEUE_DOCTOR_IGNORE_SCHEMAS. "
                "Otherwise upgrade queue-doctor.",
            )
        own = Schema(schema.name, schema.tables_named(self.known_tables), schema.refused, schema.shows_sessions)
        return self.installation(own, self.describe(own), self.tables, self.sections)

    def extra_grants(self, schema: str, role: str) -> Sequence[str]:
        """Statements and comments beyond USAGE and SELECT. Both names come quoted. They must be safe to run again."""
        return ()
