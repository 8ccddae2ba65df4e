"""Which queues there are, and which of them one statement may read together."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby

from queue_doctor.backends.declaration import SAMPLED
from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.db.catalog import Schema
from queue_doctor.db.sql import bound, literal
from queue_doctor.model.errors import ReadError
from queue_doctor.model.snapshot import Cause, Unavailable
from queue_doctor.text import prose

META, LIVE, ARCHIVE = "meta", "q_", "a_"
COLUMNS = "msg_id read_ct enqueued_at vt"
OPTIONAL_COLUMNS = "last_read_at message headers"
"""Older versions lack the first and the last, and a role may be kept from the payload."""

TABLES_AT_ONCE = 100
"""A statement locks each table and its two indexes until it ends."""
_MOST_PARTITIONS = 400
_LONGEST_UNION = 2400
"""In characters, where an endpoint limits a query's length. The reader's own SQL needs the rest."""
_SMALL_PAGES = 50


@dataclass(frozen=True)
class QueueTables:
    name: str
    """As it was given to `create`. The names of its tables are in lower case."""
    stem: str
    partitions: int = 0
    is_unlogged: bool = False

    def found_in(self, schema: Schema) -> list[str]:
        return [kind + self.stem for kind in (LIVE, ARCHIVE) if kind + self.stem in schema.tables]

    def optional_columns(self, schema: Schema) -> list[str]:
        layout, tables = SchemaLayout(schema), self.found_in(schema)
        return [name for name in OPTIONAL_COLUMNS.split() if all(layout.can_read(each, name) for each in tables)]

    def obstacle(self, schema: Schema) -> Unavailable | None:
        """Why it cannot be read, as far as the catalog shows."""
        lead = f"Did not read {prose.name(self.name)}:"
        for table in self.found_in(schema):
            try:
                schema.require_access(table)
            except ReadError as error:
                on_a_standby = " If this is a standby, use the primary: the queue is unlogged." * self.is_unlogged
                return Unavailable(Cause.DENIED, f"{error}{on_a_standby}")
            if not SchemaLayout(schema).can_read(table, COLUMNS + " archived_at" * table.startswith(ARCHIVE)):
                return Unavailable(Cause.FAILED, f"{lead} {prose.name(table)} lacks a column, or the role its grant.")
        if self.partitions > _MOST_PARTITIONS:
            why = f"a read would lock each of its {self.partitions:,} partitions. Give it a shorter retention."
            return Unavailable(Cause.FAILED, f"{lead} {why}")
        return None


def listing(layout: SchemaLayout) -> str:
    """A SELECT of the fields of `QueueTables`. It goes by the tables, as PGMQ's functions do: `meta` can have two
    spellings of one queue, or keep one that was dropped under the other."""
    partitions = " + ".join(
        f"""(SELECT count(*) FROM pg_catalog.pg_class WHERE relnamespace = own.relnamespace AND relispartition
             AND relkind = 'r' AND relname BETWEEN ('{kind}' || stem || '_')::name AND ('{kind}' || stem || '`')::name)
        """
        for kind in (LIVE, ARCHIVE)
    )
    return f"""
        SELECT DISTINCT ON (stem) coalesce(queue_name, stem) AS name, stem, relpersistence = 'u' AS is_unlogged,
               CASE relkind WHEN 'p' THEN {partitions} ELSE 0 END AS partitions
        FROM pg_catalog.pg_class AS own CROSS JOIN substr(relname, 3) AS stem
        LEFT JOIN {layout.name_of(META)} ON lower('{LIVE}' || queue_name)::name = relname
        WHERE relnamespace = {layout.oid} AND starts_with(relname, '{LIVE}') AND relkind IN ('r', 'p')
          AND NOT relispartition ORDER BY stem, created_at, queue_name
    """


def locked_or_not(layout: SchemaLayout, tables: Sequence[str]) -> str:
    """A SELECT of those of some tables that still exist, each with whether a read would have to wait for it."""
    return f"""
        SELECT relname AS name, oid IN (
            SELECT coalesce(inhparent, relation) FROM pg_catalog.pg_locks
            LEFT JOIN pg_catalog.pg_inherits ON inhrelid = relation
            WHERE mode = 'AccessExclusiveLock'
              AND database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())) AS is_locked
        FROM pg_catalog.pg_class WHERE relnamespace = {layout.oid} AND relname = ANY ({bound(tables)})
    """


def union(schema: Schema, queues: Iterable[QueueTables], kind: str, columns: str, *, is_sampled: bool = False) -> str:
    """The queues' tables of one kind as one relation, for FROM. PostgreSQL skips those that a condition on `queue`
    rules out. The columns are named, since an upgrade leaves them in another order than a new queue has."""
    names, layout = columns.split(), SchemaLayout(schema)
    branches = [
        f"SELECT {literal(queue.name)}::text, {', '.join(names)} "
        f"FROM {layout.name_of(kind + queue.stem)}{SAMPLED * is_sampled}"
        for queue in queues
        if kind + queue.stem in schema.tables
    ]
    types = {"msg_id": "int8", "read_ct": "int", "message": "jsonb", "headers": "jsonb"}
    nulls = ", ".join(f"NULL::{types.get(name, 'timestamptz')}" for name in names)
    selects = "\nUNION ALL ".join(branches) or f"SELECT '', {nulls} WHERE false"
    return f"({selects}) AS job (queue, {', '.join(names)})"


def archive_pages(schema: Schema, queue: QueueTables) -> int:
    archive = schema.tables.get(ARCHIVE + queue.stem)
    return archive.pages if archive else 0


def batches(schema: Schema, queues: Iterable[QueueTables], *, is_short: bool) -> Iterator[list[QueueTables]]:
    """Queues are read together if they have the same columns, and are of about one size: a batch is sampled at one
    rate, and times out as a whole. Where requests are rationed, it matters more that the batches are few."""

    def kind(queue: QueueTables) -> tuple[int, list[str]]:
        pages = sum(schema.tables[table].pages for table in queue.found_in(schema))
        size = int(math.log10(max(1, pages / _SMALL_PAGES)))
        return 0 if is_short else size, queue.optional_columns(schema)

    for _, alike in groupby(sorted(queues, key=kind), kind):
        columns = f"{COLUMNS} {OPTIONAL_COLUMNS} archived_at"
        yield from filled(schema, alike, columns, _LONGEST_UNION if is_short else math.inf, TABLES_AT_ONCE)


def filled(
    schema: Schema, queues: Iterable[QueueTables], columns: str, most_characters: float, most_tables: int
) -> Iterator[list[QueueTables]]:
    """Cuts a run of queues wherever a union of them would grow too long, or they would have too many tables."""
    batch: list[QueueTables] = []
    tables = characters = 0
    for queue in queues:
        own_tables = 2 + queue.partitions
        own_characters = len(union(schema, [queue], LIVE, columns).rpartition(" AS job ")[0]) + len("UNION ALL")
        if batch and (tables + own_tables > most_tables or characters + own_characters > most_characters):
            yield batch
            batch, tables, characters = [], 0, 0
        batch.append(queue)
        tables, characters = tables + own_tables, characters + own_characters
    if batch:
        yield batch
