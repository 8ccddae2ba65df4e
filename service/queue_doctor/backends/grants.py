"""SQL for a role that can read a queue's tables and nothing else, or also change them."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from queue_doctor.backends.backend import Backend
from queue_doctor.backends.privileges import IS_THE_FUNCTION, Privilege
from queue_doctor.db.sql import after_dot, identifier, literal


def grants_sql(
    role: str, schemas: Sequence[tuple[str, Backend]], *, with_stats: bool = False, to_write: bool = False
) -> str:
    name = identifier(role)
    lines = [
        "-- Run this in the queue's database, as its owner or a superuser. It is safe to run again.",
        unless("duplicate_object", f"CREATE ROLE {name} LOGIN"),
        f"-- Give the role a password. In psql: \\password {name}",
        "-- A grant on a partitioned table covers the partitions that are added later.",
    ]
    for schema, backend in schemas:
        tables = ", ".join(f"{identifier(schema)}.{after_dot(table)}" for table in backend.tables)
        lines += [f"GRANT USAGE ON SCHEMA {identifier(schema)} TO {name};", f"GRANT SELECT ON {tables} TO {name};"]
        for table in backend.optional_tables:
            grant = f"GRANT SELECT ON {identifier(schema)}.{after_dot(table)} TO {name}"
            lines.append(unless("undefined_table", grant))
        lines += backend.extra_grants(identifier(schema), name)
        if to_write:
            lines += _for_actions(backend, identifier(schema), name)
        if with_stats:
            lines.append(f"GRANT SELECT ON ALL SEQUENCES IN SCHEMA {identifier(schema)} TO {name};")
    if with_stats:
        lines += [
            "-- This shows how long other roles' transactions have been open, and what they are doing.",
            "-- It also reveals, for every database on the server, the text of every running statement with the values",
            "-- in it, client addresses and replication state. Findings quote a statement only up to its first value,",
            "-- but /api/admin/sql can read all of it: give that endpoint a role of its own.",
            f"GRANT pg_read_all_stats TO {name};",
        ]
    return "\n".join(lines)


def _for_actions(backend: Backend, schema: str, role: str) -> Sequence[str]:
    if backend.operator is None:
        return [f"-- {backend.why_no_actions}"]
    already_read = (*backend.tables, *backend.optional_tables)
    privileges = [
        each
        for each in backend.operator.privileges
        if not each.is_built_in and not (each.right == "SELECT" and each.on in already_read)
    ]
    return [
        "-- Actions. Locking a row takes UPDATE on one of its columns. Run this again after upgrading the library.",
        *_on_relations((each for each in privileges if each.right != "EXECUTE"), schema, role),
        _on_functions((each for each in privileges if each.right == "EXECUTE"), schema, role),
        *backend.operator.more_grants(schema, role),
    ]


def _on_relations(privileges: Iterable[Privilege], schema: str, role: str) -> Iterator[str]:
    """One statement for each table or sequence, and one for each privilege that an installation may have no use for."""
    statements: dict[tuple[str, int | None], dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for place, each in enumerate(privileges):
        rights = statements[each.on, place if each.is_optional else None]
        rights["UPDATE" if each.right == "LOCK" else each.right] += (
            [] if each.is_granted_whole else each.columns.split()
        )
    for (name, optional_place), rights in statements.items():
        listed = (f"{right} ({', '.join(dict.fromkeys(some))})" if some else right for right, some in rights.items())
        grant = f"GRANT {', '.join(listed)} ON {'SEQUENCE ' if 'USAGE' in rights else ''}{schema}.{name} TO {role}"
        yield f"{grant};" if optional_place is None else unless("undefined_table OR undefined_column", grant)


def _on_functions(privileges: Iterable[Privilege], schema: str, role: str) -> str:
    """Looks them up, as their later arguments differ between versions of a library."""
    starts = ", ".join(literal(each.signature_start) for each in privileges)
    return unless(
        "undefined_function",
        "DECLARE found_name text; BEGIN FOR found_name IN SELECT oid::regprocedure::text "
        f"FROM pg_proc, unnest(ARRAY[{starts}]) AS wanted "
        f"WHERE pronamespace = {literal(schema)}::regnamespace AND {IS_THE_FUNCTION.format('wanted')} "
        f"LOOP EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', found_name, {literal(role)}); END LOOP; END",
    )


def unless(condition: str, statement: str) -> str:
    """The statement, made to pass over one kind of error."""
    tag = "$do$"
    while tag in statement:
        tag = f"$do{tag[3:-1]}_$"
    return f"DO {tag} BEGIN {statement}; EXCEPTION WHEN {condition} THEN NULL; END {tag};"
