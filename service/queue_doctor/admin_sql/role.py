"""Whether a role is harmless enough to be lent to a caller. No parser could tell that of a query."""

from collections.abc import Collection, Sequence

from queue_doctor.backends import BACKENDS
from queue_doctor.backends.table.mapped import MappedTable
from queue_doctor.db.sql import Query, Row, bound, query
from queue_doctor.settings.variables import Settings
from queue_doctor.text import prose

_EXAMPLES = 3
_MOST_LISTED = 200

# set_config('role', ...) works inside a query, so every role that this one is a member of counts as its own.
_REACH = """
    WITH role AS (
        SELECT oid, rolname, rolsuper, rolreplication FROM pg_catalog.pg_roles
        WHERE pg_has_role(session_user, oid, 'MEMBER')
    ), space AS (
        SELECT oid, nspname FROM pg_catalog.pg_namespace WHERE nspname NOT IN ('pg_catalog', 'information_schema')
    ), relation AS (
        SELECT class.oid, relkind, nspname, nspname || '.' || relname AS name, role.oid AS role
        FROM pg_catalog.pg_class AS class JOIN space ON space.oid = relnamespace, role
        WHERE relkind IN ('r', 'p', 'v', 'm', 'f', 'S') AND relpersistence <> 't'
    )
"""


def _names(select: str, most: int = _EXAMPLES) -> str:
    return (
        f"(SELECT json_agg(name) FROM (SELECT DISTINCT name FROM ({select}) AS found ORDER BY 1 LIMIT {most}) AS few)"
    )


_POWERS = {
    "is a superuser, or can become one": "SELECT rolname AS name FROM role WHERE rolsuper",
    "can signal other sessions, reach the server's files, or make replication slots": """
        SELECT rolname AS name FROM role WHERE rolreplication OR rolname IN ('pg_signal_backend',
            'pg_read_server_files', 'pg_write_server_files', 'pg_execute_server_program', 'pg_write_all_data')""",
    "can call a function that reaches the server's files": """
        SELECT proname AS name FROM pg_catalog.pg_proc AS proc, role
        WHERE proname IN ('pg_read_file', 'pg_read_binary_file', 'pg_ls_dir', 'lo_import', 'lo_export')
          AND has_function_privilege(role.oid, proc.oid, 'EXECUTE')""",
    "can write": """
        SELECT name FROM relation
        WHERE CASE WHEN relkind = 'S' THEN has_sequence_privilege(role, oid, 'USAGE, UPDATE')
                   ELSE has_any_column_privilege(role, oid, 'INSERT, UPDATE')
                        OR has_table_privilege(role, oid, 'DELETE, TRUNCATE') END""",
    "can call a SECURITY DEFINER function, which runs with its owner's rights": """
        SELECT nspname || '.' || proname AS name
        FROM pg_catalog.pg_proc AS proc JOIN space ON space.oid = pronamespace, role
        WHERE prosecdef AND prorettype NOT IN ('trigger'::regtype, 'event_trigger'::regtype)
          AND has_schema_privilege(role.oid, space.oid, 'USAGE')
          AND has_function_privilege(role.oid, proc.oid, 'EXECUTE')""",
    "can read payloads, which QUEUE_DOCTOR_PAYLOADS=hidden forbids": """
        SELECT name || '.' || attname AS name FROM relation JOIN pg_catalog.pg_attribute ON attrelid = oid
        WHERE attname = ANY (TABLE hidden_columns) AND has_column_privilege(role, oid, attnum, 'SELECT')""",
}


def hidden_columns(settings: Settings) -> list[str]:
    """The names of the columns that the endpoint's role must not be able to read."""
    backends = [*BACKENDS, *map(MappedTable, settings.config.tables)] if settings.payloads == "hidden" else []
    return [column for backend in backends for column in backend.payload_columns]


def powers_query(columns: Sequence[str]) -> Query:
    powers = ", ".join(f"{_names(select)} AS power_{number}" for number, select in enumerate(_POWERS.values()))
    return query("the role's rights", f"{_REACH}, hidden_columns AS (SELECT unnest({bound(columns)})) SELECT {powers}")


def why_shut(powers: Row) -> str | None:
    for number, power in enumerate(_POWERS):
        if examples := powers[f"power_{number}"]:
            return (
                f"The SQL endpoint is shut, because its role {power} ({', '.join(map(prose.name, examples))}). Revoke "
                "that, or set QUEUE_DOCTOR_SQL_DATABASE_URL to a role with fewer rights."
            )
    return None


def readable_elsewhere_query(queue_schemas: Collection[str]) -> Query:
    select = f"""
        SELECT name FROM relation
        WHERE relkind <> 'S' AND nspname <> ALL ({bound(sorted(queue_schemas))})
          AND has_any_column_privilege(role, oid, 'SELECT')
    """
    return query("the role's rights", f"{_REACH} SELECT {_names(select, _MOST_LISTED)} AS names")
