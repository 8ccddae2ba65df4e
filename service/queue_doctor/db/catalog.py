"""What a database holds and what our role may do there. Touches no queue table, so no lock can block it."""

import math
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime
from fnmatch import fnmatchcase
from functools import partial

from queue_doctor.db.driver_errors import row_security_error, statement_error
from queue_doctor.db.fallbacks import QueryWithFallbacks, with_fallbacks
from queue_doctor.db.sql import Query, Row, bound, epoch, literal, query, rows_as_json, time_of
from queue_doctor.model.errors import ReadError
from queue_doctor.text import prose


def is_among(table: str, names: Collection[str]) -> bool:
    """Whether a table has one of these names, in which * stands for any run of characters."""
    return table in names or any(fnmatchcase(table, each) for each in names if "*" in each)


@dataclass(frozen=True)
class Table:
    columns: frozenset[str]
    readable: bool = True
    writable: bool | None = False
    """None where the server will not say."""
    row_security: bool = False
    """Whether a policy, or the lack of one, may hide rows from the role. For a view, rows of its tables."""
    is_view: bool = False
    pages: int = 0
    """With its partitions, as of the last vacuum or analyze."""
    indexes: frozenset[str] = frozenset()
    """The names of its own valid ones. Those of a partition are not among them."""
    rows: float = 0
    """The table's own rows, as of the last vacuum or analyze. Unlike its pages, they do not count bloat."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The type of each column, as PostgreSQL prints it: `jsonb`, `jsonb[]`."""
    hidden_columns: frozenset[str] = frozenset()
    """Those that a grant on single columns leaves out."""
    labels: Mapping[str, Sequence[str]] = field(default_factory=dict)
    """The values that each column of an enum type can hold."""


@dataclass(frozen=True)
class Schema:
    name: str
    tables: Mapping[str, Table]
    """Only the tables that some backend looks for."""
    refused: Mapping[str, ReadError] = field(default_factory=dict)
    """The server's answer to each system function or catalog that it refuses, among those that backends read."""
    shows_sessions: bool = True
    """Whether pg_stat_activity can be read and would list the workers. On a standby it would not."""

    def has(self, table: str, column: str) -> bool:
        return table in self.tables and column in self.tables[table].columns

    def tables_named(self, names: Collection[str]) -> dict[str, Table]:
        return {name: table for name, table in self.tables.items() if is_among(name, names)}

    def require_access(self, table: str) -> None:
        """Known before asking, since an HTTP endpoint reports neither of these for what it is."""
        name = f"{prose.name(self.name)}.{table}"
        if not self.tables[table].readable:
            raise statement_error(name, "42501", "permission denied")
        if self.tables[table].row_security:
            raise row_security_error(name, is_view=self.tables[table].is_view)


@dataclass(frozen=True)
class Catalog:
    now: datetime
    database: str
    server_version: str
    role: str
    superuser: bool
    transaction_read_only: bool
    connection_read_only: bool
    standby: bool
    replay_lag_seconds: float
    """At most this much. Infinite where the server will not say."""
    schemas: Mapping[str, Schema]
    holds_raw_bytes: bool = False
    """Whether its encoding is SQL_ASCII, so that its text need not be valid in any."""


# A view reads its tables as its owner, unless it is set to read them as its caller.
_READS = """
    SELECT class.oid AS table_id, current_user AS role_name
    UNION
    SELECT need.refobjid, CASE WHEN EXISTS (
               SELECT FROM pg_options_to_table(class.reloptions)
               WHERE CASE WHEN option_name = 'security_invoker' THEN option_value::boolean END
           ) THEN current_user ELSE pg_get_userbyid(class.relowner) END
    FROM pg_rewrite AS definition
    JOIN pg_depend AS need ON need.classid = 'pg_rewrite'::regclass
         AND need.objid = definition.oid AND need.refclassid = 'pg_class'::regclass
    WHERE definition.ev_class = class.oid AND class.relkind = 'v'
"""

BASE_TYPE = "coalesce((SELECT nullif(typbasetype, 0) FROM pg_type WHERE oid = atttypid), atttypid)::regtype"
"""The type of a row of pg_attribute. For a domain, the type that it is made from."""
SETTING_READERS = ("current_setting({}, true)", "(SELECT setting FROM pg_settings WHERE name = {})", "NULL::text")
"""The ways to read a setting, best first, with a place for its name."""


