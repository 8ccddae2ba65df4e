"""Finds the tables that look like job queues, by the names of their columns. It reads only the catalog."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from queue_doctor.backends.table.mapping import TableName
from queue_doctor.backends.table.words import OTHER_NAMES, TIME_NAMES, by_likelihood
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import bound, query, rows_as_json

_OF_WORK = ("dueAt", "startedAt", "heartbeatAt", "leaseEndsAt", "attempts", "worker", "error")
"""A status and a creation time fit any table of orders, so it must have one of these too."""
_TELLING = (*_OF_WORK, "state", "queue", "payload", "maxAttempts")
_QUEUE_LIKE = re.compile("job|queue|task|outbox|inbox|(?<!net)work(?!out)", re.I)
_ENOUGH = 4
"""Kinds of telling column. A name such as `jobs` counts for two."""
_MOST_TABLES = 2000


@dataclass(frozen=True)
class Candidate:
    table: TableName
    columns: Sequence[str]


async def find_candidates(reader: Reader) -> list[Candidate]:
    """The likeliest first."""
    words = TIME_NAMES | OTHER_NAMES
    endings = {key: ("", "at", "on", "time", "atms") if key in TIME_NAMES else ("",) for key in _TELLING}
    names = {key: [word + end for word in words[key].split() for end in endings[key]] for key in _TELLING}
    every, of_work = ([name for key in keys for name in names[key]] for keys in (_TELLING, _OF_WORK))
    select = f"""
        SELECT nspname AS schema, relname AS name, columns FROM (
            SELECT attrelid, array_agg(attname ORDER BY attnum) AS columns
            FROM pg_catalog.pg_attribute, replace(lower(attname::text COLLATE "C"), '_', '') AS bare
            WHERE attnum > 0 AND bare IN (SELECT unnest({bound(every)}))
            GROUP BY 1 HAVING count(*) > 1 AND bool_or(bare IN (SELECT unnest({bound(of_work)})))) AS telling
        JOIN pg_catalog.pg_class AS class ON class.oid = attrelid
        JOIN pg_catalog.pg_namespace AS space ON space.oid = relnamespace
        WHERE relkind IN ('r', 'p') AND NOT relispartition AND relpersistence <> 't'
        ORDER BY cardinality(columns) DESC, 1, 2 LIMIT {_MOST_TABLES}
    """
    found = await reader.row(query("the tables that look like job queues", f"SELECT {rows_as_json(select)} AS tables"))
    scored = []
    for table in found["tables"]:
        kinds = sum(bool(by_likelihood(table["columns"], words[key], are_times=key in TIME_NAMES)) for key in _TELLING)
        score = kinds + 2 * bool(_QUEUE_LIKE.search(table["name"]))
        scored += [(-score, TableName(table["schema"], table["name"]), table["columns"])] * (score >= _ENOUGH)
    return [Candidate(name, columns) for _, name, columns in sorted(scored)]
