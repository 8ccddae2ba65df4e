"""What the catalog and a small sample of rows say about a table, for drafting its block."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from queue_doctor.backends.layout import SchemaLayout
from queue_doctor.backends.table.columns import JSONS, NUMBERS, TIMES, WITHOUT_ZONE
from queue_doctor.backends.table.mapping import TableName
from queue_doctor.db.catalog import BASE_TYPE, Catalog, Table
from queue_doctor.db.reader import Reader
from queue_doctor.db.sql import Row, after_dot, bound, epoch, query, rows_as_json
from queue_doctor.model.errors import ReadError

_SAMPLE_PAGES, _SAMPLE_ROWS, _NEWEST_ROWS = 300, 4000, 1000
LONGEST_VALUE = 64
_QUOTED = re.compile(r"'((?:[^']|'')*)'")


@dataclass(frozen=True)
class Profile:
    name: TableName
    table: Table
    now: float
    zone: str
    """The server's own, in which a default of now() writes a time that has none."""
    zone_offset: float
    key: Sequence[str]
    never_null: frozenset[str]
    defaults: Mapping[str, str]
    checks: Mapping[str, str]
    """By column, the text of the constraints on it alone, and on its domain."""
    index_conditions: str
    neighbours: Sequence[str]
    """The tables of its schema whose names suggest that they hold its failed or finished jobs."""
    rows: Sequence[Row] = ()
    """Times are in seconds, and one with no zone is read as UTC. Text is cut short, and of JSON only its presence is
    read."""
    why_no_rows: str | None = None

    def declared_values(self, column: str) -> list[str]:
        """All the values that the column's type or its constraint allows. Empty if neither limits them."""
        check = self.checks.get(column, "")
        is_list = " = " in check and not re.search(r" <> |NOT |~", check)
        quoted = [each.replace("''", "'") for each in _QUOTED.findall(check)] if is_list else []
        return list(self.table.labels.get(column) or quoted)

    def default_value(self, column: str) -> str | None:
        default = self.defaults.get(column, "")
        if found := _QUOTED.match(default):
            return found[1].replace("''", "'")
        return default if re.fullmatch("[0-9]+|true|false", default) else None

    def known_values(self, column: str) -> list[str]:
        """The default, and then what the sample, the indexes and the constraints show."""
        seen = Counter(word_of(row[column]) for row in self.rows if row.get(column) is not None)
        found = [*filter(None, [self.default_value(column)]), *dict(seen.most_common()), *self.indexed_values(column)]
        declared = self.declared_values(column)
        return [each for each in dict.fromkeys([*found, *declared]) if each in (declared or [each])]

    def indexed_values(self, column: str) -> list[str]:
        tests = re.findall(rf'\b{re.escape(column)}"?\)?(?:::\w+)? = (ANY \(.*?\]|\'.*?\')', self.index_conditions)
        return [each.replace("''", "'") for test in tests for each in _QUOTED.findall(test)]


def word_of(value: object) -> str:
    """A sampled value as SQL spells it."""
    return str(value).lower() if isinstance(value, bool) else str(value)


async def read_profile(reader: Reader, catalog: Catalog, name: TableName) -> Profile:
    schema = catalog.schemas[name.schema]
    table, layout = schema.tables[name.name], SchemaLayout(schema)
    own = f"(SELECT oid FROM pg_catalog.pg_class WHERE relnamespace = {layout.oid} AND relname = {bound(name.name)})"
    columns = f"""
        SELECT attname AS name, {BASE_TYPE}::text AS type, attnotnull AS is_required,
               coalesce(pg_get_expr(adbin, adrelid), typdefault) AS default_sql,
               (SELECT string_agg(pg_get_constraintdef(oid), ' ') FROM pg_catalog.pg_constraint
                WHERE contype = 'c'
                AND (conrelid = attrelid AND conkey = ARRAY[attnum] OR contypid = atttypid)) AS checks,
               (SELECT array_position(conkey, attnum) FROM pg_catalog.pg_constraint
                WHERE conrelid = attrelid AND contype = 'p') AS place_in_key
        FROM pg_catalog.pg_attribute JOIN pg_catalog.pg_type ON pg_type.oid = atttypid
        LEFT JOIN pg_catalog.pg_attrdef ON (adrelid, adnum) = (attrelid, attnum)
        WHERE attrelid = {own} AND attnum > 0 AND NOT attisdropped
    """
    text = f"""
        SELECT {rows_as_json(columns)} AS columns, current_setting('TimeZone') AS zone,
               date_part('timezone', now()) AS zone_offset,
               (SELECT string_agg(pg_get_expr(indpred, indrelid), ' ') FROM pg_catalog.pg_index
                WHERE indrelid = {own}) AS index_conditions,
               to_json(ARRAY(SELECT relname FROM pg_catalog.pg_class
                             WHERE relnamespace = {layout.oid} AND relkind IN ('r', 'p') AND oid <> {own}
                             AND relname ~* 'fail|dead|dlq|archiv|complet|histor' ORDER BY 1)) AS neighbours
    """
    row = await reader.row(query("the table's definition", text))
    keyed = sorted((each["place_in_key"], each["name"]) for each in row["columns"] if each["place_in_key"])
    key, types = [name for _, name in keyed], {each["name"]: each["type"] for each in row["columns"]}
    rows, why_no_rows = [], None
    try:
        schema.require_access(name.name)
        sample = _sample(layout.name_of(name.name), table, key)
        rows = (await reader.row(query("a sample of the table", f"SELECT {rows_as_json(sample)} AS rows")))["rows"]
    except ReadError as error:
        why_no_rows = str(error)
    return Profile(
        name,
        replace(table, types=types),
        catalog.now.timestamp(),
        row["zone"],
        row["zone_offset"],
        key,
        frozenset(each["name"] for each in row["columns"] if each["is_required"]),
        {each["name"]: each["default_sql"] for each in row["columns"] if each["default_sql"]},
        {each["name"]: each["checks"] for each in row["columns"] if each["checks"]},
        row["index_conditions"] or "",
        row["neighbours"],
        rows,
        why_no_rows,
    )


def _sample(source: str, table: Table, key: Sequence[str]) -> str:
    """Rows from all over the table, and the last by its key, since the unfinished jobs are mostly among those."""

    def value(name: str, kind: str) -> str:
        column = f"job.{after_dot(name)}"
        if kind in TIMES:
            return epoch(f"timezone('UTC', {column})" if kind == WITHOUT_ZONE else column)
        if kind in (*NUMBERS, "boolean"):
            return column
        is_opaque = kind in (*JSONS, "bytea") or kind.endswith("[]")
        return f"nullif({column} IS NOT NULL, false)" if is_opaque else f"left({column}::text, {LONGEST_VALUE + 1})"

    listed = ", ".join(f"{value(name, kind)} AS {after_dot(name)}" for name, kind in table.types.items())
    # So many rows would stop a sample of pages before it had reached the table's end.
    pages = min(_SAMPLE_PAGES, _SAMPLE_ROWS * table.pages / max(1, table.rows) / 2)
    share = f" TABLESAMPLE SYSTEM ({100 * pages / table.pages!r}) REPEATABLE (0)" if table.rows > _SAMPLE_ROWS else ""
    some = f"(SELECT {listed} FROM {source} AS job{share * (table.pages > pages > 0)} LIMIT {_SAMPLE_ROWS})"
    order = ", ".join(f"job.{after_dot(name)} DESC" for name in key)
    return f"{some} UNION (SELECT {listed} FROM {source} AS job ORDER BY {order} LIMIT {_NEWEST_ROWS})" if key else some