def _hides_rows(obeys_policies: str) -> str:
    return f"""EXISTS (
        SELECT FROM ({_READS}) AS reading JOIN pg_class AS base ON base.oid = reading.table_id
        WHERE base.relrowsecurity AND {obeys_policies}
          AND (base.relforcerowsecurity OR NOT pg_has_role(role_name, base.relowner, 'USAGE'))
          -- Given a table, pg_get_expr would wait for its lock. A constant needs none.
          AND NOT coalesce((
              SELECT bool_and(polpermissive) AND bool_or(CASE WHEN polqual::text LIKE '{{CONST %'
                                                              THEN pg_get_expr(polqual, 0) = 'true' END)
              FROM pg_policy
              WHERE polrelid = base.oid AND polcmd IN ('r', '*') AND EXISTS (
                  SELECT FROM unnest(polroles) AS role
                  WHERE CASE WHEN role = 0 THEN true ELSE pg_has_role(role_name, role, 'USAGE') END)
          ), false))"""


_IN_ITS_SCHEMA = "FROM pg_class WHERE relnamespace = space.oid"

# What the backends' own reads use. Each is tried here, so that they can leave out what the server refuses.
_TRIALS = {
    "pg_proc": "EXISTS (SELECT FROM pg_proc)",
    "pg_relation_size": "pg_relation_size('pg_class')",
    "pg_column_size": "pg_column_size(0)",
}

# Where a fact is refused, its last form errs on the safe side: rows may be hidden, and the table may be large.
_PARTS = {
    "reported_lag": (
        # With an idle primary the last replayed commit is old, yet nothing is missing.
        """CASE WHEN pg_last_wal_receive_lsn() = pg_last_wal_replay_lsn()
                 AND EXISTS (SELECT FROM pg_stat_wal_receiver) THEN 0 END""",
        # An Aurora reader shares its writer's storage, and refuses every function about WAL.
        """(SELECT max(replica_lag_in_msec)::float8 / 1000 FROM aurora_replica_status()
            WHERE server_id = aurora_db_instance_identifier())""",
        "NULL::float8",
    ),
    "since_last_replay": (epoch("now() - pg_last_xact_replay_timestamp()"), "NULL::float8"),
    "standby": (
        "pg_is_in_recovery()",
        "current_setting('in_hot_standby')::boolean",
        # False on a primary, and an error on a standby.
        "pg_current_wal_lsn() IS NULL",
        "NULL::boolean",
    ),
    "shows_sessions": (
        # Many hosts hide it, so the grants are asked for first, which saves the search for a refusal.
        """has_table_privilege('pg_stat_activity', 'SELECT') AND pg_backend_pid() > 0
           AND has_function_privilege('pg_stat_get_activity(int)', 'EXECUTE')""",
        "EXISTS (SELECT FROM pg_stat_activity WHERE pid = pg_backend_pid())",
        "false",
    ),
    "setting": SETTING_READERS,
    "readable": (
        "has_schema_privilege(space.oid, 'USAGE') AND has_any_column_privilege(class.oid, 'SELECT')",
        "has_table_privilege(class.oid, 'SELECT')",
        "true",
    ),
    "has_column_privilege": ("has_column_privilege(attrelid, attnum, 'SELECT')", "true"),
    "writable": (
        "has_any_column_privilege(class.oid, 'INSERT, UPDATE') OR has_table_privilege(class.oid, 'DELETE, TRUNCATE')",
        "NULL::boolean",
    ),
    "row_security": (
        _hides_rows("role_name IN (SELECT rolname FROM pg_roles WHERE NOT (rolsuper OR rolbypassrls))"),
        _hides_rows("(role_name <> current_user OR row_security_active(base.oid))"),
        f"class.relrowsecurity OR class.relkind = 'v' AND EXISTS (SELECT {_IN_ITS_SCHEMA} AND relrowsecurity)",
    ),
    "with_partitions": (
        """FROM pg_class WHERE oid = ANY (
               class.oid || ARRAY(SELECT inhrelid FROM pg_inherits WHERE inhparent = class.oid))""",
        f"{_IN_ITS_SCHEMA} AND (oid = class.oid OR class.relkind = 'p' AND relispartition AND relkind = 'r')",
    ),
    "pg_index": (
        """FROM pg_index JOIN pg_class ON oid = indexrelid
           WHERE indrelid = class.oid AND indisvalid""",
        f"{_IN_ITS_SCHEMA} AND relkind IN ('i', 'I')",
    ),
    "labels": (
        """(SELECT json_agg(ARRAY[attname, enumlabel]) FROM pg_attribute
            JOIN pg_enum ON enumtypid = atttypid WHERE attrelid = class.oid)""",
        "NULL::json",
    ),
    **{name: (trial, "NULL") for name, trial in _TRIALS.items()},
}


def is_named(alias: str, names: Collection[str]) -> str:
    """A condition on a row of pg_class. In a name, * stands for any run of characters. After `table.column/`, a pattern
    holds only in the schemas that have such a column, and not for partitions."""
    patterns: dict[str, list[str]] = defaultdict(list)
    for landmark, _, name in (name.rpartition("/") for name in names if "*" in name):
        patterns[landmark].append(name.replace("_", "\\_").replace("*", "%"))
    tests = [f"{alias}.relname = ANY ({bound([name for name in names if '*' not in name])})"]
    for landmark, some in patterns.items():
        tests.append(f"{alias}.relname LIKE ANY ({bound(some)})")
        if landmark:
            table, column = map(literal, landmark.split("."))
            tests[-1] += f""" AND NOT {alias}.relispartition AND {alias}.relnamespace IN (
                SELECT relnamespace FROM pg_class JOIN pg_attribute ON attrelid = oid
                WHERE relname = {table} AND attname = {column})"""
    return f"({' OR '.join(tests)})"


def catalog_query(table_names: Collection[str], *, with_user_types: bool = True) -> QueryWithFallbacks:
    """`with_user_types` also reads what each enum can hold and what each domain is made from."""
    parts = _PARTS if with_user_types else {**_PARTS, "labels": _PARTS["labels"][-1:]}
    column_type = BASE_TYPE if with_user_types else "atttypid::regtype"
    return with_fallbacks(parts, partial(_statement, is_named("class", table_names), column_type))


def _statement(is_wanted: str, column_type: str, part: Mapping[str, str]) -> Query:
    setting = part["setting"].format
    # pg_attribute, because information_schema hides the tables that the role has no grant on.
    tables = f"""
        SELECT space.nspname AS schema, class.relname AS name, class.relkind = 'v' AS is_view,
               greatest(class.reltuples, 0) AS rows, class.relpersistence = 'u' AS is_unlogged,
               (SELECT json_object_agg(attname, CASE WHEN {part["has_column_privilege"]} THEN {column_type} END)
                FROM pg_attribute
                WHERE attrelid = class.oid AND attnum > 0 AND NOT attisdropped) AS columns,
               {part["readable"]} AS readable, {part["writable"]} AS writable, {part["row_security"]} AS row_security,
               (SELECT sum(greatest(relpages, 0)) {part["with_partitions"]}) AS pages,
               (SELECT json_agg(DISTINCT relname) {part["pg_index"]}) AS indexes, {part["labels"]} AS labels
        FROM pg_class AS class
        JOIN pg_namespace AS space ON space.oid = class.relnamespace
        WHERE class.relkind IN ('r', 'p', 'v') AND class.relpersistence <> 't'
          AND {is_wanted}
    """
    text = f"""
        SELECT {epoch("now()")} AS now, current_database()::text AS database, current_user::text AS role,
               {setting("'server_version'")} AS server_version, {setting("'is_superuser'")} AS superuser,
               {setting("'transaction_read_only'")} AS transaction_read_only,
               {setting("'default_transaction_read_only'")} AS connection_read_only, standby,
               {setting("'server_encoding'")} AS encoding,
               CASE WHEN NOT standby THEN 0
                    ELSE coalesce({part["reported_lag"]}, {part["since_last_replay"]}) END AS replay_lag,
               NOT standby AND {part["shows_sessions"]} AS shows_sessions,
               {rows_as_json(tables)} AS tables, concat({", ".join(part[name] for name in _TRIALS)}) AS trials
        FROM (SELECT {part["standby"]} AS standby) AS server
    """
    return query("the catalog", text)


def parse_catalog(row: Row) -> Catalog:
    tables: dict[str, dict[str, Table]] = defaultdict(dict)
    for table in row["tables"]:
        # A column that the role may not read comes without its type.
        columns, labels = table["columns"] or {}, defaultdict(list)
        for column, label in table["labels"] or ():
            labels[column].append(label)
        tables[table["schema"]][table["name"]] = Table(
            frozenset(columns),
            # A standby has no rows of an unlogged table, and refuses to read one.
            table["readable"] and not (table["is_unlogged"] and row["standby"]),
            table["writable"],
            table["row_security"],
            table["is_view"],
            table["pages"],
            frozenset(table["indexes"] or ()),
            table["rows"],
            {name: kind for name, kind in columns.items() if kind},
            frozenset(name for name, kind in columns.items() if not kind),
            dict(labels),
        )
    return Catalog(
        now=time_of(row["now"]),
        database=row["database"],
        server_version=row["server_version"] or "of an unknown version",
        role=row["role"],
        superuser=row["superuser"] == "on",
        transaction_read_only=row["transaction_read_only"] == "on",
        connection_read_only=row["connection_read_only"] == "on",
        standby=bool(row["standby"]),
        replay_lag_seconds=math.inf if row["replay_lag"] is None else row["replay_lag"],
        schemas={
            name: Schema(name, found, row["refused"], bool(row["shows_sessions"]))
            for name, found in sorted(tables.items())
        },
        holds_raw_bytes=row["encoding"] == "SQL_ASCII",
    )
